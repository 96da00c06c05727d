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

// One column's bits from `shift` up, for one block. Returns the end of the plane.
template <int Bits>
char* pack_plane(const uint8_t* codes, int shift, int64_t column, char* plane) {
  for (int word = 0; word < Bits; word++, plane += 4 * kTileColumns) {
    uint32_t packed = 0;
    for (int bit = 0; bit < 8; bit += Bits, codes += 4)
      packed |= (read<uint32_t>(codes) >> shift & ((1u << Bits) - 1) * 0x01010101) << bit;
    write(plane + 4 * column, packed);
  }
  return plane;
}

void pack_block(const Format& format, const uint8_t* codes, int64_t column, char* to) {
  if (format.float8) {  // As [input][column].
    for (int at = 0; at < format.span; at++) to[at * kTileColumns + column] = codes[at];
    return;
  }
  const int low = low_bits(format.bits), high = format.bits - low;
  to = (low == 8 ? pack_plane<8> : low == 4 ? pack_plane<4> : pack_plane<2>)(codes, 0, column, to);
  if (high) (high == 2 ? pack_plane<2> : pack_plane<1>)(codes, low, column, to);
}

void pack_column(Matrix& matrix, int64_t panel, int64_t column, int64_t row, Codes weight) {
  const Format& format = matrix.format;
  const int64_t width = matrix.steps() * format.step_inputs(), block_inputs = format.block_inputs();
  char* to = matrix.panel<char>(panel);
  auto put = [&](const uint8_t* values, int64_t index, int size) {
    for (int at = 0; at < size; at++) to[column * size + at] = values[index * size + at];
    to += size * kTileColumns;
  };
  for (int64_t at = row * width; at < (row + 1) * width; at += block_inputs) {
    if (format.nested && at % kNest == 0)
      for (int factor = 0; factor < 2; factor++) put(weight.outer, 2 * at / kNest + factor, sizeof(Float16));
    for (int64_t span = at / format.span, end = (at + block_inputs) / format.span; span < end; span++) {
      put(weight.scales, span, size_of(format.scales));
      put(weight.offsets, span, size_of(format.offsets));
    }
    pack_block(format, weight.codes + at, column, to);
    to += block_inputs * format.bits / 8 * kTileColumns;
  }
}

constexpr int64_t kBand = 64;  // Of depth: what is being written stays in L1.

// It leaves the padding as it is.
template <class T>
void pack_band(const Matrix& matrix, View weight, int64_t panel, int64_t band, T* to) {
  constexpr int kPack = Product<T>::kPack;
  const int64_t end = std::min(band + kBand, matrix.depth);
  for (int64_t column = 0; column < kTileColumns; column++) {
    const int64_t row = source_row(matrix, panel, column);
    if (row < 0) continue;
    const T* from = weight.row<T>(row);
    T* at = to + packed_offset<T>(column, 0);
    int64_t depth = band;
    for (; depth + kPack <= end; depth += kPack, at += kTileColumns * kPack)
      std::memcpy(at, from + depth, kPack * sizeof(T));
    std::copy(from + depth, from + end, at);
  }
}

void pack_compact(Pool& pool, Matrix& matrix, View weight) {
  Compact& compact = *matrix.compact;
  std::vector<std::vector<Exception>> found(matrix.panels());
  pool.for_each(matrix.panels(), 1, [&](int64_t panel) {
    BFloat16 plain[kBand * kTileColumns];
    std::ranges::fill(plain, BFloat16(compact.high_bytes[0] << 8));  // Zeros in the unused columns would be exceptions.
    for (int64_t band = 0; band < matrix.depth; band += kBand) {
      pack_band(matrix, weight, panel, band, plain);
      const int64_t first = band / kUnitInputs, units = std::min(kBand, matrix.depth - band) / kUnitInputs;
      compact.encode(plain, first, units, matrix.panel<char>(panel) + first * kUnitBytes, found[panel]);
    }
  });
  compact.starts = {0};
  for (const auto& own : found) {
    compact.exceptions.insert(compact.exceptions.end(), own.begin(), own.end());
    compact.exceptions.push_back(kNoMoreExceptions);
    compact.starts.push_back(compact.exceptions.size());
  }
  compact.exceptions.shrink_to_fit();
}

template <class T>
void widen_column(const Matrix& matrix, int64_t panel, int64_t column, T* to) {
  const Format& format = matrix.format;
  const int low = low_bits(format.bits), high = format.bits - low;
  const char* block = matrix.panel<char>(panel);
  for (int64_t step = 0; step < matrix.steps(); step++, block += format.block_bytes(), to += kGroup) {
    const auto* codes = reinterpret_cast<const uint8_t*>(block + format.header_bytes()) + 4 * column;
    auto bits = [&](const uint8_t* plane, int width, int at) {
      return plane[at / 4 * width / 8 * 4 * kTileColumns + at % 4] >> at / 4 * width % 8 & ((1 << width) - 1);
    };
    float levels[kGroup];
    for (int at = 0; at < kGroup; at++)
      levels[at] = bits(codes, low, at) | (high ? bits(codes + 4 * low * kTileColumns, high, at) << low : 0);
    const float scale = load(reinterpret_cast<const Float16*>(block) + column, 1)[0];
    const float zero = uint8_t(block[sizeof(Float16) * kTileColumns + column]) * format.zero_step;
    for (int at = 0; at < kGroup; at += kLanes) store(to + at, (load(levels + at) - zero) * scale);
  }
}

template <class T>
void read_column(const Matrix& matrix, int64_t panel, int64_t column, T* to) {
  if (matrix.format.bits) return widen_column(matrix, panel, column, to);
  if (matrix.compact) return matrix.reader(panel).read_column(matrix.steps(), column, reinterpret_cast<BFloat16*>(to));
  const T* from = matrix.panel<T>(panel);
  for (int64_t depth = 0; depth < matrix.depth; depth++) to[depth] = from[packed_offset<T>(column, depth)];
}

}  // namespace

void pack(Pool& pool, Matrix& matrix, Codes weight) {
  pool.for_each(matrix.panels(), 1, [&](int64_t panel) {
    for (int64_t column = 0; column < kTileColumns; column++)
      if (const int64_t row = source_row(matrix, panel, column); row >= 0)
        pack_column(matrix, panel, column, row, weight);
  });
}

std::vector<float> by_column(const Matrix& matrix, std::span<const float> values) {
  std::vector<float> arranged(values.empty() ? 0 : matrix.panels() * kTileColumns);
  for (int64_t at = 0; at < std::ssize(arranged); at++)
    if (const int64_t row = source_row(matrix, at / kTileColumns, at % kTileColumns); row >= 0)
      arranged[at] = values[row];
  return arranged;
}

void pack(Pool& pool, Matrix& matrix, View weight) {
  if (matrix.compact) return pack_compact(pool, matrix, weight);
  with_type(matrix.dtype, [&]<class T>(T) {
    pool.for_each(matrix.panels(), 1, [&](int64_t panel) {
      for (int64_t band = 0; band < matrix.depth; band += kBand)
        pack_band(matrix, weight, panel, band, matrix.panel<T>(panel) + band * kTileColumns);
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

bool is_table(const Matrix& matrix) {
  const Format& format = matrix.format;
  const bool rounded = format.scales == Number::float16 && format.offsets == Number::uint8 && !format.minimums &&
                       !format.nested && !format.table_bits && format.span == kGroup;
  const bool bare = matrix.order.empty() && matrix.gains.empty() && matrix.input_gains.empty();
  return !matrix.gated && bare && (!format.bits || rounded);
}

void embed(Pool& pool, const Matrix& matrix, std::span<const int32_t> ids, View out, bool add) {
  for (int32_t id : ids) require(id >= 0 && id < matrix.outputs, "an id is outside the embedding table");
  with_type(matrix.dtype, [&]<class T>(T) {
    pool.for_each(ids.size(), 4, [&](int64_t row) {
      static thread_local Scratch<T> space;
      T* values = space.get(matrix.steps() * matrix.step_inputs());
      read_column(matrix, ids[row] / kTileColumns, ids[row] % kTileColumns, values);
      for (int64_t at = 0, left = matrix.depth; left > 0; at += kLanes, left -= kLanes) {
        float* to = out.row<float>(row) + at;
        store(to, add ? load(values + at, left) + load(to, left) : load(values + at, left), left);
      }
    });
  });
}

}  // namespace tokenloom::KERNEL_PATH
