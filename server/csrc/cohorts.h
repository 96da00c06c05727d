// Gathers the pieces of a step that start with the same blocks, so that attention reads those once for all of them.
#pragma once

#include <span>

#include "attention.h"

namespace tokenloom::KERNEL_PATH {

struct Member {
  const Piece* piece;
  int32_t common;  // It and the member before it have the same blocks for so many tokens, and see them all.
};

using Cohort = std::span<const Member>;

// Each piece is in one. They are valid until this thread's next call.
std::span<const Cohort> find_cohorts(const Attention& layer, const Batch& batch);

}  // namespace tokenloom::KERNEL_PATH
