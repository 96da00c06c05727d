#include "kv_cache.h"

#include <cmath>

namespace tokenloom::KERNEL_PATH {
namespace {

void rotate(float* head, const float* angles, int64_t pairs) {
  for (int64_t at = 0; at < pairs; at += kLanes) {
    const int64_t left = pairs - at;
    Vec cosine = load(angles + at, left), sine = load(angles + pairs + at, left);
    Vec first = load(head + at, left), second = load(head + pairs + at, left);
    store(head + at, first * cosine - second * sine, left);
    store(head + pairs + at, second * cosine + first * sine, left);
  }
}

// A few of a key's values are often far larger than the rest, and would leave those few levels of int8. A Hadamard
// transform spreads them out, and changes no score, since queries get it too. It mixes runs of up to 64 values.
void spread(float* head, int64_t size) {
  const int64_t run = std::min<int64_t>(size & -size, 64);
  const float gain = 1 / std::sqrt(float(run));
  for (int64_t at = 0; at < size; at += kLanes) {
    Vec x = load(head + at, size - at) * gain;
    UNROLLED for (int step = 1; step < kLanes; step *= 2)
      if (step < run) x = partners(x, step) + ((lane_numbers() & step) != 0 ? -x : x);
    store(head + at, x, size - at);
  }
  for (int64_t step = kLanes; step < run; step *= 2)
    for (int64_t at = 0; at < size; at += kLanes)
      if (!(at & step)) {
        const Vec first = load(head + at), second = load(head + at + step);
        store(head + at, first + second);
        store(head + at + step, first - second);
      }
}

// Turns the values into whole numbers, and returns their scale, which is rounded up to bfloat16.
float to_levels(float* values, int64_t count) {
  const float scale = Vec((Bits(splat(peak_of(values, count) / 127)) + 0xffff) & 0xffff0000)[0], factor = 1 / scale;
  for (int64_t at = 0; at < count; at += kLanes)
    store(values + at, round(load(values + at, count - at) * factor), count - at);
  return scale;
}

template <class T>
void write_piece(const Attention& layer, const Piece& piece, int64_t kv_head, View x) {
  constexpr int kPack = Product<T>::kPack;
  const int64_t size = layer.head_dim, dim = padded_head_dim(size);
  T *keys = HeadCache<T>(layer, piece, kv_head).block(piece.position), *values = keys + kBlockTokens * dim;
  for (int64_t token = 0; token < piece.count; token++) {
    const int64_t slot = (piece.position + token) % kBlockTokens;
    float *key = x.row<float>(piece.row + token) + kv_head * size, *value = key + layer.kv_heads() * size;
    prepare_head(layer, layer.key_norm, piece.row + token, piece.position + token, key);
    if constexpr (HeadCache<T>::kInt8) {
      auto* scales = reinterpret_cast<BFloat16*>(values + kBlockTokens * dim) + slot;
      const float key_scale = to_levels(key, size), value_scale = to_levels(value, size);
      // Rounded weights would hide a value's NaN, so the key passes it on.
      store(scales, splat(key_scale + value_scale * 0), 1);
      store(scales + kBlockTokens, splat(value_scale), 1);
    }
    for (int64_t at = 0; at < dim; at += kLanes) {
      T narrow[kLanes];
      store(narrow, load(key + at, size - at));
      for (int lane = 0; lane < kLanes; lane += kPack)
        std::copy_n(narrow + lane, kPack, keys + (at + lane) * kBlockTokens + slot * kPack);

      store(narrow, load(value + at, size - at));
      T* to = values + (slot / kPack * dim + at) * kPack;
      // The rest of the pack is multiplied by zero until it is written, and zero times a stale NaN is NaN.
      if (slot % kPack == 0) std::fill_n(to, kLanes * kPack, T{});
      for (int lane = 0; lane < kLanes; lane++) to[lane * kPack + slot % kPack] = narrow[lane];
    }
  }
}

}  // namespace

void prepare_head(const Attention& layer, const std::optional<Norm>& norm, int64_t row, int64_t position, float* head) {
  if (norm) normalize_in_place(head, *norm);
  const View& rotary = layer.rotary;
  if (rotary.data) rotate(head, rotary.row<float>(layer.rotary_by_row ? row : position), rotary.columns / 2);
  if (layer.cache.dtype == Dtype::int8) spread(head, layer.head_dim);
}

float peak_of(const float* values, int64_t count) {
  Vec peaks = splat(1e-30f), poison{};
  for (int64_t at = 0; at < count; at += kLanes) {
    const Vec x = load(values + at, count - at);
    peaks = max(peaks, abs(x));
    poison += x * 0;
  }
  return any(poison != 0) ? std::numeric_limits<float>::quiet_NaN() : max_lanes(peaks);
}

void check_step(const Attention& layer, const Batch& batch, bool reads_source) {
  require(batch.fits(layer.table, reads_source), "a span is outside its blocks");
  require(batch.blocks_needed <= layer.cache.rows, "a block is outside the KV cache");
  const int64_t entries = layer.rotary_by_row ? batch.rows() : batch.positions_needed;
  require(!layer.rotary.data || entries <= layer.rotary.rows, "a position is past the context");
}

void write_cache(Pool& pool, const Attention& layer, const Batch& batch, View keys_and_values) {
  check_step(layer, batch, false);
  const int64_t heads = layer.kv_heads();
  with_cache_type(layer.cache.dtype, [&]<class T>(T) {
    pool.for_each(batch.pieces.size() * heads, 8, [&](int64_t index) {
      write_piece<T>(layer, batch.pieces[index / heads], index % heads, keys_and_values);
    });
  });
}

}  // namespace tokenloom::KERNEL_PATH
