// The same vectors, taken as bytes and as 16-bit integers. Their sums are exact, so their order does not matter.
#pragma once

#include "simd.h"

namespace tokenloom::KERNEL_PATH {

using Shorts = int16_t __attribute__((vector_size(kLanes * 4)));
using AllBytes = uint8_t __attribute__((vector_size(kLanes * 4)));

ALWAYS_INLINE Ints load_bytes(const uint8_t* from) {
#if defined(__AVX512F__)
  return Ints(_mm512_cvtepu8_epi32(read<__m128i>(from)));
#elif defined(__AVX2__)
  return Ints(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(read<int64_t>(from))));
#else
  return __builtin_convertvector(read<Bytes>(from), Ints);
#endif
}

// Each lane's low byte.
ALWAYS_INLINE void store_bytes(void* to, Ints x) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  const __m256i fours = _mm256_shuffle_epi8(__m256i(x), _mm256_set1_epi32(0x0c080400));
  _mm_storeu_si64(to, _mm_unpacklo_epi32(_mm256_castsi256_si128(fours), _mm256_extracti128_si256(fours, 1)));
#else
  write(to, __builtin_convertvector(x, Bytes));
#endif
}

// For whole numbers that int8 holds.
ALWAYS_INLINE void store(int8_t* to, Vec x) { store_bytes(to, __builtin_convertvector(x, Ints)); }

// For lanes that 16 bits hold.
ALWAYS_INLINE void store_shorts(int16_t* to, Ints x) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  write(to, _mm_packs_epi32(_mm256_castsi256_si128(__m256i(x)), _mm256_extracti128_si256(__m256i(x), 1)));
#else
  write(to, __builtin_convertvector(x, Halves));
#endif
}

// Joins bytes into 16-bit values. Of every 16 bytes, the first eight go to the first vector and the rest to the second.
ALWAYS_INLINE void interleave(Bits low, Bits high, Bits* to) {
#if defined(__AVX512F__)
  to[0] = Bits(_mm512_unpacklo_epi8(__m512i(low), __m512i(high)));
  to[1] = Bits(_mm512_unpackhi_epi8(__m512i(low), __m512i(high)));
#elif defined(__AVX2__)
  to[0] = Bits(_mm256_unpacklo_epi8(__m256i(low), __m256i(high)));
  to[1] = Bits(_mm256_unpackhi_epi8(__m256i(low), __m256i(high)));
#elif defined(__aarch64__)
  to[0] = Bits(vzip1q_u8(uint8x16_t(low), uint8x16_t(high)));
  to[1] = Bits(vzip2q_u8(uint8x16_t(low), uint8x16_t(high)));
#else
  for (int at = 0; at < 16; at++)
    write<uint16_t>(reinterpret_cast<char*>(to) + 2 * at, AllBytes(low)[at] | AllBytes(high)[at] << 8);
#endif
}

// The low bytes of what `interleave` gave.
ALWAYS_INLINE Bits low_bytes(Bits first, Bits second) {
#if defined(__AVX512F__)
  return Bits(_mm512_packus_epi16(__m512i(first & 0x00ff00ff), __m512i(second & 0x00ff00ff)));
#elif defined(__AVX2__)
  return Bits(_mm256_packus_epi16(__m256i(first & 0x00ff00ff), __m256i(second & 0x00ff00ff)));
#else
  AllBytes bytes{};
  UNROLLED for (int at = 0; at < 16; at++)
    bytes[at] = AllBytes(at < 8 ? first : second)[at % 8 * 2];
  return Bits(bytes);
#endif
}

#if defined(__AVX2__) || defined(__aarch64__)
inline constexpr bool kQuickLookUp = true;
#else
inline constexpr bool kQuickLookUp = false;
#endif

// Replaces each byte, which is below 16, by that entry of a table.
ALWAYS_INLINE Bits look_up(const uint8_t* table, Bits codes) {
#if defined(__AVX512F__)
  return Bits(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(read<__m128i>(table)), __m512i(codes)));
#elif defined(__AVX2__)
  return Bits(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(read<__m128i>(table)), __m256i(codes)));
#elif defined(__aarch64__)
  return Bits(vqtbl1q_u8(vld1q_u8(table), uint8x16_t(codes)));
#else
  auto* bytes = reinterpret_cast<uint8_t*>(&codes);
  for (int at = 0; at < kLanes * 4; at++) bytes[at] = table[bytes[at]];
  return codes;
#endif
}

// Has a sum computed here. GCC would reorder a loop's integer additions, and keep their terms in memory.
ALWAYS_INLINE Ints pinned(Ints sum) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  asm volatile("" : "+x"(sum));
#endif
  return sum;
}

// In each lane, the sum of the products of its two signed 16-bit values with two others.
ALWAYS_INLINE Ints short_products(Ints a, Ints b) {
#if defined(__AVX512F__)
  return Ints(_mm512_madd_epi16(__m512i(a), __m512i(b)));
#elif defined(__AVX2__)
  return Ints(_mm256_madd_epi16(__m256i(a), __m256i(b)));
#elif defined(__x86_64__)
  return Ints(_mm_madd_epi16(__m128i(a), __m128i(b)));
#else
  return (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16);
#endif
}

ALWAYS_INLINE Ints add_short_products(Ints a, Ints b, Ints sum) {
#if defined(__AVX512VNNI__)
  asm volatile("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));  // As for ByteProduct.
#else
  sum = pinned(sum + short_products(a, b));
#endif
  return sum;
}

// An int8 KV cache meets operands of 16 bits. A tile's sums then hold the bits of integers.
template <>
struct Product<int8_t> {
  using Operand = int16_t;
  static constexpr int kPack = 2, kPasses = 1;
  static ALWAYS_INLINE Vec stored(const int8_t* from, int) {
#if defined(__AVX512F__)
    return Vec(_mm512_cvtepi8_epi16(read<__m256i>(from)));
#elif defined(__AVX2__)
    return Vec(_mm256_cvtepi8_epi16(read<__m128i>(from)));
#else
    using Signed = int8_t __attribute__((vector_size(kLanes * 2)));
    return Vec(__builtin_convertvector(read<Signed>(from), Shorts));
#endif
  }
  static ALWAYS_INLINE Vec operand(const int16_t* from, int) { return Vec(Ints{} + read<int32_t>(from)); }
  static ALWAYS_INLINE Vec add(Vec a, Vec b, Vec sum) { return Vec(add_short_products(Ints(a), Ints(b), Ints(sum))); }
};

// Adds to each lane's sum the products of its four unsigned levels with four signed bytes, which are paired as
// integer_product.h says.
struct ByteProduct {
#if defined(__AVX512VNNI__)
  static constexpr int safe_steps(int) { return 8; }
  static ALWAYS_INLINE Ints add(Bits levels, Ints bytes, Ints sum) {
    // With the intrinsic, GCC 12 copies each sum to another register and back.
    asm volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(levels), "v"(bytes));
    return sum;
  }
  static ALWAYS_INLINE Ints total(Ints sum) { return sum; }
#else
  // A lane's sum is kept as two 16-bit halves, which can take only so many steps with levels of so many bits.
  static constexpr int safe_steps(int bits) { return 256 >> bits; }
  static ALWAYS_INLINE Ints add(Bits levels, Ints bytes, Ints sum) {
#if defined(__AVX2__)
    return pinned(Ints(Shorts(sum) + Shorts(_mm256_maddubs_epi16(__m256i(levels), __m256i(bytes)))));
#else
    const Shorts a = Shorts(levels), b = Shorts(bytes);
    return Ints(Shorts(sum) + (a & 0xff) * (b << 8 >> 8) + (a >> 8 & 0xff) * (b >> 8));
#endif
  }
  static ALWAYS_INLINE Ints total(Ints sum) { return short_products(sum, Ints{} + 0x10001); }
#endif
};

}  // namespace tokenloom::KERNEL_PATH
