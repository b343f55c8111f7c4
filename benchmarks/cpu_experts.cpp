// Times the kernels of one layer of experts, forward and backward, as a share of the processor's multiply-add
// peak. 2,048 tokens of width 768 each choose 8 of 64 experts of width 256, whose weights and gradients are
// in no cache. One thread is timed by its own clock, which other programs disturb less.
//
//   cpu_experts [--threads N] [--bf16] [--rounds N] [--skewed] [--rank N]
//
// --skewed gives every token the same experts. --rank times the products of LoRA adapters instead.

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <ctime>
#include <limits>
#include <string>
#include <vector>

#include "benchmarks/harness.h"
#include "benchmarks/limit_loops.h"
#include "core/cpu/cpu_device.h"
#include "core/cpu/kernels.h"
#include "core/error.h"
#include "core/random.h"

namespace strata {
namespace {

constexpr int64_t kTokens = 2048, kWidth = 768, kHidden = 256, kExperts = 64, kChosen = 8, kPieces = 3;
constexpr int64_t kRoutes = kTokens * kChosen;

struct Options {
  int threads = usable_cores();
  DType dtype = DType::f32;
  int rounds = 5;
  int rank = 0;
  bool skewed = false;
};

struct Step {
  std::string name;
  Op op;
  int64_t flops = 0;
  double seconds = std::numeric_limits<double>::infinity();
};

class Layer {
 public:
  explicit Layer(const Options& options) : options_(options) {
    const Tensor x = matrix(kTokens, kWidth), y = matrix(kTokens, kWidth);
    const Tensor dx = matrix(kTokens, kWidth), dy = matrix(kTokens, kWidth);
    const Tensor experts = matrix(kTokens, kChosen, DType::i32), rows = matrix(kTokens, kChosen, DType::i32);
    const Tensor weights = matrix(kTokens, kChosen, DType::f32),
                 d_weights = matrix(kTokens, kChosen, DType::f32);
    const Tensor places = matrix(1, kExperts, DType::i32), logits = matrix(kTokens, kExperts, DType::f32);
    const Tensor choice_bias = matrix(1, kExperts, DType::f32);
    for (int32_t e = 0; e < kExperts; ++e) {
      places.as<int32_t>()[e] = e;
      const auto favour = static_cast<float>(std::pow(random_uniform(1, e), 3));
      choice_bias.as<float>()[e] = options.skewed ? static_cast<float>(e % 8 == 0) : 0.016F * favour;
    }
    const ops::RouterInputs router = {
        .policy = {.chosen = kChosen}, .logits = logits, .real_tokens = kTokens};
    add("router", ops::Linear{.x = x, .weight = matrix(kExperts, kWidth), .y = logits});
    add("router", ops::Route{router, choice_bias, experts, weights});
    add("router", ops::SortRoutes{experts, places, offsets_, routes_, rows});
    for (const Step& step : steps_) run(step.op);

    const Tensor raised = matrix(kRoutes, 2 * kHidden), activated = matrix(kRoutes, kHidden);
    const Tensor d_raised = matrix(kRoutes, 2 * kHidden), wide = matrix(kRoutes, kWidth);
    if (options.rank > 0) {
      add_adapters(x, raised);
      return;
    }
    const Tensor up = matrix(kExperts * 2 * kHidden, kWidth), down = matrix(kExperts * kWidth, kHidden);
    const Tensor d_up = matrix(up.rows, up.columns, DType::f32),
                 d_down = matrix(down.rows, down.columns, DType::f32);
    for (const Piece& piece : pieces()) {
      const Tensor kept = raised.slice_rows(piece.rows.window.first, piece.rows.window.count);
      add_product("up", piece, {.x = x, .gathers = true, .weight = up, .y = kept});
      add("activation", ops::ExpertActivation{piece.rows, {}, kept, activated});
      add_product("down", piece, {.x = activated, .weight = down, .y = wide});
      add("combine", ops::CombineRoutes{piece.rows, rows, wide, weights, y, piece.experts.first > 0});
    }
    for (const Piece& piece : pieces()) {
      const Tensor kept = raised.slice_rows(piece.rows.window.first, piece.rows.window.count);
      add_product("down backward", piece,
                  {.x = dy, .gathers = true, .weight = down, .backward = true, .y = activated});
      add("activation backward",
          ops::ExpertActivationBackward{
              piece.rows, {}, kept, activated, weights, d_raised, activated, d_weights});
      add_product("up backward", piece, {.x = d_raised, .weight = up, .backward = true, .y = wide});
      add("combine", ops::CombineRoutes{piece.rows, rows, wide, {}, dx, piece.experts.first > 0});
      add_gradient("down gradient", piece, {.dy = dy, .x = activated, .gathers_dy = true, .dweight = d_down});
      add_gradient("up gradient", piece, {.dy = d_raised, .x = x, .gathers_x = true, .dweight = d_up});
    }
    add("router", ops::RouteBackward{router, experts, d_weights, 0, matrix(kTokens, kExperts)});
  }

  void time() {
    const Tensor large = matrix(1, int64_t{1} << 25, DType::f32);
    double peak_flops = 0;
    for (int round = 0; round < options_.rounds; ++round) {
      for (int repeat = 0; repeat < 4; ++repeat) {
        double flops = 0;
        const double seconds = measure([&] { flops = run_multiply_adds(options_.dtype, options_.threads); });
        peak_flops = std::max(peak_flops, flops / seconds);
      }
      run(ops::Scale{-1, large});  // empties the caches, for long enough that OpenMP's threads stop spinning
      for (Step& step : steps_) step.seconds = std::min(step.seconds, measure([&] { run(step.op); }));
    }
    report(peak_flops);
  }

 private:
  struct Piece {
    Range experts;
    ops::ExpertRows rows;
  };

  std::vector<Piece> pieces() const {
    std::vector<Piece> all;
    for (int64_t i = 0; i < kPieces; ++i) {
      const Range experts = part_of(kExperts, kPieces, i);
      const int64_t first = offsets_.as<int32_t>()[experts.first],
                    end = offsets_.as<int32_t>()[experts.end()];
      all.push_back({experts,
                     {offsets_.slice_columns(experts.first, experts.count + 1),
                      routes_,
                      kChosen,
                      {first, end - first}}});
    }
    return all;
  }

  // Those of the experts' first matrix.
  void add_adapters(const Tensor& x, const Tensor& raised) {
    const int64_t rank = options_.rank;
    const Tensor narrow = matrix(kRoutes, rank);
    const Tensor a = matrix(kExperts * rank, kWidth), b = matrix(kExperts * raised.columns, rank);
    const Tensor da = matrix(a.rows, a.columns, DType::f32), db = matrix(b.rows, b.columns, DType::f32);
    for (const Piece& piece : pieces()) {
      add_product("shrink", piece, {.x = x, .gathers = true, .weight = a, .scale = 2, .y = narrow});
      add_product("expand", piece, {.x = narrow, .weight = b, .y = raised});
      add_gradient("expand gradient", piece, {.dy = raised, .x = narrow, .dweight = db});
      add_product("expand backward", piece, {.x = raised, .weight = b, .backward = true, .y = narrow});
      add_gradient("shrink gradient", piece, {.dy = narrow, .x = x, .gathers_x = true, .dweight = da});
    }
  }

  void add(const std::string& name, const Op& op, int64_t flops = 0) {
    steps_.push_back({name, op, flops});
    if (!scratch_ || std::ssize(scratch_->bytes()) < device_->scratch_bytes(op))
      scratch_ = device_->allocate(Tier::device, device_->scratch_bytes(op));
  }

  // These two cut the piece's part out of all experts' weights.
  void add_product(const std::string& name, const Piece& piece, ops::GroupedLinear op) {
    const int64_t height = op.weight.rows / kExperts;
    op.rows = piece.rows;
    op.weight = op.weight.slice_rows(piece.experts.first * height, piece.experts.count * height);
    add(name, op, 2 * op.rows.window.count * height * op.weight.columns);
  }

  void add_gradient(const std::string& name, const Piece& piece, ops::GroupedLinearBackwardWeights op) {
    const int64_t height = op.dy.columns;
    op.rows = piece.rows;
    op.dweight = op.dweight.slice_rows(piece.experts.first * height, piece.experts.count * height);
    op.accumulate = true;
    add(name, op, 2 * op.rows.window.count * height * op.x.columns);
  }

  Tensor matrix(int64_t rows, int64_t columns) { return matrix(rows, columns, options_.dtype); }

  // Unless it is of integers, it is filled with numbers from -1/4 to 1/4.
  Tensor matrix(int64_t rows, int64_t columns, DType dtype) {
    arenas_.push_back(device_->allocate(Tier::device, rows * columns * size_of(dtype)));
    const Tensor tensor = Tensor::matrix(arenas_.back()->bytes().data(), dtype, rows, columns);
    std::vector<float> values(65521);
    for (size_t i = 0; i < values.size(); ++i)
      values[i] = static_cast<float>(random_uniform(arenas_.size(), i) - 0.5) / 2;
    for (int64_t i = 0; i < tensor.elements() && dtype != DType::i32; i += std::ssize(values)) {
      encode_floats(values.data(), dtype, std::min(std::ssize(values), tensor.elements() - i),
                    tensor.data + i * size_of(dtype));
    }
    return tensor;
  }

  void run(const Op& op) { kernels_.run(op, scratch_->bytes()); }

  double measure(const auto& work) const {
    if (options_.threads > 1) return seconds_of(work);
    const auto now = [] {
      timespec time{};
      clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
      return static_cast<double>(time.tv_sec) + 1e-9 * static_cast<double>(time.tv_nsec);
    };
    const double start = now();
    work();
    return now() - start;
  }

  void report(double peak_flops) const {
    std::vector<int32_t> counts(kExperts);
    for (int64_t e = 0; e < kExperts; ++e)
      counts[e] = offsets_.as<int32_t>()[e + 1] - offsets_.as<int32_t>()[e];
    std::ranges::sort(counts);
    fmt::print(
        "{}: {:.0f} GFLOP/s. Best of {} rounds in {}. Experts have {} to {} rows, and the median {}.\n",
        device_->info().description, peak_flops / 1e9, options_.rounds, name_of(options_.dtype),
        counts.front(), counts.back(), counts[kExperts / 2]);
    std::vector<Step> lines;
    for (const bool is_total : {false, true}) {
      for (const Step& step : steps_) {
        const std::string name = is_total ? "all" : step.name;
        auto line = std::ranges::find(lines, name, &Step::name);
        if (line == lines.end()) line = lines.insert(line, {name, {}, 0, 0});
        line->flops += step.flops;
        line->seconds += step.seconds;
      }
    }
    for (const Step& line : lines) {
      const double share = 100 * static_cast<double>(line.flops) / line.seconds / peak_flops;
      fmt::print("{:<22}{:8.2f} ms{}\n", line.name, line.seconds * 1e3,
                 share > 0 ? fmt::format("{:6.1f}%", share) : "");
    }
  }

  Options options_;
  std::unique_ptr<Device> device_ = open_cpu_device({.threads = options_.threads});
  cpu::Kernels kernels_{options_.threads, cpu::best_bf16_products()};
  std::vector<std::unique_ptr<Arena>> arenas_;
  std::unique_ptr<Arena> scratch_;
  Tensor offsets_ = matrix(1, kExperts + 1, DType::i32), routes_ = matrix(1, kRoutes, DType::i32);
  std::vector<Step> steps_;
};

Options parse_options(const std::vector<std::string>& words) {
  Options options;
  for (size_t i = 0; i < words.size(); ++i) {
    const std::string& word = words[i];
    const int number =
        i + 1 < words.size() ? static_cast<int>(std::strtol(words[i + 1].c_str(), nullptr, 10)) : 0;
    if (word == "--bf16") {
      options.dtype = DType::bf16;
    } else if (word == "--skewed") {
      options.skewed = true;
    } else if ((word == "--threads" || word == "--rounds" || word == "--rank") && number > 0) {
      (word == "--threads" ? options.threads : word == "--rounds" ? options.rounds : options.rank) = number;
      ++i;
    } else {
      throw InputError("Usage: cpu_experts [--threads N] [--bf16] [--rounds N] [--skewed] [--rank N]");
    }
  }
  return options;
}

}  // namespace
}  // namespace strata

int main(int argc, char** argv) {
  return strata::exit_status_of([&] {
    strata::Layer(strata::parse_options({argv + 1, argv + argc})).time();
  });
}
