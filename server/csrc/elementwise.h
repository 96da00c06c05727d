// Operations on each element of an fp32 buffer.
#pragma once

#include "pool.h"
#include "view.h"

namespace tokenloom::KERNEL_PATH {

// out = function(x, out), a vector at a time. `x` may be `out`.
template <class Function>
void map_rows(Pool& pool, View x, View out, int64_t rows, Function function) {
  constexpr int64_t kRunElements = 8192;
  pool.for_each(rows, ceil_div(kRunElements, out.columns), [&](int64_t row) {
    const float* from = x.row<float>(row);
    float* to = out.row<float>(row);
    for (int64_t at = 0, left = out.columns; left > 0; at += kLanes, left -= kLanes)
      store(to + at, function(load(from + at, left), load(to + at, left)), left);
  });
}

}  // namespace tokenloom::KERNEL_PATH
