#include "experts.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace tokenloom::KERNEL_PATH {
namespace {

// A softmax over the experts, of which the best are kept; among equals, the first. A logit that is not
// finite still yields valid experts, and weights that are NaN.
void choose(const float* logits, const Routing& routing, int32_t* chosen, float* weights) {
  auto probability = [&](int32_t expert) { return exp2(splat(logits[expert] - logits[chosen[0]]) * kLog2E)[0]; };
  float total = 0;
  for (int64_t choice = 0; choice < routing.active; choice++) {
    int32_t best = -1;
    for (int32_t expert = 0; expert < routing.experts; expert++)
      if ((best < 0 || logits[expert] > logits[best]) && std::find(chosen, chosen + choice, expert) == chosen + choice)
        best = expert;
    chosen[choice] = best;
    total += weights[choice] = probability(best);
  }
  float whole = 0;
  for (int32_t expert = 0; expert < routing.experts; expert++) whole += probability(expert);
  if (!routing.normalize || std::isnan(whole)) total = whole;
  for (int64_t choice = 0; choice < routing.active; choice++) weights[choice] /= total;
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
  for (int64_t expert = 0; expert < routing.experts; expert++) {
    const int64_t start = routing.starts[expert], count = routing.starts[expert + 1] - start;
    if (count > 0) linear(pool, x.from_row(start), *matrices[expert], out.from_row(start), count, activation, false);
  }
}

void merge(Pool& pool, View x, const Routing& routing, View out, int64_t rows) {
  pool.for_each(rows, 4, [&](int64_t row) {
    float* to = out.row<float>(row);
    for (int64_t at = 0, left = out.columns; left > 0; at += kLanes, left -= kLanes) {
      Vec sum = load(to + at, left);
      for (int64_t choice = row * routing.active; choice < (row + 1) * routing.active; choice++)
        sum = madd(load(x.row<float>(routing.slots[choice]) + at, left), splat(routing.weights[choice]), sum);
      store(to + at, sum, left);
    }
  });
}

}  // namespace tokenloom::KERNEL_PATH
