#include "matrix.h"

#include <algorithm>

namespace tokenloom::KERNEL_PATH {
namespace {

// Where the value at `depth` of a panel's column lies, from the panel's start.
template <class T>
constexpr int64_t packed_offset(int64_t column, int64_t depth) {
  constexpr int kPack = Product<T>::kPack;
  return (depth / kPack * kTileColumns + column) * kPack + depth % kPack;
}

// The row of the unpacked weight that a panel's column holds, or -1 for padding.
int64_t source_row(const Matrix& matrix, int64_t panel, int64_t column) {
  const int64_t width = matrix.panel_outputs(), output = panel * width + column % width;
  return output < matrix.outputs ? output + column / width * matrix.outputs : -1;
}

template <int CodeBits>
void pack_panel(Matrix& matrix, int64_t panel, Codes weight) {
  const int64_t groups = matrix.steps();
  for (int64_t group = 0; group < groups; group++) {
    CodeBlock<CodeBits>& block = matrix.panel<CodeBlock<CodeBits>>(panel)[group];
    for (int64_t column = 0; column < kTileColumns; column++) {
      const int64_t row = source_row(matrix, panel, column), at = row * groups + group;
      if (row < 0) continue;
      block.scales[column] = weight.scales[at];
      block.zeros[column] = weight.zeros[at];
      const uint8_t* from = weight.codes + at * kGroup;
      for (auto& step : block.codes) {
        write(step[column], read<uint32_t>(from) | (CodeBits == 4 ? read<uint32_t>(from + 4) << 4 : 0));
        from += 4 * 8 / CodeBits;
      }
    }
  }
}

}  // namespace

void pack(Pool& pool, Matrix& matrix, Codes weight) {
  const auto pack_one = matrix.code_bits == 4 ? pack_panel<4> : pack_panel<8>;
  pool.for_each(matrix.panels(), 1, [&](int64_t panel) { pack_one(matrix, panel, weight); });
}

void set_bias(Matrix& matrix, std::span<const float> bias) {
  matrix.bias.resize(matrix.panels() * kTileColumns);
  for (int64_t at = 0; at < std::ssize(matrix.bias); at++)
    if (const int64_t row = source_row(matrix, at / kTileColumns, at % kTileColumns); row >= 0)
      matrix.bias[at] = bias[row];
}

void pack(Pool& pool, Matrix& matrix, View weight) {
  with_type(matrix.dtype, [&]<class T>(T) {
    constexpr int64_t kBand = 64;  // Of depth: what is being written stays in L1.
    pool.for_each(matrix.panels(), 1, [&](int64_t panel) {
      T* to = matrix.panel<T>(panel);
      for (int64_t band = 0; band < matrix.depth; band += kBand)
        for (int64_t column = 0; column < kTileColumns; column++) {
          const int64_t row = source_row(matrix, panel, column);
          if (row < 0) continue;
          const T* from = weight.row<T>(row);
          constexpr int kPack = Product<T>::kPack;
          const int64_t end = std::min(band + kBand, matrix.depth);
          T* at = to + packed_offset<T>(column, band);
          int64_t depth = band;
          for (; depth + kPack <= end; depth += kPack, at += kTileColumns * kPack)
            std::memcpy(at, from + depth, kPack * sizeof(T));
          std::copy(from + depth, from + end, at);
        }
    });
  });
}

void adapt(Matrix& matrix, int32_t adapter, View down, View up) {
  require(down.dtype == matrix.dtype && up.dtype == matrix.dtype && down.rows > 0 && down.columns == matrix.depth &&
              up.rows == matrix.outputs * (matrix.gated ? 2 : 1) && up.columns == down.rows,
          "the factors do not fit the matrix");
  std::vector<int64_t> rows(matrix.panels() * kTileColumns);
  for (int64_t at = 0; at < std::ssize(rows); at++) rows[at] = source_row(matrix, at / kTileColumns, at % kTileColumns);
  matrix.adapters.insert_or_assign(adapter, LowRank(down, up, rows));
}

void embed(Pool& pool, const Matrix& matrix, std::span<const int32_t> ids, View out, bool add) {
  for (int32_t id : ids) require(id >= 0 && id < matrix.outputs, "an id is outside the embedding table");
  with_type(matrix.dtype, [&]<class T>(T) {
    pool.for_each(ids.size(), 4, [&](int64_t row) {
      const T* panel = matrix.panel<T>(ids[row] / kTileColumns);
      for (int64_t depth = 0; depth < matrix.depth; depth += kLanes) {
        const int64_t width = std::min<int64_t>(kLanes, matrix.depth - depth);
        T values[kLanes] = {};
        for (int lane = 0; lane < width; lane++)
          values[lane] = panel[packed_offset<T>(ids[row] % kTileColumns, depth + lane)];
        float* to = out.row<float>(row) + depth;
        store(to, add ? load(values) + load(to, width) : load(values), width);
      }
    });
  });
}

}  // namespace tokenloom::KERNEL_PATH
