// Weight matrices, packed for the loops that read them.
#pragma once

#include <span>
#include <vector>

#include "compact.h"
#include "format.h"
#include "low_rank.h"
#include "pool.h"
#include "view.h"

namespace tokenloom::KERNEL_PATH {

// Weights as [panel][step], so a tile reads one sequential stream. A step is [kTileColumns][pack] values of `dtype`,
// or a compact unit, or else as its format says. In a gated matrix, the first half of each panel gates the second.
struct Matrix {
  void* data = nullptr;
  Dtype dtype;  // If it is quantized, that of its adapters.
  int64_t outputs, depth;
  bool gated;
  Format format{};
  std::optional<Compact> compact{};
  std::vector<int32_t> order{};        // The input at each place of the groups, or -1 for none. Empty: as they come.
  std::vector<float> gains{}, bias{};  // [panel][kTileColumns], or empty.
  std::vector<float> input_gains{};    // For each input, or empty. The inputs are multiplied by them, and then rounded.
  Adapters adapters{};

  int64_t panel_outputs() const { return gated ? kTileColumns / 2 : kTileColumns; }
  int64_t panels() const { return ceil_div(outputs, panel_outputs()); }
  int64_t padded_depth() const { return round_up(depth, pack_size(dtype)); }

  int64_t step_inputs() const { return format.bits ? format.step_inputs() : compact ? kUnitInputs : pack_size(dtype); }
  int64_t steps() const { return ceil_div(order.empty() ? depth : std::ssize(order), step_inputs()); }

  int64_t step_bytes() const {
    if (format.bits) return format.step_bytes();
    if (compact) return kUnitBytes;
    return kTileColumns * pack_size(dtype) * with_type(dtype, [](auto value) { return sizeof value; });
  }

  template <class T>
  T* panel(int64_t index) const {
    return reinterpret_cast<T*>(static_cast<char*>(data) + index * steps() * step_bytes());
  }

  CompactReader reader(int64_t index, int64_t step = 0) const {
    return compact->reader(panel<char>(index), index, step);
  }

  // A compact matrix is decoded one unit ahead.
  int64_t packed_bytes() const { return panels() * steps() * step_bytes() + (compact ? kUnitBytes : 0); }
  int64_t bytes() const {
    const int64_t exceptions = compact ? compact->exceptions.size() : 0;
    return packed_bytes() + 4 * (exceptions + order.size() + gains.size() + input_gains.size());
  }
};

// A matrix, and the rows that it multiplies.
struct MatrixRows {
  const Matrix* matrix;
  int64_t begin, end;
};

// Quantized weights before they are packed, each a contiguous row of bytes for each output.
struct Codes {
  uint8_t *codes, *scales, *offsets, *outer = nullptr;
};

// These fill a matrix whose memory starts as zeros. What they read has a row for each output or, when gated, the
// gate's rows and then the others.
void pack(Pool& pool, Matrix& matrix, View weight);
void pack(Pool& pool, Matrix& matrix, Codes weight);
void adapt(Matrix& matrix, int32_t adapter, View down, View up);

// A value for each such row, in the order of the panels' columns.
std::vector<float> by_column(const Matrix& matrix, std::span<const float> values);

// Whether `embed` can read it.
bool is_table(const Matrix& matrix);

// out[i] = row ids[i] of a matrix, in its dtype, or out[i] += that row.
void embed(Pool& pool, const Matrix& matrix, std::span<const int32_t> ids, View out, bool add);

}  // namespace tokenloom::KERNEL_PATH
