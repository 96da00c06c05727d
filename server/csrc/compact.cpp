#include "compact.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace tokenloom::KERNEL_PATH {
namespace {

using P = Product<BFloat16>;

// With more exceptions than one in so many values, the loop would spend its gain on them.
constexpr int64_t kValuesPerException = 256;

// Two of a unit's four vectors, but for the exceptions.
ALWAYS_INLINE void decode_half(const char* unit, int half, const uint8_t* high_bytes, Bits* pairs) {
  const Bits indices = mask_from_memory<0x0f0f0f0f>(read<Bits>(unit + 2 * sizeof(Bits)) >> 4 * half);
  interleave(read<Bits>(unit + half * sizeof(Bits)), look_up(high_bytes, indices), pairs);
}

ALWAYS_INLINE void decode(const char* unit, const uint8_t* high_bytes, BFloat16* to) {
  UNROLLED for (int half = 0; half < 2; half++) {
    Bits pairs[2];
    decode_half(unit, half, high_bytes, pairs);
    UNROLLED for (int v = 0; v < 2; v++)
      write(to + (2 * half + v) * 2 * kLanes, pairs[v]);
    keep_order();  // Or GCC keeps these in the registers that the sums need.
  }
}

std::array<int64_t, 256> count_high_bytes(Pool& pool, View weight) {
  std::atomic<int64_t> shared[256] = {};
  pool.for_runs(weight.rows, ceil_div(1 << 18, weight.columns), 1, [&](int64_t begin, int64_t end) {
    uint32_t counts[4][256] = {};  // With one table, each count would wait for the last.
    for (int64_t row = begin; row < end; row++)
      for (int64_t at = 0; at < weight.columns; at += 4) UNROLLED
        for (int table = 0; table < 4; table++) counts[table][uint16_t(weight.row<BFloat16>(row)[at + table]) >> 8]++;
    for (int byte = 0; byte < 256; byte++)
      if (const int64_t count = counts[0][byte] + counts[1][byte] + counts[2][byte] + counts[3][byte])
        shared[byte] += count;
  });
  std::array<int64_t, 256> counts;
  std::ranges::copy(shared, counts.begin());
  return counts;
}

// Where a tile stands. The unit that it multiplies next is already in `plain`.
struct Walk {
  const P::Operand* x;
  const char *following, *ahead;
  BFloat16 *plain, *next_plain;
  const int64_t stride, pace, panel_bytes;
  const int64_t advance;  // Of `plain` in two units. With 0, the two take turns.
  const uint8_t* const high_bytes;
  float* const sums;
};

// Up to so many rows leave registers to decode into.
constexpr int kDirectRows = P::kPasses == 1 ? kTileRows : 5;
constexpr int kTileSums = kTileRows * kTileColumns, kUnitLines = ceil_div(kUnitBytes, kCacheLine);

template <int Rows>
ALWAYS_INLINE void add_plain(Tile<BFloat16, Rows, kTileVectors>& tile, const P::Operand* x, int64_t stride,
                             const BFloat16* plain) {
  UNROLLED for (int input = 0; input < kUnitInputs; input += 2, x += 2)
    tile.step(x, stride, [&](int v) { return plain + input * kTileColumns + 2 * v * kLanes; });
}

// Each unit is decoded while the one before it is multiplied. It prefetches Lines lines for each.
template <int Rows, int Lines>
__attribute__((noinline)) void multiply_through_memory(Walk& walk, int64_t units) {
  Tile<BFloat16, Rows, kTileVectors> tile;
  tile.resume(walk.sums, kTileColumns);
  auto [x, following, ahead, plain, next_plain, stride, pace, panel_bytes, advance, high_bytes, sums] = walk;
  do {
    UNROLLED for (int line = 0; line < Lines; line++)
      prefetch_to_l2(ahead + line * kCacheLine);
    decode(following, high_bytes, next_plain);
    add_plain(tile, x, stride, plain);
    plain = std::exchange(next_plain, plain + advance);
    x += kUnitInputs, following += kUnitBytes, ahead += pace;
  } while (--units);
  walk.x = x, walk.following = following, walk.ahead = ahead, walk.plain = plain, walk.next_plain = next_plain;
  tile.save(sums, kTileColumns);
}

template <int Rows, int Panels>
__attribute__((noinline)) void multiply_directly(Walk& walk, int64_t units) {
  Tile<BFloat16, Rows, kTileVectors> tiles[Panels];
  auto [x, following, ahead, plain, next_plain, stride, pace, panel_bytes, advance, high_bytes, sums] = walk;
  UNROLLED for (int p = 0; p < Panels; p++) {
    tiles[p].resume(sums + p * kTileSums, kTileColumns);
    add_plain(tiles[p], x, stride, plain + p * kUnitValues);
  }
  for (x += kUnitInputs;; following += kUnitBytes) {
    UNROLLED for (int p = 0; p < Panels; p++) UNROLLED
      for (int line = 0; line < kUnitLines; line++) prefetch_to_l2(ahead + p * panel_bytes + line * kCacheLine);
    ahead += kUnitBytes;
    if (!--units) break;
    UNROLLED for (int half = 0; half < 2; half += kTileVectors / 2, x += 2) UNROLLED
      for (int p = 0; p < Panels; p++) {
        Bits pairs[kTileVectors];
        UNROLLED for (int v = 0; v < kTileVectors; v += 2)
          decode_half(following + p * panel_bytes, half + v / 2, high_bytes, pairs + v);
        tiles[p].add(x, stride, [&](int v, int pass) { return P::of_pairs(pairs[v], pass); });
      }
  }
  UNROLLED for (int p = 0; p < Panels; p++) {
    tiles[p].save(sums + p * kTileSums, kTileColumns);
    decode(following + p * panel_bytes, high_bytes, plain + p * kUnitValues);
  }
  walk.x = x, walk.following = following + kUnitBytes, walk.ahead = ahead;
}

}  // namespace

std::optional<Compact> Compact::choose(Pool& pool, View weight) {
  const bool fits = weight.columns % 4 == 0 && weight.columns > 0 && weight.columns * kTileColumns < 1 << 23;
  if (!kQuickLookUp || weight.dtype != Dtype::bfloat16 || !fits) return std::nullopt;
  const std::array<int64_t, 256> counts = count_high_bytes(pool, weight);
  std::array<uint8_t, 256> bytes;
  std::iota(bytes.begin(), bytes.end(), 0);
  std::ranges::partial_sort(bytes, bytes.begin() + 16, std::greater{}, [&](uint8_t byte) { return counts[byte]; });
  Compact compact{};
  std::copy_n(bytes.begin(), 16, compact.high_bytes.begin());
  int64_t exceptions = weight.rows * weight.columns;
  for (uint8_t byte : compact.high_bytes) exceptions -= counts[byte];
  if (exceptions * kValuesPerException > weight.rows * weight.columns) return std::nullopt;
  return compact;
}

void Compact::encode(const BFloat16* values, int64_t first, int64_t units, char* to,
                     std::vector<Exception>& found) const {
  AllBytes common[16];
  for (int index = 0; index < 16; index++) common[index] = AllBytes{} + high_bytes[index];
  for (int64_t unit = first; unit < first + units; unit++, values += kUnitValues, to += kUnitBytes) {
    Bits indices{}, wrong{};
    UNROLLED for (int half = 0; half < 2; half++) {
      const Bits one = read<Bits>(values + 4 * half * kLanes), other = read<Bits>(values + (4 * half + 2) * kLanes);
      write(to + half * sizeof(Bits), low_bytes(one, other));
      const Bits high = low_bytes(one >> 8, other >> 8);
      AllBytes own{};
      UNROLLED for (uint8_t index = 1; index < 16; index++)
        own |= AllBytes(AllBytes(high) == common[index]) & index;
      indices |= Bits(own) << 4 * half;
      wrong |= look_up(high_bytes.data(), Bits(own)) ^ high;
    }
    write(to + 2 * sizeof(Bits), indices);
    if (!any(wrong != 0)) continue;
    BFloat16 decoded[kUnitValues];
    decode(to, high_bytes.data(), decoded);
    for (int at = 0; at < kUnitValues; at++)
      if (values[at] != decoded[at]) found.push_back((unit * kUnitValues + at) << 8 | uint16_t(values[at]) >> 8);
  }
}

CompactReader Compact::reader(const char* panel_data, int64_t panel, int64_t unit) const {
  const Exception* next = &exceptions[starts[panel]];
  if (unit > 0) next = std::lower_bound(next, &exceptions[starts[panel + 1] - 1], Exception(unit * kUnitValues << 8));
  return {panel_data + unit * kUnitBytes, high_bytes.data(), next, unit};
}

void CompactReader::read_column(int64_t units, int64_t column, BFloat16* to) const {
  for (int input = 0; input < kUnitInputs; input++) {
    const int at = (input / 2 * kTileColumns + column) * 2 + input % 2, vector = at / (2 * kLanes);
    const int half = vector / 2, byte = at % (2 * kLanes) / 8 * 16 + vector % 2 * 8 + at % 8;  // As in `interleave`.
    const auto* from = reinterpret_cast<const uint8_t*>(data) + byte;
    for (int64_t done = 0; done < units; done++, from += kUnitBytes)
      to[done * kUnitInputs + input] =
          BFloat16(high_bytes[from[2 * sizeof(Bits)] >> 4 * half & 15] << 8 | from[half * sizeof(Bits)]);
  }
  for (const Exception* one = next; unit_of(*one) < unit + units; one++)
    if (const int64_t at = (*one >> 8) - unit * kUnitValues; at / 2 % kTileColumns == column)
      reinterpret_cast<uint8_t*>(to + at / (2 * kTileColumns) * 2 + at % 2)[1] = *one;
}

void multiply_compact(const P::Operand* x, int64_t stride, std::span<CompactReader> panels, const Pass& pass,
                      BFloat16* plain) {
  void (*loop)(Walk&, int64_t) = nullptr;
  with_constant<kTileRows>(pass.rows, [&](auto kRows) {
    if constexpr (kRows <= kDirectRows)
      if (!plain)
        return with_constant<panels_at_once(kRows)>(panels.size(),
                                                    [&](auto kPanels) { loop = multiply_directly<kRows, kPanels>; });
    loop = pass.pace > kCacheLine ? multiply_through_memory<kRows, kUnitLines> : multiply_through_memory<kRows, 1>;
  });
  alignas(kCacheLine) BFloat16 passing[2 * kUnitValues];
  const int64_t count = panels.size(), first = panels[0].unit, end = first + pass.steps;
  BFloat16* const start = plain ? plain : passing;
  Walk walk{.x = x,
            .following = panels[0].data + kUnitBytes,
            .ahead = pass.ahead,
            .plain = start,
            .next_plain = start + kUnitValues,
            .stride = stride,
            .pace = pass.pace,
            .panel_bytes = pass.steps * kUnitBytes,
            .advance = plain ? 2 * kUnitValues : 0,
            .high_bytes = panels[0].high_bytes,
            .sums = pass.sums};
  for (int64_t p = 0; p < count; p++) {
    if (!pass.resume) std::fill_n(pass.sums + p * kTileSums, pass.rows * kTileColumns, 0.0f);
    decode(panels[p].data, walk.high_bytes, walk.plain + p * kUnitValues);
  }
  // From here on, a panel's prefetch goes on in the one that will take its place.
  const int64_t turn = count > 1 ? end - (pass.ahead - panels[0].data) / kUnitBytes : end;
  for (int64_t unit = first, stop; unit < end; unit = stop) {
    if (unit == turn) walk.ahead += (count - 1) * walk.panel_bytes;
    stop = unit < turn ? turn : end;
    for (int64_t p = 0; p < count; p++) {
      for (const Exception*& next = panels[p].next; unit_of(*next) == unit; next++)
        reinterpret_cast<uint8_t*>(walk.plain + p * kUnitValues + (*next >> 8) % kUnitValues)[1] = *next;
      stop = std::min(stop, unit_of(*panels[p].next));
    }
    loop(walk, stop - unit);
  }
}

}  // namespace tokenloom::KERNEL_PATH
