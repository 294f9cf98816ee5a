// Top-k and top-p in one launch. sample/device.rs explains the bisection.

#define ROW_THREADS (LANES * LANES)

// As in mod.rs.
typedef struct {
  unsigned vocabulary, counts_tokens, halvings;
  float deepest;
} Bisection;

INLINE float sum_over_block(float number) {
  __shared__ float of_warps[LANES];
  const float of_warp = sum_over(LANES, number);
  __syncthreads();
  if (threadIdx.x % LANES == 0) of_warps[threadIdx.x / LANES] = of_warp;
  __syncthreads();
  return sum_over(LANES, of_warps[threadIdx.x % LANES]);
}

// A block for each row of weights.
KERNEL(ROW_THREADS)
keep_enough(Bisection search, const float *weights, const float *wanted, float *kept) {
  weights += (size_t)blockIdx.x * search.vocabulary;
  kept += (size_t)blockIdx.x * search.vocabulary;

  float log_floor = -search.deepest, step = search.deepest;
  for (unsigned halving = 0; halving < search.halvings; halving++) {
    step /= 2;
    const float higher = expf(log_floor + step);
    float worth = 0;
    for (unsigned token = threadIdx.x; token < search.vocabulary; token += ROW_THREADS) {
      const float weight = weights[token];
      worth += weight < higher ? 0 : search.counts_tokens ? 1 : weight;
    }
    if (sum_over_block(worth) >= wanted[blockIdx.x]) log_floor += step;
  }

  const float lowest = expf(log_floor);
  for (unsigned token = threadIdx.x; token < search.vocabulary; token += ROW_THREADS)
    kept[token] = weights[token] < lowest ? 0 : weights[token];
}
