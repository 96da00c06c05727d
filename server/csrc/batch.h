// The rows of one step.
#pragma once

#include <algorithm>
#include <tuple>
#include <vector>

#include "view.h"

namespace tokenloom::KERNEL_PATH {

inline constexpr int kBlockTokens = 16;

// A run of one sequence's tokens: its first position, its length, and the sequence's KV blocks.
using Span = std::tuple<int32_t, int32_t, std::vector<int32_t>>;

// The part of a span that lies in one block. Attention never mixes rows of different blocks in a
// tile, so a cached block's values cannot depend on the tokens after it, even non-finite ones.
struct Piece {
  int32_t row, position, count;
  const int32_t* blocks;
};

struct Batch {
  std::vector<int32_t> ids, positions;  // One for each row.
  std::vector<Span> spans;
  std::vector<Piece> pieces;
  int32_t blocks_needed = 0, positions_needed = 0;

  Batch(std::vector<int32_t> row_ids, std::vector<Span> row_spans)
      : ids(std::move(row_ids)), spans(std::move(row_spans)) {
    for (const auto& [start, count, blocks] : spans) {
      const int32_t end = start + count;
      require(start >= 0 && count > 0 && end <= std::ssize(blocks) * kBlockTokens, "a span is outside its blocks");
      const auto [lowest, highest] = std::ranges::minmax(blocks);
      require(lowest >= 0, "a block id is negative");
      blocks_needed = std::max(blocks_needed, highest + 1);
      positions_needed = std::max(positions_needed, end);
      for (int32_t position = start; position < end; position++) {
        if (position == start || position % kBlockTokens == 0)
          pieces.push_back({int32_t(positions.size()), position, 0, blocks.data()});
        pieces.back().count++;
        positions.push_back(position);
      }
    }
    require(spans.empty() || positions.size() == ids.size(), "the spans do not cover the rows");
  }
  Batch(const Batch&) = delete;

  int64_t rows() const { return ids.size(); }
};

}  // namespace tokenloom::KERNEL_PATH
