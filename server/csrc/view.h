// Memory that Python owns, as the kernels see it.
#pragma once

#include <stdexcept>

#include "simd.h"

namespace tokenloom::KERNEL_PATH {

enum class Dtype { float32, float16, bfloat16, int8 };  // Only a KV cache is in int8.

// Calls body(T{}) with the element type that `dtype` names.
template <class Body>
ALWAYS_INLINE auto with_type(Dtype dtype, Body body) {
  if (dtype == Dtype::bfloat16) return body(BFloat16{});
  if (dtype == Dtype::float16) return body(Float16{});
  return body(float{});
}

template <class Body>
ALWAYS_INLINE auto with_cache_type(Dtype dtype, Body body) {
  return dtype == Dtype::int8 ? body(int8_t{}) : with_type(dtype, body);
}

// The same for a buffer of activations, which is never in float16.
template <class Body>
ALWAYS_INLINE auto with_operand_type(Dtype dtype, Body body) {
  return dtype == Dtype::bfloat16 ? body(BFloat16{}) : body(float{});
}

// The type of the activations that meet weights stored as `dtype`.
inline Dtype operand_dtype(Dtype dtype) { return dtype == Dtype::bfloat16 ? dtype : Dtype::float32; }

inline int pack_size(Dtype dtype) {
  return with_type(dtype, []<class T>(T) { return Product<T>::kPack; });
}

// A matrix whose rows are contiguous.
struct View {
  void* data = nullptr;
  Dtype dtype = Dtype::float32;
  int64_t rows = 0, columns = 0, stride = 0;

  template <class T>
  T* row(int64_t index) const {
    return static_cast<T*>(data) + index * stride;
  }

  View from_row(int64_t index) const {
    void* start = with_type(dtype, [&]<class T>(T) -> void* { return row<T>(index); });
    return {start, dtype, rows - index, columns, stride};
  }
};

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

}  // namespace tokenloom::KERNEL_PATH
