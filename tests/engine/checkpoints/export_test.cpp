// The export is the model that was trained: its weights, its stop tokens and, with LoRA, its base.

#include <fmt/core.h>
#include <unistd.h>

#include <fstream>

#include "engine/checkpoints/export.h"
#include "engine/setup/inputs.h"
#include "models/random_weights.h"
#include "models/untrained_rows.h"
#include "tests/engine/checkpoints/fixture.h"

namespace strata {
namespace {

using Change = std::function<void(const std::string& tensor, int64_t element, float& value)>;

constexpr char kTurns[] =
    "{% for m in messages %}<|start|>{{ m.role }}:{{ m.content }}"
    "{% if m.tool_calls %}call<|wait|>{% else %}<|end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant:{% endif %}";

// Makes the rows of these tokens the same, as those of tokens that no text had end up.
Change unlearn(const std::vector<int64_t>& ids, int64_t width) {
  return [=](const std::string& tensor, int64_t element, float& value) {
    if (tensor == "model.embed_tokens.weight" && std::ranges::count(ids, element / width) > 0)
      value = static_cast<float>(element % width % 5 - 2) / 8;
  };
}

class Exporting : public Resuming {
 protected:
  Exporting() {
    job = with(reference_job("llama3"),
               "train.steps: 4, data.eval: tests/references/rows.jsonl, export.dtype: auto, "
               "optimizer.warmup_steps: 0");
  }

  // Saves the job's model with changes, in place if the folder exists.
  void write_base(const fs::path& name, const Job& source, DType dtype, const Change& change = {}) const {
    Reporter silent;
    const ModelInputs inputs(source, {}, silent);
    const ReadParameter read = inputs.initial_weights(source, inputs.open_weights(silent));
    const TemporaryFolder scratch;
    write_model(scratch.path(), {inputs.model().config, inputs.model().parameters(), dtype},
                [&](const Parameter& parameter, int64_t first, std::span<float> values) {
                  read(parameter, first, values);
                  for (int64_t i = 0; change && i < std::ssize(values); ++i)
                    change(parameter.name, first + i, values[i]);
                });
    fs::create_directories(at(name));
    for (const fs::directory_entry& file : fs::directory_iterator(scratch.path()))
      std::ofstream(at(name) / file.path().filename()) << contents_of(file.path());
  }

  void use_base(DType dtype, const Change& change = {}) {
    write_base("base", reference_job("llama3"), dtype, change);
    job.model.from = at("base");
  }

  void change_one_late_value() {
    write_base("base", reference_job("llama3"), DType::f32,
               [](const std::string& tensor, int64_t element, float& value) {
                 if (tensor == "model.layers.1.mlp.up_proj.weight" && element == 700) value += 1;
               });
  }

  // The bytes, and then `added` from id 256 on. The first of those ends a text.
  void write_tokenizer(const fs::path& name, const std::vector<std::string>& added) const {
    Json file = Json::parse(make_bytes_tokenizer()->files().at("tokenizer.json"), "bytes");
    Json model = *file.find("model");
    Json::Object vocabulary = *model.find("vocab")->object();
    std::erase_if(vocabulary, [](const auto& entry) { return *entry.second.integer() > 255; });
    model.set("vocab", vocabulary);
    file.set("model", model);
    Json::Array tokens;
    for (const std::string& text : added) {
      Json token = file.find("added_tokens")->array()->front();
      token.set("id", 256 + std::ssize(tokens));
      token.set("content", text);
      tokens.push_back(token);
    }
    file.set("added_tokens", tokens);
    fs::create_directories(at(name));
    write_file_atomically(at(name) / "tokenizer.json", file.dump());
    write_file_atomically(at(name) / "tokenizer_config.json",
                          Json(Json::Object{{"eos_token", added.front()}}).dump());
  }

  // A base model whose texts end with 256, and conversations whose turns end with 258 or 259.
  void use_chat(const Change& change = {}) {
    write_base(
        "base",
        with({},
             "model.config: {model_type: llama, vocab_size: 264, hidden_size: 32, intermediate_size: 32, "
             "num_hidden_layers: 1, num_attention_heads: 2, tie_word_embeddings: true, eos_token_id: 256, "
             "bos_token_id: 256}"),
        DType::f32, change);
    write_tokenizer("base", {"<|text|>", "<|start|>", "<|end|>", "<|wait|>"});
    job.model.from = at("base");
    job.data.chat_template = folder.write("turns.jinja", kTurns);
    job.data.train = job.data.eval = folder.write(
        "chat.jsonl",
        R"({"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]})");
    job.train.global_batch = 1;
  }

  double loss_of(const fs::path& model, const fs::path& adapter = {}) {
    Job scoring = job;
    scoring.model = {.from = at(model)};
    if (!adapter.empty()) scoring.model.lora = {.from = at(adapter)};
    Reporter silent;
    return evaluate(scoring, environment(), silent).loss;
  }

  std::string value_in(const fs::path& file, const char* key) const {
    const Json object = Json::read(at(file));
    return object.find(key) != nullptr ? object.find(key)->dump() : "";
  }

  std::string tokens_of(const fs::path& run) const {
    return value_in(run / "adapter" / kAdapterConfigName, "trainable_token_indices");
  }

  fs::path base_of(const fs::path& adapter) const { return open_adapter(at(adapter)).base.name; }
};

TEST_F(Exporting, NamesEveryTokenThatEndsATurn) {
  use_chat();
  folder.write("base/generation_config.json", R"({"eos_token_id": 256, "top_k": 7})");
  start("run", "model.lora.rank: 2");
  export_to("merged", "run");
  export_to("peft", "run", ExportRequest::Format::peft);
  for (const fs::path name : {"run/model", "run/adapter", "merged", "peft"}) {
    EXPECT_EQ(value_in(name / "generation_config.json", "eos_token_id"), "[256,258,259]") << name;
    EXPECT_EQ(value_in(name / "generation_config.json", "top_k"), "7") << name;
  }
  EXPECT_EQ(value_in("run/model/config.json", "eos_token_id"), "[256,258,259]");
  EXPECT_EQ(bytes_of("merged/config.json"), bytes_of("run/model/config.json"));
}

TEST_F(Exporting, NamesTheEndsOfEarlierAnswersAndOfRowsOfIds) {
  use_chat();
  folder.write("turns.jinja",
               "{% for m in messages %}<|start|>{{ m.content }}{{ '<|wait|>' if loop.last else '<|end|>' "
               "}}{% endfor %}");
  start("turns", "");
  EXPECT_EQ(value_in("turns/model/generation_config.json", "eos_token_id"), "[256,259,258]");
  job.data.chat_template.reset();
  folder.write("chat.jsonl", R"({"input_ids": [257, 97, 98, 258, 10], "labels": [-100, -100, 98, 258, 10]})");
  start("ids", "");
  EXPECT_EQ(value_in("ids/model/generation_config.json", "eos_token_id"), "[256,258]");
}

TEST_F(Exporting, DropsTheStopTokensOfAReplacedTokenizer) {
  use_chat();
  write_tokenizer("other", {"<|end|>", "<|start|>", "<|wait|>", "<|text|>"});
  folder.write("base/generation_config.json", R"({"eos_token_id": [256, 259], "suppress_tokens": [257]})");
  start("moved", fmt::format("model.tokenizer: '{}'", at("other").string()));
  EXPECT_EQ(value_in("moved/model/generation_config.json", "eos_token_id"), "[256,259,258]");

  write_tokenizer("other", {"<|start|>", "<|end|>", "<|wait|>"});
  folder.write("other/tokenizer_config.json", R"({"eos_token": "<|end|>"})");
  start("run", fmt::format("model.tokenizer: '{}'", at("other").string()));
  export_to("out", "run");
  for (const fs::path name : {"run/model", "out"}) {
    EXPECT_EQ(value_in(name / "generation_config.json", "eos_token_id"), "[257,258]") << name;
    EXPECT_EQ(value_in(name / "generation_config.json", "suppress_tokens"), "") << name;
  }
}

TEST_F(Exporting, ScoresTheLossThatTheRunPrinted) {
  use_base(DType::bf16);
  set("optimizer.lr: 2e-5, train.steps: 8");
  for (const auto& [name, keys] : {std::pair("full", ""), {"lora", "model.lora.rank: 2"}}) {
    const double printed = start(name, keys).evaluations.at(8).loss;
    EXPECT_NEAR(loss_of(fs::path(name) / "model"), printed, 1e-6 * printed) << name;
    export_to(fs::path(name) += "-out", name);
    EXPECT_TRUE(bytes_of(std::string(name) + "-out/model.safetensors") ==
                bytes_of(fs::path(name) / "model/model.safetensors"));
  }
  set("train.precision: bf16");
  const double printed = start("half").evaluations.at(8).loss;
  EXPECT_EQ(value_in("half/model/config.json", "dtype"), R"("bfloat16")");
  EXPECT_EQ(loss_of("half/model"), printed);
}

TEST_F(Exporting, TrainsTheRowsThatTheBaseNeverLearntAndTheDataUses) {
  use_chat(unlearn({258, 259, 263}, 32));
  set("model.lora.rank: 2, optimizer.lr: 3e-2, train.precision: bf16");
  const Start straight = start("straight");
  EXPECT_EQ(tokens_of("straight"), "[258]");
  const std::vector<float> before = read_weights(at("base")).at("model.embed_tokens.weight");
  const std::vector<float>& after = straight.weights.at("model.embed_tokens.weight");
  for (size_t i = 0; i < before.size(); ++i) ASSERT_EQ(before[i] != after[i], i / 32 == 258) << i;
  EXPECT_EQ(loss_of("base", "straight/adapter"), straight.evaluations.at(4).loss);

  die_after(2, "cut", "checkpoint.memory_every: 1, offload: {parameters: nvme, optimizer: nvme}");
  start("cut", "checkpoint.memory_every: 1, train.stop_after: 3, offload.gradients: host");
  EXPECT_TRUE(refuses("cut", "model.lora: {rank: 2, train_tokens: [259]}", {"train_tokens", "258", "259"}));
  start("cut");
  expect_same_run("cut", "straight");
  export_to("out", "cut");
  EXPECT_TRUE(bytes_of("out/model.safetensors") == bytes_of("straight/model/model.safetensors"));
}

TEST_F(Exporting, TrainsTheTokensThatAreListedOrNew) {
  use_chat();
  start("learnt", "model.lora.rank: 2");
  EXPECT_EQ(tokens_of("learnt"), "");
  start("listed", "model.lora: {rank: 2, train_tokens: ['<|end|>', 7, '7']}");
  EXPECT_EQ(tokens_of("listed"), fmt::format("[7,{},258]", int{'7'}));
  for (const char* token : {"264", "'<|none|>'"})
    EXPECT_TRUE(refuses("bad", fmt::format("model.lora.train_tokens: [{}]", token), {"train_tokens", token}));

  write_tokenizer("other", {"<|text|>", "<|start|>", "<|wait|>", "<|unused|>", "<|end|>"});
  job.model.tokenizer = at("other");
  start("new", "model.lora.rank: 2");
  EXPECT_EQ(tokens_of("new"), "[260]");
  start("none", "model.lora: {rank: 2, train_tokens: none}");
  EXPECT_EQ(tokens_of("none"), "");
}

TEST(UntrainedRows, AreParallelVanishedAverageOrFreshlyDrawn) {
  constexpr int64_t kRows = 600, kWidth = 512;
  const Parameter table = {"table", {kRows, kWidth}, {.deviation = 0.02F}};
  std::vector<float> values(kRows * kWidth);
  draw_weights({.name = "learnt", .initializer = {.mean = 0.1F, .deviation = 0.1F}}, 1, 0, values, 1);
  const auto row = [&](int64_t id) { return std::span(values).subspan(id * kWidth, kWidth); };
  std::vector<bool> is_added(kRows);
  is_added[1] = is_added[2] = is_added[3] = true;
  for (int64_t i = 0; i < kWidth; ++i) {
    row(1)[i] = 2 * row(50)[i] + row(1)[i] / 100;
    row(4)[i] = row(599)[i];
    row(5)[i] *= 1e-9F;
    row(6)[i] = 0.1F;
    row(7)[i] = row(598)[i] + row(7)[i] / 2;  // merely alike
  }
  draw_weights(table, 2, 0, row(2), 1);
  const auto read = [&](const Parameter& /*table*/, int64_t first, std::span<float> into) {
    std::copy_n(values.begin() + first, into.size(), into.begin());
  };
  EXPECT_EQ(find_untrained_rows(table, read, {0, 1, 2, 3, 4, 5, 6, 7, 8}, is_added),
            (std::vector{1, 2, 4, 5, 6}));
}

// Version 0.1 stopped this run after two steps, on the base that the test writes.
TEST_F(Exporting, GoesOnWithALoraRunOfTheFirstRelease) {
  use_base(DType::f32, unlearn({4, 5}, 32));
  fs::copy_file("tests/references/llama3/model/config.json", at("base/config.json"),
                fs::copy_options::overwrite_existing);
  set("model.lora: {rank: 2, targets: v_proj}");
  start("new");
  EXPECT_EQ(tokens_of("new"), "[4,5]");
  const double expected = start("plain", "model.lora.train_tokens: none").evaluations.at(4).loss;
  set("checkpoint.resume: tests/engine/checkpoints/format-1-lora/step-00000002");
  start("old", "train.stop_after: 3");
  EXPECT_NEAR(start("old").evaluations.at(4).loss, expected, 1e-6 * expected);
  EXPECT_EQ(tokens_of("old"), "");
}

TEST_F(Exporting, RefusesABaseWithAnyValueChanged) {
  use_base(DType::f32);
  for (const auto& [name, keys] :
       {std::pair("lora", "model.lora.rank: 2"), {"freeze", "model.freeze: '*.up_proj'"}})
    start(name, std::string(keys) + ", train.stop_after: 2");
  change_one_late_value();
  EXPECT_TRUE(refuses("lora", "model.lora.rank: 2", {"model.from", "allow_changes"}));
  EXPECT_TRUE(refuses("freeze", "model.freeze: '*.up_proj'", {"model.from"}));
  EXPECT_TRUE(refused([&] { export_to("out", "lora"); }, {at("base").string()}));
}

TEST_F(Exporting, MergesTheWeightsThatItTrainedWith) {
  const std::function<void()> overwrite = [&] { change_one_late_value(); },
                              remove = [&] { fs::remove_all(at("base")); };
  // In bf16 the engine has rounded the base, but a removed file is still open.
  for (const auto& [name, precision, disturb] :
       {std::tuple<fs::path, std::string, std::function<void()>>("overwritten", "fp32", overwrite),
        {"removed", "bf16", remove}}) {
    use_base(DType::f32);
    set("model.lora.rank: 2, train.precision: " + precision);
    const fs::path calm = fs::path(name) += "-calm";
    const Start expected = start(calm);
    const Start actual = start(name, "", [&](int64_t step) { step == 2 ? disturb() : void(); });
    EXPECT_TRUE(actual.weights == expected.weights) << name;
    EXPECT_EQ(loss_of(base_of(name / "adapter"), name / "adapter"), expected.evaluations.at(4).loss);
    export_to(name / "out", name);
    EXPECT_TRUE(read_weights(at(name / "out")) == expected.weights) << name;
  }
}

TEST_F(Exporting, AppliesAnAdapterOnlyToItsBase) {
  use_base(DType::f32);
  const double loss = start("run", "model.lora.rank: 2").evaluations.at(4).loss;
  fs::copy(at("run/model"), at("copy"));
  fs::copy(at("base"), at("same"));
  EXPECT_TRUE(refused([&] { loss_of("run", "run/adapter"); }, {"model.lora", "model.from"}));
  change_one_late_value();
  EXPECT_EQ(loss_of("same", "run/adapter"), loss);
  for (const char* other : {"run/model", "copy", "base"})
    EXPECT_TRUE(refused([&] { loss_of(other, "run/adapter"); }, {"model.lora", "model.from"})) << other;
  fs::remove(at("run/adapter") / kAdapterBaseName);  // as version 0.1 wrote it
  EXPECT_TRUE(refused([&] { loss_of("run/model", "run/adapter"); }, {"model.lora", "model.from"}));
}

TEST_F(Exporting, UsesAnAdaptersTokenizerAndGoesOnWithoutItsFolder) {
  use_chat();
  write_tokenizer("other", {"<|text|>", "<|end|>", "<|start|>"});
  const double loss =
      start("first", fmt::format("model.tokenizer: '{}', model.lora.rank: 2", at("other").string()))
          .evaluations.at(4)
          .loss;
  job.data.chat_template.reset();
  job.model.lora = {.from = at("first/adapter")};
  EXPECT_EQ(start("straight").evaluations.at(0).loss, loss);
  start("cut", "train.stop_after: 2");
  fs::remove_all(at("first"));
  start("cut");
  expect_same_run("cut", "straight");
}

TEST_F(Exporting, KeepsABaseThatBelongsToAnotherRun) {
  const Job first = job;
  for (const fs::path source : {"a", "b/model"}) {
    const fs::path run = *source.begin(), straight = fs::path(run) += "-straight",
                   cut = fs::path(run) += "-cut";
    job = with(first, "checkpoint.keep: 1");
    start(run);
    const Job tuned =
        with(first, fmt::format("model: {{from: '{}', lora: {{rank: 2}}}}", at(source).string()));
    job = tuned;
    const double loss = start(straight).evaluations.at(4).loss;
    start(cut, "train.stop_after: 2");
    job = with(first, "checkpoint.keep: 1, train.steps: 6");
    start(run);
    job = tuned;
    start(cut);
    expect_same_run(cut, straight);

    fs::remove_all(at(run));
    export_to(cut / "peft", cut, ExportRequest::Format::peft);
    for (const fs::path& adapter : {straight / "adapter", cut / "peft"}) {
      EXPECT_TRUE(fs::exists(base_of(adapter) / kWeightsName));
      EXPECT_EQ(loss_of(base_of(adapter), adapter), loss);
    }
  }
}

TEST_F(Exporting, AFullRunGoesOnWithoutItsSource) {
  use_chat();
  start("first");
  for (const fs::path& source : {saved("first", 4), at("first/model"), at("base")}) {
    job.model.from = source;
    const fs::path straight = source.filename() += "-straight", cut = source.filename() += "-cut";
    start(straight);
    start(cut, "train.stop_after: 2");
    fs::remove_all(source);
    start(cut);
    expect_same_run(cut, straight);
  }
}

TEST_F(Exporting, ClearsWhatKilledExportsLeft) {
  start("run");
  const std::string own = partial_export_path("x").string(), host = own.substr(own.find('@'));
  constexpr int kNoProcess = 1 << 23;  // beyond Linux's highest
  const std::vector<std::string> dead = {fmt::format("other.{}{}", kNoProcess, host),
                                         "out.7@elsewhere.partial",
                                         fmt::format("out.{}.partial", kNoProcess)};
  const std::vector<std::string> kept = {fmt::format("out.{}{}", ::getppid(), host),
                                         "other.7@elsewhere.partial",
                                         fmt::format("mine.{}.partial", kNoProcess), "out.partial"};
  for (const auto& names : {dead, kept}) {
    for (const std::string& name : names) fs::create_directories(at(name) / "half");
  }
  export_to("out", "run");
  for (const std::string& name : dead) EXPECT_FALSE(fs::exists(at(name))) << name;
  for (const std::string& name : kept) EXPECT_TRUE(fs::exists(at(name) / "half")) << name;
  EXPECT_FALSE(fs::exists(at("out/half")));
}

}  // namespace
}  // namespace strata
