#include <fmt/format.h>

#include <fstream>

#include "core/file.h"
#include "data/file_notes.h"
#include "data/source_order.h"
#include "tests/data/fixtures.h"

namespace strata {
namespace {

namespace fs = std::filesystem;

// Enough for an index in the cache, and for two windows. Each row starts with its number.
constexpr int kRows = 70'000;

int length_of_row(int row) {
  return 2 + row * 7 % 5;
}

struct LargeData : DataFolder {
  LargeData() {
    vocabulary_size = kRows;
    std::string text;
    for (int row = 0; row < kRows; ++row)
      text += fmt::format("{{\"input_ids\": [{}]}}\n", fmt::join(Ids(length_of_row(row), row), ","));
    dataset = open("rows.jsonl", text);
  }

  std::vector<fs::path> indexes() const {
    std::vector<fs::path> paths;
    for (const fs::path& path : fs::directory_iterator(cache.path())) {
      if (path.extension() == ".index") paths.push_back(path);
    }
    return paths;
  }

  Dataset dataset;
};

void flip_a_bit(const fs::path& path, int64_t offset) {
  std::fstream file(path, std::ios::in | std::ios::out | std::ios::binary);
  const int byte = file.seekg(offset).get();
  file.seekp(offset).put(static_cast<char>(byte ^ 1));
}

// Rows follow each other into a sequence for as long as they fit.
void expect_rows_in_order(const Sampler& sampler) {
  std::vector<Ids> expected(1);
  for (int row = 0; row < kRows; ++row) {
    if (std::ssize(expected.back()) + length_of_row(row) > sampler.options().sequence_length)
      expected.emplace_back();
    expected.back().insert(expected.back().end(), length_of_row(row), row);
  }
  ASSERT_EQ(sampler.sequences_per_epoch(), std::ssize(expected));
  Sequence sequence;
  for (int64_t number = std::ssize(expected) - 1; number >= 0; number -= 97) {
    sampler.read(number, sequence);
    ASSERT_EQ(sequence.tokens, expected[number]);
  }
}

TEST(Index, IsBuiltOnceAndAgainWheneverItIsDamaged) {
  LargeData data;
  const SamplerOptions options = {.sequence_length = 9, .shuffle = false};
  const Sampler first(data.dataset, options);
  expect_rows_in_order(first);
  ASSERT_EQ(data.indexes().size(), 1U);
  const fs::path index = data.indexes().front();
  const std::string good = contents_of(index);
  const auto written = fs::last_write_time(index);
  data.threads = 1;
  const Dataset again = data.open("rows.jsonl");
  const Sampler shuffled(again, {.sequence_length = 9, .seed = 3});
  EXPECT_EQ(fs::last_write_time(index), written);

  flip_a_bit(index, 100);  // under a job that is running
  expect_rows_in_order(first);
  EXPECT_EQ(contents_of(index), good);
  for (const size_t size : {size_t{0}, size_t{4096}, good.size() - 1}) {
    fs::resize_file(index, size);
    expect_rows_in_order(Sampler(again, options, &data.reporter));
    EXPECT_EQ(contents_of(index), good);
  }
  EXPECT_TRUE(mentions(data.reporter.notices.at(0), {index.string(), "damaged"}));
  expect_rows_in_order(Sampler(data.dataset, {.sequence_length = 10, .shuffle = false}));
}

TEST(Index, KeepsWhatAnEpochHadLeftForLaterStarts) {
  LargeData data;
  const Sampler longer(data.dataset, {.sequence_length = 12, .shuffle = false, .packing = false});
  const auto first_row_after = [&](int64_t read) {
    const SourceOrder::Phase before = {{.sequence_length = 8, .shuffle = false, .packing = false}, read};
    Sequence sequence;
    SourceOrder(longer, {&before, 1}, data.reporter).read(0, sequence);
    return sequence.tokens.at(0);
  };
  EXPECT_EQ(first_row_after(5), 5);
  const size_t indexes = data.indexes().size();
  EXPECT_EQ(first_row_after(5), 5);
  EXPECT_EQ(data.indexes().size(), indexes);
  EXPECT_EQ(first_row_after(6), 6);
}

TEST(TokenCache, IsNeverReadOnceDamaged) {
  DataFolder folder;
  const Dataset dataset = folder.open("a.txt", repeat("word ", 2000));
  const fs::path cache = fs::directory_iterator(folder.cache.path())->path();
  flip_a_bit(cache, 5000);
  EXPECT_THROW(document_of(dataset, 0), DataLostError);
  EXPECT_EQ(document_of(folder.open("a.txt"), 0).input_ids.size(), 10'001U);
}

TEST(FileNotes, HoldUntilTheFileChangesEvenIfItsTimeIsSetBack) {
  DataFolder folder;
  const fs::path path = folder.write("large", "");
  fs::resize_file(path, kLargeBytes);
  int examined = 0;
  const auto finding = [&] {
    const Examination examination = {{path}, "a test", [&] { return std::to_string(++examined); }};
    return examine({examination}, folder.cache.path(), folder.reporter).front();
  };
  EXPECT_EQ(finding(), "1");
  EXPECT_EQ(finding(), "1");
  const auto modified = fs::last_write_time(path);
  flip_a_bit(path, 0);
  fs::last_write_time(path, modified);
  EXPECT_EQ(finding(), "2");
}

}  // namespace
}  // namespace strata
