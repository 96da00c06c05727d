#include "experts.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace tokenloom::KERNEL_PATH {
namespace {

// Moves the best of the `candidates` to their front, in order; among equals, the first. NaN upsets only the order.
void bring_best(const float* scores, std::span<int32_t> candidates, int64_t count) {
  for (auto first = candidates.begin(); first < candidates.begin() + count; first++) {
    const auto best =
        std::max_element(first, candidates.end(), [&](int32_t a, int32_t b) { return scores[a] < scores[b]; });
    std::rotate(first, best, best + 1);
  }
}

// Keeps the experts of the active groups.
void keep_best_groups(const float* scores, const Routing& routing, std::vector<int32_t>& candidates) {
  static thread_local std::vector<float> totals;
  static thread_local std::vector<int32_t> groups;
  const int64_t size = routing.experts / routing.groups;
  totals.clear(), groups.clear();
  for (int32_t group = 0; group < routing.groups; group++) {
    const std::span own = std::span(candidates).subspan(group * size, size);
    bring_best(scores, own, 2);
    totals.push_back(scores[own[0]] + scores[own[1]]);
    groups.push_back(group);
  }
  bring_best(totals.data(), groups, routing.active_groups);
  groups.resize(routing.active_groups);
  std::erase_if(candidates, [&](int32_t expert) { return std::ranges::find(groups, expert / size) == groups.end(); });
}

// A logit that is not finite still yields valid experts.
void choose(const float* logits, const Routing& routing, int32_t* chosen, float* weights) {
  static thread_local std::vector<int32_t> candidates;
  static thread_local Scratch<float> space;
  const int64_t experts = routing.experts, padded = round_up(experts, kLanes);
  float *shares = space.get(2 * padded), *biased = shares + padded;
  candidates.resize(experts);
  std::iota(candidates.begin(), candidates.end(), 0);
  float whole = 1;
  if (routing.sigmoid) {
    for (int64_t at = 0; at < experts; at += kLanes) {
      const Vec share = activate(Activation::sigmoid, load(logits + at, experts - at));
      store(shares + at, share);
      store(biased + at, routing.choice_bias.empty() ? share : share + load(&routing.choice_bias[at], experts - at));
    }
    if (routing.active_groups < routing.groups) keep_best_groups(biased, routing, candidates);
    bring_best(biased, candidates, routing.active);
  } else {
    bring_best(logits, candidates, routing.active);
    for (int64_t at = 0; at < experts; at += kLanes)
      store(shares + at, exp2((load(logits + at, experts - at) - logits[candidates[0]]) * kLog2E));
    whole = std::accumulate(shares, shares + experts, 0.0f);
  }

  float total = 0;
  for (int64_t choice = 0; choice < routing.active; choice++) total += shares[chosen[choice] = candidates[choice]];
  total = routing.normalize && !std::isnan(whole) ? total + 1e-20f : whole;
  for (int64_t choice = 0; choice < routing.active; choice++)
    weights[choice] = shares[chosen[choice]] / total * (routing.gains.empty() ? 1 : routing.gains[chosen[choice]]);
}

}  // namespace

void route(Pool& pool, View logits, View x, Routing& routing, View spread, int64_t rows) {
  const int64_t active = routing.active;
  routing.slots.resize(rows * active);
  routing.weights.resize(rows * active);
  pool.for_each(rows, 8, [&](int64_t row) {
    choose(logits.row<float>(row), routing, &routing.slots[row * active], &routing.weights[row * active]);
  });

  // A counting sort, which turns each chosen expert into its slot.
  routing.starts.assign(routing.experts + 1, 0);
  for (int32_t expert : routing.slots) routing.starts[expert]++;
  std::partial_sum(routing.starts.begin(), routing.starts.end(), routing.starts.begin());
  for (int32_t& entry : routing.slots) entry = --routing.starts[entry];

  with_type(x.dtype, [&]<class T>(T) {
    pool.for_each(rows * active, 16,
                  [&](int64_t at) { std::copy_n(x.row<T>(at / active), x.columns, spread.row<T>(routing.slots[at])); });
  });
}

void expert_linear(Pool& pool, View x, std::span<const Matrix* const> matrices, const Routing& routing, View out,
                   Activation activation) {
  std::vector<MatrixRows> parts;
  for (int64_t expert = 0; expert < routing.experts; expert++)
    if (const int64_t begin = routing.starts[expert], end = routing.starts[expert + 1]; begin < end)
      parts.push_back({matrices[expert], begin, end});
  linear(pool, x, parts, out, activation, false);
}

void merge(Pool& pool, View x, const Routing& routing, View out, int64_t rows, bool add) {
  pool.for_each(rows, 4, [&](int64_t row) {
    float* to = out.row<float>(row);
    for (int64_t at = 0, left = out.columns; left > 0; at += kLanes, left -= kLanes) {
      Vec sum = add ? load(to + at, left) : Vec{};
      for (int64_t choice = row * routing.active; choice < (row + 1) * routing.active; choice++)
        sum = madd(load(x.row<float>(routing.slots[choice]) + at, left), splat(routing.weights[choice]), sum);
      store(to + at, sum, left);
    }
  });
}

}  // namespace tokenloom::KERNEL_PATH
