// The multiplication loop for quantized weights.
//
// A row's inputs are rounded to 8 bits, each group with a scale of its own. A group's products add up exactly, as
// integers, and the groups' sums are then added in fp32 in order, so no output depends on another row or column.
#pragma once

#include "matrix.h"
#include "tile.h"

namespace tokenloom::KERNEL_PATH {

struct RoundedGroup {
  int8_t values[kGroup];
  float scale;          // Not finite if an input is not.
  int32_t negated_sum;  // Of `values`. Times a zero point, it is that point's part of the product.
};

// [row][the matrix's groups], valid until this thread's next call.
const RoundedGroup* round_inputs(Pool& pool, View x, int64_t rows, const Matrix& matrix);

// `x` is the first row's first group, and `stride` the groups in a row.
void multiply_codes(const RoundedGroup* x, int64_t stride, int code_bits, const Pass& pass);

}  // namespace tokenloom::KERNEL_PATH
