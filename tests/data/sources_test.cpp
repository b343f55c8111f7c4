// Which files are a source's data, and what becomes of them and of the cache over time.

#include "data/held_file.h"
#include "data/prepared.h"
#include "tests/data/chat_fixtures.h"

namespace strata {
namespace {

// Each file is a document of one letter: 'a' for the first name, and so on.
struct LetterFolder : DataFolder {
  explicit LetterFolder(std::initializer_list<const char*> names) {
    char letter = 'a';
    for (const char* name : names) write(name, {&letter, 1}), ++letter;
  }

  std::string letters(const std::string& source, DataUse use = DataUse::training,
                      const std::string& other = "") {
    context.use = use;
    context.other_side.assign(other.empty() ? 0 : 1, path() / other);
    const Dataset dataset = open(source);
    std::string result;
    for (int64_t i = 0; i < dataset.document_count(); ++i)
      result += static_cast<char>(document_of(dataset, i).input_ids[0]);
    return result;
  }
};

TEST(Sources, LeaveOutTheFilesOfTheOtherSide) {
  LetterFolder folder({"d/1.txt", "d/2.txt"});
  fs::create_symlink("d/2.txt", folder.path() / "link.txt");
  for (const char* held_out : {"d/2.txt", "d/../d/2*", "link.txt"}) {
    EXPECT_EQ(folder.letters("d", DataUse::training, held_out), "a");
    EXPECT_EQ(folder.letters(held_out, DataUse::held_out, "d"), "b");
  }
  EXPECT_EQ(folder.letters("d/1.txt", DataUse::training, "d"), "a");
  EXPECT_EQ(folder.letters("d", DataUse::held_out, "d/1.txt"), "b");
}

TEST(Sources, KeepSplitsApart) {
  LetterFolder files(
      {"test/latest.txt", "test/test-00.txt", "test/train-00.txt", "test/train/test-drive.txt"});
  EXPECT_EQ(files.letters("test"), "adc");
  EXPECT_EQ(files.letters("test/*-00.txt"), "c");
  EXPECT_EQ(files.letters("test", DataUse::held_out, "test"), "b");
  EXPECT_EQ(files.letters("test/*st*.txt"), "ab");
  LetterFolder dictionary({"d/train/0.txt", "d/test/0.txt", "d/validation/0.txt", "d/challenge/0.txt"});
  dictionary.write("d/dataset_dict.json", "{}");
  EXPECT_EQ(dictionary.letters("d", DataUse::training, "d"), "a");
  EXPECT_EQ(dictionary.letters("d", DataUse::held_out, "d"), "c");
}

TEST(Sources, TellSplitsFromTitles) {
  using Paths = std::vector<fs::path>;
  const std::pair<Paths, Paths> kept_and_removed[] = {
      {{"d/data.jsonl"}, {"d/test.jsonl", "d/validation.jsonl"}},
      {{"d/trainset.csv"}, {"d/testset.csv"}},
      {{"d/trainData.txt"}, {"d/testData.txt"}},
      {{"d/wiki.train.txt"}, {"d/wiki.test.txt"}},
      {{"d/alpaca_train.json"}, {"d/gsm8k_test.json"}},
      {{"d/train_sft-00000-of-00003-ab.parquet"}, {"d/test_sft-00000-of-00001-cd.parquet"}},
      {{"d/other/a.jsonl", "d/sft_train/train.jsonl"}, {"d/sft_train/test.jsonl"}},
      {{"d/train.jsonl"}, {"d/test/a.jsonl"}},
      {{"d/the-great-train-robbery.txt", "d/the-turing-test.txt"}, {}},
      {{"d/dev/train.jsonl", "d/law/train.jsonl"}, {}},
      {{"d/dev-docs/a.md", "d/train.jsonl"}, {}},
      {{"d/test.jsonl", "d/validation.jsonl"}, {}}};
  for (const auto& [kept, removed] : kept_and_removed) {
    Paths files = kept;
    files.insert(files.end(), removed.begin(), removed.end());
    std::ranges::sort(files);
    EXPECT_EQ(remove_other_splits(files, DataUse::training), removed);
    EXPECT_EQ(files, kept);
  }
}

TEST(Sources, SkipTheWorkingFilesOfOtherPrograms) {
  LetterFolder folder({"saved/data-0.txt", "saved/cache-12.txt", "d/0.txt", "d/_temporary/0/1.txt",
                       "d/__MACOSX/0.txt", "d/_posts/0.txt"});
  folder.write("saved/state.json", R"({"_data_files": [{"filename": "data-0.txt"}]})");
  folder.write("d/dataset_info.json", "{}");
  folder.write("d/cache-34.arrow", "x");
  for (const char* source : {"saved", "saved/*"}) EXPECT_EQ(folder.letters(source), "a");
  for (const char* source : {"d", "d/**/*.txt"}) EXPECT_EQ(folder.letters(source), "cf");
  EXPECT_EQ(folder.letters("d/_temporary"), "d");
  fs::remove(folder.path() / "saved/data-0.txt");
  EXPECT_TRUE(refused([&] { folder.open("saved"); }, {"data-0.txt"}));
  for (const char* name : {"t/0.parquet", "t/_staging/0.parquet", "t/_1.parquet"}) folder.write(name, "x");
  EXPECT_EQ(list_data_files(folder.path() / "t", {}, folder.reporter),
            std::vector{folder.path() / "t/0.parquet"});
}

TEST(Sources, NeverReadARunFolder) {
  LetterFolder folder({"d/0.txt", "d/runs/old/model/merges.txt", "d/new/log.txt"});
  folder.write("d/runs/old/run.json", R"({"format": 1, "finished": true, "job": {}})");
  folder.context.own_folders = {folder.path() / "d/new"};
  for (const char* source : {"d", "d/*", "d/**/*.txt"}) EXPECT_EQ(folder.letters(source), "a");
}

// The values are those of version 0.1, whose checkpoints have them.
TEST(Fingerprints, ChangeOnlyWhereTheTokensHave) {
  DataFolder folder;
  folder.rows.ignored = {"output"};
  EXPECT_EQ(folder.open("a.jsonl", R"({"text": "ab", "summary": ""})").fingerprint().substr(0, 16),
            "f92bd2c685596768");
  const std::string plain = folder.open("a.jsonl", R"({"text": "ab", "prompt": "ab"})").fingerprint();
  folder.rows.ignored = {"prompt"};
  EXPECT_EQ(folder.open("a.jsonl").fingerprint(), plain);
  folder.rows.ignored = {"summary"};
  EXPECT_EQ(folder.open("a.jsonl", R"({"text": "ab", "summary": "c"})").fingerprint().substr(0, 16),
            "f524df8faf063a45");
  EXPECT_NE(folder.open("a.jsonl", R"({"prompt": "a", "input": "b", "completion": "c"})")
                .fingerprint()
                .substr(0, 16),
            "d59fc44628d8597c");
}

TEST(TokenFiles, OutlastWhatIsDoneToThem) {
  DataFolder folder;
  const Dataset dataset = folder.open("a.bin", std::string_view("\1\0\2\0\3\0", 6));
  File::create(folder.path() / "a.bin").write(std::string_view("\4\0\5\0\6\0", 6));
  EXPECT_EQ(document_of(dataset, 0).input_ids, (Ids{1, 2, 3}));
  fs::remove(folder.path() / "a.bin");
  EXPECT_EQ(document_of(dataset, 0).input_ids, (Ids{1, 2, 3}));
}

TEST(TokenFiles, ThatAreNotCopiedAreNeverReadOnceChanged) {
  const TemporaryFolder folder;
  const fs::path path = folder.write("a.bin", "old");
  HeldFile open(path), closed(path);
  closed.close();
  fs::rename(path, folder.path() / "moved");
  folder.write("a.bin", "new");
  std::string bytes = "...";
  open.read_at(0, bytes.data(), 3);
  EXPECT_EQ(bytes, "old");
  EXPECT_THROW(closed.read_at(0, bytes.data(), 3), DataLostError);
  File::create(folder.path() / "moved").write("longer");
  EXPECT_THROW(open.read_at(0, bytes.data(), 3), DataLostError);
}

TEST(CacheFolder, LosesWhatKilledJobsLeftOfAnyData) {
  DataFolder folder;
  const std::string other(32, 'f');
  folder.cache.write(other + ".v3.tokens.1234.partial", "x");
  folder.cache.write("mine.partial", "x");
  const File live = File::open(folder.cache.write(other + ".v5.tokens.5678.partial", "x"));
  mark_in_use(live);
  const Dataset dataset = folder.open("a.txt", "words");
  EXPECT_EQ(names_in(folder.cache.path()).size(), 3);
  EXPECT_TRUE(fs::exists(live.path()) && fs::exists(folder.cache.path() / "mine.partial"));
  folder.write("out/a.h5.123.partial", "x");
  folder.write("out/a.h5.mine.partial", "x");
  write_prepared(dataset.store(), nullptr, folder.path() / "out/a.h5", folder.reporter);
  EXPECT_EQ(names_in(folder.path() / "out"), (Words{"a.h5", "a.h5.mine.partial"}));
}

TEST(CacheFolder, KeepsOneDayOfADatedTemplate) {
  ChatFolder folder(template_fixture("headers"));
  for (const int day : {3, 4, 5}) {
    folder.chat->date = std::chrono::year(2031) / 2 / day;
    EXPECT_TRUE(
        mentions(folder.marked_row(R"({"prompt": "Q", "completion": "A"})"), {fmt::format("0{} Feb", day)}));
    EXPECT_EQ(names_in(folder.cache.path()).size(), 1);
  }
}

TEST(CacheFolder, StaysWithinItsLimitAndKeepsWhatIsInUse) {
  DataFolder folder;
  folder.cache_limit_bytes = 100'000;  // two of these files
  const Dataset in_use = folder.open("a.txt", repeat("a", 10'000));
  const std::string first = names_in(folder.cache.path()).at(0);
  for (const char* letter : {"b", "c", "d"}) folder.open("b.txt", repeat(letter, 10'000));
  EXPECT_EQ(names_in(folder.cache.path()).size(), 2);
  EXPECT_TRUE(fs::exists(folder.cache.path() / first));
}

}  // namespace
}  // namespace strata
