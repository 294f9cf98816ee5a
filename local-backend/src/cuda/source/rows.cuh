// Steps on each token's row that would take candle several launches each.

#define GATE_THREADS 256

// Takes queries, keys and values side by side. It norms and rotates the queries and the keys, and puts
// the keys and the values in the cache. A block, of one warp, for each token and head.
KERNEL(LANES)
rotate_and_store(Heads shape, const Place *places, const float *frequencies, const element *projected,
                 element *queries, element *keys, element *values, const element *query_norm,
                 const element *key_norm) {
  const unsigned all_heads = shape.heads + 2 * shape.kv_heads;
  const unsigned token = blockIdx.x / all_heads;
  const unsigned head = blockIdx.x % all_heads;
  const Place place = places[token];
  const element *input = projected + (size_t)blockIdx.x * shape.head_dim;

  const bool is_query = head < shape.heads;
  const size_t row = is_query ? (size_t)token * shape.heads + head
                              : (size_t)place.slot * shape.kv_heads + (head - shape.heads) % shape.kv_heads;
  if (head >= shape.heads + shape.kv_heads) {
    for (unsigned dim = threadIdx.x; dim < shape.head_dim; dim += LANES) values[row * shape.head_dim + dim] = input[dim];
    return;
  }

  const element *norm = is_query ? query_norm : key_norm;
  float length = shape.rope_magnitude;
  if (norm) {
    float squares = 0;
    for (unsigned dim = threadIdx.x; dim < shape.head_dim; dim += LANES)
      squares += to_float(input[dim]) * to_float(input[dim]);
    length /= sqrtf(sum_over(LANES, squares) / shape.head_dim + shape.norm_epsilon);
  }

  element *output = (is_query ? queries : keys) + row * shape.head_dim;
  const unsigned pairs = shape.head_dim / 2;
  for (unsigned dim = threadIdx.x; dim < pairs; dim += LANES) {
    const float first = to_float(input[dim]) * (norm ? to_float(norm[dim]) : 1);
    const float second = to_float(input[dim + pairs]) * (norm ? to_float(norm[dim + pairs]) : 1);
    float sine, cosine;
    sincosf(place.position * frequencies[dim], &sine, &cosine);
    output[dim] = to_element((first * cosine - second * sine) * length);
    output[dim + pairs] = to_element((second * cosine + first * sine) * length);
  }
}

// As in mod.rs. The sizes count eights.
typedef struct {
  unsigned row_size, total_size, is_gelu;
} Gate;

// A thread reads this much at once.
typedef struct __attribute__((aligned(16))) {
  element numbers[8];
} Eight;

// The activation of each row's first half, times its second half.
KERNEL(GATE_THREADS)
gate(Gate shape, const Eight *input, Eight *output) {
  const unsigned at = blockIdx.x * GATE_THREADS + threadIdx.x;
  if (at >= shape.total_size) return;

  input += at + (size_t)(at / shape.row_size) * shape.row_size;
  const Eight gates = input[0], ups = input[shape.row_size];
  Eight products;
  UNROLL for (unsigned index = 0; index < 8; index++) {
    const float number = to_float(gates.numbers[index]);
    // GELU with the tanh is also the number times a sigmoid.
    const float logit = shape.is_gelu ? 1.59576912f * (number + 0.044715f * number * number * number) : number;
    products.numbers[index] = to_element(number / (1 + expf(-logit)) * to_float(ups.numbers[index]));
  }
  output[at] = products;
}
