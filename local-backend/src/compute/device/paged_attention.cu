// Attention over the paged cache, for decode and for chunks of a prompt alike.
//
// A block of threads takes one token's head, and walks its context a tile at a time with an online
// softmax, so nothing as large as the context is ever held. It is written in C, and ELEMENT is given
// when it is compiled, so that host_threads.c can run this same source.

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#define KERNEL extern "C" __global__
#endif

#define THREADS 128
#define BLOCK_TOKENS 16
#define MAX_HEAD_DIM 256

// `queries` are scaled already. `paging` is as paging.rs has it. A `window` of 0 is none.
KERNEL void paged_attention(const ELEMENT *queries, const ELEMENT *keys, const ELEMENT *values,
                            const unsigned *paging, ELEMENT *output, unsigned kv_heads, unsigned head_dim,
                            unsigned window) {
  __shared__ float query[MAX_HEAD_DIM], scores[THREADS], weights[THREADS];
  __shared__ size_t rows[THREADS];
  const unsigned token = blockIdx.x, head = blockIdx.y, thread = threadIdx.x;
  const unsigned kv_head = head / (gridDim.y / kv_heads);
  const unsigned end = paging[token] + 1, start = window > 0 && end > window ? end - window : 0;
  const unsigned *blocks = paging + paging[gridDim.x + token];
  const size_t own = ((size_t)token * gridDim.y + head) * head_dim;

  for (unsigned dim = thread; dim < head_dim; dim += THREADS) query[dim] = (float)queries[own + dim];
  float peak = -INFINITY, total = 0, sums[MAX_HEAD_DIM / THREADS] = {0};

  for (unsigned tile = start; tile < end; tile += THREADS) {
    const unsigned count = end - tile < THREADS ? end - tile : THREADS, position = tile + thread;
    __syncthreads();
    // A thread for each position.
    if (thread < count) {
      const size_t slot = (size_t)blocks[position / BLOCK_TOKENS] * BLOCK_TOKENS + position % BLOCK_TOKENS;
      const size_t row = (slot * kv_heads + kv_head) * head_dim;
      float score = 0;
      for (unsigned dim = 0; dim < head_dim; dim++) score += query[dim] * (float)keys[row + dim];
      scores[thread] = score;
      rows[thread] = row;
    }
    __syncthreads();
    const float earlier = peak;
    for (unsigned at = 0; at < count; at++) peak = fmaxf(peak, scores[at]);
    if (thread < count) weights[thread] = expf(scores[thread] - peak);
    __syncthreads();
    // A thread for each dimension, so that neighbours read neighbouring values.
    const float shrink = expf(earlier - peak);
    total *= shrink;
    for (unsigned at = 0; at < count; at++) total += weights[at];
    for (unsigned dim = thread; dim < head_dim; dim += THREADS) {
      float sum = sums[dim / THREADS] * shrink;
      for (unsigned at = 0; at < count; at++) sum += weights[at] * (float)values[rows[at] + dim];
      sums[dim / THREADS] = sum;
    }
  }
  for (unsigned dim = thread; dim < head_dim; dim += THREADS)
    output[own + dim] = (ELEMENT)(sums[dim / THREADS] / total);
}
