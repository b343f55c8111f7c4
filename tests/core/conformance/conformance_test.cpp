// The conformance suite must catch faults. These tests plant them in the CPU device.

#include "core/conformance/conformance.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <set>

#include "core/communicator.h"
#include "core/cpu/cpu_device.h"
#include "core/error.h"
#include "tests/support.h"

namespace strata::conformance {
namespace {

// Takes the place of Stream::launch. `run` launches an op on the real device and waits for it.
using Launcher = std::function<void(const Op&)>;
using Tamper = std::function<void(const Op& op, const Launcher& run, std::span<std::byte> scratch)>;

class TamperedStream final : public Stream {
 public:
  TamperedStream(std::unique_ptr<Stream> real, const Tamper& tamper)
      : real_(std::move(real)), tamper_(tamper) {}

  void launch(const Op& op) override {
    real_->synchronize();
    const Launcher run = [this](const Op& changed) {
      real_->launch(changed);
      real_->synchronize();
    };
    tamper_(op, run, scratch_);
  }
  void set_scratch(std::span<std::byte> scratch) override { real_->set_scratch(scratch_ = scratch); }
  void copy(const std::byte* from, std::byte* to, int64_t bytes) override { real_->copy(from, to, bytes); }
  void record(Event& event) override { real_->record(event); }
  void wait(const Event& event) override { real_->wait(event); }
  void synchronize() override { real_->synchronize(); }

 private:
  std::unique_ptr<Stream> real_;
  const Tamper& tamper_;
  std::span<std::byte> scratch_;
};

class TamperedDevice final : public Device {
 public:
  explicit TamperedDevice(Tamper tamper, std::string attention = "tampered")
      : tamper_(std::move(tamper)), attention_(std::move(attention)) {}

  const DeviceInfo& info() const override { return real_->info(); }
  std::unique_ptr<Arena> allocate(Tier tier, int64_t bytes) override { return real_->allocate(tier, bytes); }
  std::unique_ptr<Arena> adopt(std::span<std::byte> pages) override { return real_->adopt(pages); }
  std::unique_ptr<Stream> create_stream(StreamKind kind) override {
    return std::make_unique<TamperedStream>(real_->create_stream(kind), tamper_);
  }
  std::unique_ptr<Event> create_event(Timing timing) override { return real_->create_event(timing); }
  int64_t scratch_bytes(const Op& op) override { return real_->scratch_bytes(op); }
  std::string describe_attention(const ops::AttentionShape&, DType) override { return attention_; }
  std::unique_ptr<Communicator> connect(std::unique_ptr<RankGroup> group) override {
    return real_->connect(std::move(group));
  }

 private:
  std::unique_ptr<Device> real_ = open_cpu_device({.threads = 1});
  Tamper tamper_;
  std::string attention_;
};

template <typename Kind, typename Change>
Tamper before(Change change) {
  return [change](Op op, const Launcher& run, std::span<std::byte>) {
    if (auto* kind = std::get_if<Kind>(&op)) change(*kind);
    run(op);
  };
}

template <typename Kind, typename Change>
Tamper after(const Change& change) {
  return [change](const Op& op, const Launcher& run, std::span<std::byte>) {
    run(op);
    if (const auto* kind = std::get_if<Kind>(&op)) change(*kind);
  };
}

// Moves the first element to a neighbouring value.
void nudge(Tensor x) {
  x.data[0] ^= std::byte{1};
}

void scale(Tensor x, float factor) {
  for (int64_t row = 0; row < x.rows; ++row) {
    std::vector<float> values(x.columns);
    decode_floats(x.slice_rows(row, 1).data, x.dtype, x.columns, values.data());
    for (float& value : values) value *= factor;
    encode_floats(values.data(), x.dtype, x.columns, x.slice_rows(row, 1).data);
  }
}

template <typename Kind>
Tamper nudged_every_other_run(Tensor Kind::*output) {
  return after<Kind>([output, runs = std::make_shared<int>()](const Kind& op) {
    if (++*runs % 2 == 0) nudge(op.*output);
  });
}

// Rounds the product to bf16, and again once the residual is added.
void round_twice(const Op& op, const Launcher& run, std::span<std::byte>) {
  auto linear = std::get<ops::Linear>(op);
  const ConstTensor residual = std::exchange(linear.residual, {});
  run(linear);
  for (int64_t row = 0; row < residual.rows; ++row) {
    uint16_t* y = linear.y.slice_rows(row, 1).as<uint16_t>();
    for (int64_t i = 0; i < residual.columns; ++i) {
      y[i] =
          float_to_bf16(bf16_to_float(y[i]) + bf16_to_float(residual.slice_rows(row, 1).as<uint16_t>()[i]));
    }
  }
}

Case case_named(const std::string& name) {
  for (Case& each : kernel_cases(Depth::full)) {
    if (each.name == name) return std::move(each);
  }
  throw Error("There is no case {}.", name);
}

struct Planted {
  std::string case_name;
  Tamper tamper;
  std::string message;
};

std::vector<Planted> planted_faults() {
  using namespace ops;
  return {
      {"linear_aligned_fp32", [](const Op&, const Launcher&, auto) {}, "y[0, 0] is nan"},
      {"linear_odd_bf16", round_twice, "rounded to bf16"},
      {"linear_aligned_fp32", after<Linear>([](auto& op) { op.y.template as<float>()[97] += 1e-3F; }),
       "y[1, 1]"},
      {"linear_strided_fp32", before<Linear>([](auto& op) { op.x.stride = op.x.columns; }), "y[1, 0]"},
      {"linear_strided_fp32", after<Linear>([](auto& op) { nudge(op.y.slice_columns(72, 1)); }),
       "gap after a row"},
      {"linear_aligned_fp32", after<Linear>([](auto& op) { nudge(op.y.slice_rows(48, 1)); }),
       "after the end of y"},
      {"linear_aligned_fp32", after<Linear>([](auto& op) { op.y.data[-1] = {}; }), "before the start of y"},
      {"linear_aligned_fp32",
       after<Linear>([](auto& op) { *const_cast<std::byte*>(op.x.data) ^= std::byte{1}; }),
       "x[0, 0] was overwritten"},
      {"linear_aligned_fp32", nudged_every_other_run(&Linear::y), "other bits in y"},
      {"linear_aligned_fp32",
       [](const Op& op, const Launcher& run, std::span<std::byte> scratch) {
         run(op);
         *(scratch.data() + scratch.size()) = {};
       },
       "scratch"},
      {"linear_repeated_fp32", before<Linear>([](auto& op) { op.y.rows = op.x.rows = 30; }),
       "in repeat 10 of 11"},
      {"linear_backward_weights_aligned_bf16",
       before<LinearBackwardWeights>([](auto& op) { op.accumulate = false; }), "dweight["},
      {"linear_backward_weights_plain_bf16",
       before<LinearBackwardWeights>([](auto& op) { op.accumulate = true; }), "is nan"},
      {"lora_three_modules_bf16", before<LoraShrink>([](auto& op) { op.scale = 1; }), "narrow["},
      {"lora_three_modules_bf16", before<LoraExpand>([](auto& op) { --op.matrices.count; }), "y["},
      {"lora_backward_three_modules_bf16", before<LoraShrink>([](auto& op) { op.copy = {}; }), "copy["},
      {"adapted_pair_backward_gated_silu_bf16", before<LoraExpand>([](auto& op) { op.matrices.count = 0; }),
       "dx["},
      {"norm_rms_below_epsilon_bf16", before<Norm>([](auto& op) { op.epsilon *= 1.01F; }), "y["},
      {"norm_backward_rms_bf16", before<NormBackward>([](auto& op) { op.kind = NormKind::layer; }), "dx["},
      {"rope_aligned_bf16", before<Rope>([](auto& op) { op.backward = true; }), "x["},
      {"attention_head_128_window_bf16", before<Attention>([](auto& op) { ++op.shape.window; }), "y[29, "},
      {"attention_head_128_window_bf16", before<AttentionBackward>([](auto& op) { --op.shape.window; }),
       "dq["},
      {"attention_head_64_grouped_bf16", before<Attention>([](auto& op) { op.shape.scale *= 1.05F; }), "y["},
      {"attention_head_64_grouped_bf16", before<AttentionBackward>([](auto& op) { op.shape.scale *= 1.02F; }),
       "should be"},
      {"attention_long_fp32", before<AttentionBackward>([](auto& op) { op.shape.scale *= 1.0001F; }),
       "should be"},
      {"attention_capped_bf16", before<Attention>([](auto& op) { op.shape.cap *= 1.02F; }), "y["},
      {"attention_all_features_64_bf16", before<AttentionBackward>([](auto& op) { op.shape.cap *= 1.05F; }),
       "dq["},
      {"attention_sinks_bf16", before<Attention>([](auto& op) { op.shape.has_sinks = false; }), "y["},
      {"attention_sinks_bf16", before<AttentionBackward>([](auto& op) { op.accumulate = false; }), "dsinks["},
      {"attention_tiles_64_fp32", after<AttentionBackward>([](auto& op) {
         const_cast<float*>(op.log_sum_exp.template as<float>())[7] += 1e-3F;
       }),
       "log_sum_exp[7, 0]"},
      {"attention_head_6_fp32", nudged_every_other_run(&AttentionBackward::dq), "other bits in dq"},
      {"convolution_history_bf16", before<Convolution>([](auto& op) { op.history = {}; }), "y[0, "},
      {"convolution_backward_odd_bf16", before<ConvolutionBackward>([](auto& op) { op.accumulate = false; }),
       "dweight["},
      {"convolution_backward_silu_bf16", before<ConvolutionBackward>([](auto& op) { op.silu = false; }),
       "dx["},
      {"gated_delta_head_128_bf16", before<GatedDelta>([](auto& op) { op.in.dt_bias = op.in.a_log; }), "y["},
      {"gated_delta_next_token_bf16", before<GatedDelta>([](auto& op) { op.state = {}; }), "state["},
      {"gated_delta_weak_decay_fp32", after<GatedDelta>([](auto& op) { scale(op.y, 1.0005F); }), "y["},
      {"gated_delta_head_128_bf16", after<GatedDelta>([](auto& op) { scale(op.y, 1.04F); }), "y["},
      {"gated_delta_backward_head_128_bf16", after<GatedDeltaBackward>([](auto& op) { scale(op.dq, 1.04F); }),
       "dq["},
      {"gated_delta_backward_head_128_bf16", after<GatedDeltaBackward>([](auto& op) { scale(op.dk, 1.04F); }),
       "dk["},
      {"gated_delta_backward_head_128_bf16", after<GatedDeltaBackward>([](auto& op) { scale(op.dv, 1.04F); }),
       "dv["},
      {"gated_delta_backward_head_128_bf16", after<GatedDeltaBackward>([](auto& op) { scale(op.db, 1.1F); }),
       "db["},
      {"gated_delta_backward_head_128_bf16", after<GatedDeltaBackward>([](auto& op) { scale(op.da, 1.25F); }),
       "da["},
      {"gated_delta_backward_head_128_grouped_fp32",
       after<GatedDeltaBackward>([](auto& op) { scale(op.da, 1.0005F); }), "da["},
      {"gated_delta_backward_groups_of_three_fp32",
       after<GatedDeltaBackward>([](auto& op) { scale(op.da_log, 1.001F); }), "da_log["},
      {"gated_delta_backward_odd_grouped_bf16",
       before<GatedDeltaBackward>([](auto& op) { op.accumulate = false; }), "da_log["},
      {"rope_adjacent_bf16", before<Rope>([](auto& op) { op.adjacent = false; }), "x["},
      {"repeat_heads_backward_aligned_bf16",
       before<RepeatHeads>([](auto& op) { op.heads.columns -= op.head_size; }), "shared["},
      {"route_softmax_bf16", before<Route>([](auto& op) { op.in.policy.scale = 1.0001F; }), "weights["},
      {"route_softmax_bf16", before<Route>([](auto& op) { op.in.frequencies = {}; }), "totals[0, 64]"},
      {"route_softmax_bf16", before<Route>([](auto& op) { ++op.in.real_tokens; }), "experts[7, 0]"},
      {"route_grouped_sigmoid_fp32", before<Route>([](auto& op) { op.in.policy.kept_groups = 4; }),
       "experts["},
      {"route_nan_fp32", after<Route>([](auto& op) { std::fill_n(op.experts.template as<int32_t>(), 2, 0); }),
       "different ones"},
      {"route_backward_softmax_bf16", before<RouteBackward>([](auto& op) { op.imbalance_weight *= 1.01F; }),
       "d_logits["},
      {"route_backward_grouped_sigmoid_fp32",
       after<RouteBackward>([](auto& op) { scale(op.d_logits, 1.0001F); }), "d_logits["},
      {"balance_both_fp32", before<Balance>([](auto& op) { op.even_count += 0.5F; }), "bias["},
      {"grouped_linear_odd_bf16", before<GroupedLinear>([](auto& op) { op.scale *= 1.01F; }), "y["},
      {"grouped_linear_odd_bf16", before<GroupedLinear>([](auto& op) { --op.rows.window.count; }), "y[12, "},
      {"grouped_linear_aligned_bf16", after<GroupedLinear>([](auto& op) { nudge(op.y); }), "y[0, 0]"},
      {"grouped_linear_backward_weights_aligned_bf16",
       before<GroupedLinearBackwardWeights>([](auto& op) { op.accumulate = true; }), "is nan"},
      {"grouped_linear_backward_weights_of_down_odd_bf16",
       before<GroupedLinearBackwardWeights>([](auto& op) { op.weights = {}; }), "dbias["},
      {"expert_activation_odd_bf16", before<ExpertActivation>([](auto& op) { op.curve.alpha = 1.68F; }),
       "y["},
      {"expert_activation_backward_odd_bf16",
       before<ExpertActivationBackward>([](auto& op) { op.curve.limit *= 0.999999F; }), "dx["},
      {"grouped_pair_activated_backward_odd_bf16",
       before<ExpertActivationBackward>([](auto& op) { op.bias = {}; }), "d_weights["},
      {"grouped_pair_combined_aligned_bf16", before<CombineRoutes>([](auto& op) { op.weights = {}; }), "y["},
      {"grouped_pair_combined_aligned_bf16", after<GroupedLinear>([](auto& op) { nudge(op.y); }), "Row 0"},
      {"scale_rows_dots_bf16", before<ScaleRows>([](auto& op) { op.other = op.x; }), "dots["},
      {"activation_gelu_odd_bf16", before<Activation>([](auto& op) { op.kind = ActivationKind::silu; }),
       "y["},
      {"embedding_backward_aligned_bf16", before<EmbeddingBackward>([](auto& op) { op.skipped_id = -1; }),
       "dtable[22, 0]"},
      {"cross_entropy_padded_bf16", before<CrossEntropy>([](auto& op) { op.weights = {}; }), "logits["},
      {"compress_terms_int8", before<Compress>([](auto& op) { ++op.first_element; }), "message["},
      {"sum_compressed_terms_bf16", before<SumCompressed>([](auto& op) { --op.messages.rows; }), "y["},
      {"sum_squares_fp32", before<Sum>([](auto& op) { op.x.columns -= 1; }), "total["},
      {"sum_nan_fp32", before<Sum>([](auto& op) { op.x.columns -= 1; }), "should be nan"},
      {"adamw_aligned_fp32", before<AdamW>([](auto& op) { ++op.decayed_elements; }), "master[0, 1001]"},
      {"adamw_aligned_fp32", after<AdamW>([](auto& op) { nudge(op.v); }), "v[0, 0]"},
      {"convert_aligned_to_bf16_from_fp32", after<Convert>([](auto& op) { nudge(op.y.slice_columns(1, 1)); }),
       "y[0, 1]"},
  };
}

TEST(Conformance, CatchesPlantedFaults) {
  const auto honest = open_cpu_device({.threads = 1});
  for (const Planted& planted : planted_faults()) {
    const Case test_case = case_named(planted.case_name);
    TamperedDevice device(planted.tamper);
    EXPECT_EQ(run_case(*honest, test_case), "") << planted.case_name;
    EXPECT_TRUE(mentions(run_case(device, test_case), {planted.message})) << planted.case_name;
  }
}

TEST(Conformance, LetsAttentionSayThatItIsNotDeterministic) {
  TamperedDevice device(nudged_every_other_run(&ops::AttentionBackward::dq), "fused, not deterministic");
  EXPECT_EQ(run_case(device, case_named("attention_head_6_fp32")), "");
}

TEST(Conformance, TellsFailuresOfAttentionFromOthers) {
  TamperedDevice device([](const Op& op, const Launcher& run, auto) {
    if (std::holds_alternative<ops::AttentionBackward>(op)) throw Error("The plan was refused.");
    if (!std::holds_alternative<ops::Zero>(op)) run(op);
  });
  std::vector<Case> cases = attention_cases({4, 2, 8, 0, 0.5F}, DType::f32);
  cases.push_back(case_named("rope_aligned_fp32"));
  cases.push_back(case_named("zero_odd_bf16"));
  const std::vector<Failure> failures = run_cases(device, cases);
  ASSERT_EQ(failures.size(), 2);
  EXPECT_EQ(failures[0].remedy, Remedy::other_attention);
  EXPECT_EQ(failures[0].message, "The plan was refused.");
  EXPECT_EQ(failures[1].remedy, Remedy::none);
  EXPECT_EQ(failures[1].name, "zero_odd_bf16");
}

TEST(Conformance, QuickCasesLaunchEveryOp) {
  std::set<size_t> launched;
  TamperedDevice device([&](const Op& op, const Launcher& run, auto) {
    launched.insert(op.index());
    run(op);
  });
  EXPECT_TRUE(run_cases(device, kernel_cases(Depth::quick)).empty());
  EXPECT_EQ(launched.size(), std::variant_size_v<Op>);
}

TEST(Conformance, NamesAreUnique) {
  std::set<std::string> names;
  for (const auto& cases : {kernel_cases(Depth::full), kernel_cases(Depth::large), stream_cases()}) {
    for (const Case& each : cases) EXPECT_TRUE(names.insert(each.name).second) << each.name;
  }
}

}  // namespace
}  // namespace strata::conformance
