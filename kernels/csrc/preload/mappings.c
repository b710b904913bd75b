/* Finds the file that holds the code at an address, by reading /proc/thread-self/maps. This runs in signal handlers,
 * which can't use dladdr because it takes a lock. */
#include "mappings.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/syscall.h>

enum { MAPPINGS = 4096 };

static Mapping mappings[MAPPINGS];
static unsigned count;

static char *next_field(char *at) {
    at += strcspn(at, " ");
    return at + strspn(at, " ");
}

/* Parses "start-end rwxp offset device inode path", and keeps it if it is readable and executable. */
static void add_mapping(char *line) {
    char *access = next_field(line), *offset = next_field(access), *end;
    if (strlen(access) < 4 || access[0] != 'r' || access[2] != 'x' || count == MAPPINGS) return;
    char *path = next_field(next_field(next_field(offset)));
    Mapping *mapping = &mappings[count++];
    mapping->start = strtoull(line, &end, 16), mapping->end = strtoull(end + 1, NULL, 16);
    mapping->offset = strtoull(offset, NULL, 16);
    mapping->fixed = !memcmp(access, "r-xp", 4) && (*path == '/' || !strcmp(path, "[vdso]"));
    *stpncpy(mapping->path, *path == '/' ? path : "", TEXT_BYTES - 1) = 0;
    mapping->path_hash = hash_of(mapping->path);
}

/* Uses raw system calls, which are not thread cancellation points and which no other preloaded library overrides. */
static void read_mappings(void) {
    static char chunk[4096], line[TEXT_BYTES + 128];
    int file = syscall(SYS_openat, AT_FDCWD, "/proc/thread-self/maps", O_RDONLY | O_CLOEXEC);
    if (file < 0) return;
    size_t length = count = 0;
    for (long size; (size = syscall(SYS_read, file, chunk, sizeof chunk)) > 0;) {
        for (long k = 0; k < size; k++) {
            if (chunk[k] == '\n') line[length] = 0, add_mapping(line), length = 0;
            else if (length < sizeof line - 1) line[length++] = chunk[k];
        }
    }
    syscall(SYS_close, file);
}

static const Mapping *known_mapping(uintptr_t address) {
    unsigned low = 0, high = count;
    while (low < high) {
        unsigned middle = (low + high) / 2;
        if (address < mappings[middle].start) high = middle;
        else if (address >= mappings[middle].end) low = middle + 1;
        else return &mappings[middle];
    }
    return NULL;
}

const Mapping *mapping_of(uintptr_t address) {
    static const Mapping unknown;
    if (!known_mapping(address)) read_mappings();
    return known_mapping(address) ?: &unknown;
}

static uint64_t hash_of_fixed_code(void) {
    uint64_t hash = 0;
    for (const Mapping *mapping = mappings; mapping < mappings + count; mapping++)
        if (mapping->fixed) hash = mix(mix(hash, mapping->start), mapping->path_hash);
    return hash;
}

bool refresh_mappings(void) {
    if (!count) return false;
    uint64_t before = hash_of_fixed_code();
    read_mappings();
    return hash_of_fixed_code() != before;
}
