// Rounds weights to integer codes, with no calibration data.
#pragma once

#include "matrix.h"

namespace tokenloom::KERNEL_PATH {

// A group's codes depend on that group alone, so every split of the rows gives the same ones. The weights are
// first divided by any `input_gains`.
void quantize(Pool& pool, View weight, int code_bits, const float* input_gains, Codes out);

}  // namespace tokenloom::KERNEL_PATH
