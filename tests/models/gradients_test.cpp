// Holds the backward pass of every built-in family's blocks to finite differences, so a new sublayer is
// checked as soon as a family uses it.

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/cpu/cpu_device.h"
#include "core/random.h"
#include "core/recompute.h"
#include "models/batch_layout.h"
#include "models/build_model.h"
#include "models/dry_run.h"
#include "models/families/families.h"
#include "tests/support.h"

namespace strata {
namespace {

using Floats = std::vector<float>;

constexpr BatchShape kShape = {.tokens = 16, .sequence_length = 16, .logit_tokens = 16};

Floats random_floats(size_t count, std::string_view name, float spread) {
  Floats values(count);
  for (size_t i = 0; i < count; ++i)
    values[i] = spread * static_cast<float>(2 * random_uniform(random_key(0, name), i) - 1);
  return values;
}

double dot(std::span<const float> a, std::span<const float> b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

// One block on two documents, in fp32. Its loss is the dot product of its output with `d_output`.
class BlockTrial {
 public:
  BlockTrial(const Model& model, int unit, int draw)
      : unit_(*model.units[unit]),
        routers_(model.routers),
        cost_(unit_.cost(kShape)),
        device_(open_cpu_device({.threads = 1})),
        scratch_(device_->allocate(Tier::device,
                                   std::max<int64_t>(most_scratch_bytes(model, kShape, true, *device_), 1))),
        stream_(device_->create_stream(StreamKind::compute)),
        constants_(model.constants(kShape.sequence_length)),
        batch_(BatchLayout(kShape).bytes()),
        expert_places_(
            model.expert_places_in(reinterpret_cast<std::byte*>(constants_.data()), kShape.sequence_length)) {
    stream_->set_scratch(scratch_->bytes());
    input = random_floats(kShape.tokens * model.units[unit - 1]->cost(kShape).output_columns,
                          std::string("input").append(draw, '+'), 1);
    loads.resize(model.cost(kShape).load_count);
    d_output_ = random_floats(kShape.tokens * cost_.output_columns, "d_output", 1);
    d_input = input;
    output_ = d_output_;
    for (const int64_t bytes :
         {cost_.kept_bytes, cost_.cheap_bytes, cost_.pending_bytes, cost_.workspace_bytes})
      regions_.emplace_back(bytes / sizeof(float));
    for (const int number : cost_.groups) {
      const ParameterGroup& group = *groups.emplace_back(&model.groups[number]);
      Floats& own = weights.emplace_back(random_floats(group.elements(), std::to_string(number), 0.4F));
      for (const Range gap : group.gaps(group.elements())) std::fill_n(own.begin() + gap.first, gap.count, 0);
      gradients.emplace_back(own.size());
    }
    const Sequence documents = {
        {4, 5, 6, 4, 7, 8, 9, 5, 4, 10, 11, 4, 12, 13, 6, 14}, std::vector<int32_t>(16), {9, 7}};
    counts_ = BatchLayout(kShape).write({&documents, 1}, {}, batch_.data());
  }

  double loss() {
    std::ranges::fill(loads, 0);
    call(&Unit::forward, Pieces::forward, true);
    return dot(output_, d_output_);
  }

  // Each call finds NaN in whatever the engine need not have kept for it.
  void backward(Recompute recompute) {
    loss();
    if (recompute != Recompute::none) spoil(Region::cheap);
    if (recompute == Recompute::full) spoil(Region::kept);
    if (recompute == Recompute::full) call(&Unit::forward, Pieces::forward, false);
    if (recompute == Recompute::selective) call(&Unit::restore_cheap, Pieces::none, false);
    call(&Unit::backward_input, Pieces::backward, false);
    spoil(Region::kept);
    call(&Unit::backward_weights, Pieces::none, false, /*reads_weights=*/false);
  }

  // Whether each expert got as many tokens in the last `loss` as in those loads.
  bool routed_as(const std::vector<double>& other) const {
    return std::ranges::all_of(routers_, [&](const RouterLoads& router) {
      return std::equal(&loads[router.first], &loads[router.end() - 1], &other[router.first]);
    });
  }

  Floats input, d_input;
  std::vector<double> loads;
  std::vector<const ParameterGroup*> groups;
  std::vector<Floats> weights, gradients;

 private:
  enum class Pieces : uint8_t { none, forward, backward };  // the order in which a pass is called for each

  void spoil(Region region) { std::ranges::fill(regions_[static_cast<int>(region)], NAN); }

  void call(void (Unit::*pass)(const UnitContext&) const, Pieces pieces, bool has_output,
            bool reads_weights = true) {
    spoil(Region::workspace);
    const auto vector = [](Floats& values) {
      return Tensor::vector(reinterpret_cast<std::byte*>(values.data()), DType::f32, std::ssize(values));
    };
    const auto hidden = [&](Floats& values) {
      return Tensor::matrix(vector(values).data, DType::f32, kShape.tokens,
                            std::ssize(values) / kShape.tokens);
    };
    std::vector<BoundGroup> bound(groups.size());
    for (size_t i = 0; i < groups.size(); ++i)
      bound[i] = {groups[i], reads_weights ? vector(weights[i]) : Tensor(), vector(gradients[i])};
    UnitContext context = {.stream = stream_.get(),
                           .shape = kShape,
                           .batch = BatchLayout(kShape).view(counts_, batch_.data(), batch_.data()),
                           .constants = vector(constants_),
                           .groups = bound,
                           .input = reads_weights ? hidden(input) : Tensor(),
                           .d_output = hidden(d_output_),
                           .output = has_output ? hidden(output_) : Tensor(),
                           .d_input = hidden(d_input)};
    for (int region = 0; region < kRegionCount; ++region)
      context.regions[region] = vector(regions_[region]).data;
    context.expert_places = expert_places_;
    if (has_output)
      context.loads =
          Tensor::vector(reinterpret_cast<std::byte*>(loads.data()), DType::f64, std::ssize(loads));
    const int calls = pieces == Pieces::none ? 1 : cost_.pieces;
    for (int number = 0; number < calls; ++number) {
      context.piece = pieces == Pieces::forward ? number : calls - 1 - number;
      (unit_.*pass)(context);
      for (BoundGroup& each : bound) each.accumulate = !each.group->spec().holds_experts();
    }
    stream_->synchronize();
  }

  const Unit& unit_;
  std::vector<RouterLoads> routers_;
  UnitCost cost_;
  std::unique_ptr<Device> device_;
  std::unique_ptr<Arena> scratch_;
  std::unique_ptr<Stream> stream_;
  Floats constants_, output_, d_output_;
  std::vector<Floats> regions_;
  std::vector<std::byte> batch_;
  ConstTensor expert_places_;
  BatchLayout::Counts counts_;
};

// Along the gradient itself, where the slope is steepest against rounding, and along a random direction,
// which sees what the gradient leaves out. Returns false if a step changed a router's choice, where there is
// no slope.
bool expect_slopes(BlockTrial& trial, std::span<float> values, std::span<const float> gradient,
                   const std::string& name) {
  constexpr double kStep = 0.01;
  const Floats start(values.begin(), values.end());
  trial.loss();
  const std::vector<double> loads = trial.loads;
  bool is_smooth = true;
  const double steepest = std::sqrt(dot(gradient, gradient));
  for (const Floats& direction :
       {Floats(gradient.begin(), gradient.end()), random_floats(values.size(), name, 1)}) {
    const double length = std::max(std::sqrt(dot(direction, direction)), 1e-30);
    const auto loss_at = [&](double distance) {
      for (size_t i = 0; i < values.size(); ++i)
        values[i] = static_cast<float>(start[i] + distance * direction[i] / length);
      const double loss = trial.loss();
      is_smooth = is_smooth && trial.routed_as(loads);
      return loss;
    };
    const double slope = (loss_at(kStep) - loss_at(-kStep)) / (2 * kStep);
    if (!is_smooth) break;
    EXPECT_NEAR(slope, dot(gradient, direction) / length, 1e-3 * steepest + 3e-3) << name;
  }
  std::ranges::copy(start, values.begin());
  return is_smooth;
}

// Returns false as expect_slopes does.
bool expect_true_gradients(const Model& model, int unit, int draw) {
  BlockTrial trial(model, unit, draw);
  trial.backward(Recompute::none);
  const auto [d_input, gradients] = std::pair(trial.d_input, trial.gradients);
  for (const Recompute recompute : {Recompute::selective, Recompute::full}) {
    trial.backward(recompute);
    EXPECT_TRUE(trial.d_input == d_input && trial.gradients == gradients);
  }
  if (!expect_slopes(trial, trial.input, d_input, "the input")) return false;
  for (size_t group = 0; group < gradients.size(); ++group) {
    if (trial.groups[group]->frozen() || trial.groups[group]->spec().counts_tokens) continue;
    for (const ParameterGroup::Member& member : trial.groups[group]->members()) {
      if (member.piece.parameter.name == model.architecture->blocks[unit - 1].output_scale)
        continue;  // not trained
      const auto [first, count] = trial.groups[group]->extent_of(member);
      if (!expect_slopes(trial, std::span(trial.weights[group]).subspan(first, count),
                         std::span(gradients[group]).subspan(first, count), member.piece.parameter.name))
        return false;
    }
  }
  return true;
}

void expect_true_gradients(const Model& model) {
  for (int unit = 1; unit <= model.layers; ++unit) {
    for (int draw = 0; !expect_true_gradients(model, unit, draw); ++draw)
      ASSERT_LT(draw, 20) << "every input has a token near a tie between experts";
  }
}

Model small_model(std::string_view family) {
  Json config =
      Json::parse(R"({"vocab_size": 50, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2,
      "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "rms_norm_eps": 0.01, "full_attention_interval": 2,
      "linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 4,
      "full_attn_idxs": [1], "block_multiple_of": 8, "global_head_dim": 16, "hidden_size_per_layer_input": 6,
      "vocab_size_per_layer_input": 50, "residual_multiplier": 0.5, "attention_multiplier": 0.3,
      "num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "n_routed_experts": 6,
      "shared_expert_intermediate_size": 12, "first_k_dense_replace": 1, "n_group": 3, "topk_group": 2,
      "q_lora_rank": 12, "kv_lora_rank": 10, "qk_nope_head_dim": 6, "qk_rope_head_dim": 8, "v_head_dim": 4,
      "top_k_experts": 2})",
                  "config");
  config.set("model_type", std::string(family));
  if (family == "gemma2") config.set("attn_logit_softcapping", 0.5);  // low enough to bend these scores
  if (family == "gemma4_text") config.set("enable_moe_block", true);
  if (family == "deepseek_v3" || family == "glm4_moe_lite") config.set("num_key_value_heads", 4);
  if (family == "glm4_moe_lite") config.set("q_lora_rank", Json());
  Reporter reporter;
  return build_model(config, "config", ConfigOrigin::file, reporter);
}

TEST(Gradients, OfEveryFamilyMatchFiniteDifferences) {
  for (const BuiltInFamily& family : built_in_families()) {
    SCOPED_TRACE(family.model_type);
    const Model model = small_model(family.model_type);
    expect_true_gradients(model);
    expect_true_gradients(tune_model(model, {.lora = Lora{.rank = 2, .alpha = 1}}));
  }
}

// What only a family of a program's own can ask for.
TEST(Gradients, OfMixedFeaturesMatchFiniteDifferences) {
  Model origin = small_model("qwen3");
  Architecture mixed = *origin.architecture;
  const auto norm = [](const char* name) { return NormSpec{name, NormSpec::Kind::layer}; };
  BlockSpec &first = mixed.blocks.at(0), &second = mixed.blocks.at(1);
  first.attention_norm = {};
  first.after_attention_norm = norm("a");
  first.residual_scale = 0.5;
  first.attention.q_norm = first.attention.k_norm = {};
  first.attention.gated = second.attention.gated = true;
  second.after_mlp_norm = norm("b");
  second.output_scale = "c";
  second.attention.keys_from = 0;
  second.attention.qkv.names.resize(1);
  second.attention.k_norm.reset();
  second.attention.own_rope = {{0.5F, 0.1F}};
  EXPECT_EQ(find_flaw(mixed), "");
  origin.architecture = std::make_shared<const Architecture>(mixed);
  const Model model = assemble(origin, {}, {}, {});
  EXPECT_EQ(model.ropes.size(), 2U);
  expect_true_gradients(model);
}

}  // namespace
}  // namespace strata
