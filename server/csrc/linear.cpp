#include "linear.h"

#include <algorithm>

#include "float8_product.h"
#include "integer_product.h"
#include "tile.h"

namespace tokenloom::KERNEL_PATH {
namespace {

// A thread multiplies up to kRunTiles tiles of rows by one chunk of a panel before it moves on.
// The chunk and the one being prefetched stay in L2 meanwhile.
constexpr int64_t kRunTiles = 44;
constexpr int64_t kChunkBytes = 128 << 10;
// Many rows no longer stay in L2. Each tile then goes through several panels in turn, so that a path with narrow panels
// reads the rows no more often than one with wide panels.
constexpr int64_t kManyRows = 48, kBandPanels = 64 / kTileColumns;

// It prefetches Lines lines in each step.
template <class T, int Rows, int Vectors, int Lines>
__attribute__((noinline)) void multiply(const typename Product<T>::Operand* x, int64_t stride, const Pass& pass) {
  constexpr int kPack = Product<T>::kPack;
  const T* weights = reinterpret_cast<const T*>(pass.weights);
  Tile<T, Rows, Vectors> tile;
  pass.resume ? tile.resume(pass.sums, kTileColumns) : tile.clear();
  const char* ahead = pass.ahead;
  for (int64_t steps = pass.steps, pace = pass.pace; steps > 0;
       steps--, x += kPack, weights += kTileColumns * kPack, ahead += pace) {
    UNROLLED for (int line = 0; line < Lines; line++)
      prefetch_to_l2(ahead + line * kCacheLine);
    tile.step(x, stride, [&](int v) { return weights + v * kLanes * kPack; });
  }
  tile.save(pass.sums, kTileColumns);
}

template <class T>
void multiply_values(const typename Product<T>::Operand* x, int64_t stride, const Pass& pass) {
  constexpr int kStepLines = ceil_div(kTileColumns * Product<T>::kPack * sizeof(T), kCacheLine);
  with_constant<kTileRows>(pass.rows, [&](auto kRows) {
    if (pass.half_empty) return multiply<T, kRows, kTileVectors / 2, 1>(x, stride, pass);
    if (pass.pace > kCacheLine) return multiply<T, kRows, kTileVectors, kStepLines>(x, stride, pass);
    multiply<T, kRows, kTileVectors, 1>(x, stride, pass);
  });
}

// The rows in fp32. If they had to be widened, they are valid until this thread's next call.
View as_floats(Pool& pool, View x, int64_t rows) {
  if (x.dtype == Dtype::float32) return x;
  static thread_local Scratch<float> space;
  const int64_t stride = round_up(x.columns, RowSum::kWidth) + RowSum::kWidth;  // A power of two would alias in L1.
  const View wide{space.get(rows * stride), Dtype::float32, rows, x.columns, stride};
  pool.for_each(rows, 8, [&](int64_t row) {
    for (int64_t at = 0; at < x.columns; at += kLanes)
      store(wide.row<float>(row) + at, load(x.row<BFloat16>(row) + at, x.columns - at));
  });
  return wide;
}

// In place. A gated row's result is in its first half.
__attribute__((noinline)) void activate_tile(Activation activation, bool gated, int64_t rows, float* sums) {
  with_constant<kActivations>(int(activation) + 1, [&](auto number) {
    constexpr auto kActivation = Activation(number - 1);
    constexpr int kHalf = kTileColumns / 2;
    for (float* row = sums; row < sums + rows * kTileColumns; row += kTileColumns) UNROLLED
      for (int at = 0; at < kHalf; at += kLanes) {
        const Vec first = activate(kActivation, load(row + at)), second = load(row + kHalf + at);
        store(row + at, gated ? first * gated_value(kActivation, second) : first);
        if (!gated) store(row + kHalf + at, activate(kActivation, second));
      }
  });
}

// One matrix's product.
template <class T, class Out>
struct Linear {
  using Operand = typename Product<T>::Operand;

  View x, out;
  const RoundedGroup* rounded;  // [row][group], if the matrix has integer levels.
  const Matrix& matrix;
  int64_t rows;
  Activation activation;
  bool add;
  const LowRankTerms<T>& low_rank;

  const int64_t steps = matrix.steps(), step_bytes = matrix.step_bytes(), step_inputs = matrix.step_inputs();
  const int64_t runs = ceil_div(ceil_div(rows, kTileRows), kRunTiles);  // For each band of panels.
  const int64_t band = rows > kManyRows ? kBandPanels : matrix.compact ? panels_at_once(rows) : 1;
  const int64_t held_step_bytes = matrix.compact ? kUnitValues * sizeof(BFloat16) : step_bytes;
  const int64_t chunk_steps = ceil_div(steps, ceil_div(steps, kChunkBytes / band / held_step_bytes));
  const int64_t run_tiles = ceil_div(ceil_div(rows, kTileRows), runs);
  const int64_t tiles = runs * run_tiles;

  // Rows are spread evenly over the tiles, since a tile of one or two rows wastes its loads.
  int64_t first_row(int64_t tile) const { return rows * tile / tiles; }

  int64_t all_runs() const { return ceil_div(matrix.panels(), band) * runs; }

  // The tiles are counted band by band. These lie in one run.
  void run_tiles_from(int64_t begin, int64_t count) const { run_band(begin / tiles * band, begin % tiles, count); }

  void run_band(int64_t first_panel, int64_t first_tile, int64_t count) const {
    alignas(kCacheLine) float all_sums[kRunTiles][kBandPanels][kTileRows * kTileColumns];
    const int64_t end_panel = std::min(first_panel + band, matrix.panels()), pace = ceil_div(step_bytes, count);
    if (matrix.compact && tiles == 1) return stream_compact(first_panel, end_panel, all_sums[0][0]);
    static thread_local Scratch<BFloat16> space;
    BFloat16* decoded = matrix.compact ? space.get(band * (chunk_steps + 1) * kUnitValues) : nullptr;
    for (int64_t step = 0; step < steps; step += chunk_steps) {
      const int64_t length = std::min(chunk_steps, steps - step);
      const bool last = step + length == steps;
      // From a chunk to the one that takes its place.
      int64_t onward = length * step_bytes;
      if (last) onward += (first_tile + count < tiles ? -1 : band - 1) * steps * step_bytes;
      if (tiles == 1) onward = kStreamAheadBytes;
      for (int64_t i = 0; i < count; i++) {
        const int64_t row = first_row(first_tile + i), height = first_row(first_tile + i + 1) - row;
        for (int64_t panel = first_panel; panel < end_panel; panel++) {
          if (last) prefetch_ending(panel, row, height);
          const char* chunk = static_cast<const char*>(matrix.data) + (panel * steps + step) * step_bytes;
          const bool half_empty = !matrix.gated && matrix.outputs - panel * kTileColumns <= kTileColumns / 2;
          float* sums = all_sums[i][panel - first_panel];
          // The tiles share the work of fetching the next chunk, so memory is busy for as long as they are.
          const char* ahead = chunk + onward + i * length * pace;
          const Pass pass{height, length, chunk, half_empty, sums, step > 0, ahead, pace};
          if (decoded)
            multiply_decoding(row, panel, step, pass, decoded + (panel - first_panel) * (length + 1) * kUnitValues,
                              i == 0);
          else
            multiply_tile(row, step * step_inputs, pass);
          if (last) finish(panel, row, height, sums);
        }
      }
    }
  }

  void stream_compact(int64_t first_panel, int64_t end_panel, float* sums) const {
    CompactReader readers[panels_at_once(1)];
    for (int64_t panel = first_panel; panel < end_panel; panel++) {
      readers[panel - first_panel] = matrix.reader(panel);
      prefetch_ending(panel, 0, rows);
    }
    const char* ahead = readers[0].data + std::min(kStreamAheadBytes, steps * step_bytes);
    multiply_compact(x.row<Product<BFloat16>::Operand>(0), x.stride, {readers, size_t(end_panel - first_panel)},
                     {rows, steps, readers[0].data, false, sums, false, ahead, step_bytes}, nullptr);
    for (int64_t panel = first_panel; panel < end_panel; panel++, sums += kTileRows * kTileColumns)
      finish(panel, 0, rows, sums);
  }

  // A run's first tile decodes the chunk, and the others read what it leaves.
  void multiply_decoding(int64_t row, int64_t panel, int64_t step, Pass pass, BFloat16* decoded, bool first) const {
    const auto* operands = x.row<Product<BFloat16>::Operand>(row) + step * step_inputs;
    if (first) {
      CompactReader reader = matrix.reader(panel, step);
      return multiply_compact(operands, x.stride, {&reader, 1}, pass, decoded);
    }
    pass.weights = reinterpret_cast<const char*>(decoded);
    pass.steps *= kUnitInputs / 2, pass.pace = ceil_div(pass.pace, kUnitInputs / 2);
    multiply_values<BFloat16>(operands, x.stride, pass);
  }

  void multiply_tile(int64_t row, int64_t input, const Pass& pass) const {
    const int64_t groups = steps * step_inputs / kGroup;
    if (rounded)
      multiply_codes(rounded + row * groups + input / kGroup, groups, matrix.format, pass);
    else if (matrix.format.float8)
      multiply_float8(x.row<float>(row) + input, x.stride, matrix.depth - input, matrix.format, pass);
    else
      multiply_values<T>(x.row<Operand>(row) + input, x.stride, pass);
  }

  void prefetch_ending(int64_t panel, int64_t first, int64_t height) const {
    low_rank.prefetch(panel, first, height);
    const int64_t width = matrix.panel_outputs();
    for (int64_t row = first; row < first + height; row++)
      for (int64_t column = 0; column < width; column += kCacheLine / sizeof(Out))
        __builtin_prefetch(out.row<Out>(row) + panel * width + column, 1);
  }

  void finish(int64_t panel, int64_t first, int64_t height, float* sums) const {
    for (int64_t at = 0; !matrix.gains.empty() && at < height * kTileColumns; at += kLanes)
      store(sums + at, load(sums + at) * load(&matrix.gains[panel * kTileColumns + at % kTileColumns]));
    low_rank.add(panel, first, height, sums);
    const int64_t start = panel * matrix.panel_outputs();
    const int64_t width = std::min(matrix.panel_outputs(), matrix.outputs - start);
    if (!matrix.bias.empty()) {
      const float* bias = &matrix.bias[panel * kTileColumns];
      for (float* row = sums; row < sums + height * kTileColumns; row += kTileColumns) UNROLLED
        for (int at = 0; at < kTileColumns; at += kLanes) store(row + at, load(row + at) + load(bias + at));
    }
    if (activation != Activation::none || matrix.gated) activate_tile(activation, matrix.gated, height, sums);
    const int64_t stride = out.stride;
    const bool adds = add;
    for (Out* to = out.row<Out>(first) + start; height > 0; height--, to += stride, sums += kTileColumns)
      for (int64_t at = 0; at < width; at += kLanes)
        store(to + at, adds ? load(sums + at) + load(to + at, width - at) : load(sums + at), width - at);
  }
};

template <class T, class Out>
void multiply_all(Pool& pool, View x, std::span<const MatrixRows> parts, View out, Activation activation, bool add,
                  std::span<const AdapterRun> adapter_runs) {
  constexpr bool kTakesFloats = std::is_same_v<typename Product<T>::Operand, float>;
  const std::span rounded = round_inputs(pool, x, parts);
  auto needs_floats = [&](const MatrixRows& part) {
    return part.matrix->format.float8 || (kTakesFloats && (!part.matrix->format.bits || !adapter_runs.empty()));
  };
  const View wide = std::ranges::any_of(parts, needs_floats) ? as_floats(pool, x, parts.back().end) : x;
  const LowRankTerms<T> low_rank(pool, kTakesFloats ? wide : x, parts[0].matrix->adapters, adapter_runs);
  auto product = [&](size_t index) {
    const auto& [matrix, begin, end] = parts[index];
    const View own = (needs_floats(parts[index]) ? wide : x).from_row(begin);
    return Linear<T, Out>{own, out.from_row(begin), rounded[index], *matrix, end - begin, activation, add, low_rank};
  };
  if (parts.size() == 1) {
    const auto only = product(0);
    return pool.for_runs(only.all_runs() * only.run_tiles, only.run_tiles, 1,
                         [&](int64_t begin, int64_t end) { only.run_tiles_from(begin, end - begin); });
  }
  // One expert alone would have too few panels for many threads.
  std::vector<Linear<T, Out>> products;
  std::vector<int64_t> starts{0};
  for (size_t index = 0; index < parts.size(); index++)
    starts.push_back(starts.back() + products.emplace_back(product(index)).all_runs());
  pool.for_each(starts.back(), 1, [&](int64_t run) {
    const int64_t index = std::ranges::upper_bound(starts, run) - starts.begin() - 1, tiles = products[index].run_tiles;
    products[index].run_tiles_from((run - starts[index]) * tiles, tiles);
  });
}

}  // namespace

void linear(Pool& pool, View x, std::span<const MatrixRows> parts, View out, Activation activation, bool add,
            std::span<const AdapterRun> adapter_runs) {
  if (parts.empty()) return;
  with_type(parts[0].matrix->dtype, [&]<class T>(T) {
    if (out.dtype == Dtype::float32) return multiply_all<T, float>(pool, x, parts, out, activation, add, adapter_runs);
    multiply_all<T, typename Product<T>::Input>(pool, x, parts, out, activation, add, adapter_runs);
  });
}

}  // namespace tokenloom::KERNEL_PATH
