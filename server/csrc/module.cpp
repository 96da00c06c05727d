// The Python bindings. Tensors arrive through DLPack, so the module is not linked against torch.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "program.h"
#include "sampler.h"

namespace nb = nanobind;

namespace tokenloom::KERNEL_PATH {
namespace {

using Tensor = nb::ndarray<nb::ndim<2>, nb::device::cpu>;
using Floats = nb::ndarray<const float, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Ids = nb::ndarray<const int32_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

Dtype dtype_of(const Tensor& tensor) {
  using Code = nb::dlpack::dtype_code;
  const auto [code, bits, lanes] = tensor.dtype();
  if (Code(code) == Code::Bfloat && bits == 16) return Dtype::bfloat16;
  require(Code(code) == Code::Float && (bits == 16 || bits == 32), "a tensor is not bfloat16, float16 or float32");
  return bits == 16 ? Dtype::float16 : Dtype::float32;
}

View view(const Tensor& tensor) {
  require(tensor.shape(1) <= 1 || tensor.stride(1) == 1, "a tensor's rows are not contiguous");
  return {tensor.data(), dtype_of(tensor), int64_t(tensor.shape(0)), int64_t(tensor.shape(1)), tensor.stride(0)};
}

std::vector<float> copy(const std::optional<Floats>& values) {
  return values ? std::vector<float>(values->data(), values->data() + values->size()) : std::vector<float>();
}

// `allocate(rows, columns)` returns the tensor that the matrix will live in.
Matrix make_matrix(Pool& pool, Tensor weight, std::optional<Floats> bias, bool gated, nb::callable allocate) {
  const View source = view(weight);
  require(!gated || source.rows % 2 == 0, "a gated matrix has two equal halves");
  require(!bias || int64_t(bias->size()) == source.rows, "the bias does not fit the weight");
  Matrix matrix{nullptr, source.dtype, source.rows / (gated ? 2 : 1), source.columns, gated, {}};
  const View storage = view(nb::cast<Tensor>(allocate(matrix.panels(), matrix.panel_elements())));
  require(
      storage.dtype == matrix.dtype && storage.rows == matrix.panels() && storage.columns == matrix.panel_elements(),
      "the storage does not fit the matrix");
  matrix.data = storage.data;
  const auto biases = copy(bias);
  nb::gil_scoped_release unlocked;
  pack(pool, matrix, source, biases);
  return matrix;
}

Sampling read_sampling(nb::handle sampling) {
  auto number = [&](const char* name) { return nb::cast<float>(sampling.attr(name)); };
  return {nb::cast<double>(sampling.attr("temperature")),
          nb::cast<int64_t>(sampling.attr("top_k")),
          number("top_p"),
          number("min_p"),
          number("typical_p"),
          number("repetition_penalty"),
          number("frequency_penalty"),
          number("presence_penalty"),
          nb::cast<decltype(Sampling::logit_bias)>(sampling.attr("logit_bias"))};
}

// `draws` holds a `Draw` of tokenloom_server.ops for each of the first rows of `logits`.
std::vector<std::optional<Drawn>> sample_rows(Pool& pool, Tensor logits, nb::list draws) {
  const View rows = view(logits);
  const int64_t count = draws.size();
  require(rows.dtype == Dtype::float32 && count <= rows.rows, "the draws do not fit the logits");
  auto known = [&](int32_t id) { return id >= 0 && id < rows.columns; };

  std::vector<Sampling> samplings(count);
  std::vector<Ids> histories(count);
  std::vector<Draw> parsed(count);
  for (int64_t row = 0; row < count; row++) {
    nb::handle from = draws[row];
    Draw& draw = parsed[row];
    draw.top_logprobs = nb::cast<std::optional<int32_t>>(from.attr("top_logprobs")).value_or(-1);
    if (nb::hasattr(from, "target")) {
      draw.target = nb::cast<int32_t>(from.attr("target"));
      require(known(draw.target), "a token is outside the vocabulary");
      continue;
    }
    draw.sampling = &(samplings[row] = read_sampling(from.attr("sampling")));
    draw.noise_key = nb::cast<uint64_t>(from.attr("noise_key"));
    histories[row] = nb::cast<Ids>(from.attr("history"));
    draw.history = {histories[row].data(), histories[row].size()};
    draw.prompt_length = nb::cast<int64_t>(from.attr("prompt_length"));
    draw.banned = nb::cast<std::vector<int32_t>>(from.attr("banned"));
    require(std::ranges::all_of(draw.history, known) && std::ranges::all_of(draw.banned, known) &&
                std::ranges::all_of(draw.sampling->logit_bias, known, &std::pair<int32_t, float>::first),
            "a token is outside the vocabulary");
  }

  std::vector<std::optional<Drawn>> drawn(count);
  nb::gil_scoped_release unlocked;
  pool.for_each(count, 1,
                [&](int64_t row) { drawn[row] = sample({rows.row<float>(row), size_t(rows.columns)}, parsed[row]); });
  return drawn;
}

void bind_program(nb::module_& module) {
  nb::class_<Program>(module, "Program")
      .def(nb::init<Pool&>(), nb::keep_alive<1, 2>())
      .def("embed", [](Program& self, const Matrix& table, Tensor out,
                       bool by_position) { self.embed(table, view(out), by_position); })
      .def("select", [](Program& self, Tensor x, Tensor out) { self.select(view(x), view(out)); })
      .def("norm", [](Program& self, Tensor x, Floats weight, std::optional<Floats> bias, float epsilon, bool centered,
                      Tensor out) { self.norm(view(x), {copy(weight), copy(bias), epsilon, centered}, view(out)); })
      .def("linear", [](Program& self, Tensor x, const Matrix& matrix, Tensor out, Activation activation,
                        bool add) { self.linear(view(x), matrix, view(out), activation, add); })
      .def("attention",
           [](Program& self, Tensor qkv, Tensor cache, std::optional<Tensor> rotary, int heads, int head_dim, int group,
              int first_head, float scale, Tensor out) {
             const Attention layer{view(cache), rotary ? view(*rotary) : View{}, heads, head_dim, group, first_head,
                                   scale};
             self.attention(view(qkv), layer, view(out));
           })
      .def("barrier",
           [](Program& self, nb::ndarray<uint8_t, nb::c_contig> memory, int ranks, double timeout) {
             require(memory.size() >= sizeof(Barrier), "the barrier does not fit its memory");
             self.barrier(reinterpret_cast<Barrier*>(memory.data()), ranks, timeout);
           })
      .def("call", &Program::call)
      .def("run", [](const Program& self, std::vector<int32_t> ids, std::vector<Span> spans) {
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
  if (avx2 && __builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vl") &&
      __builtin_cpu_supports("avx512dq"))
    paths.append("avx512_bf16");
  if (avx2) paths.append("avx2");
#endif
  paths.append("portable");
  return paths;
}

void bind(nb::module_& module) {
  module.attr("BLOCK_TOKENS") = kBlockTokens;
  module.attr("BFLOAT16_OPERANDS") = operand_dtype(Dtype::bfloat16) == Dtype::bfloat16;
  module.def("supported_paths", supported_paths);
  module.def("head_block_elements", head_block_elements);
  nb::enum_<Activation>(module, "Activation")
      .value("none", Activation::none)
      .value("silu", Activation::silu)
      .value("gelu", Activation::gelu)
      .value("gelu_tanh", Activation::gelu_tanh)
      .value("relu", Activation::relu);
  nb::class_<Matrix>(module, "Matrix");
  nb::class_<Pool>(module, "Pool").def(nb::init<int, bool>()).def("pack", make_matrix).def("sample", sample_rows);
  bind_program(module);
}

}  // namespace
}  // namespace tokenloom::KERNEL_PATH

// One level of indirection lets the preprocessor expand the name first.
#define DEFINE_MODULE(name) \
  NB_MODULE(name, module) { tokenloom::KERNEL_PATH::bind(module); }
DEFINE_MODULE(MODULE_NAME)
