// The instructions that the kernels use, from compute capability 8.0 on.
// The emulator defines the same functions in plain C.

#define KERNEL(...) extern "C" __global__ __launch_bounds__(__VA_ARGS__) void
#define INLINE static __device__ __forceinline__
#define UNROLL _Pragma("unroll")

#if IS_BF16
#define ELEMENT "bf16"
#else
#define ELEMENT "f16"
#endif

// The bits of one 16-bit number, and of two.
typedef unsigned short element;
typedef unsigned pair;

INLINE float to_float(element bits) {
#if IS_BF16
  return __uint_as_float((unsigned)bits << 16);
#else
  float number;
  asm("cvt.f32.f16 %0, %1;" : "=f"(number) : "h"(bits));
  return number;
#endif
}

INLINE pair to_pair(float first, float second) {
  pair bits;
  asm("cvt.rn." ELEMENT "x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(second), "f"(first));
  return bits;
}

// What the lane whose number differs from ours by the bits of `distance` passes in.
INLINE float swap_with(float number, unsigned distance) { return __shfl_xor_sync(~0u, number, distance); }

// Starts to copy eight elements into shared memory, or to write zeros there.
INLINE void start_copy(element *to, const element *from, bool is_wanted) {
  const unsigned address = __cvta_generic_to_shared(to);
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(from), "r"(is_wanted ? 16 : 0)
               : "memory");
}

// Waits for this thread's copies.
INLINE void finish_copies(void) { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Loads four matrices of 8 by 8. Lanes 0 to 7 name the rows of the first, and so on.
INLINE void load_matrices(pair matrices[4], const element *row) {
  const unsigned address = __cvta_generic_to_shared(row);
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3])
               : "r"(address)
               : "memory");
}

INLINE void load_transposed(pair matrices[4], const element *row) {
  const unsigned address = __cvta_generic_to_shared(row);
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3])
               : "r"(address)
               : "memory");
}

// On the tensor cores, adds `left` (16 by 16) times `right` (16 by 8) to `sums`. A lane's four sums are
// two neighbouring columns of row lane / 4, and the same columns eight rows down.
INLINE void multiply_add(float sums[4], const pair left[4], const pair right[2]) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32." ELEMENT "." ELEMENT ".f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right[0]), "r"(right[1]));
}
