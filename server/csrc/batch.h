// The rows of one step.
#pragma once

#include <algorithm>
#include <vector>

#include "view.h"

namespace tokenloom::KERNEL_PATH {

inline constexpr int kBlockTokens = 16;

using Table = std::vector<int32_t>;

// Once the sequence has `end` tokens, its recurrent state is stored in `slot`.
struct Save {
  int32_t end, slot;
};

// A run of one sequence's tokens.
struct Span {
  int32_t start, count;
  std::vector<Table> tables;  // The sequence's KV blocks in each cache group.
  int32_t source_length, adapter;
  int32_t state;  // The slot that its recurrent state starts from, unless `start` is 0.
  std::vector<Save> saves;
  int32_t row = 0;  // Its first.
};

// The part of a span that lies in one block. In a tile of attention, rows of different blocks meet only keys
// that lie before them all. So a cached block's values cannot depend on the tokens after it, even non-finite ones.
struct Piece {
  int32_t row, position, count, source_length;
  const Table* tables;
};

// Neighbouring rows that use one adapter.
struct AdapterRun {
  int32_t begin, end, adapter;
};

struct Batch {
  std::vector<int32_t> ids, positions;  // One for each row.
  std::vector<Span> spans;
  std::vector<Piece> pieces;
  std::vector<AdapterRun> adapter_runs;
  int32_t blocks_needed = 0, positions_needed = 0;

  Batch(std::vector<int32_t> row_ids, std::vector<Span> row_spans)
      : ids(std::move(row_ids)), spans(std::move(row_spans)) {
    for (auto& [start, count, tables, source_length, adapter, state, saves, row] : spans) {
      row = positions.size();
      const int32_t end = start + count;
      require(start >= 0 && count > 0, "a span is empty");
      for (const Table& table : tables) note_blocks(table);
      positions_needed = std::max(positions_needed, end);
      for (int32_t position = start; position < end; position++) {
        if (position == start || position % kBlockTokens == 0)
          pieces.push_back({row + position - start, position, 0, source_length, tables.data()});
        pieces.back().count++;
        positions.push_back(position);
      }
      if (!adapter) continue;
      if (adapter_runs.empty() || adapter_runs.back().adapter != adapter || adapter_runs.back().end != row)
        adapter_runs.push_back({row, row, adapter});
      adapter_runs.back().end += count;
    }
    require(spans.empty() || positions.size() == ids.size(), "the spans do not cover the rows");
  }
  Batch(const Batch&) = delete;

  int64_t rows() const { return ids.size(); }

  // Whether every span has a table of this number, with room for its source or else for its own tokens.
  bool fits(size_t table, bool source) const {
    return std::ranges::all_of(spans, [&](const Span& span) {
      const int32_t tokens = source ? span.source_length : span.start + span.count;
      return table < span.tables.size() && tokens > 0 && tokens <= std::ssize(span.tables[table]) * kBlockTokens;
    });
  }

  // Whether every span's saves lead to its end, within so many slots.
  bool has_states(int64_t slots) const {
    return std::ranges::all_of(spans, [&](const Span& span) {
      int32_t position = span.start;
      for (const Save& save : span.saves) {
        if (save.end <= position || save.slot < 0 || save.slot >= slots) return false;
        position = save.end;
      }
      return position == span.start + span.count && span.state >= 0 && span.state < slots;
    });
  }

 private:
  void note_blocks(const Table& blocks) {
    if (blocks.empty()) return;
    const auto [lowest, highest] = std::ranges::minmax(blocks);
    require(lowest >= 0, "a block id is negative");
    blocks_needed = std::max(blocks_needed, highest + 1);
  }
};

}  // namespace tokenloom::KERNEL_PATH
