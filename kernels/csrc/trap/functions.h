/* Finds where the functions of a loaded ELF file start and end.
 *
 * x86 code can be decoded only from the start of an instruction, and code segments may hold data too. So when search.h
 * finds bytes that look like an instruction to patch, it confirms that by decoding their function from its start.
 */
#pragma once

#include <link.h>
#include <stdlib.h>

#include "trap/instruction_info.h"

typedef struct { const uint8_t *start, *end; } Range;

static bool contains(Range range, uintptr_t address) {
    return address >= (uintptr_t)range.start && address < (uintptr_t)range.end;
}

static const ElfW(Phdr) *find_segment(const struct dl_phdr_info *file, unsigned type) {
    for (int k = 0; k < file->dlpi_phnum; k++)
        if (file->dlpi_phdr[k].p_type == type) return &file->dlpi_phdr[k];
    return NULL;
}

static Range segment_range(const struct dl_phdr_info *file, const ElfW(Phdr) *segment) {
    const uint8_t *start = (const uint8_t *)(file->dlpi_addr + segment->p_vaddr);
    return (Range){start, start + segment->p_filesz};
}

/* The section .eh_frame_hdr: an index, sorted by address, of the functions that have unwind information. Its offsets
 * are from its own start. */
typedef struct {
    uint32_t format, frames, count;
    struct { int32_t function, frame; } entries[];
} UnwindIndex;
enum { USUAL_INDEX_FORMAT = 0x3b031b01, FUNCTION_SIZE_AT = 12 };

/* Returns NULL if the file has no index, an empty one, or one in an unusual format. */
static const UnwindIndex *unwind_index(const struct dl_phdr_info *file) {
    const ElfW(Phdr) *segment = find_segment(file, PT_GNU_EH_FRAME);
    const UnwindIndex *index = segment ? (const void *)segment_range(file, segment).start : NULL;
    return index && index->format == USUAL_INDEX_FORMAT && index->count ? index : NULL;
}

static Range indexed_function(const UnwindIndex *index, unsigned number) {
    const uint8_t *base = (const uint8_t *)index, *start = base + index->entries[number].function;
    int32_t size;
    memcpy(&size, base + index->entries[number].frame + FUNCTION_SIZE_AT, 4);
    return (Range){start, start + size};
}

/* The part of an executable segment that may hold code. Some linkers put all read-only data in that segment too. */
static Range code_range(const struct dl_phdr_info *file, const ElfW(Phdr) *segment) {
    Range whole = segment_range(file, segment);
    const UnwindIndex *index = unwind_index(file);
    if (!contains(whole, (uintptr_t)index)) return whole;
    const uint8_t *start = indexed_function(index, 0).start, *end = indexed_function(index, index->count - 1).end;
    return (Range){start > whole.start ? start : whole.start, end < whole.end ? end : whole.end};
}

/* The symbols that a file exports. */
typedef struct {
    const ElfW(Sym) *first, *end;
    const char *names;
} Symbols;

static Symbols exported_symbols(const struct dl_phdr_info *file) {
    const ElfW(Phdr) *dynamic = find_segment(file, PT_DYNAMIC);
    Symbols symbols = {0};
    const uint32_t *hash = NULL;
    for (const ElfW(Dyn) *entry = dynamic ? (const void *)segment_range(file, dynamic).start : NULL;
         entry && entry->d_tag; entry++) {
        /* The loader has already added the file's base address to these, unless the dynamic section is read-only. */
        uintptr_t value = entry->d_un.d_ptr;
        const void *at = (const void *)(value < file->dlpi_addr ? value + file->dlpi_addr : value);
        if (entry->d_tag == DT_SYMTAB) symbols.first = at;
        if (entry->d_tag == DT_STRTAB) symbols.names = at;
        if (entry->d_tag == DT_GNU_HASH) hash = at;
    }
    if (!symbols.first || !hash) return (Symbols){0};
    /* The number of symbols is not stored anywhere. To find the last one, take the hash bucket with the highest first
     * symbol, and follow its chain to the end. */
    const uint32_t skipped = hash[1], *buckets = hash + 4 + 2 * hash[2], *chains = buckets + hash[0];
    uint32_t last = 0;
    for (const uint32_t *bucket = buckets; bucket < chains; bucket++) last = *bucket > last ? *bucket : last;
    if (!last) return (Symbols){0};
    while (!(chains[last - skipped] & 1)) last++;
    return (Symbols){symbols.first + skipped, symbols.first + last + 1, symbols.names};
}

/* The sorted addresses of a file's exported functions and assembly labels. label_before fills it in on first use. */
typedef struct {
    const uint8_t **addresses;
    size_t count;
} Labels;

static int compare_addresses(const void *a, const void *b) {
    return (*(const uintptr_t *)a > *(const uintptr_t *)b) - (*(const uintptr_t *)a < *(const uintptr_t *)b);
}

static void list_labels(Labels *labels, const struct dl_phdr_info *file) {
    Symbols symbols = exported_symbols(file);
    labels->addresses = malloc((symbols.end - symbols.first + 1) * sizeof *labels->addresses);
    if (!labels->addresses) return;
    for (const ElfW(Sym) *symbol = symbols.first; symbol < symbols.end; symbol++)
        if (ELF64_ST_TYPE(symbol->st_info) == STT_FUNC || ELF64_ST_TYPE(symbol->st_info) == STT_NOTYPE)
            labels->addresses[labels->count++] = (const uint8_t *)(file->dlpi_addr + symbol->st_value);
    qsort(labels->addresses, labels->count, sizeof *labels->addresses, compare_addresses);
}

/* The last label at or before `address`, or NULL. */
static const uint8_t *label_before(Labels *labels, const struct dl_phdr_info *file, const uint8_t *address) {
    if (!labels->addresses) list_labels(labels, file);
    size_t low = 0, high = labels->count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (labels->addresses[middle] <= address) low = middle + 1;
        else high = middle;
    }
    return low ? labels->addresses[low - 1] : NULL;
}

/* The address range from the first to the last of MKL's vector math kernels (exp, tanh and so on, for float32 and
 * float64) in this file. It is one range so that it also covers the unnamed code between the kernels, which handles
 * their special inputs. */
static Range vector_math_range(const struct dl_phdr_info *file) {
    static const char PREFIX[] = "mkl_vml_kernel_";
    Symbols symbols = exported_symbols(file);
    Range range = {0};
    for (const ElfW(Sym) *symbol = symbols.first; symbol < symbols.end; symbol++) {
        const char *name = symbols.names + symbol->st_name;
        if (strncmp(name, PREFIX, sizeof PREFIX - 1) || !strchr("sd", name[sizeof PREFIX - 1])) continue;
        const uint8_t *start = (const uint8_t *)(file->dlpi_addr + symbol->st_value);
        if (!range.start || start < range.start) range.start = start;
        if (start + symbol->st_size > range.end) range.end = start + symbol->st_size;
    }
    return range;
}

/* Guesses the extent of the function at `start`: it ends at the first return or unconditional jump that no earlier
 * branch jumps past. Returns an empty range if an instruction is unknown, or no end is found before `limit`. */
static Range reachable_code(const uint8_t *start, const uint8_t *limit) {
    const uint8_t *at = start, *farthest = start;
    while (at + LONGEST_INSTRUCTION < limit) {
        InstructionInfo s = inspect_instruction(at);
        if (!s.end) return (Range){0};
        if (s.flow == BRANCH && s.target > farthest) farthest = s.target;
        at = s.end;
        if ((s.flow == RETURN || s.flow == JUMP || s.flow == JUMP_INDIRECT) && at > farthest) return (Range){start, at};
    }
    return (Range){0};
}

/* The function that holds `address`, or an empty range. Hand-written assembly often has no unwind information, and is
 * then found only if it is exported. `readable` is the memory of the segment. */
static Range function_at(const struct dl_phdr_info *file, Labels *labels, Range readable, const uint8_t *address) {
    const UnwindIndex *index = unwind_index(file);
    unsigned low = 0, high = index ? index->count : 0;
    while (low < high) {
        unsigned middle = (low + high) / 2;
        if ((const uint8_t *)index + index->entries[middle].function <= address) low = middle + 1;
        else high = middle;
    }
    Range function = low ? indexed_function(index, low - 1) : (Range){0};
    if (address >= function.end) {
        const uint8_t *label = label_before(labels, file, address);
        if (label >= function.end && label >= readable.start) function = reachable_code(label, readable.end);
    }
    bool is_found = function.start >= readable.start && address < function.end && function.end <= readable.end;
    return is_found ? function : (Range){0};
}
