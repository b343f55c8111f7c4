// A text model inside a wrapper trains as in `transformers`, and its export is the whole folder. See
// tests/references/wrapped/make.py.

#include <regex>

#include "core/json_fields.h"
#include "models/build_model.h"
#include "models/files/adapter.h"
#include "tests/engine/checkpoints/fixture.h"

namespace strata {
namespace {

const fs::path kReference = "tests/references/wrapped";

struct RawTensor {
  std::string type;
  std::vector<int64_t> shape;
  std::string bytes;

  bool operator==(const RawTensor&) const = default;
};

using Tensors = std::map<std::string, RawTensor>;

Tensors tensors_in(const fs::path& folder) {
  Reporter silent;
  Tensors all;
  for (const auto& [file, tensors] : open_weight_files(folder, silent)) {
    for (const StoredTensor& each : tensors)
      all[each.name] = {each.type, each.shape, file.read_at(each.offset, each.bytes)};
  }
  return all;
}

void save_tensors(const fs::path& folder, const Tensors& tensors) {
  std::vector<StoredTensor> header;
  std::string data;
  for (const auto& [name, tensor] : tensors) {
    header.push_back({name, tensor.type, tensor.shape, 0, std::ssize(tensor.bytes)});
    data += tensor.bytes;
  }
  write_file_atomically(folder / kWeightsName, make_safetensors_header(header) + data);
}

template <typename ByName>
ByName renamed(const ByName& tensors, const std::string& pattern, const std::string& replacement) {
  const std::regex expression(pattern);
  ByName result;
  for (const auto& [name, tensor] : tensors)
    result[std::regex_replace(name, expression, replacement)] = tensor;
  return result;
}

Tensors with_names_in_memory(const Tensors& tensors) {
  return renamed(renamed(tensors, "^language_model.lm_head", "lm_head"), "^language_model.model",
                 "model.language_model");
}

class WholeFolder : public Resuming {
 protected:
  WholeFolder() {
    job = with(reference_job("wrapped"), "train.steps: 4");
    fs::copy(kReference / "model", at("source"));
    job.model.from = at("source");
  }

  void edit_config(const std::string& outer, const std::string& text = "") const {
    const auto changed = [](Json config, const std::string& keys) {
      const Json changes = Json::parse("{" + keys + "}", "test");
      for (const auto& [key, value] : *changes.object()) config.set(key, value);
      return config;
    };
    Json config = Json::read(kReference / "model/config.json");
    config.set("text_config", changed(*config.find("text_config"), text));
    write_file_atomically(at("source/config.json"), changed(config, outer).dump());
  }

  void add_tensors(Tensors tensors) const {
    tensors.merge(tensors_in(at("source")));
    save_tensors(at("source"), tensors);
  }

  void change_the_tower() const {
    Tensors tensors = tensors_in(at("source"));
    tensors.at("vision_tower.ln_pre.weight").bytes.back() ^= 1;
    save_tensors(at("source"), tensors);
  }

  // Not by `start`, which reads every exported tensor as floats.
  Outcome train_into(const std::string& name, const std::string& keys = "") {
    Job own = with(job, keys);
    own.output = at(name);
    Environment with_families = environment();
    with_families.families = families;
    Outcome outcome;
    train(own, with_families, outcome);
    return outcome;
  }

  // The names and shapes are all the source's, and so are the bytes outside the text model's.
  void expect_whole(const fs::path& exported, const Tensors& source) const {
    const Tensors actual = tensors_in(at(exported));
    ASSERT_EQ(actual.size(), source.size());
    for (const auto& [name, tensor] : source) {
      ASSERT_TRUE(actual.contains(name)) << name;
      EXPECT_EQ(actual.at(name).shape, tensor.shape) << name;
      const bool is_text = name.find("language_model") != std::string::npos || name.starts_with("lm_head");
      EXPECT_TRUE(is_text || actual.at(name) == tensor) << name;
    }
    for (const char* name : {"preprocessor_config.json", "processor_config.json", "chat_template.json"})
      EXPECT_EQ(bytes_of(exported / name), contents_of(kReference / "model" / name));
    EXPECT_FALSE(fs::exists(at(exported) / "carried.json"));
  }

  // Gives `type` the layers of the reference's text model.
  void add_family(const std::string& type, const std::vector<std::string>& carried) {
    Reporter silent;
    Architecture layers =
        *build_model(Json::read(kReference / "model/config.json"), "test", ConfigOrigin::file, silent)
             .architecture;
    layers.carried = carried;
    families.push_back({type, [layers](const Config& /*config*/) { return layers; }});
  }

  const Tensors published = tensors_in(kReference / "model");
  std::vector<Family> families;
};

TEST_F(WholeFolder, TrainsAsTransformersDoes) {
  Outcome expected = steps_in(Json::read(kReference / "expected.json"));
  expected.weights = read_weights(kReference / "final");
  expected.weights.merge(read_weights(kReference / "model"));
  expect_close(start("run", "train.steps: 10"), expected);
  expect_whole("run/model", published);
  EXPECT_TRUE(mentions(Json::read(at("run/model/config.json")).dump(),
                       {R"("model_type":"mistral3")", "Mistral3ForConditionalGeneration", "vision_config"}));
  EXPECT_EQ(number_at(Json::read(at("run/model/generation_config.json")), "eos_token_id", 0), 2);
}

TEST_F(WholeFolder, AnAdapterMatchesPeftAndMissesTheTower) {
  job.model.lora = {.from = kReference / "lora/adapter"};
  Outcome expected = steps_in(Json::read(kReference / "lora/expected.json"));
  expected.weights =
      renamed(renamed(read_weights(kReference / "lora/merged"), "^lm_head", "language_model.lm_head"),
              "^model.language_model", "language_model.model");
  expected.weights.merge(read_weights(kReference / "model"));
  expect_close(start("run", "train.steps: 10"), expected);
  expect_whole("run/model", published);
  export_to("merged", "run");
  EXPECT_EQ(tensors_in(at("merged")), tensors_in(at("run/model")));

  export_to("peft", "run", ExportRequest::Format::peft);
  const StoredAdapter theirs = open_adapter(kReference / "lora/final");
  for (const fs::path& adapter : {at("run/adapter"), at("peft")}) {
    const StoredAdapter ours = open_adapter(adapter);
    EXPECT_TRUE(std::ranges::is_permutation(ours.lora.targets, theirs.lora.targets));
    EXPECT_EQ(ours.lora.tokens, theirs.lora.tokens);
    const Json config = Json::read(adapter / kAdapterConfigName);
    EXPECT_TRUE(config.find("task_type")->is_null());
    EXPECT_EQ(*config.find("auto_mapping")->find("base_model_class")->string(),
              "Mistral3ForConditionalGeneration");
    const std::regex targets(*config.find("target_modules")->string());
    for (const auto& [name, tensor] : with_names_in_memory(renamed(published, "^vision", "model.vision"))) {
      const std::string module = name.substr(0, name.rfind('.'));
      EXPECT_EQ(std::regex_match(module, targets), std::ranges::count(theirs.lora.targets, module) > 0)
          << module;
    }
  }
}

TEST_F(WholeFolder, AnAdaptersHeadListsOtherTokensThanItsEmbeddingSoThatPeftDoesNotTieThem) {
  set("model.lora.train_tokens: [0, 4], train.steps: 2");
  start("run", "train.stop_after: 1");
  start("run");
  const Lora lora = open_adapter(at("run/adapter")).lora;
  EXPECT_EQ(lora.tokens.at("model.language_model.embed_tokens"), (std::vector{0, 4}));
  EXPECT_EQ(lora.tokens.at("lm_head"), (std::vector{0, 1, 4}));
  EXPECT_TRUE(refuses("frozen", "model.freeze: lm_head", {"model.freeze", "lm_head", "train_tokens"}));
}

TEST_F(WholeFolder, CarriesTensorsOfAnyDtypeAndRankAligned) {
  add_tensors({{"audio.a_mask", {"BOOL", {3}, std::string("\1\0\1", 3)}},
               {"audio.count", {"I64", {}, "12345678"}},
               {"audio.empty", {"F32", {0, 2}, ""}},
               {"audio.packed", {"F4", {2}, "x"}},
               {"mtp.wide", {"F64", {1, 1, 1, 1, 2}, "0123456789abcdef"}}});
  train_into("run", "export.dtype: bf16");
  expect_whole("run/model", tensors_in(at("source")));
  const std::map<std::string, int64_t> sizes = {{"I64", 8}, {"F64", 8}, {"F32", 4}, {"BF16", 2}};
  const WeightFile file = open_weight_file(at("run/model") / kWeightsName);
  for (const StoredTensor& tensor : file.tensors)
    EXPECT_EQ(tensor.offset % (sizes.contains(tensor.type) ? sizes.at(tensor.type) : 1), 0) << tensor.name;
}

TEST_F(WholeFolder, ShardsHaveTheCarriedTensorsToo) {
  const LoneJob lone{job};
  const InitialWeights weights = lone.prepared.open_weights().value();
  const Model& model = lone.inputs.model();
  fs::create_directory(at("out"));
  write_model(at("out"), {model.config, model.parameters(), DType::bf16, 3000, weights.carried},
              weights.read);
  EXPECT_TRUE(fs::exists(at("out") / kIndexName));
  EXPECT_EQ(tensors_in(at("out")), published);
}

TEST_F(WholeFolder, KeepsTheSpellingOfTheSource) {
  save_tensors(at("source"), with_names_in_memory(published));
  train_into("run");
  export_to("out", "run");
  for (const char* exported : {"run/model", "out"}) expect_whole(exported, with_names_in_memory(published));
}

TEST_F(WholeFolder, ARunAndItsCheckpointsOutliveTheSource) {
  train_into("straight");
  train_into("run", "train.stop_after: 2");
  fs::remove_all(at("source"));
  train_into("run");
  export_to("out", "run");
  for (const char* exported : {"run/model", "out"}) {
    expect_whole(exported, published);
    EXPECT_EQ(tensors_in(at(exported)), tensors_in(at("straight/model")));
  }

  job.model.from = saved("run", 4);
  train_into("next");
  train_into("adapted", "model.lora: {rank: 2}");
  for (const char* exported : {"next/model", "adapted/model", "adapted/base"})
    expect_whole(exported, published);
}

TEST_F(WholeFolder, ACheckpointWithoutItsRunNeedsTheSourceUnchanged) {
  train_into("run");
  fs::rename(saved("run", 4), at("alone"));
  export_to("out", "alone");
  expect_whole("out", published);
  change_the_tower();
  EXPECT_TRUE(refused([&] { export_to("changed", "alone"); }, {"carried.safetensors", "source", "changed"}));
  fs::remove_all(at("source"));
  EXPECT_TRUE(refused([&] { export_to("gone", "alone"); }, {"carried.safetensors", "source"}));
  EXPECT_FALSE(fs::exists(at("changed")) || fs::exists(at("gone")));
}

TEST_F(WholeFolder, AnotherTowerIsAnotherModel) {
  start("run", "train.stop_after: 2");
  change_the_tower();
  EXPECT_TRUE(refuses("run", "", {"model.from", "carried", "allow_changes"}));
  start("run", "checkpoint.allow_changes: [model]");
  expect_whole("run/model", tensors_in(at("source")));
}

TEST_F(WholeFolder, ASourceThatIsOverwrittenDuringTheRunChangesNothing) {
  start("run", "", [&](int64_t /*step*/) { fs::resize_file(at("source") / kWeightsName, 0); });
  expect_whole("run/model", published);
}

TEST_F(WholeFolder, TheCarriedTensorsNeedRoom) {
  files.free_space = 4 << 20;
  train_into("fits");
  add_tensors({{"mtp.large", {"U8", {4 << 20}, std::string(4 << 20, 'x')}}});
  EXPECT_TRUE(refused([&] { train_into("run"); }, {"4.00 MiB free", "trained model"}));
}

TEST_F(WholeFolder, PatternsMatchInEverySpelling) {
  const Weights before = read_weights(at("source"));
  const Start frozen = start(
      "run", "model.freeze: [model.language_model.layers.0, language_model.lm_head, model.embed_tokens]");
  for (const auto& [name, values] : frozen.weights) {
    const bool is_trained =
        name.starts_with("language_model.model.layers.1") || name.ends_with("model.norm.weight");
    EXPECT_EQ(values != before.at(name), is_trained) << name;
  }
  export_to("out", "run");
  EXPECT_EQ(read_weights(at("out")), frozen.weights);

  start("lora", "model.lora.targets: [model.language_model.layers.1.mlp.up_proj]");
  EXPECT_EQ(open_adapter(at("lora/adapter")).lora.targets,
            Words{"model.language_model.layers.1.mlp.up_proj"});
  EXPECT_TRUE(refuses("tower", "model.freeze: [vision_tower]", {"vision_tower", "model.language_model."}));
}

TEST_F(WholeFolder, TheWrapperDecidesTheTie) {
  Tensors tied = published;
  tied.erase("language_model.lm_head.weight");
  save_tensors(at("source"), tied);
  for (const auto& [outer, text] :
       {std::pair(R"("tie_word_embeddings": true)", R"("tie_word_embeddings": false)"),
        {"", R"("tie_word_embeddings": true)"}}) {
    edit_config(outer, text);
    fs::remove_all(at("run"));
    train_into("run");
    expect_whole("run/model", tied);
    const Json config = Json::read(at("run/model/config.json"));
    EXPECT_TRUE(is_true_at(config, "tie_word_embeddings"));
    EXPECT_TRUE(is_true_at(*config.find("text_config"), "tie_word_embeddings"));
  }
  edit_config(R"("tie_word_embeddings": false)", R"("tie_word_embeddings": true)");
  EXPECT_TRUE(refuses("untied", "", {"language_model.lm_head.weight", "tie_word_embeddings"}));
}

TEST_F(WholeFolder, TheProcessorGetsTheTemplateThatWasTrainedWith) {
  write_file_atomically(at("new.jinja"), "{{ messages[1].content }}");
  job.data.chat_template = at("new.jinja");
  job.model.tokenizer = "bytes";
  Outcome reporter;
  const auto processor = ModelInputs(job, environment(), reporter).processor_files(reporter);
  EXPECT_TRUE(mentions(processor.at("chat_template.json"), {"messages[1]"}));
  EXPECT_EQ(processor.at("processor_config.json"), bytes_of("source/processor_config.json"));
}

TEST_F(WholeFolder, RefusesByName) {
  const char* const rows[][3] = {
      {R"("model_type": "llava")", "", "gemma3, gemma4, gemma4_unified, mistral3, qwen3_5 and qwen3_5_moe"},
      {R"("text_config": null)", "", "text_config is missing"},
      {R"("quantization_config": {"quant_method": "gptq"})", "", "quantization_config"},
      {R"("is_causal": false)", "", "is_causal"},
      {"", R"("model_type": "llama")", "text_config.model_type is 'llama'"},
      {"", R"("hidden_act": "relu")", "text_config: hidden_act"},
      {"", R"("num_hidden_layers": 1)", "'language_model.model.layers.1."}};
  for (const auto& [outer, text, part] : rows) {
    edit_config(outer, text);
    EXPECT_TRUE(refuses("run", "", {part}));
  }
}

TEST_F(WholeFolder, RandomWeightsMakeTheTextModelAlone) {
  edit_config(R"("eos_token_id": 5)");
  job.model = {.config_path = at("source/config.json")};
  EXPECT_TRUE(mentions(join_lines(start("run").notices), {"mistral3", "text_config"}));
  const Json config = Json::read(at("run/model/config.json"));
  EXPECT_TRUE(
      mentions(config.dump(), {R"("model_type":"mistral")", "MistralForCausalLM", R"("eos_token_id":5)"}));
  EXPECT_TRUE(tensors_in(at("run/model")).contains("model.norm.weight"));
  EXPECT_FALSE(fs::exists(at("run/model/processor_config.json")));
}

TEST_F(WholeFolder, AFamilySaysWhatElseIsCarried) {
  add_family("qwen3_5_text", {"mtp", "model.layers.1.unused.*"});
  Tensors source = with_names_in_memory(published);
  std::erase_if(source, [](const auto& each) {
    return each.first.starts_with("vision") || each.first.starts_with("multi");
  });
  const RawTensor extra = {"I32", {1}, "abcd"};
  source["mtp.fc.weight"] = source["model.language_model.layers.1.unused.weight"] = extra;
  Json text = *Json::read(at("source/config.json")).find("text_config");
  text.set("model_type", "qwen3_5_text");
  const Json wrapper = Json::Object{{"model_type", "qwen3_5"}, {"text_config", text}};

  // The text-only class reads both spellings.
  for (const auto& [config, tensors] :
       {std::pair(wrapper, source), {text, source}, {text, renamed(source, "language_model.", "")}}) {
    write_file_atomically(at("source/config.json"), config.dump());
    save_tensors(at("source"), tensors);
    fs::remove_all(at("run"));
    train_into("run");
    const Tensors exported = tensors_in(at("run/model"));
    ASSERT_EQ(exported.size(), tensors.size());
    for (const auto& [name, tensor] : tensors) EXPECT_EQ(exported.at(name) == extra, tensor == extra) << name;
  }
  add_tensors({{"model.layers.0.unused.weight", extra}});
  EXPECT_TRUE(refused([&] { train_into("other"); }, {"model.layers.0.unused.weight"}));
}

}  // namespace
}  // namespace strata
