#include "low_rank.h"

namespace tokenloom::KERNEL_PATH {
namespace {

// Appends one step of a strip: for each lane, kPack values of its row, or zeros past the matrix's edges.
template <class T>
void append_step(std::vector<T>& packed, View matrix, std::span<const int64_t> rows, int64_t step) {
  constexpr int kPack = Product<T>::kPack;
  for (int64_t row : rows)
    for (int64_t depth = step * kPack; depth < (step + 1) * kPack; depth++)
      packed.push_back(row >= 0 && depth < matrix.columns ? matrix.row<T>(row)[depth] : T{});
}

template <class T>
void keep(const std::vector<T>& packed, Scratch<char>& space) {
  std::ranges::copy(packed, reinterpret_cast<T*>(space.get(packed.size() * sizeof(T))));
}

}  // namespace

LowRank::LowRank(View down_rows, View up_rows, std::span<const int64_t> rows_of_columns)
    : rank(round_up(down_rows.rows, kLanes)) {
  with_type(down_rows.dtype, [&]<class T>(T) {
    constexpr int kPack = Product<T>::kPack;
    std::vector<T> packed;
    for (int64_t first = 0; first < rank; first += kLanes) {
      int64_t rows[kLanes];
      for (int lane = 0; lane < kLanes; lane++) rows[lane] = first + lane < down_rows.rows ? first + lane : -1;
      for (int64_t step = 0; step * kPack < down_rows.columns; step++) append_step(packed, down_rows, rows, step);
    }
    keep(packed, down);

    packed.clear();
    for (size_t first = 0; first < rows_of_columns.size(); first += kLanes) {
      const auto rows = rows_of_columns.subspan(first, kLanes);
      auto used = [&](int64_t depth) {
        return std::ranges::any_of(rows, [&](int64_t row) { return row >= 0 && up_rows.row<T>(row)[depth] != T{}; });
      };
      int64_t begin = 0, end = up_rows.columns;
      while (end > 0 && !used(end - 1)) end--;
      while (begin < end && !used(begin)) begin++;
      bands.push_back({begin / kPack, ceil_div(end, kPack) - begin / kPack, std::ssize(packed)});
      for (int64_t step = begin / kPack; step * kPack < end; step++) append_step(packed, up_rows, rows, step);
    }
    keep(packed, up);
  });
}

}  // namespace tokenloom::KERNEL_PATH
