// DeepSeek-V3, and the two GLMs that have its router.

#include <cmath>

#include "models/families/families.h"

namespace strata::models {
namespace {

// `transformers` ignores these keys, and the models' own code obeys them.
void refuse_other_routers(const ConfigReader& config) {
  if (config.text("scoring_func", "sigmoid") != "sigmoid")
    throw config.unsupported("scoring_func", "In this family it has sigmoid.");
  if (config.text("topk_method", "noaux_tc") != "noaux_tc")
    throw config.unsupported("topk_method", "In this family it has noaux_tc.");
  if (config.integer("moe_layer_freq", 1) != 1) throw config.unsupported("moe_layer_freq", "It must be 1.");
}

void read_groups(const ConfigReader& config, int64_t experts, RouterSpec& router) {
  router.groups = config.size("n_group");
  if (router.groups > 1 && (experts % router.groups != 0 || experts == router.groups)) {
    throw config.error(
        "n_group",
        fmt::format(
            "is {}, which does not cut the {} experts into equal groups of two or more. Use 1 for no groups.",
            router.groups, experts));
  }
  router.kept_groups = config.size("topk_group", {}, router.groups);
  if (const int64_t kept = experts / router.groups * router.kept_groups; router.chosen > kept) {
    throw config.error(
        "num_experts_per_tok",
        fmt::format("is {}, but topk_group leaves only {} experts to choose from.", router.chosen, kept));
  }
}

// The layers for multi-token prediction follow the model's own, and are carried.
void add_sigmoid_experts(const ConfigReader& config, int64_t default_count,
                         const std::function<bool(int64_t layer)>& is_sparse, Architecture& model) {
  refuse_other_routers(config);
  ExpertsSpec experts = read_experts(config, {"n_routed_experts", "num_local_experts", default_count}, model);
  experts.router.scores = RouterSpec::Scores::sigmoid;
  experts.router.renormalises = config.flag("norm_topk_prob", false);
  experts.router.scale = config.positive("routed_scaling_factor");
  read_groups(config, experts.count, experts.router);
  const int64_t shared = config.size("n_shared_experts", 1, 4 * kMaxWidth / experts.hidden_width);
  const int64_t layers = std::ssize(model.blocks);
  for (int64_t layer = 0; layer < layers; ++layer) {
    if (!is_sparse(layer)) continue;
    BlockSpec& block = model.blocks[layer];
    experts.router.choice_bias = block.name + ".mlp.gate.e_score_correction_bias";
    add_experts(experts, "gate", block);
    share_expert("shared_experts", shared * experts.hidden_width, block);
  }
  const int64_t further = config.integer("num_nextn_predict_layers", config.integer("num_mtp_layers", 1));
  for (int64_t layer = 0; layer < std::min(further, kMaxLayers); ++layer)
    model.carried.push_back(fmt::format("model.layers.{}", layers + layer));
}

int64_t read_even_size(const ConfigReader& config, std::string_view key) {
  const int64_t size = config.size(key, {}, kMaxHeadSize);
  if (size % 2 != 0) throw config.error(key, fmt::format("is {}, but must be even.", size));
  return size;
}

// A stretched RoPE sharpens the scores of the whole key, where other families scale its cosines and sines.
double read_score_gain(const ConfigReader& config) {
  std::optional<ConfigReader> scaling = config.section("rope_scaling");
  if (!scaling) scaling = config.section("rope_parameters");
  if (!scaling || scaling->text("rope_type", scaling->text("type", "default")) == "default") return 1;
  const double weight = scaling->real("mscale_all_dim", 0);
  if (weight == 0) return 1;
  return std::pow(1 + 0.1 * weight * std::log(std::max(scaling->positive("factor"), 1.0)), 2);
}

LatentAttentionSpec read_latent_sizes(const ConfigReader& config, int64_t rotated,
                                      const Architecture& model) {
  const AttentionSpec& heads = model.blocks[0].attention;
  if (heads.kv_heads != heads.heads) {
    throw config.error("num_key_value_heads",
                       fmt::format("is {}, but latent attention needs one for each of the {} heads.",
                                   heads.kv_heads, heads.heads));
  }
  if (heads.head_size != rotated)
    throw config.error("head_dim", fmt::format("must equal qk_rope_head_dim, {}, or be absent.", rotated));
  LatentAttentionSpec layer = {
      .heads = heads.heads,
      .query_rank = config.is_null("q_lora_rank") ? 0 : config.size("q_lora_rank", {}, kMaxWidth),
      .key_rank = config.size("kv_lora_rank", {}, kMaxWidth),
      .plain_size = read_even_size(config, "qk_nope_head_dim"),
      .value_size = read_even_size(config, "v_head_dim"),
      .rope = read_rope(config, {rotated, model.max_positions}),
      .rope_pairs_neighbours = config.flag("rope_interleave", false)};
  layer.scale = read_score_gain(config) / std::sqrt(layer.plain_size + rotated);
  return layer;
}

Architecture describe_latent(const ConfigReader& config, const char* class_name) {
  const int64_t rotated = read_even_size(config, "qk_rope_head_dim");
  Architecture model =
      describe_llama_variant(config, {.class_name = class_name, .default_head_size = rotated});
  LatentAttentionSpec layer = read_latent_sizes(config, rotated, model);
  const bool bias = config.flag("attention_bias", false);
  if (bias && layer.query_rank == 0) throw config.unsupported("attention_bias", "It needs a q_lora_rank.");
  for (BlockSpec& block : model.blocks) {
    const std::string module = block.name + ".self_attn.";
    const auto norm = [&](const char* name) { return NormSpec{module + name, NormSpec::Kind::rms, 1e-6}; };
    layer.in = {{module + (layer.query_rank > 0 ? "q_a_proj" : "q_proj"), module + "kv_a_proj_with_mqa"},
                bias,
                model.deviation};
    layer.query_norm = norm("q_a_layernorm");
    layer.key_norm = norm("kv_a_layernorm");
    layer.query_up = {{module + "q_b_proj"}, false, model.deviation};
    layer.key_up = {{module + "kv_b_proj"}, false, model.deviation};
    layer.out = {{module + "o_proj"}, bias, model.deviation};
    block.latent_attention = layer;
  }
  return model;
}

std::vector<bool> read_mlp_layer_types(const ConfigReader& config, int64_t layers) {
  const Json* listed = config.find("mlp_layer_types");
  std::vector<bool> is_sparse;
  for (int64_t layer = 0; layer < layers; ++layer) {
    const bool fits =
        listed != nullptr && listed->array() != nullptr && std::ssize(*listed->array()) == layers;
    const std::string* type = fits ? (*listed->array())[layer].string() : nullptr;
    if (listed != nullptr && (type == nullptr || (*type != "dense" && *type != "sparse")))
      throw config.error("mlp_layer_types",
                         fmt::format("must list dense or sparse for each of the {} layers.", layers));
    is_sparse.push_back(type != nullptr ? *type == "sparse" : layer > 0);
  }
  return is_sparse;
}

}  // namespace

Architecture describe_deepseek_v3(const ConfigReader& given) {
  const ConfigReader config = given.with_defaults(R"({
      "vocab_size": 129280, "hidden_size": 7168, "intermediate_size": 18432, "num_hidden_layers": 61,
      "num_attention_heads": 128, "num_key_value_heads": 128, "max_position_embeddings": 4096,
      "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64,
      "v_head_dim": 128, "rope_interleave": true, "moe_intermediate_size": 2048, "num_experts_per_tok": 8,
      "n_group": 8, "topk_group": 4, "norm_topk_prob": true, "routed_scaling_factor": 2.5})");
  Architecture model = describe_latent(config, "DeepseekV3ForCausalLM");
  const int64_t dense = config.integer("first_k_dense_replace", 3);
  add_sigmoid_experts(
      config, 256, [&](int64_t layer) { return layer >= dense; }, model);
  return model;
}

Architecture describe_glm4_moe_lite(const ConfigReader& given) {
  const ConfigReader config = given.with_defaults(R"({
      "vocab_size": 154880, "hidden_size": 2048, "intermediate_size": 10240, "num_hidden_layers": 47,
      "num_attention_heads": 20, "num_key_value_heads": 20, "max_position_embeddings": 202752,
      "rms_norm_eps": 1e-5, "q_lora_rank": 768, "kv_lora_rank": 512, "qk_nope_head_dim": 192,
      "qk_rope_head_dim": 64, "v_head_dim": 256, "rope_interleave": true, "moe_intermediate_size": 1536,
      "num_experts_per_tok": 4, "n_group": 1, "topk_group": 1, "norm_topk_prob": true,
      "routed_scaling_factor": 1.8})");
  Architecture model = describe_latent(config, "Glm4MoeLiteForCausalLM");
  const std::vector<bool> is_sparse = read_mlp_layer_types(config, std::ssize(model.blocks));
  add_sigmoid_experts(
      config, 64, [&](int64_t layer) { return is_sparse[layer]; }, model);
  return model;
}

// Its attention is Llama's, with RoPE on half of each head.
Architecture describe_glm4_moe(const ConfigReader& given) {
  const ConfigReader config = given.with_defaults(R"({
      "vocab_size": 151552, "hidden_size": 4096, "intermediate_size": 10944, "num_hidden_layers": 46,
      "num_attention_heads": 96, "num_key_value_heads": 8, "max_position_embeddings": 131072,
      "rms_norm_eps": 1e-5, "partial_rotary_factor": 0.5, "moe_intermediate_size": 1408,
      "num_experts_per_tok": 8, "n_group": 1, "topk_group": 1, "norm_topk_prob": true,
      "routed_scaling_factor": 1.0})");
  Architecture model = describe_llama_variant(config, {.class_name = "Glm4MoeForCausalLM",
                                                       .qkv_bias = config.flag("attention_bias", false),
                                                       .head_norms = config.flag("use_qk_norm", false)});
  const RopeSpec rope = read_rope(config, {.head_size = model.blocks[0].attention.head_size,
                                           .max_positions = model.max_positions,
                                           .may_be_partial = true});
  for (BlockSpec& block : model.blocks) block.attention.own_rope = rope;
  const int64_t dense = config.integer("first_k_dense_replace", 1);
  add_sigmoid_experts(
      config, 128, [&](int64_t layer) { return layer >= dense; }, model);
  return model;
}

}  // namespace strata::models
