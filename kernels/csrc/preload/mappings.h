/* The process's executable memory mappings. Hold the lock of process.h while using them. */
#pragma once

#include "preload.h"

typedef struct {
    uintptr_t start, end;
    uint64_t offset, path_hash; /* `offset` is where `start` lies in the file */
    bool fixed;                 /* true if the code can't change while it is mapped; false for a JIT compiler's */
    char path[TEXT_BYTES];      /* empty for code that comes from no file */
} Mapping;

/* The mapping that holds `address`, or one that is all zeros if there is none. */
const Mapping *mapping_of(uintptr_t address);

/* Reads the mappings again, if they were read before. Returns whether the `fixed` ones have changed. */
bool refresh_mappings(void);
