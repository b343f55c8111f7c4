// Times the kernels of one layer of experts at training sizes, in bf16, each product beside cuBLAS's dense
// one of the same FLOPs. It checks that the grouped products' implementations agree there. Usage:
// cuda_experts [CASE...]

#include <numeric>
#include <optional>

#include "benchmarks/cuda_bench.h"

namespace strata {
namespace {

// The experts are those of one launch, and every token chooses among them.
struct Case {
  std::string name;
  int64_t width, hidden, experts, chosen, tokens;
  bool like_gpt_oss = false;  // with biases and its activation
};

std::vector<Case> all_cases() {
  return {{"qwen", 2048, 768, 32, 8, 8192},
          {"qwen-few-rows", 2048, 768, 32, 8, 2048},
          {"deepseek", 7168, 2048, 8, 2, 3072},
          {"gpt-oss", 2880, 2880, 8, 4, 4096, true},
          {"mixtral", 4096, 14336, 1, 1, 4096}};
}

using Results = std::vector<std::vector<float>>;

class Layer {
 public:
  Layer(const Case& test, const CudaOptions& options)
      : test_(test), bench_(options), repeats_(options.fuses_products ? 10 : 1) {}

  // Each pass follows those whose results it reads. Returns y, dx, d_weights and some of each dweight.
  Results run() {
    route();
    const int64_t width = test_.width, hidden = test_.hidden, experts = test_.experts;
    const Tensor x = random(test_.tokens, width), d_tokens = random(test_.tokens, width),
                 up = random(experts * 2 * hidden, width), down = random(experts * width, hidden),
                 up_bias = test_.like_gpt_oss ? random(1, up.rows) : Tensor(),
                 down_bias = test_.like_gpt_oss ? random(1, down.rows) : Tensor();
    const Tensor raised = of_rows(2 * hidden), activated = of_rows(hidden), lowered = of_rows(width),
                 d_raised = of_rows(2 * hidden), weighted = of_rows(hidden);
    const Tensor y = bench_.poisoned(DType::bf16, test_.tokens, width),
                 dx = bench_.poisoned(DType::bf16, test_.tokens, width),
                 d_weights = floats(test_.tokens, test_.chosen), d_up = floats(up.rows, width),
                 d_down = floats(down.rows, hidden);
    const ops::ExpertCurve curve = test_.like_gpt_oss
                                       ? ops::ExpertCurve{ops::ExpertCurve::Kind::clamped, 7, 1.702F}
                                       : ops::ExpertCurve{};
    const float scale = 1 / std::sqrt(static_cast<float>(width));  // keeps the activation's input near 1

    product("up, activated", {rows_, x, true, up, up_bias, false, scale, raised},
            ops::ExpertActivation{rows_, curve, raised, activated});
    product("down", {rows_, activated, false, down, down_bias, false, 1, lowered});
    pass("combine", ops::CombineRoutes{rows_, row_of_route_, lowered, weights_, y});
    product("down backward, activated", {rows_, d_tokens, true, down, {}, true, scale, weighted},
            ops::ExpertActivationBackward{rows_, curve, raised, weighted, weights_, d_raised, weighted,
                                          d_weights, down_bias, test_.like_gpt_oss ? d_tokens : Tensor()});
    product("up backward", {rows_, d_raised, false, up, {}, true, 1, lowered});
    pass("combine backward", ops::CombineRoutes{rows_, row_of_route_, lowered, {}, dx});
    gradient("up weights", {rows_, d_raised, x, false, true, d_up, floats(1, up_bias.columns)});
    gradient("down weights",
             {rows_, d_tokens, weighted, true, false, d_down, floats(1, down_bias.columns), weights_});
    pass("route backward",
         ops::RouteBackward{.in = router_,
                            .experts = experts_,
                            .d_weights = d_weights,
                            .d_logits = bench_.poisoned(DType::bf16, test_.tokens, experts)});
    lines_.push_back(
        std::accumulate(lines_.begin(), lines_.end(), Line{"layer"}, [](const Line& sum, const Line& line) {
          return Line{sum.name, sum.seconds + line.seconds, sum.dense_seconds + line.dense_seconds};
        }));

    time_lora(x, of_rows(2 * hidden));
    ops::ExpertRows beyond = rows_;
    beyond.window.first = rows_.window.end();
    pass("a product without rows", ops::GroupedLinear{beyond, x, true, up, up_bias, false, scale, raised});
    return {bench_.download(y), bench_.download(dx), bench_.download(d_weights),
            bench_.download(d_up.slice_rows(d_up.rows - hidden, hidden)),
            bench_.download(d_down.slice_rows(d_down.rows - width, width))};
  }

  void print(std::string_view label, bool only_the_sum) const {
    for (const Line& line : lines_) {
      if (only_the_sum && line.name != "layer") continue;
      fmt::print("{:14} {:32} {:8.3f} ms", test_.name, line.name + std::string(label), line.seconds * 1e3);
      if (line.dense_seconds > 0) fmt::print(" {:6.2f} times dense", line.seconds / line.dense_seconds);
      fmt::print("\n");
    }
  }

 private:
  struct Line {
    std::string name;
    double seconds = 0, dense_seconds = 0;
  };

  Tensor random(int64_t rows, int64_t columns) { return bench_.random(++keys_, rows, columns); }
  Tensor floats(int64_t rows, int64_t columns) { return bench_.poisoned(DType::f32, rows, columns); }
  Tensor integers(int64_t rows, int64_t columns) { return bench_.poisoned(DType::i32, rows, columns); }
  Tensor of_rows(int64_t columns) { return bench_.poisoned(DType::bf16, rows_.window.count, columns); }

  // Later experts are more popular, so the rows are uneven.
  void route() {
    const int64_t tokens = test_.tokens, experts = test_.experts, routes = tokens * test_.chosen;
    std::vector<float> logits(tokens * experts);
    for (int64_t i = 0; i < std::ssize(logits); ++i)
      logits[i] = static_cast<float>(random_uniform(0, i) +
                                     0.4 * static_cast<double>(i % experts) / static_cast<double>(experts));
    std::vector<int32_t> places(experts);
    std::iota(places.begin(), places.end(), 0);
    router_ = {.policy = {.chosen = test_.chosen, .renormalises = true},
               .logits = bench_.upload(DType::f32, tokens, logits),
               .real_tokens = tokens};
    experts_ = integers(tokens, test_.chosen);
    row_of_route_ = integers(tokens, test_.chosen);
    weights_ = floats(tokens, test_.chosen);
    const ops::SortRoutes sort{experts_, bench_.upload(DType::i32, 1, places), integers(1, experts + 1),
                               integers(1, routes), row_of_route_};
    rows_ = {sort.offsets, sort.routes, test_.chosen, {0, routes}, routes};
    pass("route", ops::Route{.in = router_, .experts = experts_, .weights = weights_});
    pass("sort", sort);
  }

  void time_lora(const Tensor& x, const Tensor& wide) {
    constexpr int64_t kRank = 16;
    const Tensor a = random(test_.experts * kRank, x.columns),
                 b = random(test_.experts * wide.columns, kRank), narrow = of_rows(kRank);
    product("LoRA shrink", {.rows = rows_, .x = x, .gathers = true, .weight = a, .y = narrow});
    product("LoRA expand", {.rows = rows_, .x = narrow, .weight = b, .y = wide});
    gradient("LoRA A", {rows_, narrow, x, false, true, floats(a.rows, a.columns)});
    gradient("LoRA B", {rows_, wide, narrow, false, false, floats(b.rows, b.columns)});
  }

  void pass(std::string name, const Op& op) {
    lines_.push_back({std::move(name), bench_.seconds(op, repeats_)});
  }

  // The dense product has as many rows, and one expert's weights. It has no activation.
  void product(std::string name, const ops::GroupedLinear& op, const std::optional<Op>& then = {}) {
    const ConstTensor x = op.gathers ? random(op.y.rows, op.x.columns) : op.x,
                      weight = op.weight.slice_rows(0, op.weight.rows / test_.experts);
    const double dense = op.backward ? bench_.seconds(ops::LinearBackwardInput{x, weight, op.y})
                                     : bench_.seconds(ops::Linear{.x = x, .weight = weight, .y = op.y});
    lines_.push_back({std::move(name),
                      then ? bench_.pair_seconds(op, *then, repeats_) : bench_.seconds(op, repeats_), dense});
  }

  // Timed as in a later micro-batch, which adds to the gradient. The first one's result stays.
  void gradient(std::string name, const ops::GroupedLinearBackwardWeights& op) {
    const int64_t rows = rows_.window.count;
    ops::GroupedLinearBackwardWeights later = op;
    later.accumulate = true;
    const double seconds = bench_.seconds(later, repeats_);
    const double dense =
        bench_.seconds(ops::LinearBackwardWeights{.dy = op.gathers_dy ? random(rows, op.dy.columns) : op.dy,
                                                  .x = op.gathers_x ? random(rows, op.x.columns) : op.x,
                                                  .dweight = op.dweight.slice_rows(0, op.dy.columns),
                                                  .accumulate = true});
    bench_.seconds(op, 1);
    lines_.push_back({std::move(name), seconds, dense});
  }

  Case test_;
  Bench bench_;
  int repeats_;
  uint64_t keys_ = 0;
  ops::RouterInputs router_;
  ops::ExpertRows rows_;
  Tensor experts_, weights_, row_of_route_;
  std::vector<Line> lines_;
};

Results run_layer(const Case& test, std::string_view label, const CudaOptions& options) {
  Layer layer(test, options);
  Results results = layer.run();
  layer.print(label, !label.empty());
  return results;
}

bool agree(const Results& results, const Results& plain) {
  constexpr double kTolerance = 0x1p-7;  // one unit in bf16's last place
  bool close = true;
  fmt::print("{:14} y, dx, d_weights and the dweights differ from the plain kernels' by", "");
  for (size_t output = 0; output < results.size(); ++output) {
    const double difference = relative_difference(results[output], plain[output]);
    close = close && difference <= kTolerance;
    fmt::print(" {:.1e}", difference);
  }
  fmt::print("{}\n", close ? "" : "  FAILED");
  std::fflush(stdout);
  return close;
}

bool passes(const Case& test) {
  const Results plain =
      run_layer(test, " without tensor cores", {.attention = CudaAttention::fused, .fuses_products = false});
  const bool portable =
      agree(run_layer(test, " without wgmma", {.attention = CudaAttention::portable}), plain);
  return agree(run_layer(test, "", {.attention = CudaAttention::fused}), plain) && portable;
}

}  // namespace
}  // namespace strata

int main(int argc, char** argv) {
  return strata::run_chosen({argv + 1, argv + argc}, strata::all_cases(), strata::passes);
}
