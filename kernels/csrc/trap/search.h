/* Finds the instructions in a loaded library that would hide slow subnormal arithmetic from a SIGFPE handler. They are
 * each ldmxcsr, which may mask the exceptions, and each "silent" instruction, which never raises one.
 *
 * patches.c then replaces them with jumps to "stubs" of generated code (see patches.h). To be fast, this file searches
 * for byte patterns, and decodes only the functions that match.
 */
#pragma once

#include <emmintrin.h>
#include <fcntl.h>
#include <stddef.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "trap/functions.h"

enum { JUMP_BYTES = 5, CACHE_LINE = 64, PAGE = 4096, LARGE_CODE_BYTES = 1 << 22 };

/* One place to patch: the instructions from `start` to `end`, with no branch into or out of them. The first is
 * overwritten with a jump to `stub`, which runs them all. The last is an ldmxcsr or a silent instruction. */
typedef struct {
    uint8_t *start;
    const uint8_t *end, *stub;
    uint8_t original[JUMP_BYTES];
} Patch;

typedef struct {
    Patch *patches; /* sorted by `start` */
    size_t count;
} Plan;

static uintptr_t page_start(const void *address) { return (uintptr_t)address & -(uintptr_t)PAGE; }

enum { LDMXCSR_OPCODE = 0xae, MODRM_REG = 0x38, LDMXCSR_REG = 2 << 3, PATTERN_BYTES = 6 };

/* Whether this could be the first byte of a silent instruction, or the opcode of an ldmxcsr. */
static bool is_candidate(const uint8_t *at, bool with_silent) {
    if (*at == LDMXCSR_OPCODE) /* the byte before it must be 0F, or the last byte of a VEX prefix */
        return (at[1] & MODRM_REG) == LDMXCSR_REG && at[1] < 0xc0 && (at[-1] == 0x0f || (at[-1] & 0x7f) == 0x78);
    if (*at != EVEX_PREFIX || !with_silent) return false;
    Instruction instruction = decode(at);
    return is_silent(&instruction);
}

/* A fast filter for 64 bytes. Returns a bit for each byte, which is clear where is_candidate is sure to be false. */
static uint64_t likely_candidates(const uint8_t *start, bool with_silent) {
    uint64_t bits = 0;
    for (int k = 0; k < 64; k += 16) {
        __m128i bytes = _mm_loadu_si128((const void *)(start + k));
        __m128i reg = _mm_loadu_si128((const void *)(start + k + 1)) & _mm_set1_epi8(MODRM_REG);
        __m128i matches = _mm_cmpeq_epi8(bytes, _mm_set1_epi8((char)LDMXCSR_OPCODE));
        matches &= _mm_cmpeq_epi8(reg, _mm_set1_epi8(LDMXCSR_REG));
        if (with_silent) matches |= _mm_cmpeq_epi8(bytes, _mm_set1_epi8(EVEX_PREFIX));
        bits |= (uint64_t)_mm_movemask_epi8(matches) << k;
    }
    return bits;
}

/* The first candidate in a range, or NULL. This reads one byte before the range, and PATTERN_BYTES after it. */
static const uint8_t *next_candidate(const uint8_t *at, const uint8_t *end, bool with_silent) {
    for (; at < end; at += 64) {
        uint64_t bits = end - at >= 64 ? likely_candidates(at, with_silent) : (1ull << (end - at)) - 1;
        for (; bits; bits &= bits - 1)
            if (is_candidate(at + __builtin_ctzll(bits), with_silent)) return at + __builtin_ctzll(bits);
    }
    return NULL;
}

enum { LENGTH = 15, BRANCH_TARGET = 16, ENDS_BLOCK = 32, LOADS_MODE = 64, SILENT = 128 };

/* Returns an array with one entry for each byte of the function. Where an instruction starts, the entry holds its
 * length (in the LENGTH bits) and the other flags of the enum above. Returns NULL if decoding does not end exactly at
 * the function's end, since the function may then hold data. */
static uint8_t *describe_instructions(Range function) {
    uint8_t *facts = calloc(function.end - function.start, 1);
    const uint8_t *at = function.start;
    while (facts && at < function.end) {
        InstructionInfo s = inspect_instruction(at);
        if (!s.end || s.end - at > LONGEST_INSTRUCTION) break;
        if ((s.flow == BRANCH || s.flow == JUMP) && contains(function, (uintptr_t)s.target))
            facts[s.target - function.start] |= BRANCH_TARGET;
        facts[at - function.start] |=
            (s.end - at) | (s.flow != PLAIN) * ENDS_BLOCK | s.loads_mode * LOADS_MODE | s.silent * SILENT;
        at = s.end;
    }
    return at == function.end ? facts : (free(facts), NULL);
}

static Patch *add_patch(Plan *plan, const uint8_t *start) {
    bool is_full = !(plan->count & (plan->count - 1));
    Patch *patches = is_full ? realloc(plan->patches, (2 * plan->count + 1) * sizeof *patches) : plan->patches;
    if (!patches) return NULL;
    Patch *patch = (plan->patches = patches) + plan->count++;
    patch->start = (uint8_t *)start;
    memcpy(patch->original, start, JUMP_BYTES);
    return patch;
}

/* Adds a patch for each ldmxcsr, and one for all the silent instructions of each basic block. If an instruction is too
 * short for a jump to replace, its patch starts at an earlier one in the block. If the block has no earlier instruction
 * that is long enough, it is not patched. */
static void plan_function(Plan *plan, Range function) {
    uint8_t *facts = describe_instructions(function);
    const uint8_t *replaceable = NULL; /* the last instruction of this block that a jump can replace */
    Patch *open = NULL;                /* the patch of this block's silent instructions */
    for (const uint8_t *at = function.start; facts && at < function.end;) {
        int fact = facts[at - function.start], length = fact & LENGTH;
        if (fact & BRANCH_TARGET) replaceable = NULL, open = NULL;
        /* write_patches (patches.c) writes the first two bytes atomically, so they must be in one cache line. */
        if (length >= JUMP_BYTES && (uintptr_t)(at + 1) % CACHE_LINE) replaceable = at;
        if (fact & LOADS_MODE || (fact & SILENT && !open)) open = replaceable ? add_patch(plan, replaceable) : NULL;
        at += length;
        if (open && fact & (LOADS_MODE | SILENT)) open->end = at, replaceable = NULL;
        if (fact & ENDS_BLOCK) replaceable = NULL, open = NULL;
    }
    free(facts);
}

/* Maps the file a second time, from its start to the end of the segment. Searching hundreds of megabytes of code in
 * place would add them to the process's resident memory, while the pages of a second mapping can be dropped once they
 * are searched. Returns NULL if the path no longer leads to that file. */
static const uint8_t *map_again(const struct dl_phdr_info *file, size_t size) {
    int descriptor = open(file->dlpi_name, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0) return NULL;
    struct stat status;
    bool fits = !fstat(descriptor, &status) && (size_t)status.st_size >= size;
    const uint8_t *copy = fits ? mmap(NULL, size, PROT_READ, MAP_PRIVATE, descriptor, 0) : MAP_FAILED;
    close(descriptor);
    if (copy == MAP_FAILED) return NULL;
    size_t headers_at = ((const ElfW(Ehdr) *)copy)->e_phoff, bytes = file->dlpi_phnum * sizeof *file->dlpi_phdr;
    bool is_same = headers_at < size - bytes && !memcmp(copy + headers_at, file->dlpi_phdr, bytes);
    return is_same ? copy : (munmap((void *)copy, size), NULL);
}

/* Lists the places to patch in `code`, which is the code_range of `segment`. Silent instructions are all AVX-512, so
 * `with_silent` is needed only on a CPU that has AVX-512. */
static Plan plan_patches(const struct dl_phdr_info *file, const ElfW(Phdr) *segment, Range code, bool with_silent) {
    Plan plan = {0};
    Labels labels = {0};
    Range readable = {code.start, (const uint8_t *)page_start(code.end + PAGE - 1)};
    size_t size = segment->p_offset + segment->p_filesz;
    const uint8_t *copy = code.end - code.start > LARGE_CODE_BYTES ? map_again(file, size) : NULL;
    ptrdiff_t shift = copy ? copy + segment->p_offset - segment_range(file, segment).start : 0;
    const uint8_t *end = code.end + PATTERN_BYTES < readable.end ? code.end : readable.end - PATTERN_BYTES;
    const uint8_t *from = code.start + 1, *planned = NULL, *found;
    while (from < end) {
        const uint8_t *start = from, *stop = end - from > LARGE_CODE_BYTES ? from + LARGE_CODE_BYTES : end;
        while ((found = next_candidate(from + shift, stop + shift, with_silent))) {
            Range function = function_at(file, &labels, readable, found - shift);
            if (function.end && function.start >= planned) plan_function(&plan, function), planned = function.end;
            from = function.end ?: found - shift + 1;
        }
        if (from < stop) from = stop;
        if (copy) madvise((void *)page_start(start + shift), stop - start, MADV_DONTNEED);
    }
    if (copy) munmap((void *)copy, size);
    free(labels.addresses);
    return plan;
}
