#include <charconv>

#include "core/text.h"
#include "models/families/families.h"

namespace strata::models {
namespace {

using LayerTypes = std::vector<std::string_view>;

// The keys of per_layer_config are the layers' numbers, which may have leading zeros.
void read_listed_heads(const ConfigReader& layers, Architecture& model) {
  for (const auto& [key, value] : layers.members()) {
    size_t layer = 0;
    const auto [end, problem] = std::from_chars(key.data(), key.data() + key.size(), layer);
    if (problem != std::errc() || end != key.data() + key.size() || layer >= model.blocks.size())
      throw layers.error(quote(key),
                         fmt::format("is not the number of a layer, from 0 to {}.", model.blocks.size() - 1));
    const std::optional<ConfigReader> own = layers.section(key);
    if (!own) continue;
    for (const auto& member : own->members()) {
      if (member.first != "head_dim" && member.first != "num_key_value_heads")
        throw own->unsupported(member.first, "Layers may differ in head_dim and num_key_value_heads.");
    }
    AttentionSpec& attention = model.blocks[layer].attention;
    attention.head_size = own->size("head_dim", attention.head_size, kMaxHeadSize);
    attention.kv_heads = own->size("num_key_value_heads", attention.kv_heads);
  }
}

// Full layers have larger heads, and may have fewer keys.
void read_own_heads(const ConfigReader& config, const LayerTypes& types, Architecture& model) {
  const bool values_are_keys = config.flag("attention_k_eq_v", false);
  const int64_t global_size = config.size("global_head_dim", 512, kMaxHeadSize);
  const bool has_global_keys = config.find("num_global_key_value_heads") != nullptr;
  const bool is_listed = config.find("per_layer_config") != nullptr || config.is_null("per_layer_config");
  for (size_t layer = 0; layer < types.size(); ++layer) {
    if (types[layer] != kFull) continue;
    AttentionSpec& attention = model.blocks[layer].attention;
    attention.values_are_keys = values_are_keys;
    if (values_are_keys) attention.qkv.names.resize(2);
    if (is_listed) continue;
    attention.head_size = global_size;
    if (values_are_keys && has_global_keys) attention.kv_heads = config.size("num_global_key_value_heads");
  }
  if (const auto layers = config.section("per_layer_config")) read_listed_heads(*layers, model);
}

RopeSpec read_gemma4_rope(const ConfigReader& config, std::string_view type, const RopeRules& rules) {
  if (config.find("rope_scaling") != nullptr)
    throw config.unsupported("rope_scaling", "This family has rope_parameters.");
  const std::optional<ConfigReader> all = config.section("rope_parameters");
  const std::optional<ConfigReader> own = all ? all->section(type) : std::nullopt;
  if (!own || own->find("rope_theta") == nullptr)
    throw config.error("rope_parameters", fmt::format("must have a section {} with its rope_theta.", type));
  return read_layer_rope(config, type, "", rules);
}

// The last layers use the keys and values of the last earlier layer of their type.
void share_keys(const ConfigReader& config, const LayerTypes& types, Architecture& model) {
  const int64_t layers = std::ssize(types), first = layers - config.integer("num_kv_shared_layers", 0);
  const bool doubles_mlp = config.flag("use_double_wide_mlp", false);
  if (first < 1 || first > layers)
    throw config.error("num_kv_shared_layers", fmt::format("must be from 0 to {}.", layers - 1));
  for (int64_t layer = first; layer < layers; ++layer) {
    int64_t lender = first - 1;
    while (lender >= 0 && types[lender] != types[layer]) --lender;
    if (lender < 0)
      throw config.error("num_kv_shared_layers",
                         fmt::format("leaves no layer of {} with keys of its own.", types[layer]));
    BlockSpec& block = model.blocks[layer];
    block.attention.keys_from = lender;
    block.attention.values_are_keys = false;
    block.attention.qkv.names.resize(1);
    block.attention.k_norm.reset();
    for (const char* module : {"k_proj", "v_proj", "k_norm"})
      model.carried.push_back(block.name + ".self_attn." + module);
    if (doubles_mlp) block.mlp.hidden_width *= 2;
  }
}

void add_layer_embeddings(const ConfigReader& config, Architecture& model) {
  const int64_t entries = config.integer("vocab_size_per_layer_input", 262144);
  if (config.integer("hidden_size_per_layer_input", 0) == 0) return;
  if (entries < model.vocabulary_size)
    throw config.error("vocab_size_per_layer_input", "must be at least vocab_size.");
  const auto linear = [&](const std::string& name) { return LinearSpec{{name}, false, model.deviation}; };
  NormSpec norm = norm_named("model.per_layer_projection_norm", model);
  norm.epsilon *= static_cast<double>(model.width);  // the same as dividing its input by sqrt(width)
  model.layer_embeddings = {config.size("hidden_size_per_layer_input"), "model.embed_tokens_per_layer",
                            entries, linear("model.per_layer_model_projection"), norm};
  for (BlockSpec& block : model.blocks) {
    block.layer_input = {block.mlp.activation, linear(block.name + ".per_layer_input_gate"),
                         linear(block.name + ".per_layer_projection"),
                         norm_named(block.name + ".post_per_layer_input_norm", model)};
  }
}

void add_experts_beside_mlps(const ConfigReader& config, Architecture& model) {
  ExpertsSpec experts = read_experts(config, {.chosen = "top_k_experts"}, model);
  experts.router.renormalises = experts.has_shared = true;
  experts.files = ExpertsSpec::Files::fused;
  for (BlockSpec& block : model.blocks) {
    const auto norm = [&](const char* name) { return norm_named(block.name + name, model); };
    experts.name = block.name + ".experts";
    experts.router.logits.names = {block.name + ".router.proj"};
    experts.router.expert_scale = block.name + ".router.per_expert_scale";
    experts.own_norms = {norm(".post_feedforward_layernorm_1"), norm(".pre_feedforward_layernorm_2"),
                         norm(".post_feedforward_layernorm_2"), norm(".router")};
    experts.own_norms->router_norm.weight = "scale";
    block.experts = experts;
  }
}

// `own_defaults` are members of a JSON object.
ConfigReader with_gemma4_defaults(const ConfigReader& config, std::string_view own_defaults) {
  return config.with_defaults("{" + std::string(own_defaults) + R"(,
      "vocab_size": 262144, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 30,
      "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "pad_token_id": 0,
      "hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": true,
      "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        "full_attention": {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25}}})");
}

Architecture describe_gemma4_blocks(const ConfigReader& config, const char* class_name) {
  if (config.find("use_bidirectional_attention") != nullptr &&
      config.text("use_bidirectional_attention") != "vision")
    throw config.unsupported("use_bidirectional_attention",
                             "Each token of text attends only to earlier ones.");
  LayerTypes types = read_layer_types(config, kSliding, [](int64_t layer) { return (layer + 1) % 6 == 0; });
  types.back() = kFull;  // as `transformers` makes it

  Architecture model = describe_gemma_variant(config, {.class_name = class_name, .head_norms = true}, types);
  read_own_heads(config, types, model);
  for (size_t layer = 0; layer < model.blocks.size(); ++layer) {
    BlockSpec& block = model.blocks[layer];
    AttentionSpec& attention = block.attention;
    attention.scale = 1;
    attention.v_norm_epsilon = model.last_norm.epsilon;
    attention.own_rope = read_gemma4_rope(config, types[layer], {attention.head_size, model.max_positions});
    block.output_scale = block.name + ".layer_scalar";
  }
  share_keys(config, types, model);
  return model;
}

}  // namespace

Architecture describe_gemma4(const ConfigReader& given) {
  const ConfigReader config = with_gemma4_defaults(
      given,
      R"("max_position_embeddings": 131072, "sliding_window": 512, "hidden_size_per_layer_input": 256)");
  Architecture model = describe_gemma4_blocks(config, "Gemma4ForCausalLM");
  add_layer_embeddings(config, model);
  if (config.flag("enable_moe_block", false)) add_experts_beside_mlps(config, model);
  return model;
}

Architecture describe_gemma4_unified(const ConfigReader& given) {
  return describe_gemma4_blocks(
      with_gemma4_defaults(given, R"("max_position_embeddings": 262144, "sliding_window": 1024)"),
      "Gemma4UnifiedForCausalLM");
}

}  // namespace strata::models
