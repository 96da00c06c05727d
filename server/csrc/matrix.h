// Weight matrices, packed for the loops that read them.
#pragma once

#include <span>
#include <vector>

#include "low_rank.h"
#include "pool.h"
#include "view.h"

namespace tokenloom::KERNEL_PATH {

// Quantized weights and the activations that meet them are scaled in groups of this many inputs.
inline constexpr int kGroup = 32;

// A group's weights for one panel. Each stands for scale * (code - zero).
template <int CodeBits>
struct CodeBlock {
  static constexpr int kSteps = kGroup / 4;  // A lane takes four inputs in a step.
  Float16 scales[kTileColumns];
  uint8_t zeros[kTileColumns];
  // With 4 bits, a byte's low half belongs to an even step and its high half to the next.
  uint8_t codes[kSteps * CodeBits / 8][kTileColumns][4];
};

// Weights as [panel][step], so a tile reads one sequential stream. A step is [kTileColumns][pack] values of `dtype`,
// or else a CodeBlock. In a gated matrix, the first half of each panel gates the second.
struct Matrix {
  void* data = nullptr;
  Dtype dtype;  // If it is quantized, that of its adapters.
  int64_t outputs, depth;
  bool gated;
  int code_bits = 0;             // 4 or 8 if it is quantized.
  std::vector<int32_t> order{};  // The input at each place of the groups, or -1 for none. Empty: as they come.
  std::vector<float> bias{};     // [panel][kTileColumns], or empty.
  Adapters adapters{};

  int64_t panel_outputs() const { return gated ? kTileColumns / 2 : kTileColumns; }
  int64_t panels() const { return ceil_div(outputs, panel_outputs()); }
  int64_t padded_depth() const { return round_up(depth, pack_size(dtype)); }

  int64_t steps() const {
    return code_bits ? ceil_div(order.empty() ? depth : std::ssize(order), kGroup) : ceil_div(depth, pack_size(dtype));
  }

  int64_t step_bytes() const {
    if (code_bits) return code_bits == 4 ? sizeof(CodeBlock<4>) : sizeof(CodeBlock<8>);
    return kTileColumns * pack_size(dtype) * with_type(dtype, [](auto value) { return sizeof value; });
  }

  template <class T>
  T* panel(int64_t index) const {
    return reinterpret_cast<T*>(static_cast<char*>(data) + index * steps() * step_bytes());
  }
};

// Quantized weights before they are packed. All three are contiguous.
struct Codes {
  uint8_t* codes;   // [rows][groups][kGroup]
  Float16* scales;  // [rows][groups]
  uint8_t* zeros;   // [rows][groups]
};

// These fill a matrix whose memory starts as zeros. What they read has a row for each output or, when gated, the
// gate's rows and then the others.
void pack(Pool& pool, Matrix& matrix, View weight);
void pack(Pool& pool, Matrix& matrix, Codes weight);
void set_bias(Matrix& matrix, std::span<const float> bias);
void adapt(Matrix& matrix, int32_t adapter, View down, View up);

// out[i] = row ids[i] of a matrix that is not quantized, or out[i] += that row.
void embed(Pool& pool, const Matrix& matrix, std::span<const int32_t> ids, View out, bool add);

}  // namespace tokenloom::KERNEL_PATH
