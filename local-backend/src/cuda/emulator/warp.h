// What source/warp.cuh defines, for BF16, as NVIDIA's PTX manual describes the instructions.

#define KERNEL(...) static void
#define INLINE static
#define UNROLL
#define __shared__ static

typedef unsigned short element;
typedef unsigned pair;

typedef union {
  float number;
  unsigned bits;
} Word;

static unsigned min(unsigned first, unsigned second) { return first < second ? first : second; }

static float to_float(element bits) { return (Word){.bits = (unsigned)bits << 16}.number; }

static unsigned rounded(float number) {
  const unsigned bits = (Word){number}.bits;
  return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

static pair to_pair(float first, float second) { return rounded(first) | rounded(second) << 16; }

// What a lane passes to an instruction of the whole warp.
typedef struct {
  float number;
  const element *row;
  pair left[4], right[2];
} Operands;

// Returns those of every lane. Two sets take turns, since a lane can be one instruction ahead.
static const Operands *exchange(Operands own) {
  static Operands sets[2][MOST_THREADS];
  Barrier *barrier = &warp_barriers[threadIdx.x / 32];
  Operands *set = sets[barrier->round % 2];
  set[threadIdx.x] = own;
  meet_at(barrier, 32);
  return set + threadIdx.x / 32 * 32;
}

static float swap_with(float number, unsigned distance) {
  return exchange((Operands){.number = number})[(threadIdx.x % 32) ^ distance].number;
}

static struct {
  unsigned count;
  element *to[32];
  const element *from[32];
} copies[MOST_THREADS];

// Until the copy is finished, its target holds NaNs.
static void start_copy(element *to, const element *from, bool is_wanted) {
  static const element zeros[8];
  const unsigned at = copies[threadIdx.x].count++;
  copies[threadIdx.x].to[at] = memset(to, 0xff, sizeof zeros);
  copies[threadIdx.x].from[at] = is_wanted ? from : zeros;
}

static void finish_copies(void) {
  for (unsigned at = 0; at < copies[threadIdx.x].count; at++)
    memcpy(copies[threadIdx.x].to[at], copies[threadIdx.x].from[at], 8 * sizeof(element));
  copies[threadIdx.x].count = 0;
}

static void load_matrices(pair matrices[4], const element *row) {
  const Operands *lanes = exchange((Operands){.row = row});
  const unsigned lane = threadIdx.x % 32;
  for (unsigned matrix = 0; matrix < 4; matrix++)
    memcpy(&matrices[matrix], lanes[8 * matrix + lane / 4].row + lane % 4 * 2, sizeof(pair));
}

static void load_transposed(pair matrices[4], const element *row) {
  const Operands *lanes = exchange((Operands){.row = row});
  const unsigned lane = threadIdx.x % 32;
  for (unsigned matrix = 0; matrix < 4; matrix++) {
    const Operands *rows = lanes + 8 * matrix + lane % 4 * 2;
    matrices[matrix] = rows[0].row[lane / 4] | (pair)rows[1].row[lane / 4] << 16;
  }
}

static void multiply_add(float sums[4], const pair left[4], const pair right[2]) {
  const Operands *lanes = exchange((Operands){.left = {left[0], left[1], left[2], left[3]}, .right = {right[0], right[1]}});
  for (unsigned at = 0; at < 4; at++) {
    const unsigned row = threadIdx.x % 32 / 4;
    const unsigned column = threadIdx.x % 4 * 2 + at % 2;
    for (unsigned inner = 0; inner < 16; inner++) {
      const pair of_left = lanes[4 * row + inner % 8 / 2].left[at / 2 + inner / 8 * 2];
      const pair of_right = lanes[4 * column + inner % 8 / 2].right[inner / 8];
      sums[at] += to_float(of_left >> inner % 2 * 16) * to_float(of_right >> inner % 2 * 16);
    }
  }
}
