// Runs a grid on one host thread, with a fiber for each CUDA thread.
//
// Blocks run in turn. Within a block each warp runs alone up to its next barrier, which is the
// widest skew a device allows, so a missing barrier reads stale data or NaNs. Setting
// BLOOMERY_EMULATOR_ORDER=reverse turns round the order of blocks, warps and lanes.
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

#include "emulator.h"

#if !defined(__x86_64__) || !defined(__linux__)
#error "the emulated driver needs x86-64 Linux"
#endif

// Saves the callee-saved registers and the stack pointer, and resumes another stack.
extern "C" void switch_stack(void** save, void* resume);
asm(R"(
    .text
    .hidden switch_stack
    .globl switch_stack
switch_stack:
    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi)
    mov %rsi, %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
    ret
)");

namespace emulator {

Dim thread_index, block_index, block_size, grid_size;
void* shared;

namespace {

constexpr size_t PAGE = 4096, STACK = 64 << 10, MAX_SHARED = 256 << 10;
constexpr int NAN_BYTE = 0xff; // all ones is a NaN in every float type

enum Stop { AT_WARP, AT_BLOCK, EXITED };
const char* const STOP_NAMES[] = {"at a warp operation", "at a barrier", "past the end"};

struct Copy {
    void* to;
    const void* from;
    int size, bytes, group;
};

struct Fiber {
    char* stack_top;
    void* stack_pointer;
    Stop stop;
    int line;
    WarpAction action;
    std::vector<Copy> copies;
    int committed;
};

Fiber fibers[1024];
void* operands[32];
void* scheduler_stack;
const Kernel* running;
const void* running_params;
size_t shared_size;
bool reversed;

size_t round_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }
unsigned in_order(unsigned i, unsigned count) { return reversed ? count - 1 - i : i; }

// Hands over to the warp's next lane, or after the last to the scheduler.
void stop(Stop why, int line, WarpAction action) {
    Fiber& fiber = fibers[thread_index.x];
    fiber.stop = why;
    fiber.line = line;
    fiber.action = action;
    if (thread_index.x % 32 == in_order(31, 32))
        return switch_stack(&fiber.stack_pointer, scheduler_stack);
    thread_index.x += reversed ? -1 : 1;
    switch_stack(&fiber.stack_pointer, fibers[thread_index.x].stack_pointer);
}

void enter_kernel() {
    running->run(running_params);
    if (!fibers[thread_index.x].copies.empty()) fail("a thread ended with copies in flight");
    stop(EXITED, 0, nullptr);
}

// Whole pages with a guard page on either side. The host backs each only once it is touched.
char* map_pages(size_t size) {
    void* mapping = mmap(nullptr, size + 2 * PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    char* first = static_cast<char*>(mapping) + PAGE;
    if (mapping == MAP_FAILED || mprotect(first, size, PROT_READ | PROT_WRITE) != 0)
        fail("the host cannot map %zu bytes", size);
    return first;
}

void reset(Fiber& fiber, unsigned index) {
    // Staggered tops keep the stacks of a warp out of each other's cache sets.
    if (!fiber.stack_top) fiber.stack_top = map_pages(STACK) + STACK - index % 32 * 320;
    // Six registers, then where `ret` goes, then the slot that a call would have filled.
    void** frame = reinterpret_cast<void**>(fiber.stack_top) - 8;
    frame[6] = reinterpret_cast<void*>(enter_kernel);
    frame[7] = nullptr;
    fiber.stack_pointer = frame;
    fiber.stop = AT_BLOCK;
    fiber.committed = 0;
}

void require_together(const Fiber& a, const Fiber& b) {
    if (a.stop == b.stop && a.line == b.line && a.action == b.action) return;
    fail("threads diverged: %td is %s (line %d) and %td is %s (line %d)", &a - fibers,
         STOP_NAMES[a.stop], a.line, &b - fibers, STOP_NAMES[b.stop], b.line);
}

// Runs a warp to its next barrier or its end.
void run_warp(unsigned warp) {
    Fiber* lanes = fibers + 32 * warp;
    do {
        thread_index.x = 32 * warp + in_order(0, 32);
        switch_stack(&scheduler_stack, fibers[thread_index.x].stack_pointer);
        for (int lane = 1; lane < 32; lane++) require_together(lanes[0], lanes[lane]);
        if (lanes->action) lanes->action(operands);
    } while (lanes->stop == AT_WARP);
}

void run_block() {
    const unsigned warps = block_size.x / 32;
    memset(shared, NAN_BYTE, shared_size);
    for (unsigned i = 0; i < block_size.x; i++) reset(fibers[i], i);
    while (fibers[0].stop != EXITED) {
        for (unsigned i = 0; i < warps; i++) run_warp(in_order(i, warps));
        for (unsigned warp = 1; warp < warps; warp++)
            require_together(fibers[0], fibers[32 * warp]);
    }
}

void on_fault(int, siginfo_t* info, void*) { fail("out-of-bounds access at %p", info->si_addr); }

} // namespace

void fail(const char* format, ...) {
    fputs("emulated GPU: ", stderr);
    va_list arguments;
    va_start(arguments, format);
    vfprintf(stderr, format, arguments);
    va_end(arguments);
    if (running) {
        fprintf(stderr, ", in %s of %s, block (%u, %u, %u), thread %u", running->name,
                running->module, block_index.x, block_index.y, block_index.z, thread_index.x);
    }
    fputc('\n', stderr);
    abort();
}

void* map_guarded(size_t size) {
    const size_t padded = round_up(size, 16), open = round_up(size, PAGE);
    char* first = map_pages(open);
    memset(first, NAN_BYTE, open);
    return first + open - padded;
}

void unmap_guarded(void* start, size_t size) {
    const size_t padded = round_up(size, 16), open = round_up(size, PAGE);
    unsigned char* first = static_cast<unsigned char*>(start) + padded - open;
    // Guard pages cannot cover the slack on either side, so look for stray writes there.
    const auto require_untouched = [&](const unsigned char* from, size_t count) {
        for (size_t i = 0; i < count; i++) {
            if (from[i] != NAN_BYTE)
                fail("out-of-bounds write beside an allocation of %zu bytes", size);
        }
    };
    require_untouched(first, open - padded);
    require_untouched(static_cast<unsigned char*>(start) + size, padded - size);
    munmap(first - PAGE, open + 2 * PAGE);
}

void run_grid(const Kernel& kernel, const void* params, Dim grid, unsigned threads,
              size_t shared_bytes) {
    static char* const shared_end = static_cast<char*>(map_guarded(MAX_SHARED)) + MAX_SHARED;
    const char* order = getenv("BLOOMERY_EMULATOR_ORDER");
    reversed = order && strcmp(order, "reverse") == 0;
    if (order && !reversed && strcmp(order, "forward") != 0)
        fail("BLOOMERY_EMULATOR_ORDER must be forward or reverse");

    shared_size = round_up(shared_bytes, 16);
    shared = shared_end - shared_size;
    running = &kernel;
    running_params = params;
    block_size = {threads, 1, 1};
    grid_size = grid;

    struct sigaction handler = {}, previous;
    handler.sa_sigaction = on_fault;
    handler.sa_flags = SA_SIGINFO;
    sigaction(SIGSEGV, &handler, &previous);
    const unsigned blocks = grid.x * grid.y * grid.z;
    for (unsigned i = 0; i < blocks; i++) {
        const unsigned block = in_order(i, blocks);
        block_index = {block % grid.x, block / grid.x % grid.y, block / grid.x / grid.y};
        run_block();
    }
    sigaction(SIGSEGV, &previous, nullptr);
    running = nullptr;
}

void meet_warp(WarpAction action, void* operand, int line) {
    operands[thread_index.x % 32] = operand;
    stop(AT_WARP, line, action);
}

void meet_block(int line) { stop(AT_BLOCK, line, nullptr); }

void check_shared(const void* pointer, size_t size) {
    const size_t offset =
        reinterpret_cast<uintptr_t>(pointer) - reinterpret_cast<uintptr_t>(shared);
    if (offset >= shared_size || offset % size != 0)
        fail("out-of-bounds or misaligned shared address, offset %zd", offset);
}

void start_copy(void* to, const void* from, int size, int bytes) {
    check_shared(to, size);
    if (reinterpret_cast<uintptr_t>(from) % size != 0)
        fail("misaligned source %p for a copy of %d bytes", from, size);
    if (bytes < 0 || bytes > size) fail("a copy of %d bytes cannot read %d", size, bytes);
    memset(to, NAN_BYTE, size);
    Fiber& fiber = fibers[thread_index.x];
    fiber.copies.push_back({to, from, size, bytes, fiber.committed});
}

void commit_copies() { fibers[thread_index.x].committed++; }

void wait_copies(int pending) {
    Fiber& fiber = fibers[thread_index.x];
    auto copy = fiber.copies.begin();
    for (; copy != fiber.copies.end() && copy->group < fiber.committed - pending; ++copy) {
        memset(copy->to, 0, copy->size);
        memcpy(copy->to, copy->from, copy->bytes);
    }
    fiber.copies.erase(fiber.copies.begin(), copy);
}

} // namespace emulator
