// Attention over a paged KV cache.
#pragma once

#include <optional>

#include "batch.h"
#include "norm.h"
#include "pool.h"

namespace tokenloom::KERNEL_PATH {

// Keys are taken in stretches, which start at absolute positions. Each is summed from zero, and the stretches are then
// joined in order. So a query gets the same bits alone or in a prompt, and from one thread or from one for each
// stretch.
inline constexpr int kStretch = 256;

// One layer's attention on one rank.
struct Attention {
  View cache;   // A row for each block, as kv_cache.h says.
  View rotary;  // [position][cosines, sines], or no data.
  int64_t heads, head_dim;
  int64_t group;       // Query heads for each KV head, in the whole model.
  int64_t first_head;  // This rank's first query head, counted from the start of its group.
  float scale;
  int64_t window;             // A query sees this many keys, its own included, in each direction that it looks. 0: all.
  float soft_cap;             // 0: none.
  std::vector<float> slopes;  // ALiBi's, for each of this rank's heads, or empty.
  std::vector<float> sinks;   // For each head, a score that stands for no value. Or empty.
  std::optional<Norm> query_norm, key_norm;
  size_t table;        // Which of a span's block tables it goes by.
  bool causal;         // Whether a query sees its own sequence's past, or else its whole source.
  bool sees_source;    // Whether a causal query also sees what lies ahead of it, up to its span's source length.
  bool rotary_by_row;  // Whether `rotary` has an entry for each of the step's rows, and not for each position.
  // [head][a key's position less its query's, with 0 in the middle], or no data. The first and the last kLanes of a
  // row are each all equal, and also stand for every greater distance.
  View distance_bias;

  int64_t kv_heads() const { return ceil_div(first_head + heads, group); }

  int64_t first_visible(int64_t position) const { return window ? std::max<int64_t>(0, position - window + 1) : 0; }

  int64_t last_visible(int64_t position, int64_t source_length) const {
    if (causal) return sees_source ? std::max(position, source_length - 1) : position;
    return (window ? std::min(source_length, position + window) : source_length) - 1;
  }
};

// `queries` are fp32. Blocks wholly behind the window are never read.
void attend(Pool& pool, const Attention& attention, const Batch& batch, View queries, View out);

}  // namespace tokenloom::KERNEL_PATH
