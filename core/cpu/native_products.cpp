#include "core/cpu/native_products.h"

#include <omp.h>

#include <array>
#include <map>
#include <oneapi/dnnl/dnnl.hpp>
#include <string_view>

#include "core/cpu/kernels.h"
#include "core/error.h"

namespace strata::cpu {
namespace {

constexpr size_t kMostCachedShapes = 512;
constexpr int64_t kSmallestLargeProduct = int64_t{1} << 26;  // multiply-adds

bool is_for_onednn(const Product& p, Bf16Products method) {
  const int64_t size = p.c.elements() * p.depth();
  if (p.a.dtype != DType::bf16 || size == 0) return false;
  return method == Bf16Products::onednn ||
         (method == Bf16Products::onednn_if_large && size >= kSmallestLargeProduct);
}

using Shape = std::array<int64_t, 10>;

Shape shape_of(const Product& p) {
  return {p.c.rows,
          p.c.columns,
          p.depth(),
          p.a.stride,
          p.b.stride,
          p.c.stride,
          p.a_transposed + 2 * p.b_transposed,
          p.bias.empty(),
          p.addend.empty(),
          size_of(p.c.dtype)};
}

dnnl::memory::desc describe(const ConstTensor& matrix, bool transposed) {
  using Dims = dnnl::memory::dims;
  const auto type =
      matrix.dtype == DType::bf16 ? dnnl::memory::data_type::bf16 : dnnl::memory::data_type::f32;
  const int64_t stride = matrix.rows == 1 ? matrix.columns : matrix.stride;
  if (transposed) return {Dims{matrix.columns, matrix.rows}, type, Dims{1, stride}};
  return {Dims{matrix.rows, matrix.columns}, type, Dims{stride, 1}};
}

struct Compiled {
  dnnl::matmul primitive;  // empty if oneDNN has no fast kernel
  std::unordered_map<int, dnnl::memory> arguments;

  void bind(int argument, const ConstTensor& tensor) {
    if (!tensor.empty()) arguments.at(argument).set_data_handle(const_cast<std::byte*>(tensor.data));
  }
};

Compiled compile(const Product& product, const dnnl::engine& engine) {
  const dnnl::memory::desc a = describe(product.a, product.a_transposed);
  const dnnl::memory::desc b = describe(product.b, product.b_transposed);
  const dnnl::memory::desc c = describe(product.c, false);
  const dnnl::memory::desc bias = product.bias.empty() ? dnnl::memory::desc() : describe(product.bias, false);
  dnnl::post_ops afterwards;
  if (!product.addend.empty()) afterwards.append_sum();
  dnnl::primitive_attr attributes;
  attributes.set_post_ops(afterwards);

  constexpr bool allow_empty = true;
#if DNNL_VERSION_MAJOR >= 3
  const dnnl::matmul::primitive_desc choice(engine, a, b, bias, c, attributes, allow_empty);
#else
  const dnnl::matmul::primitive_desc choice({a, b, bias, c}, attributes, engine, allow_empty);
#endif
  if (!choice || std::string_view(choice.impl_info_str()).starts_with("ref")) return {};

  Compiled compiled{dnnl::matmul(choice), {}};
  compiled.arguments[DNNL_ARG_SRC] = dnnl::memory(a, engine, nullptr);
  compiled.arguments[DNNL_ARG_WEIGHTS] = dnnl::memory(b, engine, nullptr);
  compiled.arguments[DNNL_ARG_DST] = dnnl::memory(c, engine, nullptr);
  if (!product.bias.empty()) compiled.arguments[DNNL_ARG_BIAS] = dnnl::memory(bias, engine, nullptr);
  return compiled;
}

}  // namespace

// oneDNN knows whether the operating system allows AMX, and obeys ONEDNN_MAX_CPU_ISA.
Bf16Products best_bf16_products() {
  const auto has = [](dnnl::cpu_isa isa) {
    const auto wanted = static_cast<unsigned>(isa);
    return (static_cast<unsigned>(dnnl::get_effective_cpu_isa()) & wanted) == wanted;
  };
  if (has(dnnl::cpu_isa::avx512_core_amx)) return Bf16Products::onednn_if_large;
  return has(dnnl::cpu_isa::avx512_core_bf16) ? Bf16Products::paired : Bf16Products::widened;
}

struct NativeProducts::Cache {
  dnnl::engine engine{dnnl::engine::kind::cpu, 0};
  dnnl::stream stream{engine};
  std::map<Shape, Compiled> by_shape;

  Compiled& find(const Product& product) {
    const Shape shape = shape_of(product);
    if (const auto found = by_shape.find(shape); found != by_shape.end()) return found->second;
    if (by_shape.size() == kMostCachedShapes) by_shape.clear();
    return by_shape[shape] = compile(product, engine);
  }
};

NativeProducts::NativeProducts() = default;

NativeProducts::~NativeProducts() = default;

bool NativeProducts::multiply(const Product& product, const Workers& workers) {
  if (!is_for_onednn(product, workers.bf16_products())) return false;
  try {
    if (!cache_) {
      omp_set_num_threads(workers.threads());  // oneDNN takes its thread count from the calling thread
      cache_ = std::make_unique<Cache>();
    }
    Compiled& compiled = cache_->find(product);
    if (!compiled.primitive) return false;

    if (!product.addend.empty() && product.addend.data != product.c.data) {
      run(ops::Convert{product.addend, product.c}, workers);
    }
    compiled.bind(DNNL_ARG_SRC, product.a);
    compiled.bind(DNNL_ARG_WEIGHTS, product.b);
    compiled.bind(DNNL_ARG_BIAS, product.bias);
    compiled.bind(DNNL_ARG_DST, product.c);
    compiled.primitive.execute(cache_->stream, compiled.arguments);
    cache_->stream.wait();
    return true;
  } catch (const dnnl::error& error) {
    throw Error("oneDNN failed on a {} x {} x {} product: {}.", product.c.rows, product.c.columns,
                product.depth(), error.what());
  }
}

}  // namespace strata::cpu
