// The floating-point multiplication loop, shared by the matrix product and both halves of attention.
#pragma once

#include <type_traits>

#include "simd.h"

namespace tokenloom::KERNEL_PATH {

// Rows x Vectors sums held in registers. Each sum takes its terms one after another in order of
// depth, and touches no other, so its bits do not depend on the tile's shape. This is what makes
// the kernels exact.
template <class T, int Rows, int Vectors>
struct Tile {
  using P = Product<T>;
  Vec sums[Rows][Vectors];

  ALWAYS_INLINE void clear() {
    UNROLLED for (int r = 0; r < Rows; r++) UNROLLED
      for (int v = 0; v < Vectors; v++) sums[r][v] = Vec{};
  }

  ALWAYS_INLINE void resume(const float* from, int64_t stride) {
    UNROLLED for (int r = 0; r < Rows; r++) UNROLLED
      for (int v = 0; v < Vectors; v++) sums[r][v] = load(from + r * stride + v * kLanes);
  }

  ALWAYS_INLINE void save(float* to, int64_t stride) const {
    UNROLLED for (int r = 0; r < Rows; r++) UNROLLED
      for (int v = 0; v < Vectors; v++) store(to + r * stride + v * kLanes, sums[r][v]);
  }

  // One step of depth: `operands` holds a value for each row, and `stored(v)` gives vector v's address.
  template <class Address>
  ALWAYS_INLINE void step(const typename P::Operand* operands, int64_t stride, Address stored) {
    const T* from[Vectors];
    UNROLLED for (int v = 0; v < Vectors; v++)
      from[v] = stored(v);
    add(operands, stride, [&](int v, int pass) { return P::stored(from[v], pass); });
  }

  // The same, where `column(v, pass)` gives what to multiply.
  template <class Column>
  ALWAYS_INLINE void add(const typename P::Operand* operands, int64_t stride, Column column) {
    UNROLLED for (int pass = 0; pass < P::kPasses; pass++) {
      // Or GCC keeps the weights and each row's address for the second pass, and spills sums for them.
      if (P::kPasses > 1) asm volatile("" : "+r"(operands) : : "memory");
      Vec columns[Vectors];
      UNROLLED for (int v = 0; v < Vectors; v++)
        columns[v] = column(v, pass);
      UNROLLED for (int r = 0; r < Rows; r++) {
        Vec operand = P::operand(operands + r * stride, pass);
        UNROLLED for (int v = 0; v < Vectors; v++)
          sums[r][v] = P::add(operand, columns[v], sums[r][v]);
      }
    }
  }
};

// Where no weight is read twice, the prefetch runs this far ahead of the reads.
inline constexpr int64_t kStreamAheadBytes = 4 << 10;

// A tile's way through some steps of a matrix's panel.
struct Pass {
  int64_t rows, steps;
  const char* weights;
  bool half_empty;  // Whether the panel's second half is only padding.
  float* sums;      // [row][kTileColumns]
  bool resume;      // Whether they hold the earlier steps' sums.
  // What to prefetch meanwhile, and how many bytes of it in each step.
  const char* ahead;
  int64_t pace;
};

// Calls body(n) with n, from 1 to Max, as a compile-time constant.
template <int Max, class Body>
ALWAYS_INLINE void with_constant(int64_t n, Body body) {
  if constexpr (Max > 1)
    if (n < Max) return with_constant<Max - 1>(n, body);
  body(std::integral_constant<int, Max>{});
}

}  // namespace tokenloom::KERNEL_PATH
