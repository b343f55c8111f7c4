#include "checkpoint/manifest.h"

#include <random>

#include "tests/checkpoint/manifest_bytes.h"
#include "tests/support.h"

namespace strata::checkpoint {
namespace {

Manifest sound_manifest() {
  return {.writer = "strata 1",
          .unix_seconds = 2,
          .run_id = "3",
          .ranks = 4,
          .progress = {5, 6, 7, 8, int64_t{9} << 40, 10},
          .identity = {"11", "12", "13"},
          .settings = {{"output", "\"/not/utf8/\xff\""}},
          .files = {{"a.bin", {{0, 4096, ~uint64_t{0}}, {4096, 10, 1}}}},
          .tensors = {{.name = "w",
                       .kind = "weights",
                       .dtype = DType::bf16,
                       .shape = {4, 6},
                       .exported_transposed = true,
                       .extents = {{{{0, 4}, {0, 2}}, 0, 0, 3}, {{{0, 4}, {2, 4}}, 0, 4074, 4}}}}};
}

TEST(Manifest, ReadsBackWhatWasWritten) {
  const Manifest read = decode(encode(sound_manifest()), "m");
  EXPECT_EQ(encode(read), encode(sound_manifest()));
  EXPECT_EQ(read.progress.data_position, int64_t{9} << 40);
  EXPECT_EQ(read.format, 2);  // which earlier versions read
  EXPECT_EQ(read.progress.updates, 7);
  EXPECT_EQ(read.identity.tokenizer, "12");
  EXPECT_EQ(read.find_setting("output")->value, "\"/not/utf8/\xff\"");
  EXPECT_EQ(read.bytes(), 4106);
  EXPECT_EQ(TensorIndex(read).find("w", kWeights)->extents.at(1).offset, 4074);
}

TEST(Manifest, NoticesAnyChangedBitAndAnyCut) {
  const std::string bytes = encode(sound_manifest());
  for (size_t bit = 0; bit < bytes.size() * 8; ++bit) {
    std::string changed = bytes;
    changed[bit / 8] = static_cast<char>(changed[bit / 8] ^ (1 << bit % 8));
    ASSERT_TRUE(refused([&] { decode(changed, "m"); }, {"m: ", "damaged"})) << bit;
    ASSERT_TRUE(refused([&] { decode(bytes.substr(0, bit / 8), "m"); }, {"m: ", "damaged"})) << bit;
  }
}

TEST(Manifest, CannotPointOutsideItsFolder) {
  for (const std::string& name :
       {std::string("../x"), {"/etc/x"}, {"a/b"}, {".."}, {""}, {"a\0b", 3}, {"manifest.pb"}}) {
    Manifest manifest = sound_manifest();
    manifest.files[0].name = name;
    EXPECT_TRUE(refused([&] { decode(encode(manifest), "m"); }, {"no plain file name"}));
  }
}

TEST(Manifest, RefusesWhatCannotBe) {
  using Change = void (*)(Manifest&);
  const std::vector<std::pair<Change, std::string_view>> cases = {
      {[](Manifest& m) {
         m.tensors[0].shape = {int64_t{1} << 40, int64_t{1} << 40};
       },
       "impossible shape"},
      {[](Manifest& m) { m.tensors[0].shape = {}; }, "impossible shape"},
      {[](Manifest& m) {
         m.tensors[0].shape = {-4, -6};
       },
       "impossible shape"},
      {[](Manifest& m) {
         m.tensors[0].shape = {1 << 30, 6};
       },
       "leave a gap"},
      {[](Manifest& m) {
         m.tensors[0].extents[1].box.columns = {1, 4};
       },
       "overlap"},
      {[](Manifest& m) {
         m.tensors[0].extents[1].box.rows = {1, INT64_MAX};
       },
       "outside its shape"},
      {[](Manifest& m) { m.tensors[0].extents[1].offset += 2; }, "outside its file"},
      {[](Manifest& m) { m.tensors[0].extents[1].offset = -2; }, "outside its file"},
      {[](Manifest& m) { m.tensors[0].extents[1].row_stride = INT64_MAX; }, "outside its file"},
      {[](Manifest& m) { m.tensors[0].extents[1].row_stride = 0; }, "outside its file"},
      {[](Manifest& m) { m.tensors[0].extents[1].file = 1; }, "not listed"},
      {[](Manifest& m) { m.tensors.push_back(m.tensors[0]); }, "listed twice"},
      {[](Manifest& m) { m.files[0].blocks[1].bytes = 1 << 30; }, "a block of"},
      {[](Manifest& m) { m.progress.step = -1; }, "a count of"},
      {[](Manifest& m) {
         for (int copy = 0; copy < 100; ++copy)
           m.tensors.emplace_back(m.tensors[0]).name += std::to_string(copy);
       },
       "larger than its files"}};
  for (const auto& [change, message] : cases) {
    Manifest manifest = sound_manifest();
    change(manifest);
    EXPECT_TRUE(refused([&] { decode(encode(manifest), "m"); }, {message}));
  }
}

std::string with_more(std::string_view records) {
  return with_checksum(encode(sound_manifest()).append(records));
}

TEST(Manifest, IgnoresFieldsThatItDoesNotKnow) {
  EXPECT_EQ(encode(decode(with_more("\x7a\x02hi"), "m")), encode(sound_manifest()));
}

TEST(Manifest, RefusesAFloodOfEmptyRecordsUnparsed) {
  std::string records;
  for (int i = 0; i < 10000; ++i) records.append("\x3a\x00", 2);
  EXPECT_TRUE(refused([&] { decode(with_more(records), "m"); }, {"cannot be parsed"}));
}

TEST(Manifest, AcceptsExactlyTheExtentsThatHoldEachElementOnce) {
  std::mt19937 random(1);
  int tilings = 0;
  for (int trial = 0; trial < 20000; ++trial) {
    Manifest manifest = sound_manifest();
    manifest.tensors[0] = {.shape = {2, 3}};
    std::vector<int> covered(6);
    for (int count = 1 + trial % 4; count > 0; --count) {
      const auto within = [&](int64_t size) {
        const auto first = static_cast<int64_t>(random() % size);
        return Range{first, 1 + static_cast<int64_t>(random() % (size - first))};
      };
      const Box box = {within(2), within(3)};
      manifest.tensors[0].extents.push_back({.box = box, .row_stride = 3});
      for (int i = 0; i < 6; ++i) covered[i] += box.rows.holds(i / 3) && box.columns.holds(i % 3) ? 1 : 0;
    }
    const bool tiles = covered == std::vector<int>(6, 1);
    tilings += tiles ? 1 : 0;
    if (tiles) {
      ASSERT_NO_THROW(check(manifest, "m"));
    } else {
      ASSERT_THROW(check(manifest, "m"), InputError);
    }
  }
  EXPECT_GT(tilings, 100);
}

}  // namespace
}  // namespace strata::checkpoint
