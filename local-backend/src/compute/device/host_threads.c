// Runs paged_attention.cu without a GPU, for its test. Each thread is a coroutine that runs to the
// next barrier, so one that reads what another has yet to write gets a wrong result.
//
// Reads five sizes, then four arrays with their lengths, and writes the output.

#define _XOPEN_SOURCE 700
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <ucontext.h>

static struct { unsigned x, y; } blockIdx, threadIdx, gridDim;
static void __syncthreads(void);
#define KERNEL static
#define ELEMENT float
#define __shared__ static
#include "paged_attention.cu"

static ucontext_t scheduler, threads[THREADS];
static char stacks[THREADS][1 << 16];
static unsigned sizes[5], running;
static void *arrays[4];
static float *output;

static void __syncthreads(void) { swapcontext(&threads[threadIdx.x], &scheduler); }

static void run_thread(void) {
  paged_attention(arrays[0], arrays[1], arrays[2], arrays[3], output, sizes[2], sizes[3], sizes[4]);
  running--;
}

static void run_block(void) {
  for (running = 0; running < THREADS; running++) {
    getcontext(&threads[running]);
    threads[running].uc_stack = (stack_t){.ss_sp = stacks[running], .ss_size = sizeof stacks[0]};
    threads[running].uc_link = &scheduler;
    makecontext(&threads[running], run_thread, 0);
  }
  // Every thread meets the same barriers, so all end in the same sweep.
  while (running > 0)
    for (threadIdx.x = 0; threadIdx.x < THREADS; threadIdx.x++) swapcontext(&scheduler, &threads[threadIdx.x]);
}

int main(void) {
  if (fread(sizes, sizeof sizes, 1, stdin) != 1) return 1;
  for (unsigned array = 0, length; array < 4; array++) {
    if (fread(&length, 4, 1, stdin) != 1 || !(arrays[array] = malloc(4 * (size_t)length))) return 1;
    if (fread(arrays[array], 4, length, stdin) != length) return 1;
  }
  gridDim.x = sizes[0], gridDim.y = sizes[1];
  const size_t length = (size_t)sizes[0] * sizes[1] * sizes[3];
  output = calloc(length, sizeof *output);
  for (blockIdx.x = 0; blockIdx.x < gridDim.x; blockIdx.x++)
    for (blockIdx.y = 0; blockIdx.y < gridDim.y; blockIdx.y++) run_block();
  return fwrite(output, sizeof *output, length, stdout) != length;
}
