#pragma once

#include <vector>

#include "simd.h"

namespace tokenloom::KERNEL_PATH {

// Aligned working memory that grows to the largest size asked for. Its contents are undefined.
template <class T>
class Scratch {
 public:
  T* get(int64_t count) {
    const size_t lines = ceil_div(count * sizeof(T), kCacheLine);
    if (lines > lines_.size()) lines_.resize(lines);
    return reinterpret_cast<T*>(lines_.data());
  }

  const T* data() const { return reinterpret_cast<const T*>(lines_.data()); }

 private:
  struct alignas(kCacheLine) Line {
    char bytes[kCacheLine];
  };
  std::vector<Line> lines_;
};

}  // namespace tokenloom::KERNEL_PATH
