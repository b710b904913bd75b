/* Patches the loaded libraries in memory, and removes the patches again.
 *
 * Some instructions hide slow subnormal arithmetic from layerlag's SIGFPE handler. A patch replaces one of them with a
 * jump to a "stub", which is generated code that does the same work without hiding it. patches.h has the details. A
 * "check" is the instruction in a stub that raises SIGFPE in place of one that can't.
 */
#if defined(__x86_64__) && defined(__linux__)
#define _GNU_SOURCE 1
#pragma GCC diagnostic ignored "-Wunused-function"
#include "trap/patches.h"

#include <linux/membarrier.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "trap/search.h"
#include "trap/stubs.h"

enum { JUMP_OPCODE = 0xe9, JUMP_TO_ITSELF = 0xfeeb };

StubSettings stub_settings;

/* An executable segment that has been searched for places to patch. Segments and their stubs are never freed, since at
 * any moment a signal handler may read a Segment, or a thread may be running a stub. */
typedef struct Segment {
    struct Segment *next, *next_patched;
    Range code, stubs, vector_math;
    Patch *patches; /* sorted by `start`, and so also by `stub` */
    size_t count;
} Segment;

static Segment *loaded;
static Segment *_Atomic with_patches;
atomic_bool patches_are_on;

/* Whether `size` bytes at `start` are within 2 GB of all of the file, so that a 32-bit displacement reaches from either
 * to the other. */
static bool reaches(uintptr_t start, size_t size, const struct dl_phdr_info *file) {
    for (const ElfW(Phdr) *part = file->dlpi_phdr; part < file->dlpi_phdr + file->dlpi_phnum; part++) {
        int64_t distance = file->dlpi_addr + part->p_vaddr - start;
        if (part->p_type == PT_LOAD && llabs(distance) + part->p_memsz + size > INT32_MAX) return false;
    }
    return true;
}

static uint8_t *map_in_reach(uintptr_t hint, size_t size, const struct dl_phdr_info *file) {
    void *memory = mmap((void *)hint, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) return NULL;
    return reaches((uintptr_t)memory, size, file) ? memory : (munmap(memory, size), NULL);
}

/* Allocates memory near the file. If the address that the kernel picks is too far away, this tries the free space just
 * below each existing mapping. */
static uint8_t *map_near(const struct dl_phdr_info *file, size_t size) {
    uint8_t *memory = map_in_reach(0, size, file);
    FILE *maps = memory ? NULL : fopen("/proc/self/maps", "re");
    char *line = NULL, *rest;
    size_t capacity = 0;
    for (uintptr_t free_from = 0; maps && !memory && getline(&line, &capacity, maps) > 0;) {
        uintptr_t start = strtoull(line, &rest, 16);
        if (start - free_from >= size && !strstr(line, "[stack]") && reaches(start - size, size, file))
            memory = map_in_reach(start - size, size, file);
        free_from = strtoull(rest + 1, NULL, 16);
    }
    free(line);
    if (maps) fclose(maps);
    return memory;
}

static bool write_stubs(Segment *segment, const struct dl_phdr_info *file) {
    Writer writer = {0};
    for (size_t k = 0; k < segment->count; k++) emit_stub(&writer, &segment->patches[k]);
    /* Leave padding at both ends: is_a_check reads before an instruction, and the decoder may read past one. */
    size_t size = (sizeof CHECK_MARK + writer.size + LONGEST_INSTRUCTION + PAGE) / PAGE * PAGE;
    writer = (Writer){map_near(file, size), sizeof CHECK_MARK};
    if (!writer.memory) return false;
    for (Patch *patch = segment->patches; patch < segment->patches + segment->count; patch++)
        patch->stub = writer.memory + writer.size, emit_stub(&writer, patch);
    segment->stubs = (Range){writer.memory, writer.memory + size};
    return !mprotect(writer.memory, size, PROT_READ | PROT_EXEC);
}

static void encode_patch(uint8_t bytes[JUMP_BYTES], const Patch *patch, bool patched) {
    bytes[0] = JUMP_OPCODE;
    memcpy(bytes + 1, &(int32_t){patch->stub - (patch->start + JUMP_BYTES)}, 4);
    if (!patched) memcpy(bytes, patch->original, JUMP_BYTES);
}

static bool is_in_state(const Patch *patch, bool patched) {
    uint8_t bytes[JUMP_BYTES];
    encode_patch(bytes, patch, patched);
    return !memcmp(patch->start, bytes, JUMP_BYTES);
}

static void store_two_bytes(uint8_t *to, uint16_t value) {
    __asm__ volatile("movw %1, %0" : "=m"(*(uint16_t *)to) : "r"(value) : "memory");
}

/* Makes every core that runs this process discard the instructions that it has fetched. */
static void synchronise_cores(void) { syscall(SYS_membarrier, MEMBARRIER_CMD_PRIVATE_EXPEDITED_SYNC_CORE, 0, 0); }

/* Five bytes can't be written at once, and another thread may be running them. So each instruction first becomes a
 * two-byte jump to itself, in which a thread waits while the other three bytes are written. */
static void write_patches(const Segment *segment, bool patched, int access) {
    const Patch *first = segment->patches, *end = first + segment->count, *patch;
    void *pages = (void *)page_start(first->start);
    size_t size = end[-1].start + JUMP_BYTES - (uint8_t *)pages;
    uint8_t bytes[JUMP_BYTES];
    if (mprotect(pages, size, access | PROT_WRITE)) return;
    for (patch = first; patch < end; patch++) store_two_bytes(patch->start, JUMP_TO_ITSELF);
    synchronise_cores();
    for (patch = first; patch < end; patch++)
        encode_patch(bytes, patch, patched), memcpy(patch->start + 2, bytes + 2, JUMP_BYTES - 2);
    synchronise_cores();
    for (patch = first; patch < end; patch++)
        encode_patch(bytes, patch, patched), store_two_bytes(patch->start, bytes[0] | bytes[1] << 8);
    mprotect(pages, size, access);
}

/* Whether the segment's code is as this file left it, with all of its patches in or all out. It isn't if the library
 * was unloaded and another one now has the same addresses. */
static bool is_intact(const Segment *segment) {
    bool patched = segment->count && is_in_state(segment->patches, true);
    for (size_t k = 0; k < segment->count; k++)
        if (!is_in_state(&segment->patches[k], patched)) return false;
    return true;
}

/* The state of one call of set_patched, as it visits each loaded file. */
typedef struct {
    bool wanted;    /* whether to put the patches in, or take them out */
    Segment **link; /* where in `loaded` the next segment is expected, since that list is in the loader's order */
} Pass;

static Segment *find_or_search(Pass *pass, const struct dl_phdr_info *file, const ElfW(Phdr) *part, Range code) {
    for (Segment *known = *pass->link; known; known = known->next)
        if (known->code.start == code.start && known->code.end == code.end && is_intact(known)) return known;
    Segment *segment = pass->wanted ? calloc(1, sizeof *segment) : NULL;
    if (!segment) return NULL;
    segment->code = code, segment->next = *pass->link;
    Plan plan = plan_patches(file, part, code, __builtin_cpu_supports("avx512f"));
    segment->patches = plan.patches, segment->count = plan.count;
    if (segment->count) segment->vector_math = vector_math_range(file);
    if (segment->count && write_stubs(segment, file)) segment->next_patched = with_patches, with_patches = segment;
    else segment->count = 0;
    return segment;
}

/* The loader calls this with its lock held, so the file can't be unloaded meanwhile. */
static int visit_file(struct dl_phdr_info *file, size_t size, void *argument) {
    Pass *pass = argument;
    for (const ElfW(Phdr) *part = file->dlpi_phdr; part < file->dlpi_phdr + file->dlpi_phnum; part++) {
        if (part->p_type != PT_LOAD || (part->p_flags & (PF_R | PF_X)) != (PF_R | PF_X)) continue;
        Range code = code_range(file, part);
        /* Don't patch layerlag's own library, whose ldmxcsr instructions must be able to turn the exceptions off. */
        if (contains(code, (uintptr_t)visit_file)) continue;
        Segment *segment = find_or_search(pass, file, part, code);
        if (!segment) continue;
        /* Any segments that came before this one in `loaded` and were not visited have been unloaded. This unlinks
         * them. */
        *pass->link = segment, pass->link = &segment->next;
        if (segment->count && !is_in_state(segment->patches, pass->wanted))
            write_patches(segment, pass->wanted, PROT_READ | PROT_EXEC | (part->p_flags & PF_W ? PROT_WRITE : 0));
    }
    return 0;
}

void set_patched(bool wanted) {
    __builtin_cpu_init(); /* under `layerlag run`, this may run before the constructor that would call it */
    if (!loaded) syscall(SYS_membarrier, MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED_SYNC_CORE, 0, 0);
    Pass pass = {wanted, &loaded};
    dl_iterate_phdr(visit_file, &pass);
    *pass.link = NULL;
    patches_are_on = wanted;
}

/* Returns the last patch that starts at or before `address`, or the first patch if none does. With `by_stub`, it
 * compares the addresses of the stubs, and otherwise those of the patched code. */
static const Patch *patch_before(const Segment *segment, uintptr_t address, bool by_stub) {
    size_t low = 0, high = segment->count;
    while (high - low > 1) {
        const Patch *middle = &segment->patches[(low + high) / 2];
        if ((uintptr_t)(by_stub ? middle->stub : middle->start) <= address) low = middle - segment->patches;
        else high = middle - segment->patches;
    }
    return &segment->patches[low];
}

uintptr_t original_address(uintptr_t address) {
    for (const Segment *segment = with_patches; segment; segment = segment->next_patched)
        if (contains(segment->stubs, address)) return (uintptr_t)patch_before(segment, address, true)->start;
    return address;
}

bool in_stub(uintptr_t address) { return original_address(address) != address; }

bool is_a_check(uintptr_t address) {
    return in_stub(address) && !memcmp((const uint8_t *)address - sizeof CHECK_MARK, CHECK_MARK, sizeof CHECK_MARK);
}

bool in_vector_math(uintptr_t address) {
    for (const Segment *segment = with_patches; segment; segment = segment->next_patched)
        if (patches_are_on && contains(segment->vector_math, original_address(address))) return true;
    return false;
}

bool is_covered_by_a_stub(uintptr_t address) {
    for (const Segment *segment = with_patches; segment; segment = segment->next_patched) {
        const Patch *patch = patch_before(segment, address, false);
        if (contains((Range){patch->start, patch->end}, address) && is_in_state(patch, true)) return true;
    }
    return in_stub(address);
}
#endif
