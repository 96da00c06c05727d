#include "program.h"

namespace tokenloom::KERNEL_PATH {
namespace {

bool holds(View view, Dtype dtype, int64_t columns) { return view.dtype == dtype && view.columns == columns; }

}  // namespace

void Program::embed(const Matrix& table, View out, bool by_position) {
  require(!table.gated && holds(out, Dtype::float32, table.depth), "embed: the output does not fit the table");
  append({out}, [=, this, &table](const Batch& batch) {
    KERNEL_PATH::embed(pool_, table, by_position ? batch.positions : batch.ids, out, by_position);
  });
}

void Program::select(View x, View out) {
  require(x.dtype == Dtype::float32 && holds(out, x.dtype, x.columns), "select: the output does not fit the input");
  append({out}, [=](const Batch& batch) {
    for (int64_t row = 0; row < batch.rows(); row++) {
      require(batch.ids[row] >= 0 && batch.ids[row] < x.rows, "select: no such row");
      std::copy_n(x.row<float>(batch.ids[row]), x.columns, out.row<float>(row));
    }
  });
}

void Program::norm(View x, Norm norm, View out) {
  const int64_t width = norm.weight.size();
  require(holds(x, Dtype::float32, width) && out.columns == width, "norm: the buffers do not fit the weight");
  require(norm.bias.empty() || std::ssize(norm.bias) == width, "norm: the bias does not fit the weight");
  append({x, out}, [=, this](const Batch& batch) { normalize(pool_, x, norm, out, batch.rows()); });
}

void Program::linear(View x, const Matrix& matrix, View out, Activation activation, bool add) {
  const Dtype operand = operand_dtype(matrix.dtype);
  require(holds(x, operand, matrix.depth) && x.stride >= matrix.padded_depth(), "linear: the input does not fit");
  require(holds(out, operand, matrix.outputs) || holds(out, Dtype::float32, matrix.outputs),
          "linear: the output does not fit");
  append({x, out}, [=, this, &matrix](const Batch& batch) {
    KERNEL_PATH::linear(pool_, x, matrix, out, batch.rows(), activation, add);
  });
}

void Program::attention(View qkv, Attention layer, View out) {
  require(layer.heads > 0 && layer.first_head >= 0 && layer.first_head < layer.group, "attention: no such heads");
  require(layer.scale > 0, "attention: the scale must be positive");
  require(holds(qkv, Dtype::float32, (layer.heads + 2 * layer.kv_heads()) * layer.head_dim),
          "attention: the input does not fit");
  require(holds(out, operand_dtype(layer.cache.dtype), layer.heads * layer.head_dim),
          "attention: the output does not fit");
  require(layer.cache.columns == layer.kv_heads() * head_block_elements(layer.head_dim),
          "attention: the cache does not fit");
  require(layer.rotary.dtype == Dtype::float32 && layer.rotary.columns <= layer.head_dim,
          "attention: the rotary table does not fit");
  append({qkv, out}, [=, this](const Batch& batch) { attend(pool_, layer, batch, qkv, out); });
}

void Program::barrier(Barrier* barrier, int ranks, double timeout_seconds) {
  const auto timeout = std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(timeout_seconds));
  append({}, [=, this](const Batch&) {
    if (!barrier->pass(ranks, pool_.spins(), timeout))
      throw std::runtime_error("another shard did not reach a gather in time");
  });
}

void Program::call(std::function<void(int64_t)> function) {
  append({}, [=](const Batch& batch) { function(batch.rows()); });
}

void Program::append(std::initializer_list<View> buffers, std::function<void(const Batch&)> operation) {
  for (const View& buffer : buffers) max_rows_ = std::min(max_rows_, buffer.rows);
  operations_.push_back(std::move(operation));
}

void Program::run(const Batch& batch) const {
  require(batch.rows() > 0 && batch.rows() <= max_rows_, "the batch does not fit the buffers");
  for (const auto& operation : operations_) operation(batch);
}

}  // namespace tokenloom::KERNEL_PATH
