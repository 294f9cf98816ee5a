// Runs one launch of a kernel without a GPU: emulator KERNEL BLOCKS THREADS FILE...
// The files hold the kernel's arguments, and are changed in place.

#define _GNU_SOURCE
#include <assert.h>
#include <fcntl.h>
#include <math.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "threads.h"
#include "warp.h"

#include "../source/kernels.cu"

static const char *name;
static void *settings, *arrays[8];

static void run_kernel(void) {
  void **at = arrays;
  if (!strcmp(name, "attend"))
    attend(*(Heads *)settings, at[0], at[1], at[2], at[3], at[4], at[5], at[6], at[7]);
  else if (!strcmp(name, "merge"))
    merge(*(Heads *)settings, at[0], at[1], at[2]);
  else if (!strcmp(name, "rotate_and_store"))
    rotate_and_store(*(Heads *)settings, at[0], at[1], at[2], at[3], at[4], at[5], at[6], at[7]);
  else if (!strcmp(name, "gate"))
    gate(*(Gate *)settings, at[0], at[1]);
  else if (!strcmp(name, "keep_enough"))
    keep_enough(*(Bisection *)settings, at[0], at[1], at[2]);
  else
    abort();
}

static void *map(const char *path) {
  const int file = open(path, O_RDWR);
  void *bytes = mmap(NULL, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  assert(bytes != MAP_FAILED);
  return bytes;
}

int main(int count, char **arguments) {
  name = arguments[1];
  const unsigned blocks = atoi(arguments[2]);
  blockDim.x = atoi(arguments[3]);
  settings = map(arguments[4]);
  for (int at = 5; at < count; at++) arrays[at - 5] = map(arguments[at]);

  kernel = run_kernel;
  for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) run_block();
}
