#include "program.h"

#include "elementwise.h"
#include "kv_cache.h"

namespace tokenloom::KERNEL_PATH {
namespace {

bool holds(View view, Dtype dtype, int64_t columns) { return view.dtype == dtype && view.columns == columns; }

void check_product(View x, const Matrix& matrix, View out) {
  const Dtype operand = operand_dtype(matrix.dtype);
  require(holds(x, operand, matrix.depth) && x.stride >= matrix.padded_depth(), "linear: the input does not fit");
  require(holds(out, operand, matrix.outputs) || holds(out, Dtype::float32, matrix.outputs),
          "linear: the output does not fit");
}

void check_attention(const Attention& layer) {
  require(layer.heads > 0 && layer.first_head >= 0 && layer.first_head < layer.group, "attention: no such heads");
  require(layer.scale > 0, "attention: the scale must be positive");
  const bool int8 = layer.cache.dtype == Dtype::int8;
  require(!int8 || layer.head_dim <= 1024, "attention: the heads are too wide for int8");
  require(layer.cache.columns == layer.kv_heads() * head_block_elements(layer.head_dim, int8),
          "attention: the cache does not fit");
  require(layer.rotary.dtype == Dtype::float32 && layer.rotary.columns <= layer.head_dim,
          "attention: the rotary table does not fit");
  require(layer.window >= 0, "attention: the window is negative");
  require(layer.slopes.empty() || std::ssize(layer.slopes) == layer.heads, "attention: the slopes do not fit");
  require(layer.sinks.empty() || std::ssize(layer.sinks) == layer.heads, "attention: the sinks do not fit");
  const View& bias = layer.distance_bias;
  require(!bias.data || (bias.dtype == Dtype::float32 && bias.rows == layer.heads && bias.columns >= 2 * kLanes),
          "attention: the distance bias does not fit");
  for (const auto& norm : {layer.query_norm, layer.key_norm})
    require(
        !norm || (std::ssize(norm->weight) == layer.head_dim && norm->group == layer.head_dim && norm->bias.empty()),
        "attention: a norm does not fit a head");
}

}  // namespace

void Program::embed(const Matrix& table, View out, bool by_position) {
  require(is_table(table) && holds(out, Dtype::float32, table.depth), "embed: the output does not fit the table");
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
  require(norm.group > 0 && width % norm.group == 0, "norm: the groups do not fit the weight");
  require(norm.bias.empty() || std::ssize(norm.bias) == width, "norm: the bias does not fit the weight");
  append({x, out}, [=, this](const Batch& batch) { normalize(pool_, x, norm, out, batch.rows()); });
}

void Program::linear(View x, const Matrix& matrix, View out, Activation activation, bool add) {
  check_product(x, matrix, out);
  append({x, out}, [=, this, &matrix](const Batch& batch) {
    const MatrixRows all{&matrix, 0, batch.rows()};
    KERNEL_PATH::linear(pool_, x, {&all, 1}, out, activation, add, batch.adapter_runs);
  });
}

void Program::write_cache(View keys_and_values, Attention layer) {
  check_attention(layer);
  require(holds(keys_and_values, Dtype::float32, 2 * layer.kv_heads() * layer.head_dim),
          "write_cache: the input does not fit");
  append({keys_and_values},
         [=, this](const Batch& batch) { KERNEL_PATH::write_cache(pool_, layer, batch, keys_and_values); });
}

void Program::attention(View queries, Attention layer, View out) {
  check_attention(layer);
  require(holds(queries, Dtype::float32, layer.heads * layer.head_dim), "attention: the input does not fit");
  require(out.dtype != Dtype::float16 && out.columns == queries.columns, "attention: the output does not fit");
  append({queries, out}, [=, this](const Batch& batch) { attend(pool_, layer, batch, queries, out); });
}

void Program::convolve(View x, Convolution layer, View out) {
  const int64_t channels = x.columns, taps = layer.weights.rows;
  require(x.dtype == Dtype::float32 && holds(out, x.dtype, channels) && x.data != out.data,
          "convolve: the output does not fit the input");
  require(holds(layer.weights, x.dtype, channels) && taps > 0 && taps <= Convolution::kMostTaps &&
              (!layer.bias.data || holds(layer.bias, x.dtype, channels)),
          "convolve: the weights do not fit");
  require(holds(layer.states, x.dtype, (taps - 1) * channels), "convolve: the states do not fit");
  append({x, out}, [=, this](const Batch& batch) { KERNEL_PATH::convolve(pool_, layer, batch, x, out); });
}

void Program::recur(View x, View controls, Recurrence layer, View out) {
  const int64_t heads = layer.heads, values = heads * layer.value_dim;
  require(heads > 0 && layer.first_head >= 0 && layer.first_head < layer.group, "recur: no such heads");
  require(holds(x, Dtype::float32, 2 * layer.key_heads() * layer.key_dim + values) &&
              holds(controls, x.dtype, heads * (1 + layer.delta)) && holds(out, x.dtype, values),
          "recur: the buffers do not fit");
  require(std::ssize(layer.rates) == heads && std::ssize(layer.step_bias) == heads &&
              (layer.delta || std::ssize(layer.skip) == heads),
          "recur: the weights do not fit");
  require(holds(layer.states, x.dtype, values * layer.key_dim), "recur: the states do not fit");
  append({x, controls, out},
         [=, this](const Batch& batch) { KERNEL_PATH::recur(pool_, layer, batch, x, controls, out); });
}

void Program::gate(View x, View gate, View out, Activation activation) {
  require(x.dtype != Dtype::float16 && out.dtype != Dtype::float16 && out.columns == x.columns &&
              (holds(gate, Dtype::float32, x.columns) || holds(gate, Dtype::float32, 1)),
          "gate: the buffers do not fit");
  append({x, gate, out}, [=, this](const Batch& batch) {
    map_rows(pool_, x, gate, out, batch.rows(), [&](Vec value, Vec by) { return value * activate(activation, by); });
  });
}

void Program::scale(View x, View out, float factor, bool add) {
  require(holds(x, Dtype::float32, out.columns) && (out.dtype == x.dtype || (out.dtype == Dtype::bfloat16 && !add)),
          "scale: the output does not fit the input");
  append({x, out}, [=, this](const Batch& batch) {
    map_rows(pool_, x, add ? out : x, out, batch.rows(),
             [&](Vec value, Vec old) { return add ? old + value * factor : value * factor; });
  });
}

void Program::soft_cap(View x, float cap) {
  require(x.dtype == Dtype::float32 && cap > 0, "soft_cap: it takes fp32 and a positive cap");
  append({x}, [=, this](const Batch& batch) {
    map_rows(pool_, x, x, x, batch.rows(), [&](Vec value, Vec) { return KERNEL_PATH::soft_cap(value, cap); });
  });
}

void Program::route(View logits, View x, Routing& routing, View spread) {
  require(routing.active > 0 && routing.active <= routing.experts, "route: no such number of experts");
  const int64_t size = routing.groups > 0 ? routing.experts / routing.groups : 0;
  require(size * routing.groups == routing.experts && size * routing.active_groups >= routing.active &&
              (routing.active_groups == routing.groups ||
               (routing.sigmoid && size > 1 && routing.active_groups < routing.groups)),
          "route: no such groups");
  for (const auto& values : {routing.choice_bias, routing.gains})
    require(values.empty() || std::ssize(values) == routing.experts, "route: it takes a value for each expert");
  require(holds(logits, Dtype::float32, routing.experts) && holds(spread, x.dtype, x.columns),
          "route: the buffers do not fit");
  holds_slots(spread, routing);
  append({logits, x}, [=, this, &routing](const Batch& batch) {
    KERNEL_PATH::route(pool_, logits, x, routing, spread, batch.rows());
  });
}

void Program::expert_linear(View x, std::vector<const Matrix*> matrices, const Routing& routing, View out,
                            Activation activation) {
  require(std::ssize(matrices) == routing.experts, "expert_linear: it takes a matrix for each expert");
  for (const Matrix* matrix : matrices) {
    check_product(x, *matrix, out);
    require(matrix->dtype == matrices[0]->dtype, "expert_linear: the matrices differ in their dtype");
  }
  for (View buffer : {x, out}) holds_slots(buffer, routing);
  append({}, [=, this, &routing](const Batch&) {
    KERNEL_PATH::expert_linear(pool_, x, matrices, routing, out, activation);
  });
}

void Program::merge(View x, const Routing& routing, View out, bool add) {
  require(x.dtype == Dtype::float32 && holds(out, x.dtype, x.columns), "merge: the output does not fit the input");
  holds_slots(x, routing);
  append({out},
         [=, this, &routing](const Batch& batch) { KERNEL_PATH::merge(pool_, x, routing, out, batch.rows(), add); });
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

void Program::holds_slots(View buffer, const Routing& routing) {
  max_rows_ = std::min(max_rows_, buffer.rows / routing.active);
}

void Program::run(const Batch& batch) const {
  require(batch.rows() > 0 && batch.rows() <= max_rows_, "the batch does not fit the buffers");
  for (const auto& operation : operations_) operation(batch);
}

}  // namespace tokenloom::KERNEL_PATH
