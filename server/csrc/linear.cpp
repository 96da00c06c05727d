#include "linear.h"

#include <algorithm>

#include "tile.h"

namespace tokenloom::KERNEL_PATH {
namespace {

// A thread multiplies up to kRunTiles tiles of rows by one chunk of a panel before it moves on.
// The chunk and the one being prefetched stay in L2 meanwhile.
constexpr int64_t kRunTiles = 16;
constexpr int64_t kChunkBytes = 128 << 10;
// With a single tile, no weight is read twice and the prefetch runs just ahead of the reads.
constexpr int64_t kStreamAheadBytes = 4 << 10;

ALWAYS_INLINE Vec times_sigmoid(Vec x, Vec of) { return x / (1 + exp2(of * -kLog2E)); }

// Abramowitz and Stegun's formula 7.1.26 for erf, good to 1.5e-7.
ALWAYS_INLINE Vec gelu(Vec x) {
  Vec t = 1 / madd(abs(x), splat(0.3275911f * 0.70710678f), splat(1)), series = splat(1.061405429f);
  UNROLLED for (float term : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f})
    series = madd(series, t, splat(term));
  Vec tail = 0.5f * series * t * exp2(x * x * (-0.5f * kLog2E));
  return x * (x < 0 ? tail : 1 - tail);
}

ALWAYS_INLINE Vec activate(Activation activation, Vec x) {
  switch (activation) {
    case Activation::silu: return times_sigmoid(x, x);
    case Activation::gelu: return gelu(x);
    case Activation::gelu_tanh: return times_sigmoid(x, 1.5957691216f * madd(0.044715f * x, x * x, x));
    case Activation::relu: return max(x, Vec{});
    default: return x;
  }
}

// Adds `steps` steps of depth to a tile of sums, and prefetches Lines lines from `ahead` in each.
template <class T, int Rows, int Vectors, int Lines>
__attribute__((noinline)) void multiply(const typename Product<T>::Operand* x, int64_t stride, const T* weights,
                                        int64_t steps, float* sums, bool resume, const char* ahead, int64_t pace) {
  constexpr int kPack = Product<T>::kPack;
  Tile<T, Rows, Vectors> tile;
  resume ? tile.resume(sums, kTileColumns) : tile.clear();
  for (; steps > 0; steps--, x += kPack, weights += kTileColumns * kPack, ahead += pace) {
    UNROLLED for (int line = 0; line < Lines; line++)
      prefetch_to_l2(ahead + line * kCacheLine);
    tile.step(x, stride, [&](int v) { return weights + v * kLanes * kPack; });
  }
  tile.save(sums, kTileColumns);
}

template <class T, class Out>
struct Linear {
  using Operand = typename Product<T>::Operand;
  static constexpr int kPack = Product<T>::kPack;
  static constexpr int64_t kStepBytes = kTileColumns * kPack * sizeof(T);
  static constexpr int kStepLines = ceil_div(kStepBytes, kCacheLine);

  View x, out;
  const Matrix& matrix;
  int64_t rows;
  Activation activation;
  bool add;
  const LowRankTerms<T>& low_rank;

  const int64_t steps = matrix.padded_depth() / kPack;
  const int64_t chunk_steps = ceil_div(steps, ceil_div(steps, kChunkBytes / kStepBytes));
  const int64_t runs = ceil_div(ceil_div(rows, kTileRows), kRunTiles);  // For each panel.
  const int64_t run_tiles = ceil_div(ceil_div(rows, kTileRows), runs);
  const int64_t tiles = runs * run_tiles;

  // Rows are spread evenly over the tiles, since a tile of one or two rows wastes its loads.
  int64_t first_row(int64_t tile) const { return rows * tile / tiles; }

  void run(Pool& pool) const {
    pool.for_runs(matrix.panels() * tiles, run_tiles, 1,
                  [&](int64_t begin, int64_t end) { run_panel(begin / tiles, begin % tiles, end - begin); });
  }

  void run_panel(int64_t panel, int64_t first_tile, int64_t count) const {
    alignas(kCacheLine) float sums[kRunTiles][kTileRows * kTileColumns];
    const char* panel_start = static_cast<const char*>(matrix.data) + panel * steps * kStepBytes;
    const bool half_empty = !matrix.gated && matrix.outputs - panel * kTileColumns <= kTileColumns / 2;
    for (int64_t step = 0; step < steps; step += chunk_steps) {
      const int64_t length = std::min(chunk_steps, steps - step);
      const bool last = step + length == steps;
      const char* chunk = panel_start + step * kStepBytes;
      // The tiles share the work of fetching the next chunk, so memory is busy for as long as they are.
      const char* next = last && first_tile + count < tiles ? panel_start : chunk + length * kStepBytes;
      if (tiles == 1) next = chunk + kStreamAheadBytes;
      const int64_t pace = ceil_div(kStepBytes, count);
      for (int64_t i = 0; i < count; i++) {
        const int64_t row = first_row(first_tile + i), height = first_row(first_tile + i + 1) - row;
        if (last) low_rank.prefetch(panel, row, height);
        with_constant<kTileRows>(height, [&](auto kRows) {
          auto kernel =
              pace > kCacheLine ? multiply<T, kRows, kTileVectors, kStepLines> : multiply<T, kRows, kTileVectors, 1>;
          if (half_empty) kernel = multiply<T, kRows, kTileVectors / 2, 1>;
          kernel(x.row<Operand>(row) + step * kPack, x.stride, reinterpret_cast<const T*>(chunk), length, sums[i],
                 step > 0, next + i * length * pace, pace);
        });
        if (last) finish(panel, row, height, sums[i]);
      }
    }
  }

  void finish(int64_t panel, int64_t first, int64_t height, float* sums) const {
    low_rank.add(panel, first, height, sums);
    const int64_t start = panel * matrix.panel_outputs();
    const int64_t width = std::min(matrix.panel_outputs(), matrix.outputs - start);
    const float* bias = matrix.bias.empty() ? nullptr : &matrix.bias[panel * kTileColumns];
    for (int64_t row = first; row < first + height; row++, sums += kTileColumns) {
      auto biased = [&](int64_t column) {
        return bias ? load(sums + column) + load(bias + column) : load(sums + column);
      };
      for (int64_t column = 0; column < width; column += kLanes) {
        Out* to = out.row<Out>(row) + start + column;
        Vec value = activate(activation, biased(column));
        if (matrix.gated) value *= biased(column + kTileColumns / 2);
        if (add) value += load(to, width - column);
        store(to, value, width - column);
      }
    }
  }
};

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

}  // namespace

void pack(Pool& pool, Matrix& matrix, View weight, std::span<const float> bias) {
  if (!bias.empty()) matrix.bias.resize(matrix.panels() * kTileColumns);
  with_type(matrix.dtype, [&]<class T>(T) {
    constexpr int64_t kBand = 64;  // Of depth: what is being written stays in L1.
    pool.for_each(matrix.panels(), 1, [&](int64_t panel) {
      T* to = static_cast<T*>(matrix.data) + panel * matrix.panel_elements();
      for (int64_t band = 0; band < matrix.depth; band += kBand)
        for (int64_t column = 0; column < kTileColumns; column++) {
          const int64_t row = source_row(matrix, panel, column);
          if (row < 0) continue;
          if (!bias.empty()) matrix.bias[panel * kTileColumns + column] = bias[row];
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

void linear(Pool& pool, View x, const Matrix& matrix, View out, int64_t rows, Activation activation, bool add,
            std::span<const AdapterRun> adapter_runs) {
  with_type(matrix.dtype, [&]<class T>(T) {
    const LowRankTerms<T> low_rank(pool, x, matrix.adapters, adapter_runs);
    if (out.dtype == Dtype::float32)
      Linear<T, float>{x, out, matrix, rows, activation, add, low_rank}.run(pool);
    else
      Linear<T, typename Product<T>::Operand>{x, out, matrix, rows, activation, add, low_rank}.run(pool);
  });
}

void embed(Pool& pool, const Matrix& matrix, std::span<const int32_t> ids, View out, bool add) {
  for (int32_t id : ids) require(id >= 0 && id < matrix.outputs, "an id is outside the embedding table");
  with_type(matrix.dtype, [&]<class T>(T) {
    pool.for_each(ids.size(), 4, [&](int64_t row) {
      const T* panel = static_cast<const T*>(matrix.data) + ids[row] / kTileColumns * matrix.panel_elements();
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
