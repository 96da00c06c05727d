#pragma once

#include <vector>

#include "pool.h"
#include "view.h"

namespace tokenloom::KERNEL_PATH {

struct Norm {
  std::vector<float> weight, bias;  // The bias may be empty.
  float epsilon;
  bool centered;  // LayerNorm when true, RMSNorm when false.
};

void normalize(Pool& pool, View x, const Norm& norm, View out, int64_t rows);

}  // namespace tokenloom::KERNEL_PATH
