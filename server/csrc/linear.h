// Packed weight matrices, and the operations that read them.
#pragma once

#include <span>
#include <vector>

#include "low_rank.h"
#include "pool.h"
#include "view.h"

namespace tokenloom::KERNEL_PATH {

enum class Activation { none, silu, gelu, gelu_tanh, relu };

// Weights as [panel][depth / pack][kTileColumns][pack], so a tile reads one sequential stream.
// In a gated matrix, the first half of each panel gates the second.
struct Matrix {
  void* data;
  Dtype dtype;
  int64_t outputs, depth;
  bool gated;
  std::vector<float> bias;  // [panel][kTileColumns], or empty.
  Adapters adapters{};

  int64_t panel_outputs() const { return gated ? kTileColumns / 2 : kTileColumns; }
  int64_t panels() const { return ceil_div(outputs, panel_outputs()); }
  int64_t padded_depth() const { return round_up(depth, pack_size(dtype)); }
  int64_t panel_elements() const { return padded_depth() * kTileColumns; }
};

// Fills `matrix`, whose memory starts as zeros, from `weight`, [outputs, depth] or, when gated, the gate's rows and
// then the others. `bias` is in the same order, or empty.
void pack(Pool& pool, Matrix& matrix, View weight, std::span<const float> bias);

// Gives the matrix an adapter's factors. The rows of `up` are in the order of the weight's.
void adapt(Matrix& matrix, int32_t adapter, View down, View up);

// out = activation(x W' + bias), or out += that. Where the depth is odd, each row of `x` is
// followed by a zero.
void linear(Pool& pool, View x, const Matrix& matrix, View out, int64_t rows, Activation activation, bool add,
            std::span<const AdapterRun> adapter_runs = {});

// out[i] = row ids[i] of the matrix, or out[i] += that row.
void embed(Pool& pool, const Matrix& matrix, std::span<const int32_t> ids, View out, bool add);

}  // namespace tokenloom::KERNEL_PATH
