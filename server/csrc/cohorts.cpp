#include "cohorts.h"

namespace tokenloom::KERNEL_PATH {
namespace {

// With more queries, reading the keys would take next to none of a cohort's time, and its sums would leave L1.
constexpr int64_t kMostQueries = 48;

// The whole stretches that every query of the piece sees.
std::span<const int32_t> settled_blocks(const Attention& layer, const Piece& piece) {
  const int64_t tokens = layer.window ? 0 : layer.causal ? piece.position : piece.source_length;
  return std::span(piece.tables[layer.table]).first(tokens / kStretch * (kStretch / kBlockTokens));
}

}  // namespace

std::span<const Cohort> find_cohorts(const Attention& layer, const Batch& batch) {
  static thread_local std::vector<Member> members;
  static thread_local std::vector<Cohort> cohorts;
  members.clear(), cohorts.clear();
  for (const Piece& piece : batch.pieces) members.push_back({&piece, 0});
  auto settled = [&](const Member& member) { return settled_blocks(layer, *member.piece); };
  auto precedes = [&](const Member& a, const Member& b) {
    if (a.piece->tables == b.piece->tables) return a.piece->position < b.piece->position;
    const auto first = settled(a), second = settled(b);
    const auto order = std::lexicographical_compare_three_way(first.begin(), first.end(), second.begin(), second.end());
    return order != 0 ? order < 0 : a.piece->row < b.piece->row;
  };
  if (batch.spans.size() > 1) std::ranges::sort(members, precedes);

  int64_t queries = 0;
  for (Member& member : members) {
    const int64_t own = member.piece->count * std::min(layer.group, layer.heads);
    if (!cohorts.empty() && queries + own <= kMostQueries) {
      const auto blocks = settled(member);
      const int64_t same = std::ranges::mismatch(blocks, settled(cohorts.back().back())).in1 - blocks.begin();
      member.common = same * kBlockTokens / kStretch * kStretch;
    }
    if (member.common)
      cohorts.back() = {cohorts.back().data(), cohorts.back().size() + 1}, queries += own;
    else
      cohorts.emplace_back(&member, 1), queries = own;
  }
  return cohorts;
}

}  // namespace tokenloom::KERNEL_PATH
