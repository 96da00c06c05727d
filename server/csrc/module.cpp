// The Python bindings. Tensors arrive through DLPack, so the module is not linked against torch.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <bit>
#include <map>

#include "integer_product.h"
#include "kv_cache.h"
#include "probe.h"
#include "program.h"
#include "quantize.h"
#include "sampler.h"

namespace nb = nanobind;

namespace tokenloom::KERNEL_PATH {
namespace {

using Tensor = nb::ndarray<nb::ndim<2>, nb::device::cpu>;
using Floats = nb::ndarray<const float, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Ids = nb::ndarray<const int32_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using ByteRows = nb::ndarray<uint8_t, nb::ndim<2>, nb::c_contig, nb::device::cpu>;

Dtype dtype_of(const Tensor& tensor) {
  using Code = nb::dlpack::dtype_code;
  const auto [code, bits, lanes] = tensor.dtype();
  if (Code(code) == Code::Bfloat && bits == 16) return Dtype::bfloat16;
  require(Code(code) == Code::Float && (bits == 16 || bits == 32), "a tensor is not bfloat16, float16 or float32");
  return bits == 16 ? Dtype::float16 : Dtype::float32;
}

View view(const Tensor& tensor, Dtype dtype) {
  require(tensor.shape(1) <= 1 || tensor.stride(1) == 1, "a tensor's rows are not contiguous");
  return {tensor.data(), dtype, int64_t(tensor.shape(0)), int64_t(tensor.shape(1)), tensor.stride(0)};
}

View view(const Tensor& tensor) { return view(tensor, dtype_of(tensor)); }

template <class T>
T field(nb::handle object, const char* name) {
  return nb::cast<T>(object.attr(name));
}

std::vector<float> copy(const std::optional<Floats>& values) {
  return values ? std::vector<float>(values->data(), values->data() + values->size()) : std::vector<float>();
}

std::vector<float> floats(nb::handle object, const char* name) {
  return copy(field<std::optional<Floats>>(object, name));
}

View optional_view(nb::handle object, const char* name) {
  const auto tensor = field<std::optional<Tensor>>(object, name);
  return tensor ? view(*tensor) : View{};
}

// `allocate(size)` returns that many zeroed bytes, which the matrix will live in. `matrix.outputs` counts the gate's.
Matrix make_matrix(Pool& pool, Matrix matrix, auto weight, std::optional<Floats> bias, nb::callable allocate) {
  require(!bias || int64_t(bias->size()) == matrix.outputs, "the bias does not fit the weight");
  require(!matrix.gated || matrix.outputs % 2 == 0, "a gated matrix has two equal halves");
  matrix.outputs /= matrix.gated ? 2 : 1;
  const size_t size = matrix.packed_bytes();
  const auto storage = nb::cast<nb::ndarray<uint8_t, nb::c_contig, nb::device::cpu>>(allocate(size));
  require(storage.size() == size, "the storage does not fit the matrix");
  matrix.data = storage.data();
  matrix.bias = by_column(matrix, copy(bias));
  nb::gil_scoped_release unlocked;
  pack(pool, matrix, weight);
  return matrix;
}

Matrix pack_values(Pool& pool, Tensor weight, std::optional<Floats> bias, bool gated, nb::callable allocate) {
  const View source = view(weight);
  Matrix matrix{.dtype = source.dtype, .outputs = source.rows, .depth = source.columns, .gated = gated};
  {
    nb::gil_scoped_release unlocked;
    matrix.compact = Compact::choose(pool, source);
  }
  return make_matrix(pool, matrix, source, bias, allocate);
}

Format read_format(nb::handle from) {
  static const std::map<std::string, Number> kNumbers = {
      {"float16", Number::float16}, {"bfloat16", Number::bfloat16},  {"float32", Number::float32},
      {"int8", Number::int8},       {"float8_e4m3fn", Number::e4m3}, {"float8_e8m0fnu", Number::e8m0}};
  const auto offsets = field<std::optional<std::string>>(from, "offsets");
  Format format{.bits = field<int>(from, "bits"),
                .span = field<int>(from, "span"),
                .scales = kNumbers.at(field<std::string>(from, "scale_dtype")),
                .minimums = offsets == "minimums",
                .nested = field<bool>(from, "nested"),
                .float8 = field<bool>(from, "float8"),
                .zero = field<float>(from, "zero"),
                .zero_step = field<float>(from, "zero_step")};
  if (offsets) format.offsets = format.minimums && !format.nested ? Number::float16 : Number::uint8;
  if (const auto table = field<std::vector<uint8_t>>(from, "table"); table.size() == format.table.size()) {
    std::ranges::copy(table, format.table.begin());
    format.table_bits = std::bit_width(std::ranges::max(table));
  }
  require(format.float8 ? format.bits == 8 && format.span > 0 && format.span % kGroup == 0 && !offsets && !format.nested
                        : can_multiply(format),
          "no loop multiplies this format");
  return format;
}

uint8_t* bytes_of(const std::optional<ByteRows>& values, size_t size) {
  require((values ? values->size() : 0) == size, "the codes do not fit the weight");
  return values ? values->data() : nullptr;
}

// `weight` is a `Quantized` of tokenloom_server.backends, and the next four are its tensors as bytes. `like` gives the
// dtype of the matrix's adapters.
Matrix pack_codes(Pool& pool, nb::handle weight, ByteRows codes, ByteRows scales, std::optional<ByteRows> offsets,
                  std::optional<ByteRows> outer, Tensor like, std::optional<Floats> bias, bool gated,
                  nb::callable allocate) {
  const Format format = read_format(weight.attr("format"));
  Matrix matrix{.dtype = dtype_of(like),
                .outputs = int64_t(codes.shape(0)),
                .depth = field<int64_t>(weight, "inputs"),
                .gated = gated,
                .format = format};
  if (const auto order = field<std::optional<Ids>>(weight, "order"))
    matrix.order.assign(order->data(), order->data() + order->size());
  require(matrix.order.size() % format.step_inputs() == 0 && (matrix.order.empty() || !format.float8) &&
              std::ranges::all_of(matrix.order, [&](int32_t input) { return input >= -1 && input < matrix.depth; }),
          "the order does not fit the inputs");
  const int64_t count = matrix.outputs * matrix.steps() * format.step_inputs(), spans = count / format.span;
  const Codes stored{bytes_of(codes, count), bytes_of(scales, spans * size_of(format.scales)),
                     bytes_of(offsets, spans * size_of(format.offsets)),
                     bytes_of(outer, format.nested ? count / kNest * 2 * sizeof(Float16) : 0)};
  const std::vector<float> gains = floats(weight, "gains");
  require(gains.empty() || std::ssize(gains) == matrix.outputs, "the gains do not fit the weight");
  matrix.input_gains = floats(weight, "input_gains");
  if (!matrix.input_gains.empty()) {
    require(std::ssize(matrix.input_gains) == matrix.depth && matrix.order.empty() && !format.float8,
            "the input gains do not fit the weight");
    matrix.input_gains.resize(matrix.steps() * format.step_inputs());
  }
  matrix = make_matrix(pool, matrix, stored, bias, allocate);
  matrix.gains = by_column(matrix, gains);
  return matrix;
}

void quantize_into(Pool& pool, Tensor weight, int bits, std::optional<Floats> input_gains, ByteRows codes,
                   ByteRows scales, ByteRows zeros) {
  require(bits == 4 || bits == 6 || bits == 8, "a code has 4, 6 or 8 bits");
  const View source = view(weight);
  require(!input_gains || int64_t(input_gains->size()) == source.columns, "the input gains do not fit the weight");
  const int64_t groups = source.rows * ceil_div(source.columns, kGroup);
  const Codes out{bytes_of(codes, groups * kGroup), bytes_of(scales, groups * sizeof(Float16)),
                  bytes_of(zeros, groups)};
  nb::gil_scoped_release unlocked;
  quantize(pool, source, bits, input_gains ? input_gains->data() : nullptr, out);
}

std::shared_ptr<const Sampling> read_sampling(nb::handle sampling) {
  return make_sampling([&](const char* name) { return field<double>(sampling, name); });
}

// `draws` holds a `Draw` of tokenloom_server.backends for each of the first rows of `logits`.
std::vector<std::optional<Drawn>> sample_rows(Pool& pool, Tensor logits, nb::list draws) {
  const View rows = view(logits);
  const int64_t count = draws.size();
  require(rows.dtype == Dtype::float32 && count <= rows.rows, "the draws do not fit the logits");
  auto known = [&](int32_t id) { return id >= 0 && id < rows.columns; };

  std::vector<Ids> histories(count);
  std::vector<Draw> parsed(count);
  for (int64_t row = 0; row < count; row++) {
    nb::handle from = draws[row];
    Draw& draw = parsed[row];
    draw.top_logprobs = field<std::optional<int32_t>>(from, "top_logprobs").value_or(-1);
    if (nb::hasattr(from, "target")) {
      draw.target = field<int32_t>(from, "target");
      require(known(draw.target), "a token is outside the vocabulary");
      continue;
    }
    draw.sampling = read_sampling(from.attr("sampling"));
    draw.logit_bias = field<decltype(Draw::logit_bias)>(from.attr("sampling"), "logit_bias");
    draw.adjusted_top = field<bool>(from, "adjusted_top");
    draw.noise_key = field<uint64_t>(from, "noise_key");
    histories[row] = field<Ids>(from, "history");
    draw.history = {histories[row].data(), histories[row].size()};
    draw.prompt_length = field<int64_t>(from, "prompt_length");
    draw.banned = field<std::vector<int32_t>>(from, "banned");
    const auto mask = field<nb::bytes>(from, "mask");  // `draws` keeps it alive.
    draw.mask = {static_cast<const uint8_t*>(mask.data()), mask.size()};
    require(draw.mask.empty() || std::ssize(draw.mask) * 8 >= round_up(rows.columns, 16), "a mask is too short");
    require(std::ranges::all_of(draw.history, known) && std::ranges::all_of(draw.banned, known) &&
                std::ranges::all_of(draw.logit_bias, known, &std::pair<int32_t, float>::first),
            "a token is outside the vocabulary");
  }

  std::vector<std::optional<Drawn>> drawn(count);
  nb::gil_scoped_release unlocked;
  pool.for_each(count, 1,
                [&](int64_t row) { drawn[row] = sample({rows.row<float>(row), size_t(rows.columns)}, parsed[row]); });
  return drawn;
}

// These read the dataclasses of the same names in tokenloom_server.backends.
std::optional<Norm> read_norm(nb::handle norm) {
  if (norm.is_none()) return std::nullopt;
  const std::vector<float> weight = floats(norm, "weight");
  return Norm{weight, floats(norm, "bias"), field<float>(norm, "epsilon"), field<bool>(norm, "centered"),
              field<std::optional<int64_t>>(norm, "group").value_or(weight.size())};
}

Attention read_attention(nb::handle layer) {
  const auto cache = field<Tensor>(layer, "cache");
  return {.cache = cache.dtype() == nb::dtype<int8_t>() ? view(cache, Dtype::int8) : view(cache),
          .rotary = optional_view(layer, "rotary"),
          .heads = field<int64_t>(layer, "heads"),
          .head_dim = field<int64_t>(layer, "head_dim"),
          .group = field<int64_t>(layer, "group"),
          .first_head = field<int64_t>(layer, "first_head"),
          .scale = field<float>(layer, "scale"),
          .window = field<std::optional<int64_t>>(layer, "window").value_or(0),
          .soft_cap = field<std::optional<float>>(layer, "soft_cap").value_or(0),
          .slopes = field<std::vector<float>>(layer, "slopes"),
          .sinks = floats(layer, "sinks"),
          .query_norm = read_norm(layer.attr("query_norm")),
          .key_norm = read_norm(layer.attr("key_norm")),
          .table = field<size_t>(layer, "table"),
          .causal = field<bool>(layer, "causal"),
          .sees_source = field<bool>(layer, "sees_source"),
          .rotary_by_row = field<bool>(layer, "rotary_by_row"),
          .distance_bias = optional_view(layer, "distance_bias")};
}

Recurrence read_recurrence(nb::handle layer) {
  const auto [least_step, most_step] = field<std::pair<float, float>>(layer, "step_limits");
  return {.states = optional_view(layer, "states"),
          .heads = field<int64_t>(layer, "heads"),
          .key_dim = field<int64_t>(layer, "key_dim"),
          .value_dim = field<int64_t>(layer, "value_dim"),
          .group = field<int64_t>(layer, "group"),
          .first_head = field<int64_t>(layer, "first_head"),
          .delta = field<bool>(layer, "delta"),
          .rates = floats(layer, "rates"),
          .step_bias = floats(layer, "step_bias"),
          .skip = floats(layer, "skip"),
          .least_step = least_step,
          .most_step = most_step};
}

Routing read_router(nb::handle router) {
  return {.experts = field<int64_t>(router, "count"),
          .active = field<int64_t>(router, "active"),
          .normalize = field<bool>(router, "normalize"),
          .sigmoid = field<bool>(router, "sigmoid"),
          .groups = field<int64_t>(router, "groups"),
          .active_groups = field<int64_t>(router, "active_groups"),
          .choice_bias = floats(router, "choice_bias"),
          .gains = floats(router, "gains")};
}

Span read_span(nb::handle from) {
  Span span{nb::cast<int32_t>(from[0]),
            nb::cast<int32_t>(from[1]),
            nb::cast<std::vector<Table>>(from[2]),
            nb::cast<int32_t>(from[3]),
            nb::cast<int32_t>(from[4]),
            nb::cast<int32_t>(from[5]),
            {}};
  for (nb::handle save : from[6]) span.saves.push_back({nb::cast<int32_t>(save[0]), nb::cast<int32_t>(save[1])});
  return span;
}

void bind_program(nb::module_& module) {
  nb::class_<Routing>(module, "Routing").def_static("of", read_router);
  nb::class_<Program> program(module, "Program");
  program.def(nb::init<Pool&>(), nb::keep_alive<1, 2>());
  program.def("embed", [](Program& self, const Matrix& table, Tensor out, bool by_position) {
    self.embed(table, view(out), by_position);
  });
  program.def("select", [](Program& self, Tensor x, Tensor out) { self.select(view(x), view(out)); });
  program.def("norm", [](Program& self, Tensor x, nb::handle norm, Tensor out) {
    self.norm(view(x), read_norm(norm).value(), view(out));
  });
  program.def("linear", [](Program& self, Tensor x, const Matrix& matrix, Tensor out, Activation activation, bool add) {
    self.linear(view(x), matrix, view(out), activation, add);
  });
  program.def("write_cache", [](Program& self, Tensor keys_and_values, nb::handle layer) {
    self.write_cache(view(keys_and_values), read_attention(layer));
  });
  program.def("attention", [](Program& self, Tensor queries, nb::handle layer, Tensor out) {
    self.attention(view(queries), read_attention(layer), view(out));
  });
  program.def("convolve", [](Program& self, Tensor x, nb::handle layer, Tensor out, Activation activation) {
    const Convolution convolution{optional_view(layer, "states"), optional_view(layer, "weights"),
                                  optional_view(layer, "bias"), activation};
    self.convolve(view(x), convolution, view(out));
  });
  program.def("recur", [](Program& self, Tensor x, Tensor controls, nb::handle layer, Tensor out) {
    self.recur(view(x), view(controls), read_recurrence(layer), view(out));
  });
  program.def("gate", [](Program& self, Tensor x, Tensor gate, Tensor out, Activation activation) {
    self.gate(view(x), view(gate), view(out), activation);
  });
  program.def("scale", [](Program& self, Tensor x, Tensor out, float factor, bool add) {
    self.scale(view(x), view(out), factor, add);
  });
  program.def("soft_cap", [](Program& self, Tensor x, float cap) { self.soft_cap(view(x), cap); });
  program.def("route", [](Program& self, Tensor logits, Tensor x, Routing& routing, Tensor spread) {
    self.route(view(logits), view(x), routing, view(spread));
  });
  program.def("expert_linear", [](Program& self, Tensor x, std::vector<const Matrix*> matrices, const Routing& routing,
                                  Tensor out, Activation activation) {
    self.expert_linear(view(x), std::move(matrices), routing, view(out), activation);
  });
  program.def("merge", [](Program& self, Tensor x, const Routing& routing, Tensor out, bool add) {
    self.merge(view(x), routing, view(out), add);
  });
  program.def("barrier", [](Program& self, nb::ndarray<uint8_t, nb::c_contig> memory, int ranks, double timeout) {
    require(memory.size() >= sizeof(Barrier), "the barrier does not fit its memory");
    self.barrier(reinterpret_cast<Barrier*>(memory.data()), ranks, timeout);
  });
  program.def("call", &Program::call);
  program.def("run", [](const Program& self, std::vector<int32_t> ids, nb::iterable given) {
    std::vector<Span> spans;
    for (nb::handle span : given) spans.push_back(read_span(span));
    const Batch batch(std::move(ids), std::move(spans));
    nb::gil_scoped_release unlocked;
    self.run(batch);
  });
}

// The paths that this processor can run, best first. Python asks the portable module.
nb::list supported_paths() {
  nb::list paths;
#if defined(__x86_64__)
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512vl") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw");
  const bool bf16 = avx512 && __builtin_cpu_supports("avx512bf16");
  // On Intel's cores, vdpbf16ps has half the peak rate of the multiply-adds that it replaces.
  const bool bf16_is_slower = __builtin_cpu_is("intel");
  if (bf16 && !bf16_is_slower) paths.append("avx512_bf16");
  if (avx512) paths.append("avx512");
  if (bf16 && bf16_is_slower) paths.append("avx512_bf16");
  if (avx2) paths.append("avx2");
#endif
  paths.append("portable");
  return paths;
}

void bind(nb::module_& module) {
  module.attr("BLOCK_TOKENS") = kBlockTokens;
  module.attr("GROUP") = kGroup;
  module.def("probe_products", probe_products);
  module.def("supported_paths", supported_paths);
  module.def("head_block_elements", head_block_elements);
  nb::enum_<Activation>(module, "Activation")
      .value("none", Activation::none)
      .value("silu", Activation::silu)
      .value("gelu", Activation::gelu)
      .value("gelu_tanh", Activation::gelu_tanh)
      .value("relu", Activation::relu)
      .value("relu2", Activation::relu2)
      .value("sigmoid", Activation::sigmoid)
      .value("clamped_swiglu", Activation::clamped_swiglu);
  nb::class_<Matrix>(module, "Matrix")
      .def_prop_ro("nbytes", &Matrix::bytes)
      .def("adapt", [](Matrix& self, int32_t id, Tensor down, Tensor up) { adapt(self, id, view(down), view(up)); })
      .def("forget", [](Matrix& self, int32_t id) { self.adapters.erase(id); });
  nb::class_<Pool>(module, "Pool")
      .def(nb::init<int, bool>())
      .def("stop_threads", &Pool::stop_threads)
      .def("pack_values", pack_values)
      .def("pack_codes", pack_codes)
      .def("quantize", quantize_into)
      .def("sample", sample_rows);
  bind_program(module);
}

}  // namespace
}  // namespace tokenloom::KERNEL_PATH

// One level of indirection lets the preprocessor expand the name first.
#define DEFINE_MODULE(name) \
  NB_MODULE(name, module) { tokenloom::KERNEL_PATH::bind(module); }
DEFINE_MODULE(MODULE_NAME)
