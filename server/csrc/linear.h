// The matrix product.
#pragma once

#include <span>

#include "activation.h"
#include "matrix.h"

namespace tokenloom::KERNEL_PATH {

// out = activation(x W' + bias), or out += that. Where the depth is odd, each row of `x` is followed by a zero.
// The parts are in the order of their rows, and their matrices have one dtype. Only a lone one may have adapters.
void linear(Pool& pool, View x, std::span<const MatrixRows> parts, View out, Activation activation, bool add,
            std::span<const AdapterRun> adapter_runs = {});

}  // namespace tokenloom::KERNEL_PATH
