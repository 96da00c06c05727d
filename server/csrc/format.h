// How a quantized matrix is stored: the `Format` of tokenloom_model.checkpoints.codes, packed into panels.
//
// A step of a panel holds any outer scales, and then blocks. A block is kGroup inputs, or for float8 a span. It holds
// each of its spans' scales and offsets, as [column], and then its codes.
#pragma once

#include <algorithm>
#include <array>

#include "simd_bytes.h"

namespace tokenloom::KERNEL_PATH {

inline constexpr int kGroup = 32;  // Activations are rounded in groups of this many inputs.
inline constexpr int kNest = 256;  // An outer scale covers this many.

enum class Number { none, float16, bfloat16, float32, int8, uint8, e4m3, e8m0 };

constexpr int size_of(Number type) {
  if (type == Number::float16 || type == Number::bfloat16) return 2;
  return type == Number::float32 ? 4 : type != Number::none;
}

// One for each of a panel's columns.
ALWAYS_INLINE void load_numbers(Number type, const char* from, Vec (&to)[kTileVectors]) {
  auto each = [&]<class T>(T, auto convert) __attribute__((always_inline)) {
    UNROLLED for (int v = 0; v < kTileVectors; v++)
      to[v] = convert(reinterpret_cast<const T*>(from) + v * kLanes);
  };
  auto plain = [](const auto* at) { return load(at); };
  if (type == Number::int8)
    each(uint8_t{}, [](auto* at) { return __builtin_convertvector(load_bytes(at) << 24 >> 24, Vec); });
  else if (type == Number::float16)
    each(Float16{}, plain);
  else if (type == Number::e8m0)
    each(uint8_t{}, [](auto* at) { return Vec(load_bytes(at) << 23); });
  else if (type == Number::e4m3)
    each(Float8{}, [](auto* at) { return load(at) * kFloat8Shrinkage; });
  else if (type == Number::bfloat16)
    each(BFloat16{}, plain);
  else
    each(float{}, plain);
}

// A code's low bits, and then the rest, are each a plane of [step / (8 / bits)][column][4]. A lane takes four inputs in
// a step, and a byte holds them for several steps, from its lowest bits up.
constexpr int low_bits(int bits) { return bits == 8 ? 8 : bits >= 4 ? 4 : 2; }

struct Format {
  int bits = 0;  // 0 is not quantized.
  int span = kGroup;
  Number scales = Number::none, offsets = Number::none;
  bool minimums = false;  // Whether the offsets are those, or else zero points.
  bool nested = false, float8 = false;
  float zero = 0, zero_step = 1;
  std::array<uint8_t, 16> table{};
  int table_bits = 0;  // That hold its highest level. 0: there is no table.

  int64_t block_inputs() const { return std::max(span, kGroup); }
  int64_t step_inputs() const { return nested ? kNest : block_inputs(); }
  int64_t outer_bytes() const { return nested ? 2 * sizeof(Float16) * kTileColumns : 0; }
  int64_t span_bytes() const { return (size_of(scales) + size_of(offsets)) * kTileColumns; }
  int64_t header_bytes() const { return block_inputs() / span * span_bytes(); }
  int64_t block_bytes() const { return header_bytes() + block_inputs() * bits / 8 * kTileColumns; }
  int64_t step_bytes() const { return outer_bytes() + step_inputs() / block_inputs() * block_bytes(); }
};

// For one span, so that a weight is scale * level - offset.
ALWAYS_INLINE void load_factors(const Format& format, const char* outer, const char* header,
                                Vec (&scales)[kTileVectors], Vec (&offsets)[kTileVectors]) {
  const auto* factors = reinterpret_cast<const Float16*>(outer);
  load_numbers(format.scales, header, scales);
  header += size_of(format.scales) * kTileColumns;
  if (format.nested) UNROLLED
    for (int v = 0; v < kTileVectors; v++) scales[v] *= load(factors + v * kLanes);
  if (format.offsets == Number::none) {
    UNROLLED for (int v = 0; v < kTileVectors; v++)
      offsets[v] = scales[v] * format.zero;
  } else if (format.offsets == Number::float16) {
    load_numbers(Number::float16, header, offsets);
  } else {
    UNROLLED for (int v = 0; v < kTileVectors; v++) {
      const Ints bytes = load_bytes(reinterpret_cast<const uint8_t*>(header) + v * kLanes);
      offsets[v] = __builtin_convertvector(bytes, Vec) *
                   (format.minimums ? load(factors + kTileColumns + v * kLanes) : scales[v] * format.zero_step);
    }
  }
}

}  // namespace tokenloom::KERNEL_PATH
