#include <cmath>

#include "models/build_model.h"
#include "models/random_weights.h"
#include "tests/support.h"

namespace strata {
namespace {

// A small model of the family, with `changes` laid over it.
Model build(const std::string& family, const std::string& changes = "",
            ConfigOrigin origin = ConfigOrigin::file) {
  Reporter reporter;
  Json config =
      Json::parse(R"({"vocab_size": 50, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3,
                                "num_attention_heads": 4, "num_key_value_heads": 2})",
                  "base");
  config.set("model_type", family);
  const Json overlay = Json::parse("{" + changes + "}", "changes");
  for (const auto& [key, value] : *overlay.object()) config.set(key, value);
  return build_model(config, "config.json", origin, reporter);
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
  EXPECT_EQ(
      build("llama",
            R"("vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30,
      "num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": true)")
          .parameter_count(),
      134'515'008);
  EXPECT_EQ(
      build("llama",
            R"("vocab_size": 128256, "hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80,
      "num_attention_heads": 64, "num_key_value_heads": 8)")
          .parameter_count(),
      70'553'706'496);
  EXPECT_EQ(
      build("qwen2",
            R"("vocab_size": 151936, "hidden_size": 1536, "intermediate_size": 8960, "num_hidden_layers": 28,
      "num_attention_heads": 12, "tie_word_embeddings": true)")
          .parameter_count(),
      1'543'714'304);
  EXPECT_EQ(
      build("qwen3",
            R"("vocab_size": 151936, "hidden_size": 5120, "intermediate_size": 25600, "num_hidden_layers": 64,
      "num_attention_heads": 64, "num_key_value_heads": 8)")
          .parameter_count(),
      32'762'123'264);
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
    return build("llama", keys).rope.value().frequencies;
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
      {"mixtral", "", "model_type is 'mixtral'"},
      {"llama", R"("quantization_config": {"bits": 4})", "quantization_config"},
      {"llava", R"("text_config": {})", "text_config"},
      {"llama", R"("rope_scaling": {"type": "dynamic", "factor": 2})", "rope_scaling.type is 'dynamic'"},
      {"llama", R"("rope_parameters": {"full_attention": {}})", "rope_parameters.full_attention"},
      {"llama", R"("rope_scaling": {"rope_type": "llama3", "factor": 8})", "low_freq_factor is missing"},
      {"llama", R"("partial_rotary_factor": 0.5)", "partial_rotary_factor"},
      {"llama", R"("hidden_act": "relu2")", "hidden_act is 'relu2'"},
      {"llama", R"("head_dim": 7)", "even"},
      {"llama", R"("num_key_value_heads": 3)", "does not divide"},
      {"llama", R"("hidden_size": "32")", "hidden_size is '32', but must be a whole number"},
      {"llama", R"("num_hidden_layers": 1e9)", "from 1 to 4096"},
      {"llama", R"("hidden_size": null, "hiden_size": 32)", "'hiden_size'"},
      {"qwen3", R"("layer_types": ["full_attention", "linear_attention", "full_attention"])",
       "'linear_attention'"},
      {"qwen3", R"("layer_types": ["full_attention"])", "each of the 3 layers"},
      {"gpt2", R"("add_cross_attention": true)", "add_cross_attention"},
  };
  for (const auto& row : rows) EXPECT_TRUE(refused([&] { build(row[0], row[1]); }, {"config.json", row[2]}));
}

TEST(Families, TakeAStrayKeyForAMistakeOnlyInAJob) {
  EXPECT_EQ(build("llama", R"("tie_word_embedings": true)").naming.tied_copy, "");
  EXPECT_TRUE(refused([] { build("llama", R"("tie_word_embedings": true)", ConfigOrigin::job); },
                      {"Did you mean tie_word_embeddings?"}));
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
