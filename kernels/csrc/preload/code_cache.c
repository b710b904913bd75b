/* A binary translator that lets `layerlag run` sample a program's stalls (instructions slowed by subnormals).
 *
 * Normally each instruction that meets a subnormal raises SIGFPE (a trap), which is slow. So after a set number of
 * traps, a thread runs from a copy of its code, made one basic block at a time, with the exceptions masked. The copy
 * decrements a countdown before each instruction that could stall. Only the instruction at which the countdown reaches
 * zero runs with the exceptions unmasked (see sampler.c).
 *
 * The original code is never changed, and the stack holds the original return addresses. At a system call, or any other
 * instruction that can't be copied, the thread unmasks the exceptions and goes back to the original code.
 *
 * Each put_ function appends machine code at `out`. That code preserves the flags and the red zone, which is the 128
 * bytes under the stack pointer.
 */
#include "code_cache.h"

#include <sys/mman.h>

#include "mappings.h"
#include "process.h"
#include "sampler.h"
#include "trap/handler.h"
#include "trap/instruction_info.h"

enum { ARENA_BYTES = 1 << 28, BUCKETS = 1 << 16, BLOCK_INSTRUCTIONS = 48, BLOCK_BYTES = 1 << 15 };
enum { RAX = 0, RCX = 1, RBP = 5, STORE = 0x89, LOAD = 0x8b };

/* The header of a copied block, in a hash table keyed by `origin`, the block's original address. The code after the
 * header tests whether an indirect jump is going to `origin`. If so, it continues at `entry`, the block's copy. If not,
 * it continues at `next`, the same test for the next block in the bucket. */
typedef struct {
    const uint8_t *origin, *entry, *next;
} Block;

/* A jump to a block that has no copy yet is an indirect jump through Link.code. That first points to an int3 just
 * before the Link, whose handler (follow_link) copies the block and updates Link.code. */
typedef struct {
    const uint8_t *_Atomic code;
    const uint8_t *origin; /* the jump's original target, or NULL to use sampling.target */
    bool stale;            /* set if a block jumps here because its original code has changed */
} Link;

static uint8_t *arena, *out;
static const uint8_t *_Atomic *buckets, *not_found;

bool in_the_sampler(uintptr_t address) {
    return (arena && address - (uintptr_t)arena < ARENA_BYTES) || in_countdown_handler(address);
}

static void put(const void *bytes, size_t size) { out = mempcpy(out, bytes, size); }
#define PUT(...) put((const uint8_t[]){__VA_ARGS__}, sizeof((const uint8_t[]){__VA_ARGS__}))
static void put_distance(const void *to) { put(&(int32_t){(const uint8_t *)to - (out + 4)}, 4); }
static void put_jump(const void *to) { PUT(0xe9), put_distance(to); }
static void put_constant(int reg, const void *value) { PUT(0x48, 0xb8 + reg), put(&value, 8); }
/* Writes a jump whose target is filled in by resolve_jump. */
static uint8_t *put_forward_jump(void) { return put_jump(out), out; }
static void resolve_jump(uint8_t *jump) { memcpy(jump - 4, &(int32_t){out - jump}, 4); }
static void align(void) { out += -(uintptr_t)out % 8; }

/* Writes a mov between a register and a field of the thread-local `sampling`. */
static void put_move(int direction, int reg, const uint64_t *field) {
    PUT(SEGMENT_FS, 0x48, direction, reg << 3 | 4, 0x25), put(&(int32_t){thread_offset(field)}, 4);
}
static void put_save(int reg) { put_move(STORE, reg, &sampling.saved[reg]); }
static void put_restore(int reg) { put_move(LOAD, reg, &sampling.saved[reg]); }

static void put_link(const uint8_t *origin, bool stale) {
    const uint8_t *breakpoint = out;
    PUT(0xcc), align();
    put(&(Link){breakpoint, origin, stale}, sizeof(Link));
}

/* Writes code that unmasks the exceptions and jumps to the original code at `origin`. */
static void put_exit(const uint8_t *origin) { out += write_rearm(out, origin); }

static const uint8_t *existing_copy(const uint8_t *origin) {
    for (const uint8_t *test = buckets[(uint16_t)(uintptr_t)origin]; test != not_found;) {
        const Block *block = (const Block *)test - 1;
        if (block->origin == origin) return block->entry;
        test = block->next;
    }
    return NULL;
}

static void put_goto(const uint8_t *origin, const Block *current) {
    const uint8_t *copy = origin == current->origin ? current->entry : existing_copy(origin);
    if (copy) return put_jump(copy);
    PUT(0xff, 0x25); /* jmp *link(%rip) */
    put_distance((const void *)((uintptr_t)(out + 4 + 1 + 7) & ~(uintptr_t)7));
    put_link(origin, false);
}

/* Writes code that pushes a 64-bit address: push 2(%rip), then a jump over the address itself. */
static void put_push(const uint8_t *address) { PUT(0xff, 0x35, 2, 0, 0, 0, 0xeb, 8), put(&address, 8); }

/* Writes code that loads the target of a return, an indirect jump or an indirect call into rcx. */
static void put_target(const InstructionInfo *s) {
    put_save(RCX);
    if (s->flow == RETURN) return PUT(0x59); /* pop %rcx */
    if (s->rip_relative) put_constant(RCX, s->end);
    if (s->segment) PUT(s->segment);
    PUT(0x48 | (s->rip_relative ? 0 : s->rex & 3), LOAD);
    PUT(s->rip_relative ? 0x80 | RCX << 3 | RCX : (*s->modrm & 0xc7) | RCX << 3);
    put(s->modrm + 1, s->end - (s->modrm + 1));
}

/* Writes code that jumps to the hash bucket of the target in rcx. */
static void put_dispatch(void) {
    put_save(RAX), put_move(STORE, RCX, &sampling.target);
    PUT(0x0f, 0xb7, 0xc9);                         /* movzwl %cx, %ecx */
    PUT(0x48, 0x8d, 0x05), put_distance(buckets); /* lea buckets(%rip), %rax */
    PUT(0xff, 0x24, 0xc8);                         /* jmp *(%rax,%rcx,8) */
}

static void put_jump_unless_rax_is(uint64_t value, const void *to) {
    put_constant(RCX, (const void *)-value);
    PUT(0x48, 0x8d, 0x0c, 0x08, 0xe3, 5), put_jump(to); /* lea (%rax,%rcx), %rcx; jrcxz over the jump */
}

static void put_target_test(const Block *block) {
    put_move(LOAD, RAX, &sampling.target), put_jump_unless_rax_is((uintptr_t)block->origin, block->next);
    put_restore(RAX), put_restore(RCX);
}

/* Writes code that sets rcx to the countdown minus `amount`. */
static void put_countdown_less(int amount) {
    put_move(LOAD, RCX, &sampling.countdown), PUT(0x48, 0x8d, 0x49, -amount); /* lea -amount(%rcx), %rcx */
}

/* Writes code that decrements the countdown, and calls countdown_handler if it reaches zero. jrcxz leaves the flags
 * alone but reaches only 128 bytes, so its targets are written just before it. */
static void put_countdown(const uint8_t *origin) {
    uint8_t *over = put_forward_jump(), *leave = out;
    put_restore(RCX), put_exit(origin);
    uint8_t *at_zero = out;
    put_constant(RCX, origin), put_move(STORE, RCX, &sampling.origin);
    PUT(0x48, 0x8d, 0x64, 0x24, 0x80);               /* lea -128(%rsp), %rsp */
    put_constant(RCX, countdown_handler), PUT(0xff, 0xd1); /* call *%rcx */
    PUT(0x48, 0x8d, 0xa4, 0x24, 0x80, 0, 0, 0);      /* lea 128(%rsp), %rsp */
    PUT(0xe3, leave - (out + 2));                    /* jrcxz */
    uint8_t *handled = put_forward_jump();
    resolve_jump(over);
    put_save(RCX), put_countdown_less(1), put_move(STORE, RCX, &sampling.countdown);
    PUT(0xe3, at_zero - (out + 2));
    resolve_jump(handled);
    put_restore(RCX);
}

/* Writes code that decrements the countdown once for a whole block, by `countdowns`, the number of its instructions
 * that could stall. Returns a forward jump, which is taken instead if the countdown would reach zero inside the
 * block. */
static uint8_t *put_bulk_countdown(int countdowns) {
    put_save(RCX), put_countdown_less(countdowns + 1);
    /* Skip the next jump if rcx >= 0. To leave the flags alone, test whether its top byte is 0. */
    PUT(0x48, 0x0f, 0xc9, 0x0f, 0xb6, 0xc9, 0xe3, 5); /* bswap %rcx; movzbl %cl, %ecx; jrcxz */
    uint8_t *reaches_zero = put_forward_jump();
    put_countdown_less(countdowns), put_move(STORE, RCX, &sampling.countdown), put_restore(RCX);
    return reaches_zero;
}

/* Writes code that tests whether the original code has changed since it was copied. A JIT compiler may write new code
 * at the same address without notice. */
static void put_staleness_check(const uint8_t *start, const uint8_t *end) {
    uint8_t *over = put_forward_jump(), *differs = out;
    put_restore(RAX), put_restore(RCX), put_link(start, true);
    resolve_jump(over);
    put_save(RAX), put_save(RCX);
    for (const uint64_t *word = (const void *)((uintptr_t)start & ~7ull); (const uint8_t *)word < end; word++) {
        PUT(0x48, 0xa1), put(&word, 8); /* mov word, %rax */
        put_jump_unless_rax_is(*word, differs);
    }
    put_restore(RAX), put_restore(RCX);
}

/* Copies one instruction. A rip-relative operand would be out of reach from the copy, so it is rewritten to use a spare
 * register that holds the original value of rip. */
static void put_instruction(const uint8_t *start, const InstructionInfo *s) {
    if (!s->rip_relative) return put(start, s->end - start);
    int spare = RBP;
    while (spare == (*s->modrm >> 3 & 7) || (s->second >= 0 && spare == (s->second & 7))) spare++;
    put_save(spare), put_constant(spare, s->end);
    put(start, s->modrm - start), PUT(0x80 | (*s->modrm & 0x38) | spare), put(s->modrm + 1, s->end - s->modrm - 1);
    put_restore(spare);
}

/* Writes the jump, call, return or exit that ends a block. */
static void put_ending(const uint8_t *start, const InstructionInfo *s, const Block *block) {
    if (s->flow == IN_PLACE) return put_exit(start);
    if (s->flow == PLAIN) return put_goto(start, block);
    if (s->flow == BRANCH) {
        if (s->condition == IF_RCX_IS_ZERO) PUT(0xe3, 2, 0xeb, 0); /* jrcxz has no opposite, so it skips a jump */
        else PUT(0x70 | (s->condition ^ 1), 0);
        uint8_t *taken = out;
        put_goto(s->target, block);
        taken[-1] = out - taken;
        return put_goto(s->end, block);
    }
    bool direct = s->flow == JUMP || s->flow == CALL;
    if (!direct) put_target(s);
    if (s->flow == CALL || s->flow == CALL_INDIRECT) put_push(s->end);
    if (direct) put_goto(s->target, block);
    else put_dispatch();
}

static void put_block(const Block *block, const uint8_t *last, const InstructionInfo *ending, bool with_countdowns) {
    for (const uint8_t *at = block->origin; at < last;) {
        InstructionInfo s = inspect_instruction(at);
        if (with_countdowns && s.may_stall) put_countdown(at);
        put_instruction(at, &s);
        at = s.end;
    }
    put_ending(last, ending, block);
}

static bool is_fixed(const Mapping *mapping, const uint8_t *code) { return mapping->fixed || in_stub((uintptr_t)code); }

/* Generated code is not copied if the program handles SIGSEGV with SA_SIGINFO. A runtime such as Java's lets such code
 * fault on purpose, and needs the fault to be at the original address. */
static bool can_copy(const Mapping *mapping, const uint8_t *code) {
    struct sigaction on_fault;
    return is_fixed(mapping, code) || (!REAL(sigaction)(SIGSEGV, NULL, &on_fault) && !(on_fault.sa_flags & SA_SIGINFO));
}

static InstructionInfo inspect_in_mapping(const Mapping *mapping, const uint8_t *code) {
    bool fits = (uintptr_t)code + LONGEST_INSTRUCTION < mapping->end;
    return fits ? inspect_instruction(code) : (InstructionInfo){IN_PLACE};
}

/* Copies the block at `origin` in two versions. The fast one decrements the countdown once for the whole block. The
 * other decrements it at each instruction that could stall, and runs only if it will reach zero in this block. */
static const uint8_t *new_copy(const uint8_t *origin) {
    const Mapping *mapping = mapping_of((uintptr_t)origin);
    const uint8_t *_Atomic *bucket = &buckets[(uint16_t)(uintptr_t)origin], *last = origin;
    int countdowns = 0;
    InstructionInfo s = can_copy(mapping, origin) ? inspect_in_mapping(mapping, last) : (InstructionInfo){IN_PLACE};
    for (int count = 0; s.flow == PLAIN && count < BLOCK_INSTRUCTIONS; count++)
        countdowns += s.may_stall, last = s.end, s = inspect_in_mapping(mapping, last);
    align();
    Block *block = (Block *)out;
    put(&(Block){origin, NULL, *bucket}, sizeof *block);
    put_target_test(block);
    block->entry = out;
    if (!is_fixed(mapping, origin) && (s.end || last > origin)) put_staleness_check(origin, s.end ?: last);
    uint8_t *reaches_zero = countdowns ? put_bulk_countdown(countdowns) : NULL;
    put_block(block, last, &s, false);
    if (reaches_zero) resolve_jump(reaches_zero), put_restore(RCX), put_block(block, last, &s, true);
    *bucket = (const uint8_t *)(block + 1);
    return block->entry;
}

void forget_copies(void) { buckets = NULL; }

static bool make_room(void) {
    if (!arena) {
        int access = PROT_READ | PROT_WRITE | PROT_EXEC;
        void *memory = mmap(NULL, ARENA_BYTES, access, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        if (memory == MAP_FAILED) return false;
        arena = out = memory;
    }
    if (out + BUCKETS * sizeof *buckets + 2 * BLOCK_BYTES > arena + ARENA_BYTES) return false;
    if (!buckets) {
        not_found = out;
        put_restore(RAX), put_restore(RCX), put_link(NULL, false);
        buckets = (const uint8_t *_Atomic *)out, out += BUCKETS * sizeof *buckets;
        for (int k = 0; k < BUCKETS; k++) atomic_init(&buckets[k], not_found);
    }
    return true;
}

/* Finds or makes the copy of the block at `origin`. Returns NULL if there is no memory for copies. */
static const uint8_t *copy_of(const uint8_t *origin) {
    return make_room() ? existing_copy(origin) ?: new_copy(origin) : NULL;
}

bool enter_sampler(mcontext_t *registers, bool could_stall) {
    const uint8_t *origin = (const uint8_t *)registers->gregs[REG_RIP];
    lock();
    const Mapping *mapping = mapping_of((uintptr_t)origin);
    bool moves = can_copy(mapping, origin) && inspect_in_mapping(mapping, origin).flow == PLAIN;
    const uint8_t *copy = moves ? copy_of(origin) : NULL;
    unlock();
    if (!copy) return false;
    begin_sampling(registers, could_stall);
    registers->gregs[REG_RIP] = (greg_t)copy;
    return true;
}

void follow_link(mcontext_t *registers) {
    Link *link = (Link *)((registers->gregs[REG_RIP] + 7) & ~7);
    const uint8_t *origin = link->origin ?: (const uint8_t *)sampling.target;
    lock();
    bool is_current = buckets && (const uint8_t *)link > not_found;
    if (is_current && link->stale) forget_copies();
    const uint8_t *copy = is_current ? copy_of(origin) : NULL;
    unlock();
    if (copy && link->origin) link->code = copy;
    if (!copy) registers->fpregs->mxcsr = armed(registers->fpregs->mxcsr);
    registers->gregs[REG_RIP] = (greg_t)(copy ?: origin);
}
