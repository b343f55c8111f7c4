// Quantized folders against bitsandbytes and transformers: see make_quantized_references.py.

#include <cmath>
#include <map>
#include <random>

#include "core/hash.h"
#include "core/json_fields.h"
#include "models/build_model.h"
#include "models/files/model_writer.h"
#include "models/files/weight_reader.h"
#include "models/quantization.h"
#include "tests/support.h"

namespace strata {
namespace {

std::string bits_of(std::span<const float> values) {
  return digest({reinterpret_cast<const char*>(values.data()), values.size_bytes()});
}

std::string bytes_of(float value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

fs::path quantized_folder(const std::string& name) {
  return "tests/references/quantized/" + name + "/model";
}

struct OpenFolder {
  explicit OpenFolder(const fs::path& folder)
      : config(Json::read(folder / "config.json")),
        model(build_model(config, "config.json", ConfigOrigin::file, silent)),
        reader(folder, model.base_parameters(), model.naming, silent) {}

  std::vector<float> read(const Parameter& parameter) const {
    std::vector<float> values(parameter.elements());
    reader.read(parameter, 0, values);
    return values;
  }

  Reporter silent;
  Json config;
  Model model;
  WeightReader reader;
};

class QuantizedFolder : public testing::TestWithParam<std::string> {
 protected:
  OpenFolder source{quantized_folder(GetParam())};
};

TEST_P(QuantizedFolder, ItsExportHasThePeersBitsAndNothingQuantized) {
  const TemporaryFolder out;
  write_model(out.path(),
              {.config = source.model.config,
               .parameters = source.model.base_parameters(),
               .carried = source.reader.carried()},
              std::bind_front(&WeightReader::read, &source.reader));
  EXPECT_EQ(contents_of(out.path() / "config.json").find("quantiz"), std::string::npos);

  const WeightFile written = open_weight_file(out.path() / kWeightsName);
  const Json expected = Json::read(quantized_folder(GetParam()).parent_path() / "expected.json");
  EXPECT_EQ(written.tensors.size(), member_at(expected, "digests").object()->size());
  for (const StoredTensor& tensor : written.tensors) {
    std::vector<float> values(tensor.bytes / size_of(float_dtype_of(tensor.type).value()));
    TensorInFile{&written.file, &tensor}.read_floats(0, values);
    EXPECT_EQ(bits_of(values), text_at(member_at(expected, "digests"), tensor.name)) << tensor.name;
  }
  // A checkpoint knows the carried tensors by this, wherever it finds them.
  EXPECT_EQ(OpenFolder(out.path()).reader.carried().digest(), source.reader.carried().digest());
  const DType floats = GetParam() == "nf4_llama"         ? DType::f32
                       : GetParam() == "nf4_single_gpt2" ? DType::f16
                                                         : DType::bf16;
  EXPECT_EQ(source.reader.stored_dtype(), floats);
}

TEST_P(QuantizedFolder, AnyRangeIsAPartOfTheWhole) {
  std::mt19937 random(1);
  for (const Parameter& parameter : source.model.base_parameters()) {
    const std::vector<float> whole = source.read(parameter);
    for (const size_t longest : {size_t{1}, size_t{3}, size_t{200}, whole.size()}) {
      const size_t first = random() % whole.size();
      std::vector<float> part(1 + random() % std::min(longest, whole.size() - first));
      source.reader.read(parameter, static_cast<int64_t>(first), part);
      EXPECT_EQ(bits_of(part), bits_of(std::span(whole).subspan(first, part.size()))) << parameter.name;
    }
  }
}

TEST_P(QuantizedFolder, TheConfigForetellsItsMatricesWhichDecodeToTheSameBits) {
  const QuantizedModules modules = stored_quantization({source.config, ""}, source.model.naming).value();
  int found = 0;
  for (const Parameter& parameter : source.model.base_parameters()) {
    SCOPED_TRACE(parameter.name);
    const std::vector<float> whole = source.read(parameter);
    const std::string module = without_expert_number(parameter.name.substr(0, parameter.name.rfind('.')));
    const bool is_linear = parameter.shape.size() == 2 && (module.find("_proj") != std::string::npos ||
                                                           module.find(".c_") != std::string::npos);
    for (int index = 0; index < parameter.matrices; ++index) {
      const std::optional<QuantizedMatrix> matrix = source.reader.read_quantized(parameter, index);
      EXPECT_TRUE(!is_linear || modules.includes(module) == matrix.has_value());
      if (!matrix) continue;
      ++found;
      EXPECT_EQ(matrix->layout().format, modules.format);
      ASSERT_EQ(matrix->layout().rows, parameter.shape[0] / parameter.matrices);
      std::vector<float> values(whole.size() / parameter.matrices);
      matrix->decode(0, values);
      EXPECT_EQ(bits_of(values), bits_of(std::span(whole).subspan(index * values.size(), values.size())));
    }
  }
  EXPECT_GE(found, 7);
}

INSTANTIATE_TEST_SUITE_P(Published, QuantizedFolder,
                         testing::Values("nf4_llama", "nf4_single_llama", "nf4_single_gpt2",
                                         "nf4_single_wrapped", "nf4_qwen3_moe", "mxfp4_gpt_oss",
                                         "fp8_deepseek_v3", "fp8_qwen3_moe", "fp8_ministral3"),
                         [](const auto& info) { return info.param; });

// The tensors of a folder, to change and write elsewhere.
struct LooseTensors {
  struct Contents {
    std::string type;
    std::vector<int64_t> shape;
    std::string bytes;
  };

  void load(const fs::path& folder) {
    Reporter silent;
    for (const WeightFile& weights : open_weight_files(folder, silent)) {
      for (const StoredTensor& each : weights.tensors)
        all[each.name] = {each.type, each.shape, weights.file.read_at(each.offset, each.bytes)};
    }
  }

  void write(const TemporaryFolder& folder) const {
    std::vector<StoredTensor> header;
    std::string data;
    for (const auto& [name, each] : all) {
      header.push_back({name, each.type, each.shape, 0, std::ssize(each.bytes)});
      data += each.bytes;
    }
    folder.write(kWeightsName, make_safetensors_header(header) + data);
  }

  std::map<std::string, Contents> all;
};

// The fixtures are smaller than what is read at once. The expected weights follow the formats' definitions.
TEST(QuantizedFolders, LargeMatricesAreReadInPieces) {
  constexpr int64_t kRows = 1100, kColumns = 301, kElements = kRows * kColumns;
  constexpr int64_t kBlocks = divide_up(kElements, 64), kNested = divide_up(kBlocks, 256);
  std::mt19937 random(2);
  const auto bytes = [&](int64_t count, uint32_t first, uint32_t choices) {
    std::string text(count, '\0');
    for (char& each : text) each = static_cast<char>(first + random() % choices);
    return text;
  };
  const auto counting = [](int64_t count) {
    std::string text;
    for (int64_t i = 0; i < count; ++i) text += bytes_of(static_cast<float>(i + 1));
    return text;
  };
  const std::string state =
      R"({"quant_type": "nf4", "blocksize": 64, "dtype": "float32", "shape": [1100, 301],)"
      R"("nested_blocksize": 256, "nested_dtype": "float32", "nested_offset": 0.5})";
  const std::string nibbles = bytes(kElements / 2, 0, 256), scales = bytes(kBlocks, 0, 256),
                    eights = bytes(kElements, 0x38, 8);  // from 1 to 1.875
  const std::string levels(reinterpret_cast<const char*>(kNf4Levels.data()), sizeof kNf4Levels);
  const TemporaryFolder folder;
  LooseTensors{{{"a.weight", {"U8", {kElements / 2, 1}, nibbles}},
                {"a.weight.absmax", {"U8", {kBlocks}, scales}},
                {"a.weight.quant_map", {"F32", {16}, levels}},
                {"a.weight.nested_quant_map", {"F32", {256}, counting(256)}},
                {"a.weight.nested_absmax", {"F32", {kNested}, counting(kNested)}},
                {"a.weight.quant_state.bitsandbytes__nf4", {"U8", {std::ssize(state)}, state}},
                {"b.weight", {"F8_E4M3", {kRows, kColumns}, eights}},
                {"b.weight_scale_inv", {"F32", {9, 3}, counting(27)}}}}
      .write(folder);
  std::vector<float> expected[2];
  for (int64_t i = 0; i < kElements; ++i) {
    const int code = static_cast<uint8_t>(nibbles[i / 2]) >> (i % 2 == 0 ? 4 : 0) & 15;
    const int64_t scale = (static_cast<uint8_t>(scales[i / 64]) + 1) * (i / 64 / 256 + 1);
    expected[0].push_back(kNf4Levels[code] * (static_cast<float>(scale) + 0.5F));
    const int64_t block = i / kColumns / 128 * 3 + i % kColumns / 128;
    expected[1].push_back(static_cast<float>((8 + eights[i] % 8) * (block + 1)) / 8);
  }

  const std::vector<Parameter> parameters = {{"a.weight", {kRows, kColumns}},
                                             {"b.weight", {kRows, kColumns}}};
  Reporter silent;
  const WeightReader reader(folder.path(), parameters, {}, silent);
  for (const int index : {0, 1}) {
    std::vector<float> values(kElements);
    reader.read_quantized(parameters[index], 0).value().decode(0, values);
    EXPECT_EQ(bits_of(values), bits_of(expected[index]));
    values.resize(kElements - 77);
    reader.read(parameters[index], 77, values);
    EXPECT_EQ(bits_of(values), bits_of(std::span(expected[index]).subspan(77)));
  }
}

TEST(QuantizedFolders, DamageIsRefusedWithTheTensorsName) {
  using Edit = std::function<void(LooseTensors&, const std::string& name)>;
  const Edit remove = [](LooseTensors& tensors, const std::string& name) { tensors.all.erase(name); };
  const auto set = [](const LooseTensors::Contents& contents) -> Edit {
    return [=](LooseTensors& tensors, const std::string& name) { tensors.all[name] = contents; };
  };
  const auto start_with = [](const std::string& bytes) -> Edit {
    return [=](LooseTensors& tensors, const std::string& name) {
      tensors.all.at(name).bytes.replace(0, bytes.size(), bytes);
    };
  };
  const auto state_with = [](const char* key, const char* value) -> Edit {
    return [=](LooseTensors& tensors, const std::string& name) {
      Json state = Json::parse(tensors.all.at(name).bytes, "");
      state.set(key, Json::parse(value, ""));
      tensors.all[name] = {"U8", {std::ssize(state.dump())}, state.dump()};
    };
  };
  const std::string q = "model.layers.1.self_attn.q_proj", state = ".weight.quant_state.bitsandbytes__nf4";
  const std::string down = "model.layers.1.mlp.experts.down_proj", mlp = "model.layers.0.mlp.down_proj";
  const std::string carried = "model.layers.2.self_attn.o_proj";
  const Edit add = set({"U8", {1}, "x"});
  const struct {
    std::string folder, module, end;
    Edit edit;
    const char* phrase;
  } rows[] = {
      {"nf4_llama", q, state, remove, "bitsandbytes__nf4"},
      {"nf4_llama", q, ".weight", remove, "missing"},
      {"nf4_llama", q, ".weight.absmax", remove, "absmax"},
      {"nf4_llama", q, ".weight.nested_absmax", remove, "nested_absmax"},
      {"nf4_llama", q, ".weight.absmax", add, "[36]"},
      {"nf4_llama", q, ".weight.quant_map", start_with(bytes_of(-2)), "levels"},
      {"nf4_llama", q, ".weight.nested_absmax", start_with(bytes_of(INFINITY)), "not finite"},
      {"nf4_single_llama", q, ".weight.absmax", start_with(bytes_of(NAN)), "not finite"},
      {"nf4_single_gpt2", "transformer.h.0.mlp.c_fc", ".weight.absmax", start_with(bytes_of(7e4)), "70000"},
      {"nf4_llama", q, state, start_with("["), "quant_state"},
      {"nf4_llama", q, state, state_with("blocksize", "128"), "128"},
      {"nf4_llama", q, state, state_with("nested_blocksize", "64"), "nested_blocksize"},
      {"nf4_llama", q, state, state_with("nested_offset", "1e300"), "nested_offset"},
      {"nf4_llama", q, state, state_with("dtype", R"("int8")"), "int8"},
      {"nf4_llama", q, state, state_with("shape", "[48, 50]"), "1152 bytes"},
      {"nf4_llama", q, state, state_with("shape", "[24, 96]"), "implies [48, 48]"},
      {"nf4_llama", q, state, state_with("shape", "[-48, -48]"), "shape"},
      {"nf4_llama", q, state, state_with("shape", "[4294967296, 4294967296]"), "shape"},
      {"nf4_llama", q, ".weight.quant_state.bitsandbytes__fp4", add, "fp4"},
      {"nf4_llama", q, ".qweight", add, "GPTQ or AWQ"},
      {"nf4_llama", q, ".SCB", add, "int8"},
      {"nf4_llama", q, ".weight_packed", add, "compressed-tensors"},
      {"mxfp4_gpt_oss", down, "_scales", remove, "_scales"},
      {"mxfp4_gpt_oss", down, "_blocks", remove, "_blocks"},
      {"mxfp4_gpt_oss", down, "_scales", add, "[4, 32, 2]"},
      {"mxfp4_gpt_oss", down, "_blocks", add, "[1]"},
      {"mxfp4_gpt_oss", down, "_scales", start_with("\xff"), "not finite"},
      {"fp8_deepseek_v3", mlp, ".weight_scale_inv", remove, "weight_scale_inv"},
      {"fp8_deepseek_v3", carried, ".weight_scale_inv", remove, "weight_scale_inv"},
      {"fp8_deepseek_v3", mlp, ".weight_scale_inv", set({"F32", {3, 3}, std::string(36, 0)}), "[3, 3]"},
      {"fp8_deepseek_v3", mlp, ".weight_scale_inv", start_with(bytes_of(NAN)), "not finite"},
      {"fp8_deepseek_v3", mlp, ".weight", start_with("ab\xff"), "element 2"},
      {"fp8_deepseek_v3", mlp, ".weight", start_with("\x7f"), "NaN"},
      {"fp8_deepseek_v3", mlp, ".weight", set({"F8_E5M2", {1}, "x"}), "F8_E5M2"},
      {"fp8_qwen3_moe", "model.layers.0.mlp.experts.down_proj", "_scale_inv", start_with("\xff"), "finite"}};
  for (const auto& row : rows) {
    SCOPED_TRACE(row.module + row.end + ": " + row.phrase);
    const TemporaryFolder folder;
    LooseTensors tensors;
    tensors.load(quantized_folder(row.folder));
    row.edit(tensors, row.module + row.end);
    tensors.write(folder);
    fs::copy(quantized_folder(row.folder) / "config.json", folder.path());
    for (const bool as_floats : {true, false}) {
      const auto read_all = [&] {
        const OpenFolder damaged(folder.path());
        for (const Parameter& parameter : damaged.model.base_parameters())
          as_floats ? void(damaged.read(parameter)) : void(damaged.reader.read_quantized(parameter, 0));
      };
      EXPECT_TRUE(refused(read_all, {row.module, row.phrase}));
    }
    EXPECT_TRUE(row.end != ".qweight" || first_quantized_tensor(folder.path()) == q + ".qweight");
  }
  EXPECT_FALSE(first_quantized_tensor("tests/references"));
}

TEST(StoredQuantization, RefusesOtherMethodsByTheirKey) {
  const char* const rows[][2] = {
      {R"({"quant_method": "gptq", "bits": 4})", "gptq"},
      {R"({"quant_method": "awq"})", "awq"},
      {R"({"quant_method": "compressed-tensors"})", "compressed-tensors"},
      {R"({"quant_method": "bitsandbytes", "load_in_8bit": true})", "int8"},
      {R"({"load_in_4bit": true})", "fp4"},
      {R"({"load_in_4bit": true, "bnb_4bit_quant_type": "fp4"})", "fp4"},
      {R"({"quant_method": "fp8", "weight_block_size": [1, 32]})", "weight_block_size"},
      {R"({"quant_method": "fp8", "fmt": "e5m2"})", "e5m2"},
      {R"({"quant_method": "fp8", "expert_dtype": "fp4"})", "expert_dtype"},
      {R"({"quant_method": "mxfp4", "modules_to_not_convert": [1]})", "modules_to_not_convert"}};
  for (const auto& [section, phrase] : rows) {
    const Json config = Json::Object{{"quantization_config", Json::parse(section, "")}};
    for (const Json& each : {config, Json(Json::Object{{"text_config", config}})})
      EXPECT_TRUE(refused([&] { stored_quantization({each, ""}, {}); }, {"quantization_config.", phrase}));
  }
  const Json empty = Json::Object{{"quantization_config", Json::Object{}}};
  EXPECT_FALSE(stored_quantization({empty, ""}, {}));
}

TEST(StoredQuantization, SkipsModulesAsTheVersionThatSavedThemDid) {
  const FileNaming wrapped = {.spellings = {{.body = "language_model.model."}}};
  const FileNaming mixtral = {.experts = ExpertFiles::mixtral},
                   gpt_oss = {.experts = ExpertFiles::interleaved};
  const struct {
    const char *version, *skipped, *module;
    bool is_included;
    FileNaming naming;
  } rows[] = {{"5.0.0", "model.layers.1", "1.mlp.up_proj", false},
              {"5.0.0", "model.layers.1", "11.mlp.up_proj", true},
              {"5.0.0", "model.layers.*.mlp.gate", "1.mlp.gate_proj", true},
              {"5.0.0", "model.layers.*.mlp", "1.mlp.gate_proj", false},
              {"5.0.0", "*.mlp", "1.mlp.gate_proj", false},
              {"5.0.0", "p_proj", "1.mlp.up_proj", false},
              {"5.0.0", "mlp", "1.mlp.up_proj", true},
              {"4.57.1", "mlp", "1.mlp.up_proj", false},
              {"5.0.0", "language_model.model.layers.1.mlp", "1.mlp.up_proj", false, wrapped},
              {"5.0.0", "lm_head", "1.mlp.experts.down_proj", false},
              {"4.57.1", "mlp.gate", "1.mlp.experts.gate_up_proj", true},
              {"4.57.1", "lm_head", "1.mlp.experts.down_proj", false, gpt_oss},
              {"4.57.1", "model.layers.1.mlp.experts.7.up_proj", "1.mlp.experts.gate_up_proj", false},
              {"4.57.1", "model.layers.1.mlp.experts.7.up_proj", "1.mlp.experts.down_proj", true},
              {"4.57.1", "model.layers.1.block_sparse_moe", "1.mlp.experts.down_proj", false, mixtral}};
  for (const auto& [version, skipped, module, is_included, naming] : rows) {
    const Json config =
        Json::Object{{"transformers_version", version},
                     {"quantization_config", Json::Object{{"load_in_4bit", true},
                                                          {"bnb_4bit_quant_type", "nf4"},
                                                          {"llm_int8_skip_modules", Json::Array{skipped}}}}};
    const QuantizedModules modules = stored_quantization({config, ""}, naming).value();
    EXPECT_EQ(modules.includes(std::string("model.layers.") + module), is_included)
        << version << " " << skipped << " " << module;
  }
}

}  // namespace
}  // namespace strata
