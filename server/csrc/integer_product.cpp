#include "integer_product.h"

#include <algorithm>

namespace tokenloom::KERNEL_PATH {
namespace {

constexpr int kGroupVectors = kGroup / kLanes;

ALWAYS_INLINE void round_group(const Vec (&x)[kGroupVectors], RoundedGroup& to) {
  Vec peaks{}, poison{}, halves[2] = {};
  UNROLLED for (int v = 0; v < kGroupVectors; v++) {
    peaks = max(peaks, max(abs(x[v]), abs(x[v] + partners(x[v], 1))));
    poison += x[v] * 0;
  }
  // The floor keeps the factor finite. Whatever the values become, a NaN in the scale reaches every output.
  const float peak = std::max(max_lanes(peaks), 1e-30f), factor = 127 / peak;
  UNROLLED for (int v = 0; v < kGroupVectors; v++) {
    const Vec rounded = round(x[v] * factor);
    store(to.values + v * kLanes, rounded);
    halves[2 * v / kGroupVectors] -= rounded;
  }
  const bool finite = !any(poison != 0);
  to.scale = finite ? peak * (1.0f / 127) : std::numeric_limits<float>::quiet_NaN();
  const float first = sum_lanes(halves[0]), second = sum_lanes(halves[1]);
  to.negated_sums[0] = (first + second) * to.scale;
  to.negated_sums[1] = first * to.scale;
  to.negated_sums[2] = second * to.scale;
}

template <class T>
void round_row(const T* x, const Matrix& matrix, RoundedGroup* to) {
  for (int64_t at = 0, end = matrix.steps() * matrix.step_inputs(); at < end; at += kGroup, to++) {
    T gathered[kGroup];
    const bool whole = matrix.order.empty() && at + kGroup <= matrix.depth;
    for (int64_t place = 0; !whole && place < kGroup; place++) {
      const int64_t input = matrix.order.empty() ? at + place : matrix.order[at + place];
      gathered[place] = input >= 0 && input < matrix.depth ? x[input] : T{};
    }
    Vec group[kGroupVectors];
    UNROLLED for (int v = 0; v < kGroupVectors; v++) {
      group[v] = load((whole ? x + at : gathered) + v * kLanes);
      if (!matrix.input_gains.empty()) group[v] *= load(&matrix.input_gains[at + v * kLanes]);
    }
    round_group(group, *to);
  }
}

// What a loop is compiled for. The types of the scales cost little to look at once in a span, so they are not here.
template <int CodeBits, int Span, int TableBits = 0>
struct Coding {
  static constexpr int kLow = low_bits(CodeBits), kHigh = CodeBits - kLow;
  static constexpr int kSpans = kGroup / Span, kSpanSteps = Span / 4;
  static constexpr int kRunSteps = std::min(kSpanSteps, ByteProduct::safe_steps(TableBits ? TableBits : CodeBits));
  static constexpr int kBlockLines = ceil_div((4 * CodeBits + 4) * kTileColumns, kCacheLine);

  static bool fits(const Format& format) {
    return format.bits == CodeBits && format.span == Span && format.table_bits == TableBits;
  }

  template <int Width>
  static ALWAYS_INLINE Bits plane(const char* codes, int step, int v, int to_bit) {
    const Bits stored = read<Bits>(codes + (step * Width / 8 * kTileColumns + v * kLanes) * 4);
    const int bit = step * Width % 8;
    return (bit > to_bit ? stored >> (bit - to_bit) : stored << (to_bit - bit)) & ((1u << Width) - 1) * 0x01010101
                                                                                      << to_bit;
  }

  static ALWAYS_INLINE Bits levels(const Format& format, const char* codes, int step, int v) {
    Bits all = plane<kLow>(codes, step, v, 0);
    if constexpr (kHigh > 0) all |= plane<kHigh>(codes + 4 * kLow * kTileColumns, step, v, kLow);
    if constexpr (TableBits > 0) all = look_up(format.table.data(), all);
    return all;
  }
};

// Adds one span's products. Their sum is an integer, which is whole before it is scaled, so it is rounded only once.
template <class C, int Rows>
ALWAYS_INLINE void add_span(const RoundedGroup* x, int64_t stride, const Format& format, const char* outer,
                            const char* header, const char* codes, int span, float* sums, auto before_step) {
  Ints products[Rows][kTileVectors] = {};
  UNROLLED for (int run = 0; run < C::kSpanSteps; run += C::kRunSteps) {
    Ints partial[Rows][kTileVectors] = {};
    UNROLLED for (int at = 0; at < C::kRunSteps; at++) {
      const int step = span * C::kSpanSteps + run + at;
      keep_order();  // Or GCC gathers the prefetches in one burst, and copies the fp32 sums to the stack.
      before_step(step);
      Bits levels[kTileVectors];
      UNROLLED for (int v = 0; v < kTileVectors; v++)
        levels[v] = C::levels(format, codes, step, v);
      UNROLLED for (int r = 0; r < Rows; r++) {
        UNROLLED for (int v = 0; v < kTileVectors; v++) {
          if (C::kRunSteps == 1) keep_order();  // Reading the values again frees the register that `total` needs.
          const Ints values = Ints{} + read<int32_t>(x[r * stride].values + 4 * step);
          partial[r][v] = ByteProduct::add(levels[v], values, partial[r][v]);
          if (at + 1 == C::kRunSteps) products[r][v] = pinned(products[r][v] + ByteProduct::total(partial[r][v]));
        }
      }
    }
  }

  Vec scales[kTileVectors], offsets[kTileVectors];
  load_factors(format, outer, header, scales, offsets);
  UNROLLED for (int r = 0; r < Rows; r++) {
    const Vec scale = splat(x[r * stride].scale),
              negated_sum = splat(x[r * stride].negated_sums[C::kSpans > 1 ? 1 + span : 0]);
    UNROLLED for (int v = 0; v < kTileVectors; v++) {
      float* to = sums + r * kTileColumns + v * kLanes;
      const Vec sum = madd(__builtin_convertvector(products[r][v], Vec), scales[v] * scale, load(to));
      store(to, madd(offsets[v], negated_sum, sum));
    }
  }
}

// The integer sums fill the registers, so the fp32 ones stay in L1.
template <class C, int Rows>
__attribute__((noinline)) void multiply(const RoundedGroup* x, int64_t stride, const Format& format, Pass pass) {
  const int64_t blocks = format.step_inputs() / kGroup, pace = ceil_div(pass.pace, blocks * C::kBlockLines);
  const int64_t outer_bytes = format.outer_bytes(), span_bytes = format.span_bytes(),
                block_bytes = format.block_bytes();
  if (!pass.resume) std::fill_n(pass.sums, Rows * kTileColumns, 0.0f);
  for (; pass.steps > 0; pass.steps--, pass.ahead += pass.pace) {
    const char *outer = pass.weights, *ahead = pass.ahead;
    auto prefetch = [&](int step) {
      constexpr int kSteps = kGroup / 4;
      UNROLLED for (int line = C::kBlockLines * step / kSteps; line < C::kBlockLines * (step + 1) / kSteps;
                    line++, ahead += pace)
        prefetch_to_l2(ahead);
    };
    pass.weights += outer_bytes;
    for (int64_t block = 0; block < blocks; block++, x++, pass.weights += block_bytes) UNROLLED
      for (int span = 0; span < C::kSpans; span++)
        add_span<C, Rows>(x, stride, format, outer, pass.weights + span * span_bytes,
                          pass.weights + C::kSpans * span_bytes, span, pass.sums, prefetch);
  }
}

// Calls body(coding) with the one that fits the format, and returns whether one does.
template <class Body>
bool with_coding(const Format& format, Body body) {
  auto among = [&](auto... codings) { return ((codings.fits(format) && (body(codings), true)) || ...); };
  return among(Coding<4, 32>{}, Coding<8, 32>{}, Coding<5, 32>{}, Coding<6, 32>{}, Coding<6, 16>{}, Coding<3, 16>{},
               Coding<2, 16>{}, Coding<4, 32, 8>{}, Coding<4, 32, 5>{}, Coding<4, 16, 5>{});
}

}  // namespace

std::span<const RoundedGroup* const> round_inputs(Pool& pool, View x, std::span<const MatrixRows> parts) {
  static thread_local Scratch<RoundedGroup> space;
  static thread_local Scratch<RoundedGroup*> start_space;
  auto groups = [](const Matrix* matrix) {
    return matrix->format.bits && !matrix->format.float8 ? matrix->steps() * matrix->step_inputs() / kGroup : 0;
  };
  int64_t size = 0;
  for (const auto& [matrix, begin, end] : parts) size += (end - begin) * groups(matrix);
  RoundedGroup *next = space.get(size), **starts = start_space.get(parts.size()), **start = starts;
  for (const auto& [matrix, begin, end] : parts) {
    *start++ = groups(matrix) ? next : nullptr;
    next += (end - begin) * groups(matrix);
  }
  if (size > 0)
    with_operand_type(x.dtype, [&]<class T>(T) {
      pool.for_each(parts.back().end, 4, [&](int64_t row) {
        const auto part = std::ranges::upper_bound(parts, row, {}, &MatrixRows::end);
        if (RoundedGroup* own = starts[part - parts.begin()])
          round_row(x.row<T>(row), *part->matrix, own + (row - part->begin) * groups(part->matrix));
      });
    });
  return {starts, parts.size()};
}

void multiply_codes(const RoundedGroup* x, int64_t stride, const Format& format, const Pass& pass) {
  with_coding(format, [&]<class C>(C) {
    with_constant<kTileRows>(pass.rows, [&](auto kRows) { multiply<C, kRows>(x, stride, format, pass); });
  });
}

bool can_multiply(const Format& format) {
  return with_coding(format, [](auto) {});
}

}  // namespace tokenloom::KERNEL_PATH
