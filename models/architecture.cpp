#include "models/architecture.h"

#include <cmath>
#include <set>

#include "core/text.h"
#include "models/config_reader.h"
#include "models/layers/rope.h"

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
           model.position_embedding.empty() ? Rope::kMaxPositions : ConfigReader::kMaxSize);
    within("the number of blocks", std::ssize(model.blocks), 1, kMaxLayers);
    if (model.padding_id) within("padding_id", *model.padding_id, 0, model.vocabulary_size - 1);
    require(is_spread(model.deviation), "deviation must be a finite number, not below 0");
    require(model.rope_theta > 1 && model.rope_theta < 1e38, "rope_theta must be above 1");
    name("token_embedding", model.token_embedding);
    if (!model.position_embedding.empty()) name("position_embedding", model.position_embedding);
    check("last_norm", model.last_norm);
    for (size_t block = 0; block < model.blocks.size(); ++block) {
      place_ = fmt::format("blocks[{}].", block);
      check(model.blocks[block], model.blocks.front().attention);
    }
  }

 private:
  static bool is_spread(double deviation) {
    return std::isfinite(static_cast<float>(deviation)) && deviation >= 0;
  }

  void check(const BlockSpec& block, const AttentionSpec& first) {
    name("name", block.name);
    check("attention_norm", block.attention_norm);
    check(block.attention, first);
    check("mlp_norm", block.mlp_norm);
    within("mlp.hidden_width", block.mlp.hidden_width, 1, 4 * kMaxWidth);
    check("mlp.up", block.mlp.up, 2);
    check("mlp.down", block.mlp.down, 1);
  }

  void check(const AttentionSpec& attention, const AttentionSpec& first) {
    within("attention.heads", attention.heads, 1, kMaxHeads);
    within("attention.head_size", attention.head_size, 2, kMaxHeadSize);
    within("attention.window", attention.window, 0, INT32_MAX);
    require(attention.kv_heads > 0 && attention.heads % attention.kv_heads == 0,
            "attention.kv_heads must divide the heads");
    require(attention.head_size % 2 == 0, "attention.head_size must be even");
    require(attention.heads == first.heads && attention.kv_heads == first.kv_heads &&
                attention.head_size == first.head_size,
            "attention must have the heads of the first block");
    require(std::isfinite(attention.scale.value_or(1)) && attention.scale.value_or(1) > 0,
            "attention.scale must be a finite number above 0");
    require(attention.q_norm.has_value() == attention.k_norm.has_value(),
            "attention must have both q_norm and k_norm, or neither");
    check("attention.qkv", attention.qkv, 3);
    check("attention.out", attention.out, 1);
    if (attention.q_norm) check("attention.q_norm", *attention.q_norm);
    if (attention.k_norm) check("attention.k_norm", *attention.k_norm);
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
  std::set<std::string> names_ = {"lm_head"};
};

std::string arithmetic_of(const NormSpec& norm) {
  return fmt::format("{} {}", norm.kind == NormSpec::Kind::rms ? "rms" : "layer", norm.epsilon);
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
    if (attention.q_norm)
      text += fmt::format(" {} {}", arithmetic_of(*attention.q_norm), arithmetic_of(*attention.k_norm));
  }
  return text;
}

std::string find_flaw(const Architecture& architecture) {
  Inspector inspector;
  inspector.check(architecture);
  return inspector.flaw();
}

}  // namespace strata::models
