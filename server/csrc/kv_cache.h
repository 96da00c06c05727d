// How keys and values are stored.
//
// For each KV head, a block holds keys as [dim / pack][token][pack] and then values as [token / pack][dim][pack]: the
// layouts that a Tile multiplies. In int8, each key's scale and then each value's follow, in bfloat16.
#pragma once

#include "attention.h"
#include "simd_bytes.h"

namespace tokenloom::KERNEL_PATH {

constexpr int64_t padded_head_dim(int64_t head_dim) { return round_up(head_dim, kLanes); }

constexpr int64_t head_block_elements(int64_t head_dim, bool int8) {
  return 2 * kBlockTokens * (padded_head_dim(head_dim) + (int8 ? sizeof(BFloat16) : 0));
}

// One head of one sequence.
template <class T>
struct HeadCache {
  static constexpr bool kInt8 = std::is_same_v<T, int8_t>;

  HeadCache(const Attention& layer, const Piece& piece, int64_t kv_head)
      : cache_(layer.cache),
        blocks_(piece.tables[layer.table].data()),
        head_(kv_head),
        heads_(layer.kv_heads()),
        size_(head_block_elements(layer.head_dim, kInt8)) {}

  // A block's size is often a power of two. If a head had the same place in each, all its keys would compete for the
  // same few sets of the processor's caches. So its place turns with the block's number.
  T* block(int64_t position) const {
    const uint32_t block = blocks_[position / kBlockTokens];
    return cache_.row<T>(block) + (block + head_) % heads_ * size_;
  }

 private:
  const View& cache_;
  const int32_t* blocks_;
  uint32_t head_, heads_;
  int64_t size_;
};

// Norms and rotates a query or a key of the step's `row`, in place.
void prepare_head(const Attention& layer, const std::optional<Norm>& norm, int64_t row, int64_t position, float* head);

// The largest magnitude, or NaN if a value is not finite. It is never so small that it has no finite inverse.
float peak_of(const float* values, int64_t count);

void check_step(const Attention& layer, const Batch& batch, bool reads_source);

// Caches every row's keys and then values, which are fp32 and are changed in place.
void write_cache(Pool& pool, const Attention& attention, const Batch& batch, View keys_and_values);

}  // namespace tokenloom::KERNEL_PATH
