#include "quantize.h"

#include <algorithm>

namespace tokenloom::KERNEL_PATH {
namespace {

// Each lane works on a group of its own, so that nothing is summed across lanes.
struct Groups {
  Vec values[kGroup];
  float top;  // The highest code.

  ALWAYS_INLINE Vec code(int at, Vec factor, Vec zero) const {
    return min(max(round(madd(values[at], factor, zero)), Vec{}), splat(top));
  }
};

struct Grid {
  Vec scale, zero;
};

// Lets each end of a group's range lie a little inside or outside the last code, fits a line to each such rounding by
// least squares, and keeps the closest. With 8 bits there is next to nothing to gain.
Grid choose_grid(const Groups& groups, bool search) {
  Vec low{}, high{}, total{};
  for (Vec value : groups.values) low = min(value, low), high = max(value, high), total += value;
  const Vec range = max(high - low, splat(1e-20f)), mean = total * (1.0f / kGroup);
  Grid best{range / groups.top, -low * groups.top / range};
  if (!search) return best;
  Vec best_fit{};
  for (float below : {-0.3f, 0.3f})
    for (float above : {-0.35f, 0.05f, 0.45f}) {
      const Vec factor = (groups.top + below + above) / range, zero = -low * factor - below;
      Vec codes{}, squares{}, products{};
      for (int at = 0; at < kGroup; at++) {
        const Vec code = groups.code(at, factor, zero);
        codes += code;
        squares = madd(code, code, squares);
        products = madd(code, groups.values[at], products);
      }
      const Vec covariance = products - codes * mean, variance = squares - codes * codes * (1.0f / kGroup);
      const Vec scale = covariance / variance, fit = scale * covariance,
                fitted = codes * (1.0f / kGroup) - mean / scale;
      // A zero point's byte holds only so much, and a fit that is NaN fails too.
      const Ints better = fit > best_fit && variance > 0 && scale > 0 && fitted >= 0 && fitted <= groups.top + 0.5f;
      best = {better ? scale : best.scale, better ? fitted : best.zero};
      best_fit = better ? fit : best_fit;
    }
  return best;
}

// Up to kLanes groups of one row. `count` values are there, and the rest count as zeros.
template <class T>
void quantize_groups(const T* weights, int64_t count, int code_bits, const float* gains, Codes out) {
  Groups groups{.values = {}, .top = float((1 << code_bits) - 1)};
  float widened[kLanes * kGroup] = {};
  for (int64_t at = 0; at < count; at += kLanes) {
    const Vec values = load(weights + at, count - at);
    store(widened + at, gains ? values / load(gains + at, count - at) : values, count - at);
  }
  Vec poison{};
  for (int at = 0; at < kGroup; at++) {
    UNROLLED for (int lane = 0; lane < kLanes; lane++)
      groups.values[at][lane] = widened[lane * kGroup + at];
    poison += groups.values[at] * 0;
  }

  const Grid grid = choose_grid(groups, code_bits < 8);
  const float zero_step = (1 << code_bits) / 256.0f;
  const Vec zero = round(grid.zero / zero_step);
  Float16 scales[kLanes];
  uint8_t zeros[kLanes];
  store(scales, max(grid.scale, splat(0x1p-24f)) + poison);  // The least that float16 holds.
  store_bytes(zeros, __builtin_convertvector(zero, Ints));
  const int64_t lanes = ceil_div(count, kGroup);
  std::memcpy(out.scales, scales, lanes * sizeof(Float16));
  std::copy_n(zeros, lanes, out.offsets);

  const Vec factor = 1 / load(scales);
  for (int at = 0; at < kGroup; at += 4) {
    Bits four{};
    UNROLLED for (int byte = 0; byte < 4; byte++) {
      const Ints code = __builtin_convertvector(groups.code(at + byte, factor, zero * zero_step), Ints);
      four |= Bits(code & int32_t(groups.top)) << 8 * byte;
    }
    for (int lane = 0; lane < lanes; lane++) write<uint32_t>(out.codes + lane * kGroup + at, four[lane]);
  }
}

}  // namespace

void quantize(Pool& pool, View weight, int code_bits, const float* input_gains, Codes out) {
  const int64_t groups = ceil_div(weight.columns, kGroup);
  with_type(weight.dtype, [&]<class T>(T) {
    pool.for_each(weight.rows, 16, [&](int64_t row) {
      for (int64_t input = 0; input < weight.columns; input += kLanes * kGroup) {
        const int64_t at = row * groups + input / kGroup;
        quantize_groups(weight.row<T>(row) + input, std::min<int64_t>(kLanes * kGroup, weight.columns - input),
                        code_bits, input_gains ? input_gains + input : nullptr,
                        {out.codes + at * kGroup, out.scales + at * sizeof(Float16), out.offsets + at});
      }
    });
  });
}

}  // namespace tokenloom::KERNEL_PATH
