// Attention over the paged cache, on the tensor cores, for prefill and decode alike.
//
// The query heads that share a key head are rows of one matrix, token after token, so the keys are
// read once for all of them. A block of threads takes a tile of those rows through a stretch of the
// context with an online softmax. A long context is cut into stretches, which `merge` puts together.

#define TILE_THREADS 128
#define WARP_ROWS 16
// Positions at a time. Keys and values together must fit in 48 KiB of shared memory.
#define STEP (MAX_HEAD_DIM > 128 ? 32 : 64)
// The padding puts the rows of a matrix in different banks.
#define STRIDE (MAX_HEAD_DIM + 8)
// How many blocks a multiprocessor should run at once, which limits the registers of each.
#define RESIDENT_BLOCKS (MAX_HEAD_DIM == 64 ? 4 : MAX_HEAD_DIM == 128 ? 3 : 2)
#define NOT_SPLIT 0xffffffffu
#define LOG2_E 1.44269504f
// Finite, so that a row which sees nothing in its stretch gives no NaN.
#define LOWEST_PEAK -1e30f

// As in plan.rs.
typedef struct {
  unsigned first_row, rows, first_block, from, to, first_partial;
} Tile;

typedef struct {
  unsigned row, first_partial, stride, parts;
} Merge;

// One stretch's result for one row and key head.
typedef struct {
  float output[MAX_HEAD_DIM];
  // The base 2 logarithm of the softmax's total.
  float log_total;
} Partial;

// The online softmax of a lane's two rows.
typedef struct {
  float peak[2], total[2];
  float sums[MAX_HEAD_DIM / 8][4];
} Softmax;

// Where a row begins in the queries, and in the output.
INLINE size_t offset_of(Heads shape, unsigned row, unsigned kv_head) {
  const unsigned group = shape.heads / shape.kv_heads;
  const unsigned head = kv_head * group + row % group;
  return ((size_t)(row / group) * shape.heads + head) * shape.head_dim;
}

// What lies past the stretch or past the head becomes zeros, since an unwritten slot could hold anything.
INLINE void start_step(Heads shape, element *shared, const element *cache, const unsigned *blocks,
                       unsigned from, unsigned to) {
  const unsigned row_threads = MAX_HEAD_DIM / 8;
  const unsigned dim = threadIdx.x % row_threads * 8;
  UNROLL for (unsigned first = 0; first < STEP; first += TILE_THREADS / row_threads) {
    const unsigned row = first + threadIdx.x / row_threads;
    const unsigned position = from + row;
    const bool is_wanted = position < to && dim < shape.head_dim;
    size_t offset = 0;
    if (is_wanted) {
      const size_t slot = blocks[position / BLOCK_TOKENS] * BLOCK_TOKENS + position % BLOCK_TOKENS;
      offset = slot * (shape.kv_heads * shape.head_dim) + dim;
    }
    start_copy(shared + row * STRIDE + dim, cache + offset, is_wanted);
  }
}

INLINE void score(float scores[STEP / 8][4], pair queries[MAX_HEAD_DIM / 16][4], const element *keys) {
  const unsigned lane = threadIdx.x % LANES;
  const element *own = keys + (lane / 16 * 8 + lane % 8) * STRIDE + lane / 8 % 2 * 8;
  UNROLL for (unsigned dim = 0; dim < MAX_HEAD_DIM; dim += 16) {
    UNROLL for (unsigned key = 0; key < STEP; key += 16) {
      pair matrices[4];
      load_matrices(matrices, own + key * STRIDE + dim);
      multiply_add(scores[key / 8], queries[dim / 16], matrices);
      multiply_add(scores[key / 8 + 1], queries[dim / 16], matrices + 2);
    }
  }
}

// Hides the positions that lie outside each row's own `first` and `end`.
INLINE void mask(float scores[STEP / 8][4], unsigned from, const unsigned first[2], const unsigned end[2]) {
  UNROLL for (unsigned key = 0; key < STEP; key += 8) {
    UNROLL for (unsigned at = 0; at < 4; at++) {
      const unsigned position = from + key + threadIdx.x % 4 * 2 + at % 2;
      if (position < first[at / 2] || position >= end[at / 2]) scores[key / 8][at] = -INFINITY;
    }
  }
}

// Turns the scores into weights, and shrinks what has been summed so far to suit the new peaks.
INLINE void weigh(Softmax *softmax, float scores[STEP / 8][4], float scale) {
  UNROLL for (unsigned half = 0; half < 2; half++) {
    float highest = -INFINITY;
    UNROLL for (unsigned column = 0; column < STEP / 8; column++)
      highest = fmaxf(highest, fmaxf(scores[column][2 * half], scores[column][2 * half + 1]));
    highest = fmaxf(highest, swap_with(highest, 1));
    highest = fmaxf(highest, swap_with(highest, 2));

    const float peak = fmaxf(softmax->peak[half], highest * scale);
    const float shrink = exp2f(softmax->peak[half] - peak);
    softmax->peak[half] = peak;
    softmax->total[half] *= shrink;
    UNROLL for (unsigned at = 2 * half; at < 2 * half + 2; at++) {
      UNROLL for (unsigned column = 0; column < MAX_HEAD_DIM / 8; column++) softmax->sums[column][at] *= shrink;
      UNROLL for (unsigned column = 0; column < STEP / 8; column++) {
        scores[column][at] = exp2f(scores[column][at] * scale - peak);
        softmax->total[half] += scores[column][at];
      }
    }
  }
}

INLINE void add_values(Softmax *softmax, float weights[STEP / 8][4], const element *values) {
  const unsigned lane = threadIdx.x % LANES;
  const element *own = values + lane % 16 * STRIDE + lane / 16 * 8;
  UNROLL for (unsigned key = 0; key < STEP; key += 16) {
    const float *near = weights[key / 8];
    const float *far = weights[key / 8 + 1];
    const pair left[4] = {to_pair(near[0], near[1]), to_pair(near[2], near[3]), to_pair(far[0], far[1]),
                          to_pair(far[2], far[3])};
    UNROLL for (unsigned dim = 0; dim < MAX_HEAD_DIM; dim += 16) {
      pair matrices[4];
      load_transposed(matrices, own + key * STRIDE + dim);
      multiply_add(softmax->sums[dim / 8], left, matrices);
      multiply_add(softmax->sums[dim / 8 + 1], left, matrices + 2);
    }
  }
}

INLINE void write_rows(Heads shape, Tile tile, unsigned kv_head, const unsigned rows[2], const Softmax *softmax,
                       element *output, Partial *partials) {
  UNROLL for (unsigned half = 0; half < 2; half++) {
    const float total = sum_over(4, softmax->total[half]);
    if (rows[half] >= tile.rows) continue;

    const float share = total > 0 ? 1 / total : 0;
    const bool is_split = tile.first_partial != NOT_SPLIT;
    element *whole = output + offset_of(shape, tile.first_row + rows[half], kv_head);
    Partial *partial = partials + (is_split ? (tile.first_partial + rows[half]) * shape.kv_heads + kv_head : 0);
    UNROLL for (unsigned column = 0; column < MAX_HEAD_DIM / 8; column++) {
      const unsigned dim = column * 8 + threadIdx.x % 4 * 2;
      const float first = softmax->sums[column][2 * half] * share;
      const float second = softmax->sums[column][2 * half + 1] * share;
      if (is_split) {
        partial->output[dim] = first;
        partial->output[dim + 1] = second;
      } else if (dim < shape.head_dim) {
        *(pair *)(whole + dim) = to_pair(first, second);
      }
    }
    if (is_split) partial->log_total = softmax->peak[half] + log2f(total);
  }
}

// A block for each tile and key head.
KERNEL(TILE_THREADS, RESIDENT_BLOCKS)
attend(Heads shape, const Tile *tiles, const Place *places, const unsigned *blocks, const element *queries,
       const element *keys, const element *values, element *output, Partial *partials) {
  __shared__ __attribute__((aligned(16))) element step_keys[STEP * STRIDE], step_values[STEP * STRIDE];
  const Tile tile = tiles[blockIdx.x / shape.kv_heads];
  const unsigned kv_head = blockIdx.x % shape.kv_heads;
  blocks += tile.first_block;
  keys += kv_head * shape.head_dim;
  values += kv_head * shape.head_dim;
  start_step(shape, step_keys, keys, blocks, tile.from, tile.to);

  // In decode most warps have no rows, and only help to copy.
  const unsigned warp_row = threadIdx.x / LANES * WARP_ROWS;
  const bool has_rows = warp_row < tile.rows;
  unsigned rows[2], first[2], end[2];
  pair own_queries[MAX_HEAD_DIM / 16][4];
  UNROLL for (unsigned half = 0; half < 2; half++) {
    rows[half] = warp_row + half * 8 + threadIdx.x % LANES / 4;
    // A lane past the tile's end repeats its last row, and writes nothing.
    const unsigned row = tile.first_row + min(rows[half], tile.rows - 1);
    const unsigned seen = places[row / (shape.heads / shape.kv_heads)].position + 1;
    first[half] = seen - min(seen, shape.window);
    end[half] = min(seen, tile.to);

    const element *query = queries + offset_of(shape, row, kv_head) + threadIdx.x % 4 * 2;
    UNROLL for (unsigned dim = 0; dim < MAX_HEAD_DIM; dim += 8)
      own_queries[dim / 16][dim / 8 % 2 * 2 + half] = dim < shape.head_dim ? *(const pair *)(query + dim) : 0;
  }

  // The values arrive while the keys are scored, and the next keys while the values are added.
  Softmax softmax = {{LOWEST_PEAK, LOWEST_PEAK}, {0}, {{0}}};
  for (unsigned from = tile.from; from < tile.to; from += STEP) {
    finish_copies();
    __syncthreads();
    start_step(shape, step_values, values, blocks, from, tile.to);
    float scores[STEP / 8][4] = {{0}};
    if (has_rows) score(scores, own_queries, step_keys);

    finish_copies();
    __syncthreads();
    if (from + STEP < tile.to) start_step(shape, step_keys, keys, blocks, from + STEP, tile.to);
    if (!has_rows) continue;

    if (from < first[1] || from + STEP > end[0]) mask(scores, from, first, end);
    weigh(&softmax, scores, shape.scale * LOG2_E);
    add_values(&softmax, scores, step_values);
  }

  if (has_rows) write_rows(shape, tile, kv_head, rows, &softmax, output, partials);
}

// A block for each split row and key head, and a thread for each dimension.
KERNEL(MAX_HEAD_DIM)
merge(Heads shape, const Merge *merges, const Partial *partials, element *output) {
  const Merge row = merges[blockIdx.x / shape.kv_heads];
  const unsigned kv_head = blockIdx.x % shape.kv_heads;
  const unsigned stride = row.stride * shape.kv_heads;
  partials += row.first_partial * shape.kv_heads + kv_head;

  float peak = LOWEST_PEAK;
  for (unsigned part = 0; part < row.parts; part++) peak = fmaxf(peak, partials[part * stride].log_total);

  float total = 0, sum = 0;
  for (unsigned part = 0; part < row.parts; part++) {
    const float weight = exp2f(partials[part * stride].log_total - peak);
    total += weight;
    sum += weight * partials[part * stride].output[threadIdx.x];
  }
  if (threadIdx.x < shape.head_dim) output[offset_of(shape, row.row, kv_head) + threadIdx.x] = to_element(sum / total);
}
