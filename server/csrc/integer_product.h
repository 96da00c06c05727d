// The multiplication loop for quantized weights.
//
// A row's inputs are rounded to 8 bits, each group with a scale of its own. The scale also keeps the sum of each
// pair of inputs within 128, so that a pair's products with any two levels fit in 16 bits. A span's products add up
// exactly, as integers, and the spans' sums are then added in fp32 in order, so no output depends on another row or
// column.
#pragma once

#include "matrix.h"
#include "tile.h"

namespace tokenloom::KERNEL_PATH {

struct RoundedGroup {
  int8_t values[kGroup];
  float scale;  // Not finite if an input is not.
  // Of the rounded inputs: all of them, and each half. Times a span's offset, that is its part of the product.
  float negated_sums[3];
};

// For each part, [row][its matrix's groups], or null unless that has integer levels. Valid until this thread's next
// call.
std::span<const RoundedGroup* const> round_inputs(Pool& pool, View x, std::span<const MatrixRows> parts);

// `x` is the first row's first group, and `stride` the groups in a row.
void multiply_codes(const RoundedGroup* x, int64_t stride, const Format& format, const Pass& pass);

// Whether there is a loop for it.
bool can_multiply(const Format& format);

}  // namespace tokenloom::KERNEL_PATH
