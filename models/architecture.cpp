#include "models/architecture.h"

#include <fmt/format.h>

#include <cmath>
#include <numeric>
#include <set>

#include "core/ops.h"
#include "core/text.h"
#include "models/config_reader.h"
#include "models/rope_config.h"

namespace strata::models {
namespace {

// Keeps the first flaw.
class Inspector {
 public:
  const std::string& flaw() const { return flaw_; }

  void check(const Architecture& model) {
    within("width", model.width, 1, kMaxWidth);
    within("vocabulary_size", model.vocabulary_size, 1, ConfigReader::kMaxSize);
    within("max_positions", model.max_positions, 1,
           model.position_embedding.empty() ? kMaxPositions : ConfigReader::kMaxSize);
    within("the number of blocks", std::ssize(model.blocks), 1, kMaxLayers);
    if (model.padding_id) within("padding_id", *model.padding_id, 0, model.vocabulary_size - 1);
    require(is_spread(model.deviation), "deviation must be a finite number, not below 0");
    require(model.rope_theta > 1 && model.rope_theta < 1e38, "rope_theta must be above 1");
    name("token_embedding", model.token_embedding);
    if (!model.position_embedding.empty()) name("position_embedding", model.position_embedding);
    check("last_norm", model.last_norm);
    require(is_factor(model.embedding_scale) && is_factor(model.logit_scale),
            "embedding_scale and logit_scale must be finite numbers above 0");
    require(is_spread(model.logit_cap), "logit_cap must be a finite number, not below 0");
    require(is_spread(model.router_loss), "router_loss must be a finite number, not below 0");
    if (model.layer_embeddings) check(*model.layer_embeddings, model);
    for (size_t block = 0; block < model.blocks.size(); ++block) {
      place_ = fmt::format("blocks[{}].", block);
      check(model.blocks[block], model);
    }
  }

 private:
  static bool is_spread(double deviation) {
    return std::isfinite(static_cast<float>(deviation)) && deviation >= 0;
  }

  static bool is_factor(double factor) { return is_spread(factor) && static_cast<float>(factor) > 0; }

  void check(const LayerEmbeddingsSpec& embeddings, const Architecture& model) {
    within("layer_embeddings.width", embeddings.width, 1,
           4 * kMaxWidth / std::max<int64_t>(std::ssize(model.blocks), 1));
    within("layer_embeddings.entries", embeddings.entries, model.vocabulary_size, ConfigReader::kMaxSize);
    name("layer_embeddings.table", embeddings.table);
    check("layer_embeddings.projection", embeddings.projection, 1);
    check("layer_embeddings.norm", embeddings.norm);
  }

  void check(const BlockSpec& block, const Architecture& model) {
    name("name", block.name);
    check_norms("attention_norm", block.attention_norm, block.after_attention_norm);
    require(!block.gated_delta || !block.short_convolution,
            "gated_delta and short_convolution exclude each other");
    require(!block.latent_attention || (!block.gated_delta && !block.short_convolution),
            "latent_attention excludes gated_delta and short_convolution");
    require(has_attention(block) || !block.attention.keys_from, "attention.keys_from needs attention");
    if (has_attention(block)) {
      check(block.attention);
      check_rope(block, model);
      check_lender(block, model);
    }
    if (block.latent_attention) check(*block.latent_attention);
    if (block.gated_delta) check(*block.gated_delta);
    if (const auto& layer = block.short_convolution) {
      check("short_convolution.in", layer->in, 1);
      check("short_convolution.convolution", layer->convolution);
      check("short_convolution.out", layer->out, 1);
    }
    check_norms("mlp_norm", block.mlp_norm, block.after_mlp_norm);
    if (!block.experts || block.experts->has_shared) {
      within("mlp.hidden_width", block.mlp.hidden_width, 1, 4 * kMaxWidth);
      check("mlp.up", block.mlp.up, block.mlp.up_holds_gate ? 1 : 2);
      check("mlp.down", block.mlp.down, 1);
    }
    if (block.experts) check(*block.experts, block);
    require(is_factor(block.residual_scale), "residual_scale must be a finite number above 0");
    require(block.layer_input.has_value() == model.layer_embeddings.has_value(),
            "layer_input must be there if the model has layer_embeddings, and only then");
    if (const auto& layer = block.layer_input) {
      check("layer_input.gate", layer->gate, 1);
      check("layer_input.out", layer->out, 1);
      check("layer_input.norm", layer->norm);
    }
    if (!block.output_scale.empty()) name("output_scale", block.output_scale);
  }

  void check_norms(std::string_view member, const NormSpec& before, const std::optional<NormSpec>& after) {
    if (!after || !before.name.empty()) check(member, before);
    if (after) check(fmt::format("after_{}", member), *after);
  }

  void check(const AttentionSpec& attention) {
    within("attention.heads", attention.heads, 1, kMaxHeads);
    within("attention.head_size", attention.head_size, 2, kMaxHeadSize);
    within("attention.window", attention.window, 0, INT32_MAX);
    require(attention.kv_heads > 0 && attention.heads % attention.kv_heads == 0,
            "attention.kv_heads must divide the heads");
    require(attention.head_size % 2 == 0, "attention.head_size must be even");
    require(is_factor(attention.scale.value_or(1)), "attention.scale must be a finite number above 0");
    require(is_spread(attention.cap), "attention.cap must be a finite number, not below 0");
    require(is_factor(attention.v_norm_epsilon.value_or(1)), "attention.v_norm_epsilon must be above 0");
    require(attention.k_norm.has_value() == (attention.q_norm && !attention.keys_from),
            attention.keys_from ? "attention must have no k_norm with keys_from"
                                : "attention must have both q_norm and k_norm, or neither");
    require(!attention.values_are_keys || attention.k_norm, "attention.values_are_keys needs k_norm");
    const size_t modules = attention.keys_from ? 1 : attention.values_are_keys ? 2 : 3;
    require(!attention.gated || attention.qkv.names.size() == modules,
            "attention.gated needs a module of its own for q");
    check("attention.qkv", attention.qkv, modules);
    check("attention.out", attention.out, 1);
    if (attention.q_norm) check("attention.q_norm", *attention.q_norm);
    if (attention.k_norm) check("attention.k_norm", *attention.k_norm);
    if (!attention.sinks.empty()) name("attention.sinks", attention.sinks);
  }

  void check(const LatentAttentionSpec& layer) {
    const RopeSpec& rope = layer.rope;
    within("latent_attention.heads", layer.heads, 1, kMaxHeads);
    within("latent_attention.query_rank", layer.query_rank, 0, kMaxWidth);
    within("latent_attention.key_rank", layer.key_rank, 1, kMaxWidth);
    within("the number of latent_attention.rope.frequencies", std::ssize(rope.frequencies), 1,
           kMaxHeadSize / 2);
    within("latent_attention.plain_size", layer.plain_size, 2,
           kMaxHeadSize - 2 * std::ssize(rope.frequencies));
    within("latent_attention.value_size", layer.value_size, 2, kMaxHeadSize);
    require(layer.plain_size % 2 == 0 && layer.value_size % 2 == 0,
            "latent_attention.plain_size and value_size must be even");
    require(is_factor(layer.scale), "latent_attention.scale must be a finite number above 0");
    require(std::isfinite(std::accumulate(rope.frequencies.begin(), rope.frequencies.end(), rope.amplitude)),
            "latent_attention.rope must have only finite numbers");
    require(rope.long_frequencies.empty() && rope.query_growth == 0 && long_context_.value_or(0) == 0,
            "latent_attention has no query_growth, and no block beside it has long_frequencies");
    long_context_ = 0;
    require(layer.in.names.size() == 2, "latent_attention.in must have 2 names");
    check("latent_attention.in", layer.in, 2);
    if (layer.query_rank > 0) {
      check("latent_attention.query_norm", layer.query_norm);
      check("latent_attention.query_up", layer.query_up, 1);
    }
    check("latent_attention.key_norm", layer.key_norm);
    check("latent_attention.key_up", layer.key_up, 1);
    check("latent_attention.out", layer.out, 1);
  }

  void check_rope(const BlockSpec& block, const Architecture& model) {
    const AttentionSpec& attention = block.attention;
    if (!attention.rope) return;
    const RopeSpec rope = attention.own_rope.value_or(RopeSpec{});
    const int64_t long_context = rope.long_frequencies.empty() ? 0 : rope.context;
    if (!long_context_) long_context_ = long_context;
    require(long_context == *long_context_ && (long_context == 0 || model.position_embedding.empty()),
            "attention.own_rope must have long_frequencies and their context in all blocks or none, and no "
            "learned positions beside them");
    if (!attention.own_rope) {
      if (!config_head_size_) config_head_size_ = attention.head_size;
      return require(attention.head_size == *config_head_size_,
                     "attention needs own_rope, since its head_size differs from an earlier block's");
    }
    float all = rope.amplitude + rope.query_growth;
    for (const auto* frequencies : {&rope.frequencies, &rope.long_frequencies})
      all = std::accumulate(frequencies->begin(), frequencies->end(), all);
    require(std::isfinite(all), "attention.own_rope must have only finite numbers");
    within("the number of attention.own_rope.frequencies", std::ssize(rope.frequencies), 1,
           attention.head_size / 2);
    require(rope.long_frequencies.empty() || rope.long_frequencies.size() == rope.frequencies.size(),
            "attention.own_rope must have as many long_frequencies as frequencies, or none");
    if (!rope.long_frequencies.empty() || rope.query_growth != 0)
      within("attention.own_rope.context", rope.context, 1, kMaxPositions);
    require(rope.query_growth == 0 || 2 * std::ssize(rope.frequencies) == attention.head_size,
            "attention.own_rope.query_growth needs a RoPE of the whole head");
  }

  void check_lender(const BlockSpec& block, const Architecture& model) {
    const AttentionSpec& own = block.attention;
    if (!own.keys_from) return;
    within("attention.keys_from", *own.keys_from, 0, &block - model.blocks.data() - 1);
    if (!flaw_.empty()) return;
    const BlockSpec& lender = model.blocks[*own.keys_from];
    require(has_attention(lender) && !lender.attention.keys_from &&
                lender.attention.kv_heads == own.kv_heads && lender.attention.head_size == own.head_size,
            "attention.keys_from must be a block with keys of its own, and the same kv_heads and head_size");
  }

  void check(const ExpertsSpec& experts, const BlockSpec& block) {
    name("experts.name", experts.name);
    require(experts.name.ends_with(".experts"), "experts.name must end in .experts");
    if (!files_) files_ = experts.files;
    require(experts.files == *files_, "experts.files must be the same in every block");
    within("experts.count", experts.count, 1, ops::RouterPolicy::kMostExperts);
    within("the number of experts up to this block", experts_ += experts.count, 1, kMaxExpertsInAll);
    within("experts.hidden_width", experts.hidden_width, 1, kMaxWidth);
    require(is_spread(experts.deviation) && is_spread(experts.limit) && is_spread(experts.alpha),
            "experts.deviation, limit and alpha must be finite numbers, not below 0");
    require(experts.shared_gate.empty() || experts.has_shared, "experts.shared_gate needs has_shared");
    if (!experts.shared_gate.empty()) name("experts.shared_gate", experts.shared_gate);
    if (const auto& norms = experts.own_norms) {
      require(experts.has_shared && experts.shared_gate.empty() && !block.mlp_norm.name.empty(),
              "experts.own_norms need mlp_norm, and a shared expert without a gate");
      for (const NormSpec* norm : {&norms->after_mlp, &norms->before, &norms->after, &norms->router_norm})
        check("experts.own_norms", *norm);
    }
    check(experts.router, experts.count);
  }

  void check(const RouterSpec& router, int64_t experts) {
    check("experts.router.logits", router.logits, 1);
    require(!router.logits.stored_transposed, "experts.router.logits must not be stored_transposed");
    require(
        router.groups == 1 || (router.groups > 1 && experts % router.groups == 0 && experts > router.groups),
        "experts.router.groups must cut the experts into equal runs of two or more");
    within("experts.router.kept_groups", router.kept_groups, 1, router.groups);
    if (!flaw_.empty()) return;
    within("experts.router.chosen", router.chosen, 1,
           std::min(experts / router.groups * router.kept_groups, ops::RouterPolicy::kMostChosen));
    require(is_factor(router.scale), "experts.router.scale must be a finite number above 0");
    for (const std::string* each : {&router.choice_bias, &router.expert_scale}) {
      if (!each->empty()) name("experts.router", *each);
    }
  }

  void check(const GatedDeltaSpec& layer) {
    within("gated_delta.value_heads", layer.value_heads, 1, kMaxHeads);
    require(layer.key_heads > 0 && layer.value_heads % layer.key_heads == 0,
            "gated_delta.key_heads must divide the value_heads");
    within("gated_delta.key_size", layer.key_size, 1, ops::DeltaShape::kMostSize);
    within("gated_delta.value_size", layer.value_size, 1, ops::DeltaShape::kMostSize);
    require(layer.in.names.size() == 4 || layer.in.names.size() == 2,
            "gated_delta.in must have 4 names or 2");
    check("gated_delta.in", layer.in, layer.in.names.size());
    check("gated_delta.convolution", layer.convolution);
    name("gated_delta.a_log", layer.a_log);
    name("gated_delta.dt_bias", layer.dt_bias);
    check("gated_delta.norm", layer.norm);
    check("gated_delta.out", layer.out, 1);
  }

  void check(std::string_view member, const ConvolutionSpec& convolution) {
    within(fmt::format("{}.taps", member), convolution.taps, 1, ops::Convolution::kMostTaps);
    if (!is_spread(convolution.deviation))
      fail(fmt::format("{}.deviation must be a finite number, not below 0", member));
    name(member, convolution.name);
  }

  void check(std::string_view member, const LinearSpec& linear, size_t modules) {
    if (linear.names.size() != 1 && linear.names.size() != modules)
      fail(fmt::format("{} must have 1 name{}", member, modules > 1 ? fmt::format(" or {}", modules) : ""));
    if (!is_spread(linear.deviation))
      fail(fmt::format("{}.deviation must be a finite number, not below 0", member));
    for (const std::string& each : linear.names) name(member, each);
  }

  void check(std::string_view member, const NormSpec& norm) {
    if (!(static_cast<float>(norm.epsilon) > 0)) fail(fmt::format("{}.epsilon must be above 0", member));
    if (!is_spread(std::abs(norm.offset))) fail(fmt::format("{}.offset must be a finite number", member));
    name(member, norm.name);
  }

  void name(std::string_view member, const std::string& text) {
    if (text.empty()) fail(fmt::format("{} must not be empty", member));
    if (!names_.insert(text).second) fail(fmt::format("{} repeats the name {}", member, quote(text)));
  }

  void within(std::string_view member, int64_t value, int64_t least, int64_t most) {
    if (value < least || value > most)
      fail(fmt::format("{} is {}, but must be from {} to {}", member, value, least, most));
  }

  void require(bool holds, std::string_view rule) {
    if (!holds) fail(rule);
  }

  void fail(std::string_view text) {
    if (flaw_.empty()) flaw_ = place_ + std::string(text);
  }

  std::string place_, flaw_;
  int64_t experts_ = 0;
  std::optional<ExpertsSpec::Files> files_;
  std::optional<int64_t> config_head_size_, long_context_;  // of the first block with such a RoPE
  std::set<std::string> names_ = {"lm_head"};
};

std::string arithmetic_of(const NormSpec& norm) {
  return fmt::format("{} {}", norm.kind == NormSpec::Kind::rms ? "rms" : "layer", norm.epsilon) +
         (norm.offset == 0 ? "" : fmt::format(" plus {}", norm.offset));
}

// Each member is named only if it differs from its default, so the text of a model without them stays as it
// was.
class Additions {
 public:
  template <typename T>
  void add(std::string_view name, const T& value, const T& usual = {}) {
    if (value != usual) text += fmt::format(" {} {}", name, value);
  }

  void add_norm(std::string_view name, const std::optional<NormSpec>& norm) {
    add(name, norm ? arithmetic_of(*norm) : "");
  }

  std::string text;
};

std::string additions_of(const BlockSpec& block) {
  const AttentionSpec& attention = block.attention;
  Additions all;
  if (const auto& rope = attention.own_rope) {
    all.add("rope", fmt::format("{} {} {} {} {}", fmt::join(rope->frequencies, ","), rope->amplitude,
                                rope->context, fmt::join(rope->long_frequencies, ","), rope->query_growth));
  }
  all.add("cap", attention.cap);
  all.add("v_norm", attention.v_norm_epsilon.value_or(0));
  all.add("gated", attention.gated);
  all.add("keys_from", attention.keys_from.value_or(-1), int64_t{-1});
  all.add_norm("after_attention", block.after_attention_norm);
  all.add_norm("after_mlp", block.after_mlp_norm);
  all.add("residual_scale", block.residual_scale, 1.0);
  all.add("up_holds_gate", block.mlp.up_holds_gate);
  if (const auto& layer = block.gated_delta)
    all.add("delta", fmt::format("{} {}", layer->key_heads, arithmetic_of(layer->norm)));
  if (const auto& layer = block.latent_attention) {
    all.add("latent", fmt::format("{} {} {} {} {} {} {} {}", layer->heads, layer->plain_size, layer->scale,
                                  fmt::join(layer->rope.frequencies, ","), layer->rope.amplitude,
                                  layer->rope_pairs_neighbours, arithmetic_of(layer->query_norm),
                                  arithmetic_of(layer->key_norm)));
  }
  if (const auto& layer = block.layer_input)
    all.add("layer_input",
            fmt::format("{} {}", static_cast<int>(layer->activation), arithmetic_of(layer->norm)));
  if (const auto& experts = block.experts) {
    const RouterSpec& router = experts->router;
    all.add("experts",
            fmt::format("{} {} {} {} {} {} {} {} {}", static_cast<int>(experts->activation), experts->limit,
                        experts->alpha, static_cast<int>(router.scores), router.chosen, router.renormalises,
                        router.scale, router.groups, router.kept_groups));
    if (const auto& norms = experts->own_norms) {
      for (const NormSpec* norm : {&norms->after_mlp, &norms->before, &norms->after, &norms->router_norm})
        all.add_norm("own_norm", *norm);
    }
  }
  return all.text;
}

}  // namespace

std::string arithmetic_of(const Architecture& architecture) {
  std::string text = fmt::format("{} {} {}", architecture.rope_theta, architecture.padding_id.value_or(-1),
                                 arithmetic_of(architecture.last_norm));
  for (const BlockSpec& block : architecture.blocks) {
    const AttentionSpec& attention = block.attention;
    text += fmt::format("; {} {} {} {} {} {} {}", arithmetic_of(block.attention_norm), attention.heads,
                        attention.window, attention.scale.value_or(0), attention.rope,
                        arithmetic_of(block.mlp_norm),
                        block.mlp.activation == MlpSpec::Activation::silu ? "silu" : "gelu_tanh");
    if (attention.q_norm) text += " " + arithmetic_of(*attention.q_norm);
    if (attention.k_norm) text += " " + arithmetic_of(*attention.k_norm);
    text += additions_of(block);
  }
  Additions all;
  all.add("embedding_scale", architecture.embedding_scale, 1.0);
  all.add("logit_scale", architecture.logit_scale, 1.0);
  all.add("logit_cap", architecture.logit_cap);
  if (architecture.layer_embeddings) all.add_norm("layer_embeddings", architecture.layer_embeddings->norm);
  return text + all.text;
}

std::string find_flaw(const Architecture& architecture) {
  Inspector inspector;
  inspector.check(architecture);
  return inspector.flaw();
}

}  // namespace strata::models
