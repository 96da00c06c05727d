#include "attention.h"

#include <utility>

#include "cohorts.h"
#include "kv_cache.h"
#include "scratch.h"
#include "tile.h"

namespace tokenloom::KERNEL_PATH {
namespace {

constexpr int kStretchBlocks = kStretch / kBlockTokens;
// Against an int8 cache, queries and weights are rounded to integers up to these. Their sums then fit in 32 bits.
constexpr float kQueryTop = 16383, kWeightTop = 32767;
// With fewer tasks than this for each thread, the threads share each task's stretches.
constexpr int64_t kTasksPerThread = 4;
constexpr int64_t kMostSharedFloats = 4 << 20;

// One head of one token.
struct Query {
  int32_t row, head, position, source_length;
  float scale;  // Of its integers.
};

// A query's softmax over some keys: `dim` weighted sums, and then these. A total of 0 stands for no keys.
enum { kPeak, kTotal, kAfterSums = kCacheLine / sizeof(float) };

void join(float* to, const float* next, int64_t dim) {
  if (next[dim + kTotal] == 0) return;
  if (to[dim + kTotal] == 0) return void(std::copy_n(next, dim + kAfterSums, to));
  const float peak = std::max(to[dim + kPeak], next[dim + kPeak]);
  const Vec own = exp2(splat(to[dim + kPeak] - peak)), other = exp2(splat(next[dim + kPeak] - peak));
  for (int64_t at = 0; at < dim; at += kLanes) store(to + at, madd(load(next + at), other, load(to + at) * own));
  to[dim + kTotal] = next[dim + kTotal] * other[0] + to[dim + kTotal] * own[0];
  to[dim + kPeak] = peak;
}

// A row or two in a narrow tile would give too few sums to keep the multipliers busy.
constexpr int tile_vectors(int rows) { return rows <= 2 ? 4 : kTileVectors; }

// The blocks that hold some keys, for one stretch and a block more. Past the last one, it is repeated.
template <class T>
struct Blocks {
  const T* at[kStretchBlocks + 1];

  Blocks(const HeadCache<T>& cache, int64_t start, int64_t last) {
    for (int block = 0; block <= kStretchBlocks; block++)
      at[block] = cache.block(std::min(start + block * kBlockTokens, last));
  }
};

// As a tile goes through its blocks, it prefetches as many others, from first byte to last, which memory serves
// fastest.
template <class T>
struct Ahead {
  const T* const* block;
  const int64_t block_size;
  int64_t at = 0;

  // The next so many values.
  ALWAYS_INLINE const T* take(int64_t count) {
    if (at >= block_size) block++, at = 0;
    return *block + std::exchange(at, at + count);
  }
};

// scores[row][key] = queries[row] . keys[key], for whole tiles of keys.
template <class T, int Rows>
__attribute__((noinline)) void score(const typename Product<T>::Operand* queries, int64_t dim, const Blocks<T>& blocks,
                                     Ahead<T>& ahead, int64_t keys, float* scores) {
  constexpr int kPack = Product<T>::kPack, kVectors = tile_vectors(Rows), kWidth = kVectors * kLanes;
  for (int64_t key = 0; key < keys; key += kWidth) {
    const T *columns[kVectors], *next[ceil_div(kWidth, kBlockTokens)];
    UNROLLED for (int v = 0; v < kVectors; v++) {
      const int64_t first = key + v * kLanes;
      columns[v] = blocks.at[first / kBlockTokens] + first % kBlockTokens * kPack;
      if (v * kLanes % kBlockTokens == 0)
        next[v * kLanes / kBlockTokens] = ahead.take(first < keys ? dim * std::min(kWidth, kBlockTokens) : 0);
    }
    Tile<T, Rows, kVectors> tile;
    tile.clear();
    for (int64_t at = 0; at < dim; at += kPack) {
      UNROLLED for (const T* one : next)
        prefetch_to_l2(one + at * std::min(kWidth, kBlockTokens));
      tile.step(queries + at, dim, [&](int v) { return columns[v] + at * kBlockTokens; });
    }
    tile.save(scores + key, kStretch);
  }
}

// sums[row][column...] = weights[row] . values[][column...]
template <class T, int Rows, int Vectors>
__attribute__((noinline)) void weigh(const typename Product<T>::Operand* weights, int64_t dim, const Blocks<T>& blocks,
                                     Ahead<T>& ahead, int64_t keys, int64_t column, float* sums) {
  constexpr int kPack = Product<T>::kPack, kStep = Vectors * kLanes * kPack;
  Tile<T, Rows, Vectors> tile;
  tile.clear();
  for (int64_t block = 0; block * kBlockTokens < keys; block++) {
    const T *from = blocks.at[block] + dim * kBlockTokens + column * kPack,
            *next = ahead.take(Vectors * kLanes * kBlockTokens);
    const int64_t end = std::min(keys, (block + 1) * kBlockTokens);
    for (int64_t key = block * kBlockTokens; key < end; key += kPack, from += dim * kPack, next += kStep) {
      UNROLLED for (int at = 0; at < kStep; at += kCacheLine / sizeof(T))
        prefetch_to_l2(next + at);
      tile.step(weights + key, kStretch, [&](int v) { return from + v * kLanes * kPack; });
    }
  }
  tile.save(sums + column, dim + kAfterSums);
}

// The queries of a cohort that go to one KV head.
template <class T>
class Task {
  using Operand = typename Product<T>::Operand;
  static constexpr bool kInt8 = HeadCache<T>::kInt8;

 public:
  Task(const Attention& layer, Cohort cohort, int64_t kv_head) : layer(layer), cohort(cohort), kv_head(kv_head) {}

  int64_t rows() const {
    int64_t tokens = 0;
    for (const Member& member : cohort) tokens += member.piece->count;
    return tokens * heads;
  }

  int64_t first_stretch() const { return layer.first_visible(cohort[0].piece->position) / kStretch; }

  int64_t stretches() const {
    int64_t last = 0;
    for (const Member& member : cohort) last = std::max(last, last_key(*member.piece));
    return last / kStretch + 1 - first_stretch();
  }

  // Joins so many stretches to `results`, which has a softmax for each row. Each stretch's lie `stride` after the
  // last's.
  void attend(View x, int64_t first, int64_t count, float* results, int64_t stride, const Task* next) const {
    static thread_local Scratch<Query> query_space;
    static thread_local Scratch<Operand> operand_space;
    Query* queries = query_space.get(rows());
    Operand* operands = operand_space.get(rows() * dim);
    prepare(x, queries, operands);
    for (int64_t stretch = first_stretch() + first; count > 0; count--, stretch++, results += stride)
      for (int64_t member = 0, row = 0, end; member < std::ssize(cohort); row = end) {
        const int64_t stop = (stretch + 1) * kStretch;
        const Piece* piece = cohort[member].piece;
        for (end = row + piece->count * heads; ++member < std::ssize(cohort) && cohort[member].common >= stop;)
          end += (piece = cohort[member].piece)->count * heads;
        const int64_t start = std::max(stop - kStretch, first_key(*piece)), last = last_key(*piece);
        if (start > last) continue;
        const HeadCache<T> cache(layer, *piece, kv_head);
        const Blocks<T> ahead = stop <= last || !next ? Blocks<T>(cache, stop, last) : next->first_blocks();
        attend_stretch({queries + row, queries + end}, operands + row * dim, start, stop, {cache, start, last}, ahead,
                       results + row * (dim + kAfterSums));
      }
  }

  void write(const float* results, View out) const {
    with_operand_type(out.dtype, [&]<class Out>(Out) {
      for_each_query([&](const Query& query) {
        float total = results[dim + kTotal];
        if (!layer.sinks.empty()) total += exp2(splat(layer.sinks[query.head] * kLog2E - results[dim + kPeak]))[0];
        const float scale = 1 / total;
        Out* to = out.row<Out>(query.row) + query.head * layer.head_dim;
        for (int64_t at = 0; at < dim; at += kLanes) store(to + at, load(results + at) * scale, layer.head_dim - at);
        results += dim + kAfterSums;
      });
    });
  }

 private:
  int64_t first_key(const Piece& piece) const {
    return layer.first_visible(piece.position) / kBlockTokens * kBlockTokens;
  }
  int64_t last_key(const Piece& piece) const {
    return layer.last_visible(piece.position + piece.count - 1, piece.source_length);
  }

  Blocks<T> first_blocks() const {
    const Piece& piece = *cohort[0].piece;
    return {{layer, piece, kv_head}, first_key(piece), last_key(piece)};
  }

  void for_each_query(auto body) const {
    for (const auto& [piece, common] : cohort)
      for (int32_t token = 0; token < piece->count; token++)
        for (int32_t head = first_head; head < first_head + heads; head++)
          body(Query{piece->row + token, head, piece->position + token, piece->source_length, 1});
  }

  void prepare(View x, Query* queries, Operand* operands) const {
    static thread_local Scratch<float> space;
    float* head = space.get(dim);
    const int64_t size = layer.head_dim, next_row = cohort.back().piece->row + cohort.back().piece->count;
    for_each_query([&](Query query) {
      const float* from = x.row<float>(query.row) + query.head * size;
      for (int64_t at = 0; at < dim; at += kLanes) store(head + at, load(from + at, size - at));
      // The next task is most often the next rows, whose queries lie too far apart for the processor to foresee.
      for (int64_t at = 0; at < dim; at += kCacheLine / sizeof(float))
        prefetch_to_l2(from + (next_row - cohort[0].piece->row) * x.stride + at);
      prepare_head(layer, layer.query_norm, query.row, query.position, head);
      if constexpr (kInt8) {
        const float peak = peak_of(head, dim), factor = kQueryTop / peak;
        query.scale = peak * (1 / kQueryTop);
        for (int64_t at = 0; at < dim; at += kLanes)
          store_shorts(operands + at, __builtin_convertvector(round(load(head + at) * factor), Ints));
      } else {
        for (int64_t at = 0; at < dim; at += kLanes) Product<T>::keep(operands + at, load(head + at));
      }
      *queries++ = query, operands += dim;
    });
  }

  // The queries all have these blocks, for the keys from `start` to before `stop`.
  void attend_stretch(std::span<const Query> queries, const Operand* operands, int64_t start, int64_t stop,
                      const Blocks<T>& blocks, const Blocks<T>& ahead, float* results) const {
    static thread_local Scratch<float> space;
    const int64_t rows = queries.size(), tiles = ceil_div(rows, kTileRows), size = dim + kAfterSums;
    float* sums = space.get(kTileRows * size);
    alignas(kCacheLine) float scores[kTileRows * kStretch], scales[2][kStretch], gains[kTileRows];
    alignas(kCacheLine) Operand weights[kTileRows * kStretch];
    for (int block = 0; kInt8 && block < kStretchBlocks; block++) {
      prefetch_to_l2(ahead.at[block] + 2 * kBlockTokens * dim);
      const auto* from = reinterpret_cast<const BFloat16*>(blocks.at[block] + 2 * kBlockTokens * dim);
      UNROLLED for (int at = 0; at < 2 * kBlockTokens; at += kLanes)
        store(scales[at / kBlockTokens] + block * kBlockTokens + at % kBlockTokens, load(from + at));
    }
    for (int64_t tile = 0; tile < tiles; tile++) {
      const int64_t first = rows * tile / tiles, height = rows * (tile + 1) / tiles - first;
      const Query& latest = queries[first + height - 1];
      const int64_t keys = std::min(stop, layer.last_visible(latest.position, latest.source_length) + 1) - start;
      if (keys <= 0) continue;
      Ahead<T> prefetched{(tile ? blocks : ahead).at, 2 * kBlockTokens * dim};
      const int32_t width = round_up(keys, kBlockTokens);
      with_constant<kTileRows>(
          height, [&](auto kRows) { score<T, kRows>(operands + first * dim, dim, blocks, prefetched, width, scores); });
      for (int64_t r = 0; r < height; r++) {
        float* own = scores + r * kStretch;
        for (int32_t at = 0; kInt8 && at < width; at += kLanes)
          store(own + at,
                __builtin_convertvector(read<Ints>(own + at), Vec) * (load(scales[0] + at) * queries[first + r].scale));
        adjust(own, queries[first + r], start, width);
        gains[r] = soften(own, width, scales[1], weights + r * kStretch, sums + r * size + dim);
      }
      with_constant<kTileRows>(height, [&](auto kRows) {
        constexpr int kMost = tile_vectors(kRows);
        for (int64_t column = 0; column < dim; column += kMost * kLanes)
          with_constant<kMost>((dim - column) / kLanes, [&](auto kVectors) {
            weigh<T, kRows, kVectors>(weights, dim, blocks, prefetched, keys, column, sums);
          });
      });
      for (int64_t r = 0; r < height; r++) {
        float* own = sums + r * size;
        for (int64_t at = 0; kInt8 && at < dim; at += kLanes)
          store(own + at, __builtin_convertvector(read<Ints>(own + at), Vec) * gains[r]);
        join(results + (first + r) * size, own, dim);
      }
    }
  }

  // Caps, biases and masks a query's scores for `width` keys from `start`. They stay unscaled.
  void adjust(float* scores, const Query& query, int64_t start, int32_t width) const {
    const int32_t own = query.position - start, first = layer.first_visible(query.position) - start,
                  last = layer.last_visible(query.position, query.source_length) - start;
    if (layer.soft_cap != 0)
      for (int32_t at = 0; at < width; at += kLanes)
        store(scores + at, soft_cap(load(scores + at), layer.soft_cap / layer.scale));
    if (!layer.slopes.empty()) {
      const float slope = layer.slopes[query.head] / layer.scale;
      for (int32_t at = 0; at < width; at += kLanes)
        store(scores + at, load(scores + at) + slope * __builtin_convertvector(lane_numbers() + (at - own), Vec));
    }
    if (layer.distance_bias.data) {
      const float* bias = layer.distance_bias.row<float>(query.head);
      const int32_t columns = layer.distance_bias.columns;
      for (int32_t at = 0; at < width; at += kLanes) {
        const Vec values = load(bias + std::clamp(columns / 2 + at - own, 0, columns - kLanes));
        store(scores + at, load(scores + at) + values * (1 / layer.scale));
      }
    }
    for (int32_t at = 0; at < std::min(first, width); at += kLanes)
      store(scores + at, lane_numbers() >= first - at ? load(scores + at) : -kInfinity);
    for (int32_t at = std::max(0, last + 1) / kLanes * kLanes; at < width; at += kLanes)
      store(scores + at, lane_numbers() <= last - at ? load(scores + at) : -kInfinity);
  }

  // Turns scores into weights, and gives their peak and total. In int8, it returns the weights' scale.
  float soften(float* scores, int32_t width, const float* value_scales, Operand* weights, float* after_sums) const {
    Vec highest = splat(-kInfinity), higher = highest;
    for (int32_t at = 0; at < width; at += kBlockTokens) UNROLLED
      for (int lane = 0; lane < kBlockTokens; lane += kLanes)
        highest = std::exchange(higher, max(highest, load(scores + at + lane)));
    // Finite, because a window may hide a whole stretch from a query.
    const float scale = layer.scale * kLog2E,
                peak = std::max(std::numeric_limits<float>::lowest(), max_lanes(max(highest, higher)) * scale);
    RowSum total;
    Vec largest = splat(1e-30f);
    auto weigh_from = [&]<int Count>(int32_t at) __attribute__((always_inline)) {
      Vec own[Count];
      UNROLLED for (int v = 0; v < Count; v++)
        own[v] = madd(load(scores + at + v * kLanes), splat(scale), splat(-peak));
      exp2_each(own);
      UNROLLED for (int v = 0; v < Count; v++, at += kLanes) {
        total.parts[v % RowSum::kParts] += own[v];
        if constexpr (kInt8) {
          const Vec scaled =
              own[v] > 0 ? own[v] * load(value_scales + at) : 0;  // An unwritten slot may hold any scale.
          store(scores + at, scaled);
          largest = max(largest, scaled);
        } else {
          Product<T>::keep(weights + at, own[v]);
        }
      }
    };
    int32_t done = 0;
    for (; done + 4 * kLanes <= width; done += 4 * kLanes) weigh_from.template operator()<4>(done);
    for (; done < width; done += RowSum::kWidth) weigh_from.template operator()<RowSum::kParts>(done);
    after_sums[kPeak] = peak, after_sums[kTotal] = total.total();
    if constexpr (kInt8) {
      const float top = max_lanes(largest), factor = kWeightTop / top;
      for (int32_t at = 0; at < width; at += kLanes)
        store_shorts(weights + at, __builtin_convertvector(round(load(scores + at) * factor), Ints));
      return top * (1 / kWeightTop);
    }
    return 1;
  }

  const Attention& layer;
  const Cohort cohort;
  const int64_t kv_head, dim = padded_head_dim(layer.head_dim);
  const int64_t first_head = std::max(layer.first_head, (kv_head * layer.group)) - layer.first_head;
  const int64_t heads = std::min(layer.heads, (kv_head + 1) * layer.group - layer.first_head) - first_head;
};

void clear(float* results, int64_t rows, int64_t dim) {
  for (int64_t row = 0; row < rows; row++) results[row * (dim + kAfterSums) + dim + kTotal] = 0;
}

// The threads share the stretches, a wave at a time. A task's first results hold all that earlier waves have joined.
template <class T>
void attend_in_parts(Pool& pool, const std::vector<Task<T>>& tasks, int64_t stretches, int64_t dim, View x, View out) {
  static thread_local Scratch<float> space;
  const int64_t count = tasks.size(), size = dim + kAfterSums;
  std::vector<int64_t> starts{0};
  for (const Task<T>& task : tasks) starts.push_back(starts.back() + task.rows() * size);
  const int64_t stride = starts.back(), wave = std::clamp<int64_t>(kMostSharedFloats / stride, 1, stretches);
  const int64_t each = ceil_div(wave * count, kTasksPerThread * pool.threads()), parts = ceil_div(wave, each);
  float* results = space.get((1 + wave) * stride);
  for (int64_t done = 0; done < stretches; done += wave) {
    auto in_wave = [&](const Task<T>& task) { return std::min(wave, task.stretches() - done); };
    pool.for_each(count * parts, 1, [&](int64_t index) {
      const Task<T>& task = tasks[index / parts];
      const int64_t first = index % parts * each, own = std::min(each, in_wave(task) - first);
      float* to = results + (1 + first) * stride + starts[index / parts];
      for (int64_t at = 0; at < own; at++) clear(to + at * stride, task.rows(), dim);
      if (own > 0) task.attend(x, done + first, own, to, stride, nullptr);
    });
    pool.for_each(count, 1, [&](int64_t index) {
      const Task<T>& task = tasks[index];
      float *joined = results + starts[index], *end = results + starts[index + 1];
      if (done == 0) clear(joined, task.rows(), dim);
      for (int64_t at = 1, own = in_wave(task); at <= own; at++)
        for (float* row = joined; row < end; row += size) join(row, row + at * stride, dim);
      if (done + wave >= stretches) task.write(joined, out);
    });
  }
}

template <class T>
void attend_all(Pool& pool, const Attention& layer, std::span<const Cohort> cohorts, View x, View out) {
  // Going head by head, neighbouring tasks find a prompt's keys in L2.
  const int64_t count = cohorts.size() * layer.kv_heads(), dim = padded_head_dim(layer.head_dim);
  auto task_at = [&](int64_t index) { return Task<T>(layer, cohorts[index % cohorts.size()], index / cohorts.size()); };
  if (pool.threads() > 1 && count < kTasksPerThread * pool.threads()) {
    std::vector<Task<T>> tasks;
    int64_t stretches = 0;
    for (int64_t index = 0; index < count; index++)
      stretches = std::max(stretches, tasks.emplace_back(task_at(index)).stretches());
    if (stretches > 1) return attend_in_parts(pool, tasks, stretches, dim, x, out);
  }
  pool.for_each(count, 1, [&](int64_t index) {
    static thread_local Scratch<float> space;
    const Task<T> task = task_at(index), next = task_at(std::min(index + 1, count - 1));
    float* results = space.get(task.rows() * (dim + kAfterSums));
    clear(results, task.rows(), dim);
    task.attend(x, 0, task.stretches(), results, 0, &next);
    task.write(results, out);
  });
}

}  // namespace

void attend(Pool& pool, const Attention& layer, const Batch& batch, View queries, View out) {
  check_step(layer, batch, !layer.causal);
  for (const Span& span : batch.spans)
    require(!layer.sees_source || span.source_length <= span.start + span.count, "a span ends within its source");
  const std::span cohorts = find_cohorts(layer, batch);
  with_cache_type(layer.cache.dtype, [&]<class T>(T) { attend_all<T>(pool, layer, cohorts, queries, out); });
}

}  // namespace tokenloom::KERNEL_PATH
