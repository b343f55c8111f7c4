// The installed API, as a program outside Strata uses it.

#include <strata/strata.h>

#include <cstring>
#include <map>

#include "tests/launcher/command_fixture.h"

namespace strata {
namespace {

using Library = Command;

std::map<std::string, std::vector<float>> fp32_tensors_in(const fs::path& file) {
  const std::string bytes = contents_of(file);
  uint64_t header_bytes = 0;
  std::memcpy(&header_bytes, bytes.data(), 8);
  const Json header = Json::parse(bytes.substr(8, header_bytes), file.string());
  std::map<std::string, std::vector<float>> tensors;
  for (const auto& [name, entry] : *header.object()) {
    if (name == "__metadata__") continue;
    const Json::Array& offsets = *entry.find("data_offsets")->array();
    const int64_t first = *offsets[0].integer(), size = *offsets[1].integer() - first;
    tensors[name].resize(size / 4);
    std::memcpy(tensors[name].data(), bytes.data() + 8 + header_bytes + first, size);
  }
  return tensors;
}

Architecture describe_plain(const Config& config) {
  const auto norm = [](const char* name) { return NormSpec{.name = name}; };
  const auto linear = [](const char* name) { return LinearSpec{.names = {name}}; };
  if (config.flag("exotic", false)) config.refuse("exotic", "is beyond this family.");
  return {
      .width = config.size("width"),
      .vocabulary_size = config.size("vocab_size"),
      .max_positions = 64,

      .token_embedding = "tokens",
      .blocks = {{.name = "block",
                  .attention_norm = norm("first"),
                  .attention =
                      {.heads = 2, .kv_heads = 1, .head_size = 8, .qkv = linear("qkv"), .out = linear("out")},
                  .mlp_norm = norm("second"),
                  .mlp = {.hidden_width = 24, .up = linear("up"), .down = linear("down")}}},
      .last_norm = norm("last")};
}

// With `more` overrides, and with `change` made to what the family describes.
Training plain_training(const fs::path& folder, const Words& more = {},
                        const std::function<void(Architecture&)>& change = {}) {
  const Words keys = {"output=" + (folder / "run").string(),
                      "device=cpu",
                      "model.tokenizer=bytes",
                      "model.config={model_type: plain, width: 16}",
                      "data.train=tests/references/rows.jsonl",
                      "data.sequence_length=32",
                      "train.steps=4",
                      "train.global_batch=2"};
  const auto describe = [change](const Config& config) {
    Architecture model = describe_plain(config);
    if (change) change(model);
    return model;
  };
  return {.overrides = keys + more, .families = {{"plain", describe}}};
}

std::string refusal_of(const Training& training) {
  try {
    train(training);
  } catch (const std::invalid_argument& error) {
    return error.what();
  }
  return "";
}

TEST_F(Library, TrainsStopsAndResumes) {
  const Words held_out = {"data.eval=tests/references/rows.jsonl"};
  Training training = plain_training(folder.path(), held_out);
  std::vector<double> losses;
  training.on_step = [&](const StepReport& result) { losses.push_back(result.loss); };
  std::vector<int64_t> evaluated;
  training.on_evaluation = [&](const EvaluationReport& report) { evaluated.push_back(report.step); };
  training.should_stop = [&] { return losses.size() == 1; };
  EXPECT_FALSE(train(training).finished);
  EXPECT_EQ(losses.size(), 2);

  const Training changed = plain_training(folder.path(), held_out,
                                          [](Architecture& model) { model.blocks[0].attention.window = 3; });
  EXPECT_TRUE(mentions(refusal_of(changed), {"another job", "layers"}));

  EXPECT_TRUE(train(training).finished);
  EXPECT_EQ(evaluated, (std::vector<int64_t>{0, 4}));
  ASSERT_EQ(losses.size(), 4);
  EXPECT_EQ(losses, column("run/metrics.jsonl", "loss"));
  EXPECT_NEAR(losses[0], std::log(257), 0.1);
}

TEST_F(Library, RefusesBadConfigs) {
  const auto refusal = [&](const char* key) { return refusal_of(plain_training(folder.path(), {key})); };
  EXPECT_TRUE(mentions(refusal("model.config.exotic=true"), {"exotic is beyond this family."}));
  EXPECT_TRUE(mentions(refusal("model.config.width=wide"), {"width", "wide"}));
  EXPECT_TRUE(mentions(refusal("model.config.widht=3"), {"Did you mean width?"}));
  EXPECT_TRUE(mentions(refusal("model.config.model_type=other"), {"It has plain, gpt2"}));
}

TEST_F(Library, GivesAFamilyListsSectionsAndItsOwnFallbacks) {
  Training training = plain_training(folder.path());
  training.overrides.emplace_back(
      "model.config={model_type: plain, width: 16, pad: 0, kinds: [a, b], skips: [1, 0], inner: {rate: "
      "0.5}}");
  training.families[0].describe = [](const Config& config) -> Architecture {
    EXPECT_EQ(config.integer("pad"), 0);
    EXPECT_EQ(config.size("window", 0), 0);
    EXPECT_EQ(config.texts("kinds"), (Words{"a", "b"}));
    EXPECT_EQ(config.integers("skips"), (std::vector<int64_t>{1, 0}));
    EXPECT_TRUE(config.texts("none").empty());
    EXPECT_EQ(config.real("inner.rate"), 0.5);
    EXPECT_EQ(config.real("outer.rate", 2), 2);
    EXPECT_TRUE(refused([&] { config.integers("kinds"); }, {"kinds must be a list of whole numbers"}));
    EXPECT_TRUE(refused([&] { config.integer("inner.count"); }, {"inner.count is missing"}));
    throw std::invalid_argument("enough");
  };
  EXPECT_TRUE(mentions(refusal_of(training), {"that family says: enough"}));
}

TEST_F(Library, LearnedPositionsLimitAModelThatAlsoHasRope) {
  const Training training =
      plain_training(folder.path(), {"data.sequence_length=65"}, [](Architecture& model) {
        model.position_embedding = "positions";
        model.blocks[0].attention.rope = true;
      });
  EXPECT_TRUE(mentions(refusal_of(training), {"only 64 positions"}));
}

TEST_F(Library, AFamilysRopeBaseStandsInForTheConfigs) {
  const auto last_norm = [&](const char* name, double base, const Words& more) {
    train(plain_training(at(name), more, [base](Architecture& model) {
      model.rope_theta = base;
      model.blocks[0].attention.rope = true;
    }));
    return column(fs::path(name) / "run/metrics.jsonl", "grad_norm").back();
  };
  const double own = last_norm("own", 7, {});
  EXPECT_EQ(own, last_norm("given", 10000, {"model.config.rope_theta=7"}));
  EXPECT_NE(own, last_norm("usual", 10000, {}));
}

TEST_F(Library, RefusesAFlawedFamily) {
  const std::pair<void (*)(Architecture&), const char*> flaws[] = {
      {[](Architecture& model) { model.blocks.clear(); }, "the number of blocks is 0"},
      {[](Architecture& model) { model.width = 0; }, "width is 0"},
      {[](Architecture& model) { model.padding_id = 257; }, "padding_id is 257"},
      {[](Architecture& model) { model.last_norm.name = "first"; }, "repeats the name"},
      {[](Architecture& model) { model.last_norm.epsilon = 0; }, "last_norm.epsilon"},
      {[](Architecture& model) { model.blocks[0].attention.kv_heads = 0; }, "blocks[0].attention.kv_heads"},
      {[](Architecture& model) { model.blocks[0].attention.head_size = 7; }, "must be even"},
      {[](Architecture& model) {
         model.blocks[0].attention.qkv.names = {"q", "kv"};
       },
       "1 name or 3"},
      {[](Architecture& model) { model.blocks[0].attention.q_norm = model.last_norm; },
       "both q_norm and k_norm"},
      {[](Architecture& model) { model.blocks[0].attention_norm = {}; }, "attention_norm must not be empty"},
      {[](Architecture& model) { model.blocks[0].gated_delta.emplace(); }, "gated_delta.value_heads is 0"},
      {[](Architecture& model) { model.blocks[0].attention.keys_from = 0; }, "keys_from is 0"},
      {[](Architecture& model) { model.blocks[0].attention.gated = true; }, "attention.gated"},
      {[](Architecture& model) { model.blocks[0].layer_input.emplace(); }, "layer_embeddings"},
      {[](Architecture& model) { model.logit_scale = 0; }, "logit_scale"},
      {[](Architecture& model) { model.blocks[0].mlp.down.names.clear(); }, "mlp.down must have 1 name"}};
  for (const auto& [spoil, message] : flaws)
    EXPECT_TRUE(mentions(refusal_of(plain_training(folder.path(), {}, spoil)), {message}));
}

TEST_F(Library, AnOutsideFamilyMatchesTransformersUnderZero3WithOffloading) {
  const fs::path reference = fs::absolute("tests/references/starcoder2");
  fs::copy(reference / "model", at("start"));
  fs::copy(reference / "../rows.jsonl", at("reference.jsonl"));
  folder.write("job.yaml", R"(output: run
device: cpu
threads: 1
model: {from: start}
data: {train: reference.jsonl, sequence_length: 24, shuffle: false, packing: false}
train: {steps: 10, global_batch: 4, precision: fp32}
optimizer: {lr: 1e-3, eps: 1e-5, schedule: constant, warmup_steps: 2}
parallel: {data: 2, zero: 3}
offload: {parameters: host, optimizer: nvme, nvme_paths: [.]}
)");
  const Words program = {STRATA_PROGRAMS "/strata-starcoder2"};
  ASSERT_TRUE(exits(Process(command(program + Words{"launch", "-n", "2", "job.yaml"}, {kPath})).wait(), 0));

  const Json expected = Json::read(reference / "expected.json");
  for (const auto& [field, tolerance] : {std::pair("loss", 1e-5), {"grad_norm", 1e-4}}) {
    const std::vector<double> actual = column("run/metrics.jsonl", field);
    ASSERT_EQ(actual.size(), 10);
    for (size_t step = 0; step < actual.size(); ++step) {
      const double value = std::stod(expected.find(field)->array()->at(step).dump());
      EXPECT_NEAR(actual[step], value, tolerance * value) << field;
    }
  }
  const Words export_it = {"ckpt", "export", "run", "--to", "hf", "--out", "exported"};
  EXPECT_TRUE(mentions(run(export_it).err, {"starcoder2", "does not implement"}));
  ASSERT_EQ(Process(command(program + export_it)).wait().status, 0);
  const auto weights = fp32_tensors_in(at("exported/model.safetensors"));
  const auto wanted = fp32_tensors_in(reference / "final/model.safetensors");
  ASSERT_EQ(weights.size(), wanted.size());
  for (const auto& [name, values] : wanted) {
    for (size_t i = 0; i < values.size(); ++i) ASSERT_NEAR(weights.at(name).at(i), values[i], 1e-5) << name;
  }
}

TEST_F(Command, CompletesCommandsOptionsAndKeys) {
  EXPECT_EQ(succeed({"--complete", "p"}), "plan\nprofile\n");
  EXPECT_EQ(succeed({"--complete", "ckpt", "e"}), "export\n");
  EXPECT_EQ(succeed({"--complete", "ckpt", "export", "run", "--o"}), "--out\n");
  EXPECT_EQ(succeed({"--complete", "train", "job.yaml", "parallel.z"}), "parallel.zero=\n");
  EXPECT_EQ(succeed({"--complete", "eval", "job.yaml", "--json", "parallel.z"}), "parallel.zero=\n");
  EXPECT_EQ(succeed({"--complete", "plan", "--cluster", "lab.yaml", ""}), "");
  EXPECT_EQ(succeed({"--complete", "train", ""}), "");
  EXPECT_EQ(succeed({"--complete", "plan", "job.yaml", "--out", ""}), "");
}

}  // namespace
}  // namespace strata
