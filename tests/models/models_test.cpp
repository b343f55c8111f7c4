
#include "models/build_model.h"
#include "models/files/exported_config.h"
#include "models/random_weights.h"
#include "tests/support.h"

namespace strata {
namespace {

// A small model of the family, with `changes` laid over it.
Model build(const std::string& family, const std::string& changes, ConfigOrigin origin, Reporter& reporter) {
  Json config =
      Json::parse(R"({"vocab_size": 50, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3,
                                "num_attention_heads": 4, "num_key_value_heads": 2})",
                  "base");
  config.set("model_type", family);
  const Json overlay = Json::parse("{" + changes + "}", "changes");
  for (const auto& [key, value] : *overlay.object()) config.set(key, value);
  return build_model(config, "config.json", origin, reporter);
}

Model build(const std::string& family, const std::string& changes = "",
            ConfigOrigin origin = ConfigOrigin::file) {
  Reporter reporter;
  return build(family, changes, origin, reporter);
}

// Of a config typed into a job, a line each.
std::string notices(const std::string& family, const std::string& changes) {
  RecordingReporter reporter;
  build(family, changes, ConfigOrigin::job, reporter);
  return join_lines(reporter.notices);
}

std::vector<int64_t> windows(const Model& model) {
  std::vector<int64_t> result;
  result.reserve(model.attention_shapes.size());
  for (const ops::AttentionShape& shape : model.attention_shapes) result.push_back(shape.window);
  return result;
}

// The counts are those of the published weight files.
TEST(Families, HaveThePublishedParameterCounts) {
  Reporter reporter;
  EXPECT_EQ(
      build_model(Json::Object{{"model_type", "gpt2"}}, "", ConfigOrigin::job, reporter).parameter_count(),
      124'439'808);
  const std::tuple<const char*, const char*, int64_t> rows[] = {
      {"llama",
       R"("vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30,
          "num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": true)",
       134'515'008},
      {"llama",
       R"("vocab_size": 128256, "hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80,
          "num_attention_heads": 64, "num_key_value_heads": 8)",
       70'553'706'496},
      {"qwen2",
       R"("vocab_size": 151936, "hidden_size": 1536, "intermediate_size": 8960, "num_hidden_layers": 28,
          "num_attention_heads": 12, "tie_word_embeddings": true)",
       1'543'714'304},
      {"qwen3",
       R"("vocab_size": 151936, "hidden_size": 5120, "intermediate_size": 25600, "num_hidden_layers": 64,
          "num_attention_heads": 64, "num_key_value_heads": 8)",
       32'762'123'264}};
  for (const auto& [family, keys, count] : rows) EXPECT_EQ(build(family, keys).parameter_count(), count);
}

// The counts are those of the models that transformers builds from these configs.
TEST(Families, DefaultToTheSizesOfTransformers) {
  const std::pair<const char*, int64_t> rows[] = {{"qwen3_5_text", 8'953'803'264},
                                                  {"gemma2", 2'614'341'888},
                                                  {"gemma3_text", 2'628'658'432},
                                                  {"gemma4_text", 5'077'177'886},
                                                  {"gemma4_unified_text", 3'010'758'430},
                                                  {"ministral3", 8'489'553'920},
                                                  {"phi3", 3'821'079'552},
                                                  {"lfm2", 2'705'497'600},
                                                  {"olmo2", 6'888'624'128},
                                                  {"olmo3", 6'888'624'128},
                                                  {"granite", 6'738'415'616},
                                                  {"smollm3", 3'075'098'624},
                                                  {"qwen2_moe", 14'315'784'192},
                                                  {"qwen3_moe", 15'350'731'776},
                                                  {"qwen3_next", 79'674'391'296},
                                                  {"qwen3_5_moe_text", 34'660'610'688},
                                                  {"mixtral", 46'702'792'704},
                                                  {"olmoe", 13'361'612'800},
                                                  {"gpt_oss", 116'829'156'672},
                                                  {"deepseek_v3", 671'026'419'200},
                                                  {"glm4_moe", 103'481'206'400},
                                                  {"glm4_moe_lite", 29'943'393'920}};
  Reporter reporter;
  for (const auto& [family, count] : rows)
    EXPECT_EQ(
        build_model(Json::Object{{"model_type", family}}, "", ConfigOrigin::job, reporter).parameter_count(),
        count)
        << family;
}

TEST(Families, ExportNoPaddingWhereTheDefaultIsOutsideTheVocabulary) {
  const Model model = build("smollm3");
  EXPECT_TRUE(mentions(exported_config(model.config, model.config_use, DType::f32).dump(),
                       {R"("pad_token_id":null)"}));
  EXPECT_EQ(exported_generation_config(model.config, "/nonexistent", true).find("pad_token_id"), nullptr);
}

TEST(Families, OfAProgramKeepTheKeysThatOnlyItUnderstands) {
  const Json config = Json::parse(
      R"({"model_type": "granite", "sliding_window": 4, "rope_parameters": {"full_attention": {"rope_theta": 9}}})",
      "");
  const Family own = {"granite", [](const Config&) { return *build("gemma3_text").architecture; }};
  Reporter reporter;
  const Model model = build_model(config, "", ConfigOrigin::file, reporter, {&own, 1});
  EXPECT_TRUE(
      mentions(exported_config(model.config, model.config_use, DType::f32).dump(),
               {R"("sliding_window":4)", R"("rope_parameters":{"full_attention":{"rope_theta":9}})"}));
}

TEST(Families, CacheOnlyAWindowsKeys) {
  const ModelCost cost =
      build("gemma2", R"("sliding_window": 8, "head_dim": 4)").cost({.tokens = 64, .sequence_length = 64});
  EXPECT_EQ(cost.units[1].cache_bytes, 8 * 2 * 8 * 4);
  EXPECT_EQ(cost.units[2].cache_bytes, 64 * 2 * 8 * 4);
}

TEST(Families, LimitTheTensorDegreeByEveryLayer) {
  const std::string linear =
      R"("num_key_value_heads": 4, "linear_num_key_heads": 6, "linear_num_value_heads": 6)";
  EXPECT_EQ(build("qwen3_5_text", linear).most_tensor_ranks(), 6);
  EXPECT_EQ(build("qwen3_5_text", linear + R"(, "full_attention_interval": 2)").most_tensor_ranks(), 2);
  EXPECT_EQ(build("gemma4_text", R"("attention_k_eq_v": true, "num_global_key_value_heads": 1)")
                .most_tensor_ranks(),
            1);
}

TEST(Families, ReadWindowsAsTransformersDoes) {
  using Windows = std::vector<int64_t>;
  EXPECT_EQ(windows(build("mistral")), Windows{4096});
  EXPECT_EQ(windows(build("mistral", R"("sliding_window": null)")), Windows{0});
  EXPECT_EQ(windows(build("qwen2", R"("sliding_window": 8, "max_window_layers": 0)")), Windows{0});
  const std::string sliding = R"("sliding_window": 8, "use_sliding_window": true, )";
  EXPECT_EQ(windows(build("qwen2", sliding + R"("max_window_layers": 2)")), (Windows{0, 8}));
  EXPECT_EQ(
      windows(build("qwen3",
                    sliding + R"("layer_types": ["sliding_attention", "full_attention", "full_attention"])")),
      (Windows{8, 0}));
}

TEST(Families, ReadEverySpellingOfRope) {
  const auto frequencies = [](const std::string& keys) {
    return build("llama", keys).ropes.at(0).frequencies;
  };
  const std::vector<float> expected =
      frequencies(R"("rope_theta": 256, "rope_scaling": {"type": "linear", "factor": 2})");
  EXPECT_EQ(expected, (std::vector<float>{0.5F, 0.125F, 0.03125F, 0.0078125F}));
  EXPECT_EQ(
      frequencies(
          R"("rope_theta": 7, "rope_parameters": {"rope_type": "linear", "factor": 2, "rope_theta": 256})"),
      expected);
  EXPECT_EQ(
      frequencies(
          R"("rope_theta": 256, "rope_parameters": {"rope_theta": 7}, "rope_scaling": {"rope_type": "linear", "factor": 2})"),
      expected);
  EXPECT_EQ(frequencies(R"("rope_scaling": null)"), frequencies(R"("rope_theta": 1e4)"));
}

TEST(Families, RefuseByName) {
  const char* const rows[][3] = {
      {"lfm2_moe", "", "model_type is 'lfm2_moe'"},
      {"llama", R"("quantization_config": {"bits": 4})", "quantization_config"},
      {"llava", R"("text_config": {})", "model_type is 'llava'"},
      {"llama", R"("rope_scaling": {"type": "dynamic", "factor": 2})", "rope_scaling.type is 'dynamic'"},
      {"llama", R"("rope_parameters": {"full_attention": {}})", "rope_parameters.full_attention"},
      {"llama", R"("rope_scaling": {"rope_type": "llama3", "factor": 8})", "low_freq_factor is missing"},
      {"llama", R"("rope_scaling": {"rope_type": "yarn"})", "rope_scaling.factor is missing"},
      {"llama", R"("rms_norm_eps": 1e-60)", "rms_norm_eps is '1e-60'"},
      {"gpt2", R"("initializer_range": 1e300)", "initializer_range is '1e+300'"},
      {"llama", R"("partial_rotary_factor": 0.5)", "partial_rotary_factor"},
      {"llama", R"("hidden_act": "relu2")", "hidden_act is 'relu2'"},
      {"llama", R"("head_dim": 7)", "even"},
      {"llama", R"("num_key_value_heads": 3)", "does not divide"},
      {"llama", R"("hidden_size": "32")", "hidden_size is '32'"},
      {"llama", R"("num_hidden_layers": 1e9)", "from 1 to 4096"},
      {"llama", R"("hidden_size": null, "hiden_size": 32)", "'hiden_size'"},
      {"qwen3", R"("layer_types": ["full_attention", "linear_attention", "full_attention"])",
       "'linear_attention'"},
      {"qwen3", R"("layer_types": ["full_attention"])", "each of the 3 layers"},
      {"llama", R"("is_causal": false)", "is_causal"},
      {"gpt2", R"("is_causal": null)", "is_causal"},
      {"qwen2", R"("is_encoder_decoder": true)", "is_encoder_decoder"},
      {"qwen3", R"("per_layer_config": {"1": {"rms_norm_eps": 0.1}})", "per_layer_config"},
      {"gpt2", R"("pruned_heads": {"0": [1]})", "pruned_heads"},
      {"mistral", R"("configuration_files": ["config.4.0.0.json"])", "configuration_files"},
      {"llama", R"("transformers_weights": "other.safetensors")", "transformers_weights"},
      {"llama", R"("rope_scaling": {"type": "yarn", "factor": 4, "truncate": null})", "truncate"},
      {"gpt2", R"("add_cross_attention": true)", "add_cross_attention"},
      {"qwen4_text", "", "qwen3_5_text"},
      {"qwen3_5_text", R"("hidden_act": "gelu_new")", "hidden_act"},
      {"qwen3_5_text", R"("linear_num_key_heads": 3)", "linear_num_key_heads"},
      {"qwen3_5_text", R"("linear_conv_kernel_dim": 9)", "linear_conv_kernel_dim"},
      {"qwen3_5_text", R"("partial_rotary_factor": 0)", "partial_rotary_factor"},
      {"qwen3_5_text", R"("head_dim": 12, "rope_parameters": {"rope_type": "yarn", "factor": 4})",
       "leaves 3"},
      {"gemma2", R"("use_bidirectional_attention": true)", "use_bidirectional_attention"},
      {"gemma2", R"("sliding_window": null)", "sliding_window"},
      {"gemma3_text", R"("attn_logit_softcapping": 50)", "attn_logit_softcapping"},
      {"gemma3_text", R"("rope_scaling": {"type": "linear", "factor": 8})", "rope_scaling.type"},
      {"gemma3_text", R"("rope_parameters": {"rope_theta": 5})", "rope_parameters.rope_theta"},
      {"gemma4_text", R"("enable_moe_block": true)", "num_experts is missing"},
      {"gemma4_text", R"("num_kv_shared_layers": 1)", "num_kv_shared_layers"},
      {"gemma4_text", R"("per_layer_config": {"02": {"intermediate_size": 8}})", "intermediate_size"},
      {"gemma4_text", R"("vocab_size_per_layer_input": 49)", "vocab_size_per_layer_input"},
      {"gemma4_text", R"("per_layer_config": {"": {}})", "is not the number of a layer"},
      {"gemma4_text", R"("per_layer_config": {"3": {}})", "from 0 to 2"},
      {"ministral3", R"("rope_parameters": {"rope_theta": 5})", "llama_4_scaling_beta"},
      {"phi3", R"("rope_scaling": {"type": "longrope", "short_factor": [1]})", "short_factor"},
      {"lfm2", R"("full_attn_idxs": ["1"])", "full_attn_idxs"},
      {"olmo3", R"("rope_theta": 10000)", "rope_theta"},
      {"smollm3", R"("no_rope_layers": [1])", "no_rope_layers"},
      {"qwen3_moe", R"("num_local_experts": 4)", "defaults to 8, but num_local_experts is 4"},
      {"qwen3_moe", R"("num_local_experts": 8, "num_experts": 9)", "num_experts differs"},
      {"qwen3_moe", R"("num_experts_per_tok": 33)", "at most 32"},
      {"qwen2_moe", R"("mlp_only_layers": 1)", "mlp_only_layers"},
      {"mixtral", R"("router_jitter_noise": 0.1)", "router_jitter_noise"},
      {"olmoe", R"("clip_qkv": 8)", "clip_qkv"},
      {"gpt_oss", R"("quantization_config": {"quant_method": "awq"})", "quantization_config"},
      {"gpt_oss", R"("rope_parameters": null)", "rope_parameters"},
      {"glm4_moe", R"("scoring_func": "softmax")", "scoring_func is 'softmax'"},
      {"glm4_moe", R"("topk_method": "greedy")", "topk_method is 'greedy'"},
      {"glm4_moe", R"("n_group": 3)", "n_group is 3"},
      {"glm4_moe", R"("n_group": 2, "topk_group": 3)", "topk_group"},
      {"glm4_moe", R"("n_group": 32)", "leaves only 4"},
      {"deepseek_v3", "", "num_key_value_heads is 2"},
      {"deepseek_v3", R"("num_key_value_heads": 4, "head_dim": 8)", "head_dim"},
      {"glm4_moe_lite", R"("num_key_value_heads": 4, "mlp_layer_types": ["dense"])", "mlp_layer_types"},
  };
  for (const auto& row : rows) EXPECT_TRUE(refused([&] { build(row[0], row[1]); }, {"config.json", row[2]}));
}

TEST(Families, TakeAStrayKeyForAMistakeOnlyInAJob) {
  EXPECT_EQ(build("llama", R"("tie_word_embedings": true)").naming.tied_copy, "");
  EXPECT_TRUE(refused([] { build("llama", R"("tie_word_embedings": true)", ConfigOrigin::job); },
                      {"Did you mean tie_word_embeddings?"}));
}

TEST(Families, CheckTheSectionsAndTokenIdsOfAJob) {
  const char* const rows[][2] = {
      {R"("rope_scaling": {"rope_tpye": "linear", "factor": 4})", "Did you mean rope_type?"},
      {R"("rope_scaling": {"type": "yarn", "factor": 4, "beta_fats": 8})", "Did you mean beta_fast?"},
      {R"("rope_parameters": {"rope_thetta": 500})", "Did you mean rope_theta?"},
      {R"("eos_token_id": "</s>")", "eos_token_id is '</s>'"},
      {R"("eos_token_id": [1, "2"])", "eos_token_id must be"},
      {R"("bos_token_id": true)", "bos_token_id is 'true'"},
  };
  for (const auto& row : rows) EXPECT_TRUE(refused([&] { notices("llama", row[0]); }, {row[1]}));
  EXPECT_TRUE(mentions(notices("llama", R"("rope_scaling": {"factor": 4})"), {"'factor' has no effect"}));
  EXPECT_EQ(notices("mistral", R"("rope_scaling": {"type": "yarn", "rope_type": "yarn", "factor": null},
                                  "sliding_window": null, "eos_token_id": [1, 2], "bos_token_id": null)"),
            "");
  const Json bare = Json::Object{{"model_type", "qwen2"},
                                 {"hidden_size", 8},
                                 {"num_hidden_layers", 1},
                                 {"vocab_size", 9},
                                 {"num_attention_heads", 2}};
  Reporter reporter;
  EXPECT_TRUE(refused([&] { build_model(bare, "", ConfigOrigin::job, reporter); },
                      {"num_key_value_heads is missing and defaults to 32"}));
}

// `transformers` 5 refuses each of these values as it is given.
TEST(Families, KeepAConfigInTheTypesThatTransformersTakes) {
  const char* const rows[][3] = {{"hidden_size", "32.0", "32"},
                                 {"initializer_range", "1", "1.0"},
                                 {"initializer_range", "null", "0.02"},
                                 {"rms_norm_eps", "null", "1e-06"},
                                 {"rope_theta", "null", "10000.0"},
                                 {"hidden_act", "null", R"("silu")"},
                                 {"tie_word_embeddings", "null", "false"},
                                 {"max_position_embeddings", "null", "2048"}};
  for (const auto& [key, given, kept] : rows)
    EXPECT_EQ(build("llama", fmt::format(R"("{}": {})", key, given)).config.find(key)->dump(), kept);
  EXPECT_EQ(build("llama").config.find("rms_norm_eps"), nullptr);

  for (const char* family : {"mistral", "qwen2"}) {
    const Model model =
        build(family, R"("sliding_window": null, "pad_token_id": null, "rope_scaling": null)");
    for (const char* key : {"sliding_window", "pad_token_id", "rope_scaling"})
      EXPECT_TRUE(model.config.find(key)->is_null()) << family << " " << key;
  }
}

TEST(Families, TakeTheIdleValuesOfRefusedKeys) {
  EXPECT_EQ(notices("llama", R"("is_causal": true, "is_encoder_decoder": false, "pruned_heads": {},
                                "per_layer_config": null, "transformers_weights": "model.safetensors")"),
            "");
}

TEST(Families, StartNoModelThatTransformersWillNotLoad) {
  EXPECT_TRUE(
      refused([] { notices("llama", R"("hidden_size": 34)"); }, {"hidden_size", "num_attention_heads"}));
  EXPECT_EQ(build("llama", R"("hidden_size": 34)").width, 34);  // one that is stored still opens
  EXPECT_EQ(notices("qwen3", R"("hidden_size": 34)"), "");
}

// `transformers` 4 reads only rope_theta and rope_scaling, and needs every value in the latter.
TEST(ExportedConfig, SpellsRopeForBothVersionsOfTransformers) {
  const char* const rows[][4] = {
      {"qwen3", R"("rope_parameters": {"rope_type": "default", "rope_theta": 500})", "500", "absent"},
      {"llama", R"("rope_theta": 7, "rope_scaling": {}, "rope_parameters": {"rope_theta": 500})", "500",
       "null"},
      {"mistral", R"("rope_parameters": {"rope_type": "linear", "factor": 2, "rope_theta": 500})", "500",
       R"({"rope_type":"linear","factor":2})"},
      {"qwen2", R"("rope_parameters": {"rope_theta": 7}, "rope_scaling": {"type": "linear", "factor": 2})",
       "absent", R"({"type":"linear","factor":2,"rope_type":"linear"})"},
      {"llama", R"("rope_parameters": {"rope_type": "yarn", "type": "linear", "factor": 2})", "absent",
       R"({"rope_type":"yarn","type":"yarn","factor":2.0,"original_max_position_embeddings":2048})"},
      {"mistral",
       R"("original_max_position_embeddings": 64, "rope_scaling": {"rope_type": "yarn", "factor": null})",
       "absent", R"({"rope_type":"yarn","original_max_position_embeddings":64,"factor":2048.0})"},
      {"qwen2",
       R"("rope_parameters": {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4})",
       "absent",
       R"({"rope_type":"llama3","factor":8.0,"low_freq_factor":1,"high_freq_factor":4,)"
       R"("original_max_position_embeddings":32768})"}};
  for (const auto& [family, keys, theta, scaling] : rows) {
    SCOPED_TRACE(keys);
    const Model trained = build(family, keys);
    const Json config = exported_config(trained.config, trained.config_use, DType::f32);
    const auto written = [&](const char* key) {
      return config.find(key) ? config.find(key)->dump() : "absent";
    };
    EXPECT_EQ(written("rope_theta"), theta);
    EXPECT_EQ(written("rope_scaling"), scaling);
    EXPECT_EQ(written("rope_parameters"), "absent");
    Reporter reporter;
    const Model reread = build_model(config, "", ConfigOrigin::file, reporter);
    EXPECT_EQ(reread.ropes.at(0), trained.ropes.at(0));
  }
}

TEST(ExportedConfig, OfARunWithANullTruncateMeansWhatWasTrained) {
  const Model trained =
      build("llama", R"("rope_scaling": {"type": "yarn", "factor": 4, "truncate": null})", ConfigOrigin::run);
  Reporter reporter;
  const Model reread = build_model(exported_config(trained.config, trained.config_use, DType::f32), "",
                                   ConfigOrigin::file, reporter);
  EXPECT_EQ(reread.ropes.at(0), trained.ropes.at(0));
}

TEST(ExportedConfig, LeavesOutWhatOnlyTransformersWouldObey) {
  const struct {
    const char *family, *key, *value;
    bool is_kept;
  } rows[] = {{"llama", "sliding_window", "4", false},
              {"mistral", "sliding_window", "4", true},
              {"gpt2", "attention_chunk_size", "4", false},
              {"mistral", "layer_types", "null", false},
              {"qwen2", "layer_types", R"(["full_attention", "full_attention", "full_attention"])", true},
              {"qwen2", "auto_map", R"({"AutoModelForCausalLM": "own.Model"})", false},
              {"qwen3", "pad_token_id", "50", false},
              {"qwen3", "pad_token_id", "49", true},
              {"llama", "initializer_range", "2", false},
              {"llama", "transformers_weights", R"("model.safetensors")", false}};
  for (const auto& [family, key, value, is_kept] : rows) {
    const Model model = build(family, fmt::format(R"("{}": {})", key, value));
    EXPECT_EQ(exported_config(model.config, model.config_use, DType::f32).find(key) != nullptr, is_kept)
        << family << " " << key;
  }
}

TEST(Families, MentionDropout) {
  Json config = Json::Object{{"model_type", "gpt2"}, {"attn_pdrop", 0.1}, {"resid_pdrop", 0}};
  RecordingReporter reporter;
  build_model(config, "", ConfigOrigin::file, reporter);
  ASSERT_EQ(reporter.notices.size(), 1);
  EXPECT_TRUE(mentions(reporter.notices[0], {"dropout (attn_pdrop)"}));
}

TEST(RandomWeights, AreNormalAndDependOnSeedNameAndIndexAlone) {
  const auto draw = [](const char* name, uint64_t seed, int64_t first, size_t count, int threads) {
    std::vector<float> values(count);
    draw_weights({name, {1000, 200}, {.mean = 1, .deviation = 0.5}}, seed, first, values, threads);
    return values;
  };
  const std::vector<float> all = draw("a", 0, 0, 200'000, 2);
  double moments[3] = {};
  for (const float value : all) {
    const double z = (value - 1) / 0.5;
    moments[0] += z / 200'000;
    moments[1] += z * z / 200'000;
    moments[2] += z * z * z * z / 200'000;
  }
  EXPECT_NEAR(moments[0], 0, 0.01);
  EXPECT_NEAR(moments[1], 1, 0.02);
  EXPECT_NEAR(moments[2], 3, 0.1);

  const std::vector<float> part(all.begin() + 1001, all.begin() + 1009);
  EXPECT_EQ(draw("a", 0, 1001, 8, 1), part);
  EXPECT_NE(draw("b", 0, 1001, 8, 1), part);
  EXPECT_NE(draw("a", 1, 1001, 8, 1), part);
}

}  // namespace
}  // namespace strata
