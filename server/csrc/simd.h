// The vector type that every kernel is written over. All that differs by instruction set is here and in simd_bytes.h.
//
// Every instruction set gives the same bits, because the arithmetic is defined once:
// - Values are fp32, rounded to the nearest. Those below 2^-126 count as zero.
// - A multiply-add is fused where `madd` says so, and nowhere else. The build turns contraction off.
// - A sum along a row is a `RowSum`, of 16 lanes whatever the vector's width.
// - A sum of products takes its terms in order of depth. With bfloat16 weights, see Product<BFloat16>.
// - Nothing but the square root comes from libm, whose results vary with the processor.
// Paths may differ on whether a term right at 2^-126 is dropped. Only a sum below 2^-100 could show that, and a norm's
// epsilon and the softmax both absorb such values.
#pragma once

#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <limits>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define ALWAYS_INLINE inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

namespace tokenloom::KERNEL_PATH {

// A register tile is kTileRows x kTileVectors sums, sized to leave room for one row of weights.
#if defined(__AVX512F__)
inline constexpr int kLanes = 16, kTileVectors = 4;
#elif defined(__AVX2__)
inline constexpr int kLanes = 8, kTileVectors = 2;
#elif defined(__aarch64__)
inline constexpr int kLanes = 4, kTileVectors = 4;
#else
inline constexpr int kLanes = 4, kTileVectors = 2;
#endif
inline constexpr int kTileRows = 6;
inline constexpr int kTileColumns = kLanes * kTileVectors;
inline constexpr int kCacheLine = 64;
inline constexpr float kInfinity = std::numeric_limits<float>::infinity();
inline constexpr float kLog2E = 1.4426950408889634f;

using Vec = float __attribute__((vector_size(kLanes * 4)));
using Ints = int32_t __attribute__((vector_size(kLanes * 4)));
using Bits = uint32_t __attribute__((vector_size(kLanes * 4)));
using Halves = uint16_t __attribute__((vector_size(kLanes * 2)));
using Bytes = uint8_t __attribute__((vector_size(kLanes)));

enum class BFloat16 : uint16_t {};
enum class Float16 : uint16_t {};
enum class Float8 : uint8_t {};  // E4M3

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

template <class T>
ALWAYS_INLINE T read(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
ALWAYS_INLINE void write(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

ALWAYS_INLINE Vec splat(float x) { return x - Vec{}; }
ALWAYS_INLINE Vec abs(Vec x) { return Vec(Bits(x) & 0x7fffffff); }

// Both return `x` where it is NaN, so that a clamp never hides one.
#if defined(__AVX2__) && !defined(__AVX512F__)  // With a constant bound, GCC would compare and blend.
ALWAYS_INLINE Vec max(Vec x, Vec bound) { return _mm256_max_ps(bound, x); }
ALWAYS_INLINE Vec min(Vec x, Vec bound) { return _mm256_min_ps(bound, x); }
#else
ALWAYS_INLINE Vec max(Vec x, Vec bound) { return x < bound ? bound : x; }
ALWAYS_INLINE Vec min(Vec x, Vec bound) { return x > bound ? bound : x; }
#endif

ALWAYS_INLINE Ints lane_numbers() {
  static constexpr int32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return read<Ints>(kNumbers);
}

ALWAYS_INLINE bool any(Ints mask) {
#if defined(__AVX512F__)
  return _mm512_movepi32_mask(__m512i(mask));
#elif defined(__AVX2__)
  return _mm256_movemask_ps(__m256(mask));
#elif defined(__x86_64__)
  return _mm_movemask_ps(__m128(mask));
#else
  return mask[0] | mask[1] | mask[2] | mask[3];
#endif
}

__attribute__((noinline, cold)) inline Vec fused_by_lane(Vec a, Vec b, Vec sum) {
  for (int lane = 0; lane < kLanes; lane++) sum[lane] = __builtin_fmaf(a[lane], b[lane], sum[lane]);
  return sum;
}

ALWAYS_INLINE Vec madd(Vec a, Vec b, Vec sum) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, sum);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, sum);
#elif defined(__x86_64__)
  // With no instruction for it. The product is exact in double, and rounding the sum twice can err only at a tie.
  using Doubles = double __attribute__((vector_size(kLanes * 8)));
  using Longs = uint64_t __attribute__((vector_size(kLanes * 8)));
  const Doubles wide =
      __builtin_convertvector(a, Doubles) * __builtin_convertvector(b, Doubles) + __builtin_convertvector(sum, Doubles);
  if (!any(__builtin_convertvector(Longs(wide), Bits) << 3 == 0x80000000)) [[likely]]
    return __builtin_convertvector(wide, Vec);
  return fused_by_lane(a, b, sum);
#else
  UNROLLED for (int lane = 0; lane < kLanes; lane++)
    sum[lane] = __builtin_fmaf(a[lane], b[lane], sum[lane]);
  return sum;
#endif
}

// Each lane gets the value of the lane whose number differs from its own in the bit `step`.
ALWAYS_INLINE Vec partners(Vec x, int step) {
#if defined(__clang__)
  Vec swapped{};
  UNROLLED for (int lane = 0; lane < kLanes; lane++)
    swapped[lane] = x[lane ^ step];
  return swapped;
#else
  return __builtin_shuffle(x, lane_numbers() ^ step);  // GCC would move the lanes one by one.
#endif
}

// Folds the lanes as a fixed tree.
template <class Combine>
ALWAYS_INLINE float fold(Vec x, Combine combine) {
  UNROLLED for (int step = kLanes / 2; step > 0; step /= 2)
    x = combine(x, partners(x, step));
  return x[0];
}

// Its order follows the vector's width, so use it only for sums that have no rounding.
ALWAYS_INLINE float sum_lanes(Vec x) {
  return fold(x, [](Vec a, Vec b) { return a + b; });
}

ALWAYS_INLINE float max_lanes(Vec x) {
  return fold(x, [](Vec a, Vec b) { return max(a, b); });
}

// A row's value at i is added to lane i % 16, and the lanes are then added as a fixed tree.
struct RowSum {
  static constexpr int kWidth = 16, kParts = kWidth / kLanes;
  Vec parts[kParts] = {};

  ALWAYS_INLINE float total() const {
    RowSum sum = *this;
    UNROLLED for (int half = kParts / 2; half > 0; half /= 2) UNROLLED
      for (int part = 0; part < half; part++) sum.parts[part] += sum.parts[part + half];
    return sum_lanes(sum.parts[0]);
  }

  // Calls add(sum, at) for each vector of a row of this length.
  template <class Add>
  ALWAYS_INLINE void over(int64_t length, Add add) {
    for (int64_t at = 0; at < length; at += kWidth) UNROLLED
      for (int part = 0; part < kParts; part++)
        if (part == 0 || at + part * kLanes < length) add(parts[part], at + part * kLanes);
  }
};

// 2^x to about one unit in the last place, for x below 128; exactly 0 from -127 down. It takes the vectors in step,
// since one alone is a chain too long for the processor to overlap with the next.
template <int Count>
ALWAYS_INLINE void exp2_each(Vec (&x)[Count]) {
  // Adding 1.5 * 2^23 rounds x to a whole number, left in the low bits with the exponent's bias.
  constexpr float kRounder = 12582912.0f + 127;
  Vec powers[Count], series[Count];
  UNROLLED for (int v = 0; v < Count; v++) {
    x[v] = max(x[v], splat(-127));
    const Vec rounded = x[v] + kRounder;
    x[v] -= rounded - kRounder;
    powers[v] = Vec(Bits(rounded) << 23);
    series[v] = splat(1.5403530e-4f);  // The Taylor series, ln(2)^n / n! from n = 6 down.
  }
  UNROLLED for (float term : {1.3333558e-3f, 9.6181291e-3f, 5.5504109e-2f, 0.24022651f, 0.69314718f, 1.0f}) UNROLLED
    for (int v = 0; v < Count; v++) series[v] = madd(series[v], x[v], splat(term));
  UNROLLED for (int v = 0; v < Count; v++)
    x[v] = series[v] * powers[v];
}

// It is infinite from 128 up.
ALWAYS_INLINE Vec exp2(Vec x) {
  Vec one[] = {min(x, splat(128))};
  exp2_each(one);
  return one[0];
}

// cap * tanh(x / cap)
ALWAYS_INLINE Vec soft_cap(Vec x, float cap) { return cap - 2 * cap / (exp2(x * (2 * kLog2E / cap)) + 1); }

ALWAYS_INLINE Vec load(const float* from) { return read<Vec>(from); }
ALWAYS_INLINE void store(float* to, Vec x) { write(to, x); }

ALWAYS_INLINE Bits load_halves(const void* from) {
#if defined(__AVX512F__)
  return Bits(_mm512_cvtepu16_epi32(read<__m256i>(from)));
#elif defined(__AVX2__)
  return Bits(_mm256_cvtepu16_epi32(read<__m128i>(from)));
#else
  return __builtin_convertvector(read<Halves>(from), Bits);
#endif
}

ALWAYS_INLINE Vec load(const BFloat16* from) { return Vec(load_halves(from) << 16); }

ALWAYS_INLINE Vec round_to_bfloat16(Vec x) {
  const Bits nearest_even = (Bits(x) + 0x7fff + (Bits(x) >> 16 & 1)) & 0xffff0000;
  return Vec(x == x ? nearest_even : 0x7fc00000);
}

ALWAYS_INLINE void store(BFloat16* to, Vec x) {
#if defined(__AVX512BF16__)
  write(to, _mm512_cvtneps_pbh(x));
#else
  write(to, __builtin_convertvector(Bits(round_to_bfloat16(x)) >> 16, Halves));
#endif
}

ALWAYS_INLINE Vec load(const Float16* from) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps(read<__m256i>(from));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(read<__m128i>(from));
#else
  const Bits half = load_halves(from), magnitude = half & 0x7fff;
  const Bits normal = (magnitude << 13) + ((127 - 15) << 23);  // The exponent's bias moves from 15 to 127.
  const Bits subnormal = Bits(__builtin_convertvector(Ints(magnitude), Vec) * 0x1p-24f);
  const Bits widened = magnitude >= 0x7c00 ? normal | 0x7f800000 : magnitude >= 0x400 ? normal : subnormal;
  return Vec(widened | (half & 0x8000) << 16);
#endif
}

ALWAYS_INLINE void store(Float16* to, Vec x) {
#if defined(__AVX512F__)
  write(to, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
  write(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#else
  Vec magnitude = min(abs(x), splat(0x1p16f));
  // Adding and removing 2^13 times the value's power of two rounds it to float16's 11 bits.
  Vec rounder = max(Vec(Bits(magnitude) & 0x7f800000), splat(0x1p-14f)) * 0x1p13f;
  const Vec rounded = magnitude + rounder - rounder;
  const Bits subnormal = Bits(__builtin_convertvector(min(rounded, splat(1)) * 0x1p24f, Ints));
  const Bits half = rounded < 0x1p-14f ? subnormal : (Bits(rounded) - ((127 - 15) << 23)) >> 13;
  write(to, __builtin_convertvector(x == x ? half | (Bits(x) >> 16 & 0x8000) : 0x7e00, Halves));
#endif
}

// Its bits move to where float16 has them, which divides it by this.
inline constexpr float kFloat8Shrinkage = 256;
ALWAYS_INLINE Vec load(const Float8* from) {
#if defined(__AVX512F__)
  const Halves wide = Halves(_mm256_cvtepi8_epi16(read<__m128i>(from)));
#elif defined(__AVX2__)
  const Halves wide = Halves(_mm_cvtepi8_epi16(_mm_cvtsi64_si128(read<int64_t>(from))));
#else
  using Signed = int8_t __attribute__((vector_size(kLanes)));
  const Halves wide = __builtin_convertvector(read<Signed>(from), Halves);
#endif
  const Halves moved = wide << 7 & 0xbf80;
  return load(reinterpret_cast<const Float16*>(&moved));
}

// A loop's tail goes through these two, so it computes exactly what the body does.
template <class T>
ALWAYS_INLINE Vec load(const T* from, int64_t available) {
  if (available >= kLanes) return load(from);
  T padded[kLanes] = {};
  std::memcpy(padded, from, available * sizeof(T));
  return load(padded);
}

template <class T>
ALWAYS_INLINE void store(T* to, Vec x, int64_t available) {
  if (available >= kLanes) return store(to, x);
  T padded[kLanes];
  store(padded, x);
  std::memcpy(to, padded, available * sizeof(T));
}

// For where a tile leaves no register for the mask.
template <uint32_t Mask>
ALWAYS_INLINE Bits mask_from_memory(Bits x) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  static constexpr Bits kMask = Bits{} + Mask;
  asm("vpand %2, %1, %0" : "=x"(x) : "x"(x), "m"(kMask));
  return x;
#else
  return x & Mask;
#endif
}

// How values stored as T are multiplied. Each lane consumes kPack values in a step, in kPasses instructions. Buffers
// hold the activations as Input, and the loop reads them as Operand.
template <class T>
struct Product {
  using Input = float;
  using Operand = float;
  static constexpr int kPack = 1, kPasses = 1;
  static ALWAYS_INLINE void keep(float* to, Vec x) { store(to, x); }
  static ALWAYS_INLINE Vec stored(const T* from, int) { return load(from); }
  static ALWAYS_INLINE Vec operand(const float* from, int) { return splat(*from); }
  static ALWAYS_INLINE Vec add(Vec a, Vec b, Vec sum) { return madd(a, b, sum); }
};

// The activations are rounded to bfloat16 too, so each product is exact. Of each pair of terms, the second is added
// first. That is how Intel defines vdpbf16ps, and any other processor can do the same with two multiply-adds.
struct PlainBFloat16Product {
  using Input = BFloat16;
  using Operand = float;
  static constexpr int kPack = 2, kPasses = 2;
  static ALWAYS_INLINE void keep(float* to, Vec x) { store(to, round_to_bfloat16(x)); }
  static ALWAYS_INLINE Vec stored(const BFloat16* from, int pass) { return of_pairs(read<Bits>(from), pass); }
  static ALWAYS_INLINE Vec of_pairs(Bits pairs, int pass) {
    return Vec(pass == 1 ? pairs << 16 : mask_from_memory<0xffff0000>(pairs));
  }
  static ALWAYS_INLINE Vec operand(const float* from, int pass) { return splat(from[1 - pass]); }
  static ALWAYS_INLINE Vec add(Vec a, Vec b, Vec sum) {
#if defined(__x86_64__) && !defined(__AVX2__)
    return a * b + sum;  // There is nothing to fuse, since the product is exact.
#elif defined(__AVX2__)
    asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));  // Or GCC moves sums between registers.
    return sum;
#else
    return madd(a, b, sum);
#endif
  }
};

#if defined(__AVX512BF16__)
template <>
struct Product<BFloat16> {
  using Input = BFloat16;
  using Operand = BFloat16;
  static constexpr int kPack = 2, kPasses = 1;
  static ALWAYS_INLINE void keep(BFloat16* to, Vec x) { store(to, x); }
  static ALWAYS_INLINE Vec stored(const BFloat16* from, int) { return read<Vec>(from); }
  static ALWAYS_INLINE Vec of_pairs(Bits pairs, int) { return Vec(pairs); }
  static ALWAYS_INLINE Vec operand(const BFloat16* from, int) { return Vec(_mm512_set1_epi32(read<int32_t>(from))); }
  static ALWAYS_INLINE Vec add(Vec a, Vec b, Vec sum) { return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b)); }
};
#else
template <>
struct Product<BFloat16> : PlainBFloat16Product {};
#endif

// While one lives, this thread takes values below 2^-126 as zero, as vdpbf16ps always does.
class FlushToZero {
 public:
#if defined(__x86_64__)
  FlushToZero() : saved_(_mm_getcsr()) { _mm_setcsr(saved_ | 0x8040); }
  ~FlushToZero() { _mm_setcsr(saved_); }
#elif defined(__aarch64__)
  FlushToZero() {
    asm volatile("mrs %0, fpcr" : "=r"(saved_));
    asm volatile("msr fpcr, %0" : : "r"(saved_ | 1 << 24) : "memory");
  }
  ~FlushToZero() { asm volatile("msr fpcr, %0" : : "r"(saved_) : "memory"); }
#endif

 private:
  uint64_t saved_ = 0;
};

// To the nearest, for values below 2^22. Adding 1.5 * 2^23 leaves no bits for a fraction.
ALWAYS_INLINE Vec round(Vec x) { return x + 12582912.0f - 12582912.0f; }

// Keeps the compiler from moving loads, stores and prefetches across it.
ALWAYS_INLINE void keep_order() { asm volatile("" ::: "memory"); }

ALWAYS_INLINE void prefetch_to_l2(const void* address) { __builtin_prefetch(address, 0, 2); }

}  // namespace tokenloom::KERNEL_PATH
