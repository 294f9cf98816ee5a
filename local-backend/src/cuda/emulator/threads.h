// A block of GPU threads as coroutines. Each warp runs as far as it can before the next one starts, so
// a kernel that lacks a barrier gets a wrong result.

#include <ucontext.h>

#define MOST_THREADS 1024

typedef struct {
  unsigned arrived, round;
} Barrier;

typedef struct {
  ucontext_t context;
  bool has_ended;
  // It sleeps until this barrier has got past this round.
  const Barrier *barrier;
  unsigned round;
  char stack[1 << 15];
} Thread;

static struct {
  unsigned x;
} blockIdx, blockDim, threadIdx;
static Thread threads[MOST_THREADS];
static Barrier block_barrier, warp_barriers[MOST_THREADS / 32];
static ucontext_t scheduler;
static void (*kernel)(void);

static void meet_at(Barrier *barrier, unsigned members) {
  if (++barrier->arrived == members) {
    *barrier = (Barrier){0, barrier->round + 1};
    return;
  }
  Thread *thread = &threads[threadIdx.x];
  thread->barrier = barrier;
  thread->round = barrier->round;
  swapcontext(&thread->context, &scheduler);
}

static void __syncthreads(void) { meet_at(&block_barrier, blockDim.x); }

static void run_thread(void) {
  kernel();
  threads[threadIdx.x].has_ended = true;
}

// Returns whether any of its threads could run.
static bool run_warp(unsigned first) {
  bool has_run = false;
  for (threadIdx.x = first; threadIdx.x < first + 32; threadIdx.x++) {
    Thread *thread = &threads[threadIdx.x];
    if (thread->has_ended || (thread->barrier && thread->barrier->round == thread->round)) continue;
    swapcontext(&scheduler, &thread->context);
    has_run = true;
  }
  return has_run;
}

static void run_block(void) {
  for (Thread *thread = threads; thread < threads + blockDim.x; thread++) {
    thread->has_ended = false;
    thread->barrier = NULL;
    getcontext(&thread->context);
    thread->context.uc_stack = (stack_t){.ss_sp = thread->stack, .ss_size = sizeof thread->stack};
    thread->context.uc_link = &scheduler;
    makecontext(&thread->context, run_thread, 0);
  }

  for (bool has_run = true; has_run;) {
    has_run = false;
    for (unsigned first = 0; first < blockDim.x; first += 32)
      while (run_warp(first)) has_run = true;
  }
  // One that has not ended waits at a barrier that the others never reached.
  for (unsigned thread = 0; thread < blockDim.x; thread++) assert(threads[thread].has_ended);
}
