/* Copies the program's code a block at a time, with the sampler's countdown before each instruction that could stall.
 *
 * The program's own code is never changed, and its stack holds the real return addresses. At a system call, or
 * anything else that can't be copied, the thread is armed and goes back to its own code.
 */
#include "sampler.h"

#include <sys/mman.h>

#include "shapes.h"
#include "trap_signals.h"

enum { ARENA_BYTES = 1 << 28, BUCKETS = 1 << 16, BLOCK_INSTRUCTIONS = 48, BLOCK_BYTES = 1 << 15 };
enum { RAX = 0, RCX = 1, RBP = 5, STORE = 0x89, LOAD = 0x8b };

/* A block's code follows it: first the test of an indirect jump's target, which goes on to `next` if it fails. */
typedef struct {
    const uint8_t *origin, *entry, *next;
} Block;

/* A jump to code that has no copy yet goes through one of these, and so to the breakpoint before it. */
typedef struct {
    const uint8_t *_Atomic code;
    const uint8_t *origin; /* NULL for thread.target */
    bool stale;            /* the jump is from a block that found its original rewritten */
} Link;

static uint8_t *arena, *out;
static const uint8_t *_Atomic *buckets, *not_found;

bool in_a_copy(uintptr_t address) { return arena && address - (uintptr_t)arena < ARENA_BYTES; }

/* None of the code written below changes the flags, or the 128 bytes under the stack pointer. */
static void put(const void *bytes, size_t size) { out = mempcpy(out, bytes, size); }
#define PUT(...) put((const uint8_t[]){__VA_ARGS__}, sizeof((const uint8_t[]){__VA_ARGS__}))
static void put_distance(const void *to) { put(&(int32_t){(const uint8_t *)to - (out + 4)}, 4); }
static void put_jump(const void *to) { PUT(0xe9), put_distance(to); }
static void put_constant(int reg, const void *value) { PUT(0x48, 0xb8 + reg), put(&value, 8); }
/* A jump ahead, to where `land` is called. */
static uint8_t *put_leap(void) { return put_jump(out), out; }
static void land(uint8_t *leap) { memcpy(leap - 4, &(int32_t){out - leap}, 4); }
static void align(void) { out += -(uintptr_t)out % 8; }

/* mov between a register and a field of `thread`. */
static void put_move(int direction, int reg, const uint64_t *field) {
    uintptr_t start;
    __asm__("mov %%fs:0, %0" : "=r"(start));
    PUT(SEGMENT_FS, 0x48, direction, reg << 3 | 4, 0x25), put(&(int32_t){(uintptr_t)field - start}, 4);
}
static void put_save(int reg) { put_move(STORE, reg, &thread.saved[reg]); }
static void put_restore(int reg) { put_move(LOAD, reg, &thread.saved[reg]); }

static void put_link(const uint8_t *origin, bool stale) {
    const uint8_t *breakpoint = out;
    PUT(0xcc), align();
    put(&(Link){breakpoint, origin, stale}, sizeof(Link));
}

static void put_exit(const uint8_t *origin) { put(REARM, sizeof REARM), put(&origin, sizeof origin); }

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

/* push 2(%rip), and a jump over the address. */
static void put_push(const uint8_t *address) { PUT(0xff, 0x35, 2, 0, 0, 0, 0xeb, 8), put(&address, 8); }

/* Leaves in rcx where a return, or an indirect jump or call, is going. */
static void put_target(const Shape *s) {
    put_save(RCX);
    if (s->flow == RETURN) return PUT(0x59); /* pop %rcx */
    if (s->rip_relative) put_constant(RCX, s->end);
    if (s->segment) PUT(s->segment);
    PUT(0x48 | (s->rip_relative ? 0 : s->rex & 3), LOAD);
    PUT(s->rip_relative ? 0x80 | RCX << 3 | RCX : (*s->modrm & 0xc7) | RCX << 3);
    put(s->modrm + 1, s->end - (s->modrm + 1));
}

static void put_dispatch(void) {
    put_save(RAX), put_move(STORE, RCX, &thread.target);
    PUT(0x0f, 0xb7, 0xc9);                         /* movzwl %cx, %ecx */
    PUT(0x48, 0x8d, 0x05), put_distance(buckets); /* lea buckets(%rip), %rax */
    PUT(0xff, 0x24, 0xc8);                         /* jmp *(%rax,%rcx,8) */
}

static void put_jump_unless_rax_is(uint64_t value, const void *to) {
    put_constant(RCX, (const void *)-value);
    PUT(0x48, 0x8d, 0x0c, 0x08, 0xe3, 5), put_jump(to); /* lea (%rax,%rcx), %rcx; jrcxz over the jump */
}

static void put_test(const Block *block) {
    put_move(LOAD, RAX, &thread.target), put_jump_unless_rax_is((uintptr_t)block->origin, block->next);
    put_restore(RAX), put_restore(RCX);
}

/* Into rcx. */
static void put_countdown_less(int amount) {
    put_move(LOAD, RCX, &thread.countdown), PUT(0x48, 0x8d, 0x49, -amount); /* lea -amount(%rcx), %rcx */
}

/* jrcxz reaches only 128 bytes, so what it may jump to comes first. */
static void put_countdown(const uint8_t *origin) {
    uint8_t *over = put_leap(), *leave = out;
    put_restore(RCX), put_exit(origin);
    uint8_t *turn = out;
    put_constant(RCX, origin), put_move(STORE, RCX, &thread.origin);
    PUT(0x48, 0x8d, 0x64, 0x24, 0x80);               /* lea -128(%rsp), %rsp */
    put_constant(RCX, turn_safely), PUT(0xff, 0xd1); /* call *%rcx */
    PUT(0x48, 0x8d, 0xa4, 0x24, 0x80, 0, 0, 0);      /* lea 128(%rsp), %rsp */
    PUT(0xe3, leave - (out + 2));                    /* jrcxz */
    uint8_t *turned = put_leap();
    land(over);
    put_save(RCX), put_countdown_less(1), put_move(STORE, RCX, &thread.countdown);
    PUT(0xe3, turn - (out + 2));
    land(turned);
    put_restore(RCX);
}

/* Counts down a whole block at once, unless a turn is due in it. Returns the leap for that case. */
static uint8_t *put_shortcut(int countdowns) {
    put_save(RCX), put_countdown_less(countdowns + 1);
    PUT(0x48, 0x0f, 0xc9, 0x0f, 0xb6, 0xc9, 0xe3, 5); /* bswap %rcx; movzbl %cl, %ecx; jrcxz: if it isn't negative */
    uint8_t *turn_is_due = put_leap();
    put_countdown_less(countdowns), put_move(STORE, RCX, &thread.countdown), put_restore(RCX);
    return turn_is_due;
}

/* A compiler in the program may write new code at the same address, and nothing announces that. */
static void put_comparison(const uint8_t *start, const uint8_t *end) {
    uint8_t *over = put_leap(), *differs = out;
    put_restore(RAX), put_restore(RCX), put_link(start, true);
    land(over);
    put_save(RAX), put_save(RCX);
    for (const uint64_t *word = (const void *)((uintptr_t)start & ~7ull); (const uint8_t *)word < end; word++) {
        PUT(0x48, 0xa1), put(&word, 8); /* mov word, %rax */
        put_jump_unless_rax_is(*word, differs);
    }
    put_restore(RAX), put_restore(RCX);
}

/* The copy is too far from the data for an operand relative to rip, so a spare register holds what rip was. */
static void put_instruction(const uint8_t *start, const Shape *s) {
    if (!s->rip_relative) return put(start, s->end - start);
    int spare = RBP;
    while (spare == (*s->modrm >> 3 & 7) || (s->second >= 0 && spare == (s->second & 7))) spare++;
    put_save(spare), put_constant(spare, s->end);
    put(start, s->modrm - start), PUT(0x80 | (*s->modrm & 0x38) | spare), put(s->modrm + 1, s->end - s->modrm - 1);
    put_restore(spare);
}

static void put_ending(const uint8_t *start, const Shape *s, const Block *block) {
    if (s->flow == STAYS) return put_exit(start);
    if (s->flow == PLAIN) return put_goto(start, block);
    if (s->flow == BRANCH) {
        PUT(0x70 | (s->condition ^ 1), 0);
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

static void put_block(const Block *block, const uint8_t *last, const Shape *ending, bool with_countdowns) {
    for (const uint8_t *at = block->origin; at < last;) {
        Shape s = shape_of(at);
        if (with_countdowns && s.may_stall) put_countdown(at);
        put_instruction(at, &s);
        at = s.end;
    }
    put_ending(last, ending, block);
}

/* A runtime such as Java's lets its generated code fault on purpose, and must then find it at its own address. */
static bool can_copy(const Mapping *mapping) {
    struct sigaction on_fault;
    return mapping->fixed || (!REAL(sigaction)(SIGSEGV, NULL, &on_fault) && !(on_fault.sa_flags & SA_SIGINFO));
}

static Shape shape_in(const Mapping *mapping, const uint8_t *code) {
    return (uintptr_t)code + LONGEST_INSTRUCTION < mapping->end ? shape_of(code) : (Shape){STAYS};
}

static const uint8_t *new_copy(const uint8_t *origin) {
    const Mapping *mapping = mapping_of((uintptr_t)origin);
    const uint8_t *_Atomic *bucket = &buckets[(uint16_t)(uintptr_t)origin], *last = origin;
    int countdowns = 0;
    Shape s = can_copy(mapping) ? shape_in(mapping, last) : (Shape){STAYS};
    for (int count = 0; s.flow == PLAIN && count < BLOCK_INSTRUCTIONS; count++)
        countdowns += s.may_stall, last = s.end, s = shape_in(mapping, last);
    align();
    Block *block = (Block *)out;
    put(&(Block){origin, NULL, *bucket}, sizeof *block);
    put_test(block);
    block->entry = out;
    if (!mapping->fixed && (s.end || last > origin)) put_comparison(origin, s.end ?: last);
    uint8_t *turn_is_due = countdowns ? put_shortcut(countdowns) : NULL;
    put_block(block, last, &s, false);
    if (turn_is_due) land(turn_is_due), put_restore(RCX), put_block(block, last, &s, true);
    *bucket = (const uint8_t *)(block + 1);
    return block->entry;
}

/* Old copies stay where they are, since a thread may be running in one. */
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

/* NULL where there is no room. */
static const uint8_t *copy_of(const uint8_t *origin) {
    return make_room() ? existing_copy(origin) ?: new_copy(origin) : NULL;
}

const uint8_t *copy_starting_at(const uint8_t *origin) {
    lock();
    const Mapping *mapping = mapping_of((uintptr_t)origin);
    bool moves = can_copy(mapping) && shape_in(mapping, origin).flow == PLAIN;
    const uint8_t *copy = moves ? copy_of(origin) : NULL;
    unlock();
    return copy;
}

void follow_link(mcontext_t *registers) {
    Link *link = (Link *)((registers->gregs[REG_RIP] + 7) & ~7);
    const uint8_t *origin = link->origin ?: (const uint8_t *)thread.target;
    lock();
    bool is_current = buckets && (const uint8_t *)link > not_found;
    if (is_current && link->stale) forget_copies();
    const uint8_t *copy = is_current ? copy_of(origin) : NULL;
    unlock();
    if (copy && link->origin) link->code = copy;
    if (!copy) registers->fpregs->mxcsr &= ~EXCEPTION_MASKS;
    registers->gregs[REG_RIP] = (greg_t)(copy ?: origin);
}
