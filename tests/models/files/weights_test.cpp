#include <algorithm>
#include <map>
#include <numeric>

#include "models/files/exported_config.h"
#include "models/files/model_writer.h"
#include "models/files/weight_reader.h"
#include "tests/support.h"

namespace strata {
namespace {

using Floats = std::vector<float>;

std::string length_bytes(uint64_t length) {
  return {reinterpret_cast<const char*>(&length), sizeof length};
}

std::string raw_file(const std::string& header, const std::string& data) {
  return length_bytes(header.size()) + header + data;
}

std::string f32(const Floats& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float)};
}

struct Entry {
  std::string name;
  std::string data = f32({1, 2});
  std::string shape = "[2]";
  std::string type = "F32";
};

// Written apart from the product's writer, and with no padding, so the data is usually unaligned.
std::string safetensors(const std::vector<Entry>& entries) {
  std::string header = R"({"__metadata__":{"format":"pt"})", data;
  for (const Entry& entry : entries) {
    header += fmt::format(R"(,"{}":{{"dtype":"{}","shape":{},"data_offsets":[{},{}]}})", entry.name,
                          entry.type, entry.shape, data.size(), data.size() + entry.data.size());
    data += entry.data;
  }
  return raw_file(header + "}", data);
}

Floats read_all(const WeightReader& reader, const Parameter& parameter) {
  Floats values(parameter.elements());
  reader.read(parameter, 0, values);
  return values;
}

class Weights : public testing::Test {
 protected:
  WeightReader open() { return {folder.path(), parameters, naming, reporter}; }
  WeightReader open(const std::vector<Entry>& entries) {
    folder.write("model.safetensors", safetensors(entries));
    return open();
  }

  testing::AssertionResult refuses(const std::vector<Entry>& entries, Phrases parts) {
    return refused([&] { open(entries); }, parts);
  }

  TemporaryFolder folder;
  std::vector<Parameter> parameters = {{"model.a", {2}}};
  FileNaming naming{.optional_prefix = "model."};
  RecordingReporter reporter;
};

TEST_F(Weights, DecodesEachDtypeAndNamesTheCommonest) {
  parameters = {{"a", {2}}, {"b", {3}}, {"c", {2}}};
  const WeightReader reader = open({{"a", f32({1.5, -2})},
                                    {"b", "\xc0\x3f\x20\xc1\x80\x3f", "[3]", "BF16"},
                                    {"c", "\x80\x3e\x80\xc4", "[2]", "F16"}});
  EXPECT_EQ(read_all(reader, parameters[0]), (Floats{1.5, -2}));
  EXPECT_EQ(read_all(reader, parameters[1]), (Floats{1.5, -10, 1}));
  EXPECT_EQ(read_all(reader, parameters[2]), (Floats{1.625, -4.5}));
  EXPECT_EQ(reader.stored_dtype(), DType::bf16);
}

TEST_F(Weights, TransposesAnyBandOfRows) {
  for (const auto& [rows, columns] :
       {std::pair<int64_t, int64_t>{1, 5}, {5, 1}, {33, 33}, {19, 70}, {70, 19}}) {
    parameters = {{.name = "w", .shape = {rows, columns}, .stored_transposed = true}};
    Floats stored(rows * columns), expected(rows * columns);
    std::iota(expected.begin(), expected.end(), 0.0F);
    for (int64_t i = 0; i < rows * columns; ++i) stored[i % columns * rows + i / columns] = expected[i];
    const WeightReader reader = open({{"w", f32(stored), fmt::format("[{},{}]", columns, rows)}});
    for (const int64_t band : {rows, int64_t{1}, int64_t{17}}) {
      Floats values(rows * columns, -1);
      for (int64_t row = 0; row < rows; row += band) {
        const int64_t count = std::min(band, rows - row) * columns;
        reader.read(parameters[0], row * columns, std::span(values).subspan(row * columns, count));
      }
      EXPECT_EQ(values, expected) << rows << " x " << columns << " by " << band;
    }
  }
}

TEST_F(Weights, AcceptsPrefixesAndWrappers) {
  for (const char* name : {"model.a", "a", "module.model.a", "_orig_mod.model.a", "model._orig_mod.a",
                           "base_model.model.model.a", "module._orig_mod.a"}) {
    EXPECT_EQ(read_all(open({{name}}), parameters[0]), (Floats{1, 2})) << name;
  }
  EXPECT_TRUE(refuses({{"a"}, {"model.a"}}, {"'a'", "'model.a'", "same parameter"}));
}

TEST_F(Weights, SkipsBuffersButNotTheBiasThatResemblesOne) {
  parameters = {{"model.h.0.attn.c_attn.bias", {2}}};
  const WeightReader reader = open({{"h.0.attn.bias", "\1\1\1", "[1,1,1,3]", "BOOL"},
                                    {"h.0.attn.masked_bias", f32({-1e4}), "[]"},
                                    {"model.layers.0.self_attn.rotary_emb.inv_freq", "", "[0]"},
                                    {"h.0.attn.c_attn.bias"}});
  EXPECT_EQ(read_all(reader, parameters[0]), (Floats{1, 2}));
  EXPECT_TRUE(refuses({{"h.0.attn.c_attn.bias"}, {"h.1.attn.c_attn.bias"}}, {"h.1.attn.c_attn"}));
}

TEST_F(Weights, ATiedMatrixMayHaveEitherNameOrBoth) {
  naming = {.tied_copy = "lm_head.weight", .tied_source = "model.a"};
  EXPECT_EQ(read_all(open({{"model.a"}}), parameters[0]), (Floats{1, 2}));
  EXPECT_EQ(read_all(open({{"lm_head.weight"}}), parameters[0]), (Floats{1, 2}));
  EXPECT_EQ(read_all(open({{"lm_head.weight"}, {"model.a"}}), parameters[0]), (Floats{1, 2}));

  parameters = {{"model.a", {300'000}}};
  Floats values(300'000, 1);
  const Entry source{"model.a", f32(values), "[300000]"};
  values.back() = 2;
  EXPECT_TRUE(refuses({source, {"lm_head.weight", f32(values), "[300000]"}},
                      {"lm_head.weight", "differ", "tie_word_embeddings to false"}));
}

TEST_F(Weights, RefusesTensorsThatDoNotMatchTheModel) {
  EXPECT_TRUE(refuses({}, {"lack 1", "model.a"}));
  EXPECT_TRUE(refuses({{"a"}, {"score.weight"}}, {"score.weight", "not part"}));
  EXPECT_TRUE(refuses({{"a", f32({1, 2}), "[1,2]"}}, {"[1, 2]", "implies [2]"}));
  EXPECT_TRUE(refuses({{"a", "xx", "[2]", "I8"}}, {"'I8'", "unquantized"}));
  EXPECT_TRUE(refuses({{"a", "x", "[2]", "F4"}}, {"'F4'"}));
  parameters.push_back({"lm_head.weight", {2}});
  EXPECT_TRUE(refuses({{"a"}}, {"lm_head.weight", "tie_word_embeddings to true"}));
}

TEST_F(Weights, NamesAMissingExpertAsItsFilesWould) {
  parameters = {{"l.mlp.experts.0.gate_up_proj.weight", {2, 2}},
                {"l.mlp.experts.1.gate_up_proj.weight", {2, 2}}};
  const auto half = [](const char* name) { return Entry{name, f32({1, 2}), "[1,2]"}; };
  const Entry fused = {"l.mlp.experts.gate_up_proj", f32({1, 2, 3, 4, 5, 6, 7, 8}), "[2,2,2]"};
  EXPECT_TRUE(
      refuses({half("l.mlp.experts.0.gate_proj.weight")}, {"lack 3", "l.mlp.experts.0.up_proj.weight"}));
  EXPECT_TRUE(
      refuses({half("l.mlp.experts.1.up_proj.weight"), fused}, {"1.up_proj.weight", "the same expert"}));
  EXPECT_TRUE(refuses({{fused.name, f32({1, 2, 3, 4}), "[1,2,2]"}}, {"implies [2, 2, 2]"}));
  naming.experts = ExpertFiles::mixtral;
  EXPECT_TRUE(refuses(
      {half("l.block_sparse_moe.experts.0.w1.weight"), half("l.block_sparse_moe.experts.0.w3.weight")},
      {"l.block_sparse_moe.experts.1.w1.weight"}));
  const WeightReader reader = open({fused});
  EXPECT_EQ(read_all(reader, parameters[1]), (Floats{5, 6, 7, 8}));
  EXPECT_EQ(reader.carried().experts, ExpertFiles::fused);
}

TEST_F(Weights, ReadsAnyRunOfAnInterleavedExpert) {
  constexpr int64_t kHalf = 70, kWidth = 90, kEach = 2 * kHalf * kWidth;
  naming.experts = ExpertFiles::interleaved;
  parameters = {{"l.experts.0.gate_up_proj.weight", {2 * kHalf, kWidth}},
                {"l.experts.1.gate_up_proj.weight", {2 * kHalf, kWidth}}};
  Floats stored(2 * kEach);
  std::iota(stored.begin(), stored.end(), 0.0F);
  const WeightReader reader = open({{"l.experts.gate_up_proj", f32(stored), "[2,90,140]"}});
  for (const int64_t count : {int64_t{3}, int64_t{1801}, kEach}) {  // the first are read one by one
    for (int64_t first = 0; first + count <= kEach; first += 1259) {
      for (const int64_t expert : {1, 0}) {
        Floats values(count), expected;
        reader.read(parameters[expert], first, values);
        for (int64_t i = first; i < first + count; ++i)
          expected.push_back(
              stored[expert * kEach + i % kWidth * 2 * kHalf + i / kWidth % kHalf * 2 + i / kWidth / kHalf]);
        ASSERT_EQ(values, expected) << first << " " << count;
      }
    }
  }
}

TEST_F(Weights, RefusesDamagedFiles) {
  const auto tensor = [](const char* name, const char* shape, const char* offsets) {
    return fmt::format(R"("{}":{{"dtype":"F32","shape":{},"data_offsets":{}}})", name, shape, offsets);
  };
  const auto file = [](const std::string& entries, size_t bytes) {
    return raw_file("{" + entries + "}", std::string(bytes, 'x'));
  };
  const std::string a = tensor("a", "[2]", "[0,8]");
  const std::pair<std::string, const char*> cases[] = {
      {"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 548105171\n", "Git LFS pointer"},
      {"PK\x03\x04 and the rest of an archive", "pickled"},
      {"<!DOCTYPE html><title>Sign in</title>", "not a safetensors file"},
      {length_bytes(~uint64_t{0}) + "{}", "the limit is 32.0 MiB"},
      {raw_file("{\"a\":", "x"), "not valid JSON"},
      {raw_file("[]", ""), "not a JSON object"},
      {file(a + "," + a, 8), "repeated"},
      {file(R"("a":7)", 8), "no dtype"},
      {file(a, 9), "1 bytes follow"},
      {file(a + "," + tensor("b", "[2]", "[4,12]"), 12), "'a' and 'b' overlap"},
      {file(tensor("a", "[2]", "[4,12]"), 12), "4 bytes before"},
      {file(tensor("a", "[2]", "[0,4]"), 4), "takes 8 bytes"},
      {file(tensor("a", "[2]", "[8,0]"), 8), "rising order"},
      {file(tensor("a", "[2]", "[0]"), 8), "two whole numbers"},
      {file(tensor("a", "[2]", "[-8,0]"), 8), "two whole numbers"},
      {file(tensor("a", "[2]", "[0,18446744073709551615]"), 8), "two whole numbers"},
      {file(tensor("a", "[-1,-2]", "[0,8]"), 8), "needs a shape"},
      {file(tensor("a", "[2.0]", "[0,8]"), 8), "needs a shape"},
      {file(tensor("a", "[4611686018427387906]", "[0,8]"), 8), "overflows"},  // times 4, it wraps to 8
  };
  for (const auto& [contents, message] : cases) {
    folder.write("model.safetensors", contents);
    EXPECT_TRUE(refused([&] { open(); }, {"model.safetensors", message}));
  }
}

TEST_F(Weights, RefusesAFileCutAtAnyLength) {
  const std::string whole = safetensors({{"a"}});
  for (size_t length = 0; length < whole.size(); ++length) {
    folder.write("model.safetensors", whole.substr(0, length));
    EXPECT_TRUE(refused([&] { open(); }, {"model.safetensors", "truncated"})) << length;
  }
}

TEST_F(Weights, TheIndexAndItsShardsMustAgree) {
  parameters = {{"a", {2}}, {"b", {2}}};
  folder.write("one", safetensors({{"b", f32({3, 4})}}));
  folder.write("two", safetensors({{"a"}}));
  folder.write("both", safetensors({{"a"}, {"b"}}));
  folder.write("consolidated.safetensors", "never opened");
  const auto open_with = [&](const char* map) {
    folder.write("model.safetensors.index.json", fmt::format(R"({{"weight_map": {}}})", map));
    return open();
  };
  EXPECT_EQ(read_all(open_with(R"({"a": "two", "b": "one"})"), parameters[1]), (Floats{3, 4}));

  const std::pair<const char*, const char*> cases[] = {
      {R"({"a": "two", "b": "three"})", "'three', which is missing"},
      {R"({"a": "two", "b": "two"})", "'b' is missing"},
      {R"({"a": "both", "b": "one"})", "'b' is here, but not according to the index"},
      {R"({"a": "two"})", "lack 1"},
      {R"({"a": "../two"})", "same folder"},
      {R"({"a": "/two"})", "same folder"},
      {R"({"a": "two\u0000"})", "same folder"},
      {R"({"a": 2})", "same folder"},
      {"[]", "needs a weight_map"}};
  for (const auto& row : cases) EXPECT_TRUE(refused([&] { open_with(row.first); }, {row.second}));

  EXPECT_EQ(read_all(open({{"a"}, {"b"}}), parameters[1]), (Floats{1, 2}));  // the single file wins
  EXPECT_TRUE(mentions(reporter.notices.at(0), {"shards are not read"}));
}

TEST_F(Weights, SaysWhatAFolderWithoutWeightsHoldsInstead) {
  folder.write("training_args.bin", "");
  EXPECT_TRUE(refused([&] { open(); }, {"no model.safetensors", "model.config"}));
  folder.write("pytorch_model.bin", "");
  EXPECT_TRUE(refused([&] { open(); }, {"pytorch_model.bin", "save_pretrained"}));
  folder.write("model-00001-of-00002.safetensors", "");
  EXPECT_TRUE(refused([&] { open(); }, {"model-00001-of-00002.safetensors", "index"}));
  folder.write("adapter_config.json", "");
  EXPECT_TRUE(refused([&] { open(); }, {"adapter"}));
}

class Export : public Weights {
 protected:
  // Whole numbers that every dtype holds exactly.
  float value_at(int64_t index) const { return scale * static_cast<float>(index % 251); }

  DType write() {
    model.parameters = parameters;
    return write_model(folder.path(), model, [&](const Parameter&, int64_t first, std::span<float> values) {
      for (float& value : values) value = value_at(first++);
    });
  }

  void expect_round_trip() {
    const WeightReader reader = open();
    for (const Parameter& parameter : parameters) {
      int64_t index = 0, wrong = 0;
      for (const float value : read_all(reader, parameter)) wrong += value != value_at(index++);
      EXPECT_EQ(wrong, 0) << parameter.name;
    }
  }

  std::string written(const char* name) const { return contents_of(folder.path() / name); }
  std::string written_json(const char* name) const { return Json::read(folder.path() / name).dump(); }

  ModelExport model{.config = Json::Object{}};
  float scale = 1;
};

TEST_F(Export, WritesExactlyTheseBytes) {
  parameters = {{.name = "w", .shape = {2, 3}, .stored_transposed = true}, {"b", {2}}};
  write();
  const std::string header = R"({"__metadata__":{"format":"pt"},)"
                             R"("w":{"dtype":"F32","shape":[3,2],"data_offsets":[0,24]},)"
                             R"("b":{"dtype":"F32","shape":[2],"data_offsets":[24,32]}} )";
  EXPECT_EQ(header.size() % 8, 0);
  EXPECT_EQ(written("model.safetensors"), raw_file(header, f32({0, 3, 1, 4, 2, 5, 0, 1})));
}

TEST_F(Export, RoundTripsEachDtypeAcrossChunks) {
  parameters = {{"a", {601, 499}}, {.name = "b", .shape = {37, 53}, .stored_transposed = true}};
  for (const DType dtype : {DType::f32, DType::bf16, DType::f16}) {
    model.dtype = dtype;
    EXPECT_EQ(write(), dtype);
    EXPECT_EQ(open().stored_dtype(), dtype);
    expect_round_trip();
  }
}

TEST_F(Export, TransposesAMatrixLargerThanItsBuffer) {
  parameters = {{.name = "w", .shape = {2053, 2111}, .stored_transposed = true}};
  write();
  expect_round_trip();
}

TEST_F(Export, ShardsBySizeAndReplacesAnEarlierSingleFile) {
  parameters = {{"large", {30}}, {"a", {5}}, {"b", {5}}, {"c", {1}}};
  write();
  model.shard_bytes = 40;
  write();
  EXPECT_FALSE(fs::exists(folder.path() / "model.safetensors"));
  EXPECT_EQ(written_json("model.safetensors.index.json"),
            R"({"metadata":{"total_size":164},"weight_map":{"large":"model-00001-of-00003.safetensors",)"
            R"("a":"model-00002-of-00003.safetensors","b":"model-00002-of-00003.safetensors",)"
            R"("c":"model-00003-of-00003.safetensors"}})");
  expect_round_trip();
}

TEST_F(Export, WidensWeightsThatHalfPrecisionCannotHold) {
  model.dtype = DType::f16;
  scale = 65520;
  EXPECT_EQ(write(), DType::f32);
  EXPECT_TRUE(mentions(written("config.json"), {"float32"}));
  expect_round_trip();
}

TEST_F(Export, KeepsTheConfigAndStatesItsDtypeInBothSpellings) {
  const std::pair<const char*, const char*> cases[] = {
      {R"({"z":1e-05,"torch_dtype":"float16","a":null})",
       R"({"z":1e-05,"torch_dtype":"bfloat16","a":null,"dtype":"bfloat16"})"},
      {R"({"dtype":"float32"})", R"({"dtype":"bfloat16","torch_dtype":"bfloat16"})"},
      {"{}", R"({"torch_dtype":"bfloat16","dtype":"bfloat16"})"}};
  folder.write("generation_config.json", R"({"eos_token_id": [1, 2]})");
  for (const auto& [before, after] : cases) {
    model = {.config = Json::parse(before, "config"), .dtype = DType::bf16};
    write();
    EXPECT_EQ(written_json("config.json"), after);
  }
  EXPECT_EQ(written_json("generation_config.json"), R"({"eos_token_id":[1,2]})");
}

TEST_F(Export, NamesEveryEndTokenInTheGenerationConfig) {
  const struct {
    const char* stored;
    bool tokenizer_replaced;
    const char* expected;
  } cases[] = {
      {R"({"eos_token_id":[1,7],"top_k":3})", false,
       R"({"eos_token_id":[7,8,1],"top_k":3,"bos_token_id":5})"},
      {R"({"bos_token_id":0,"eos_token_id":1})", false, R"({"bos_token_id":0,"eos_token_id":[7,8,1]})"},
      {R"({"bos_token_id":0,"eos_token_id":1,"pad_token_id":1,"suppress_tokens":[4],"top_k":3})", true,
       R"({"top_k":3,"bos_token_id":5,"eos_token_id":[7,8]})"},
      {"{", false, R"({"top_p":0.5,"bos_token_id":5,"eos_token_id":[7,8]})"}};
  const TemporaryFolder source;
  for (const auto& [stored, tokenizer_replaced, expected] : cases) {
    source.write("generation_config.json", stored);
    const Json config = Json::parse(R"({"bos_token_id":5,"eos_token_id":[7,8],"top_p":0.5})", "config");
    EXPECT_EQ(exported_generation_config(config, source.path(), !tokenizer_replaced).dump(), expected);
  }
}

TEST(LibraryFiles, ShardsFromTheSafetensorsLibraryAreRead) {
  Reporter silent;
  const std::vector<WeightFile> files = open_weight_files("tests/references/llama3/model", silent);
  ASSERT_EQ(files.size(), 3);
  std::map<std::string, StoredTensor> tensors;
  for (const WeightFile& file : files) {
    for (const StoredTensor& tensor : file.tensors) tensors[tensor.name] = tensor;
  }
  EXPECT_EQ(tensors.size(), 20);
  EXPECT_EQ(tensors["model.embed_tokens.weight"].type, "BF16");
  EXPECT_EQ(tensors["model.embed_tokens.weight"].shape, (std::vector<int64_t>{67, 32}));
}

}  // namespace
}  // namespace strata
