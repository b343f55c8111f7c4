// Lengths beyond a model's positions, and model.rope_scaling.

#include "core/json_fields.h"
#include "engine/setup/rope_scaling.h"
#include "models/build_model.h"
#include "tests/engine/checkpoints/fixture.h"

namespace strata {
namespace {

class Positions : public Resuming {
 protected:
  Positions() {
    job = reference_job("llama2");  // of 128 positions
    set("train.steps: 2");
  }

  Json config_of(const fs::path& name) const { return Json::read(at(name) / "model/config.json"); }
};

Model model_of(const Job& job) {
  Reporter silent;
  const ModelInputs inputs(job, {}, silent);
  resolve_sequence_length(job, inputs.model(), silent);
  return models::tune_model(inputs.model(), {});
}

TEST_F(Positions, AreRefusedWithAScalingThatGivesEnough) {
  Words families = kNewerFamilies;
  families.insert(families.end(), {"llama2", "llama3", "llama_linear", "llama_yarn", "mistral", "wrapped"});
  for (const std::string& family : families) {
    Job longer = with(reference_job(family), "data.sequence_length: 600000");
    std::string message;
    try {
      model_of(longer);
    } catch (const InputError& error) {
      message = error.what();
    }
    ASSERT_TRUE(mentions(message, {"data.sequence_length is 600000", "'model.rope_scaling={"})) << family;
    const size_t first = message.find('{');
    longer = with(longer, "model.rope_scaling: " + message.substr(first, message.find('}') + 1 - first));
    const Model scaled = model_of(longer);
    EXPECT_GE(scaled.max_positions, 600000) << family;
    EXPECT_LT(scaled.max_positions, 2 * 600000) << family;
    EXPECT_NE(scaled.ropes, model_of(reference_job(family)).ropes) << family;
    // A run that goes on may have only its own config.
    EXPECT_EQ(with_rope_scaling(longer, scaled, scaled.config).dump(), scaled.config.dump()) << family;
  }
}

// The parity test holds that config to transformers.
TEST_F(Positions, OfAScalingInTheJobAreThoseOfOneInTheConfig) {
  const Json stated = Json::read("tests/references/llama_yarn/model/config.json");
  const Model expected = model_of(reference_job("llama_yarn"));
  job.model = {.config = without(stated, {"rope_scaling", "rope_parameters"})};
  job.model.rope_scaling =
      *member_at(stated, stated.find("rope_scaling") != nullptr ? "rope_scaling" : "rope_parameters")
           .object();
  EXPECT_EQ(model_of(job).ropes, expected.ropes);
}

TEST_F(Positions, GrowWhenARunGoesOn) {
  start("run");
  const std::string longer = "train.steps: 3, data.sequence_length: 300, checkpoint.allow_changes: [data]";
  EXPECT_TRUE(refused([&] { start("run", longer); }, {"128 positions", "{rope_type: yarn, factor: 3}"}));
  const Start scaled = start(
      "run", longer + ", model.rope_scaling: {rope_type: yarn, factor: 3}, optimizer.no_decay: '*.q_proj'");
  EXPECT_EQ(scaled.steps.size(), 1U);
  EXPECT_TRUE(mentions(scaled.changes, {"model.rope_scaling", "optimizer.no_decay"}));
  EXPECT_EQ(number_at(config_of("run"), "max_position_embeddings", 0), 384);
  EXPECT_EQ(member_at(config_of("run"), "rope_scaling").dump(),
            R"({"rope_type":"yarn","factor":3.0,"original_max_position_embeddings":128})");
  EXPECT_EQ(Json::read(saved("run", 3) / "config.json").find("max_position_embeddings")->dump(), "384");
  EXPECT_TRUE(refused([&] { start("run", "train.steps: 4, data.sequence_length: 300"); }, {"128 positions"}));
}

TEST_F(Positions, AreExportedAsTrainedAfterAChangeOfScalingOnAKeptBase) {
  start("first");
  set("model: {from: " + at("first/model").string() + ", freeze: '*.embed_tokens'}");
  start("run", "model.rope_scaling: {max_position_embeddings: 256}");
  start("run", "train.steps: 3, model.rope_scaling: {rope_type: yarn, factor: 4}");
  EXPECT_EQ(number_at(member_at(config_of("run"), "rope_scaling"), "original_max_position_embeddings", 0),
            128);
  start("run", "train.steps: 4");
  EXPECT_EQ(number_at(config_of("run"), "max_position_embeddings", 0), 128);
  EXPECT_TRUE(member_at(config_of("run"), "rope_scaling").is_null());
}

TEST_F(Positions, LoseEvenAScalingThatTheFamilyImplies) {
  job = reference_job("gpt_oss");
  Json config = Json::read("tests/references/gpt_oss/model/config.json");
  config = without(config, {"moe_intermediate_size"});
  config.set("rope_scaling",
             Json::Object{{"rope_type", "yarn"}, {"factor", 8}, {"original_max_position_embeddings", 16}});
  job.model = {.config = config};
  const Model plain = model_of(with(job, "model.rope_scaling: {rope_type: default}"));
  EXPECT_EQ(text_at(member_at(plain.config, "rope_scaling"), "rope_type"), "default");
  EXPECT_NE(plain.ropes, model_of(job).ropes);
}

// Such a checkpoint has a length beyond its config's positions, and no scaling.
TEST_F(Positions, DoNotStopARunThatBeganBeyondThem) {
  const checkpoint::Manifest earlier = {.settings = {{"data.sequence_length", "200"}}};
  RecordingReporter reporter;
  const ModelInputs inputs(job, {}, reporter, RunStart{&earlier});
  EXPECT_EQ(resolve_sequence_length(with(job, "data.sequence_length: 200"), inputs.model(), reporter), 200);
  EXPECT_TRUE(mentions(reporter.notices.back(), {"200", "128"}));
  EXPECT_TRUE(refused(
      [&] { resolve_sequence_length(with(job, "data.sequence_length: 201"), inputs.model(), reporter); },
      {"201"}));
}

TEST_F(Positions, ThatCannotBeHadAreRefused) {
  const auto refuses = [&](const std::string& model, const std::string& keys, Phrases parts) {
    return refused([&] { model_of(with(reference_job(model), keys)); }, parts);
  };
  const std::string yarn = "model.rope_scaling: {rope_type: yarn, factor: 4}";
  EXPECT_TRUE(refuses("gpt2", yarn, {"model.rope_scaling", "RoPE"}));
  EXPECT_TRUE(refuses("llama2", "model.rope_scaling: {factor: 4}", {"rope_type"}));
  EXPECT_TRUE(refuses("llama2", "model.rope_scaling: {rope_type: yarn, facter: 4}", {"factor?"}));
  EXPECT_TRUE(refuses("llama2", "model.rope_scaling: {rope_type: dynamic, factor: 4}",
                      {"model.rope_scaling", "dynamic"}));
  for (const std::string& keys : {yarn, std::string("data.sequence_length: 512")})
    EXPECT_TRUE(
        refuses("llama2", "model.lora: true, " + keys, {"model.lora", "config.json", "yarn", ": 512"}));
  job.model = {.config = Json::read("tests/references/llama2/model/config.json")};
  EXPECT_TRUE(refused([&] { model_of(with(job, "data.sequence_length: 512")); },
                      {"max_position_embeddings in model.config to 512"}));
}

}  // namespace
}  // namespace strata
