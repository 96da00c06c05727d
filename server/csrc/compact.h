// bfloat16 weights in 12 bits, with no loss.
//
// A value's high byte holds its sign and most of its exponent, and a trained matrix has few different ones. So each is
// stored as a 4-bit index among the matrix's 16 commonest, beside the low byte. The others are listed as exceptions.
//
// A unit is four vectors of a plain panel, in three: the first two's low bytes, the last two's, and then the indices,
// with the first two's in the low half of each byte.
#pragma once

#include <array>
#include <optional>
#include <span>
#include <vector>

#include "pool.h"
#include "simd_bytes.h"
#include "tile.h"
#include "view.h"

namespace tokenloom::KERNEL_PATH {

inline constexpr int kUnitValues = 4 * 2 * kLanes, kUnitBytes = 3 * sizeof(Bits);
inline constexpr int kUnitInputs = kUnitValues / kTileColumns;

// A value's place in its plain panel, and below that its high byte.
using Exception = uint32_t;
inline constexpr Exception kNoMoreExceptions = ~0u;
constexpr int64_t unit_of(Exception exception) { return (exception >> 8) / kUnitValues; }

// Some units of a panel, from `unit` on.
struct CompactReader {
  const char* data;
  const uint8_t* high_bytes;
  const Exception* next;  // The first in those units or after them.
  int64_t unit;

  void read_column(int64_t units, int64_t column, BFloat16* to) const;
};

struct Compact {
  std::array<uint8_t, 16> high_bytes;
  std::vector<Exception> exceptions{};  // Each panel's in order, and then kNoMoreExceptions.
  std::vector<size_t> starts{};         // Of each panel's.

  // Nothing if the weight is better left plain.
  static std::optional<Compact> choose(Pool& pool, View weight);

  // `values` are `units` of a plain panel, from the unit `first` on.
  void encode(const BFloat16* values, int64_t first, int64_t units, char* to, std::vector<Exception>& found) const;

  CompactReader reader(const char* panel_data, int64_t panel, int64_t unit) const;
};

// A narrow panel gives a row or two too few sums to keep the multipliers busy, so those take two panels at once.
constexpr int panels_at_once(int64_t rows) { return rows <= 2 && kTileVectors < 4 ? 2 : 1; }

// Decodes each unit just before it multiplies it, on the processor's ports that the multiplication leaves idle. With
// `plain`, it leaves the units there for other tiles, and one more of no use. Each further panel's sums follow after a
// whole tile.
void multiply_compact(const Product<BFloat16>::Operand* x, int64_t stride, std::span<CompactReader> panels,
                      const Pass& pass, BFloat16* plain);

}  // namespace tokenloom::KERNEL_PATH
