// All of the kernels. They are compiled for each IS_BF16 and MAX_HEAD_DIM, and are written in C so
// that the emulator can run the same source.

#ifdef __CUDACC__
#include "warp.cuh"
#endif

#define LANES 32
#define BLOCK_TOKENS 16

// As in mod.rs.
typedef struct {
  unsigned heads, kv_heads, head_dim;
  // How far back a token sees, counting itself.
  unsigned window;
  float scale, rope_magnitude, norm_epsilon;
} Heads;

// As in plan.rs: where a new token stands in its sequence, and in the cache.
typedef struct {
  unsigned position, slot;
} Place;

INLINE element to_element(float number) { return (element)to_pair(number, 0); }

// Every lane gets the sum over its group of `lanes` neighbours.
INLINE float sum_over(unsigned lanes, float number) {
  UNROLL for (unsigned distance = 1; distance < lanes; distance *= 2) number += swap_with(number, distance);
  return number;
}

#include "attention.cuh"
#include "rows.cuh"
#include "sampling.cuh"
