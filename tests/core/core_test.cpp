#include <cmath>

#include "core/dtype.h"
#include "core/file.h"
#include "core/json.h"
#include "core/text.h"
#include "tests/support.h"

namespace strata {
namespace {

uint16_t encode(float value, DType dtype) {
  uint16_t half = 0;
  encode_floats(&value, dtype, 1, &half);
  return half;
}

TEST(DType, EveryHalfSurvivesARoundTrip) {
  for (const DType dtype : {DType::bf16, DType::f16}) {
    for (uint32_t bits = 0; bits <= 0xffff; ++bits) {
      const auto half = static_cast<uint16_t>(bits);
      float value = 0;
      decode_floats(&half, dtype, 1, &value);
      ASSERT_EQ(encode(value, dtype), std::isnan(value) ? 0x7fff : half);
    }
  }
}

TEST(DType, RoundsToNearestEven) {
  EXPECT_EQ(encode(1.0F, DType::f16), 0x3c00);
  EXPECT_EQ(encode(1.0F + 0x1p-11F, DType::f16), 0x3c00);
  EXPECT_EQ(encode(1.0F + 0x3p-11F, DType::f16), 0x3c02);
  EXPECT_EQ(encode(0x1p-24F, DType::f16), 0x0001);
  EXPECT_EQ(encode(-1e6F, DType::f16), 0xfc00);
  EXPECT_EQ(encode(1.0F + 0x1p-8F, DType::bf16), 0x3f80);
  EXPECT_EQ(encode(1.0F + 0x3p-8F, DType::bf16), 0x3f82);
}

TEST(Json, KeepsOrderAndEveryBit) {
  const std::string text = R"({"z":[1,0.30000000000000004,null,{}],"a":{"b":true},"s":"é"})";
  EXPECT_EQ(Json::parse("\xef\xbb\xbf" + text + "\r\n", "f").dump(), text);
}

TEST(Json, RefusesBadInput) {
  EXPECT_TRUE(refused([] { Json::parse("{\n\"a\": }", "f.json"); }, {"f.json", "line 2"}));
  EXPECT_TRUE(refused([] { Json::parse(R"({"a": 1, "a": 2})", "f"); }, {"'a' is repeated"}));
  EXPECT_TRUE(refused([] { Json::parse(std::string(1'000'000, '['), "f"); }, {"64 levels"}));
}

TEST(File, NamesWhatCannotBeRead) {
  const TemporaryFolder folder;
  write_file_atomically(folder.path() / "a", "12345");
  EXPECT_EQ(read_file(folder.path() / "a", 5), "12345");
  EXPECT_TRUE(refused([&] { read_file(folder.path() / "a", 4); }, {"5 B", "4 B"}));
  EXPECT_TRUE(refused([&] { read_file(folder.path() / "b", 4); }, {"/b", "No such file"}));
  EXPECT_TRUE(refused([&] { read_file(folder.path(), 4); }, {"a folder"}));
}

TEST(Text, FormatsForPeople) {
  EXPECT_EQ(format_bytes(3111649280), "2.90 GiB");
  EXPECT_EQ(format_count(124439808), "124.4M");
  EXPECT_EQ(format_duration(245), "4m05s");
  EXPECT_EQ(quote("a\x1b[2J\n"), "'a\\x1b[2J\\x0a'");
  EXPECT_EQ(nearest_word("setps", {"seed", "steps"}), "steps");
  EXPECT_EQ(nearest_word("banana", {"seed", "steps"}), "");
}

}  // namespace
}  // namespace strata
