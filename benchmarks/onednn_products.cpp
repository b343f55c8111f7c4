#include "benchmarks/onednn_products.h"

#include <oneapi/dnnl/dnnl.hpp>
#include <string_view>

#include "core/error.h"

namespace strata {
namespace {

dnnl::memory::desc describe(const ConstTensor& matrix, bool transposed) {
  using Dims = dnnl::memory::dims;
  const auto type =
      matrix.dtype == DType::bf16 ? dnnl::memory::data_type::bf16 : dnnl::memory::data_type::f32;
  if (transposed) return {Dims{matrix.columns, matrix.rows}, type, Dims{1, matrix.stride}};
  return {Dims{matrix.rows, matrix.columns}, type, Dims{matrix.stride, 1}};
}

void sgemm(const cpu::Product& p) {
  STRATA_CHECK(dnnl_sgemm(p.a_transposed ? 'T' : 'N', p.b_transposed ? 'T' : 'N', p.c.rows, p.c.columns,
                          p.depth(), 1, p.a.stored.as<float>(), p.a.stored.stride, p.b.stored.as<float>(),
                          p.b.stored.stride, p.addend.empty() ? 0 : 1, p.c.as<float>(),
                          p.c.stride) == dnnl_success);
}

}  // namespace

std::function<void()> onednn_product(const cpu::Product& product) {
  STRATA_CHECK(product.bias.empty() && (product.addend.empty() || product.addend.data == product.c.data));
  if (product.a.stored.dtype == DType::f32) return [product] { sgemm(product); };

  const dnnl::engine engine(dnnl::engine::kind::cpu, 0);
  const dnnl::memory::desc a = describe(product.a.stored, product.a_transposed);
  const dnnl::memory::desc b = describe(product.b.stored, product.b_transposed);
  const dnnl::memory::desc c = describe(product.c, false);
  dnnl::post_ops afterwards;
  if (!product.addend.empty()) afterwards.append_sum();
  dnnl::primitive_attr attributes;
  attributes.set_post_ops(afterwards);

  constexpr bool allow_empty = true;
#if DNNL_VERSION_MAJOR >= 3
  const dnnl::matmul::primitive_desc choice(engine, a, b, c, attributes, allow_empty);
#else
  const dnnl::matmul::primitive_desc choice({a, b, c}, attributes, engine, allow_empty);
#endif
  if (!choice || std::string_view(choice.impl_info_str()).starts_with("ref")) return {};

  const std::unordered_map<int, dnnl::memory> arguments = {
      {DNNL_ARG_SRC, {a, engine, const_cast<std::byte*>(product.a.stored.data)}},
      {DNNL_ARG_WEIGHTS, {b, engine, const_cast<std::byte*>(product.b.stored.data)}},
      {DNNL_ARG_DST, {c, engine, product.c.data}}};
  return [matmul = dnnl::matmul(choice), stream = dnnl::stream(engine), engine, arguments]() mutable {
    matmul.execute(stream, arguments);
    stream.wait();
  };
}

}  // namespace strata
