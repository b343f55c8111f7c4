#include "data/dataset.h"

#include <future>

#include "data/readers/reader.h"
#include "tests/data/fixtures.h"

namespace strata {
namespace {

using namespace std::string_literals;

// Each document of a dataset made with the bytes tokenizer, with $ for the end-of-sequence token.
Texts texts_of(const Dataset& dataset) {
  Texts texts(dataset.document_count());
  for (int64_t i = 0; i < dataset.document_count(); ++i) {
    for (const int32_t id : document_of(dataset, i).input_ids)
      texts[i] += id == 256 ? '$' : static_cast<char>(id);
  }
  return texts;
}

std::string numbered_rows(int count) {
  std::string rows;
  for (int i = 0; i < count; ++i) {
    rows += i % 3 == 0 ? fmt::format("{{\"input_ids\": [{0}, 2, 3], \"labels\": [-100, {0}, 3]}}\n", i % 200)
                       : fmt::format("{{\"text\": \"row {} of the file\"}}\n", i);
  }
  return rows;
}

fs::path cache_file_of(const DataFolder& folder) {
  for (const fs::path& path : fs::directory_iterator(folder.cache.path())) {
    if (path.extension() == ".tokens") return path;
  }
  return {};
}

TEST(Readers, ReadFilesAsPeopleSaveThem) {
  struct Case {
    std::string name, contents;
    Texts documents;
  };
  const Case cases[] = {
      {"a.txt", "one\n\ntwo\n", {"one\n\ntwo\n$"}},
      {"a.txt", "\xef\xbb\xbfone\r\n\r\ntwo\r\n", {"one\n\ntwo\n$"}},
      {"a.txt", "[1] {a}\rb", {"[1] {a}\nb$"}},
      {"a.jsonl", "{\"input_ids\": [97.0, 98]}\r{\"text\": \"c\"}\r", {"ab", "c$"}},
      {"a.txt", R"([{"Id": 1, "text": "a"}, {"Text": "b"}])", {"a$", "b$"}},
      {"a.txt", "\xff\xfe\0\0h\0\0\0"s, {"h$"}},
      {"notes", "PAR1 is a protein", {"PAR1 is a protein$"}},
      {"a.jsonl", "{\"text\": \"a\"}\n{\"text\": \"b\"}", {"a$", "b$"}},
      {"A.JSONL",
       "\xef\xbb\xbf{\"text\": \"a\"}\r\n\r\n \t\n\xef\xbb\xbf{\"text\": \"b\"}\r\n\n",
       {"a$", "b$"}},
      {"a.json", R"({"id": 1, "text": "\ud83d\ude00\r\n", "meta": {"text": 3}})", {"😀\r\n$"}},
      {"a.jsonl.txt", "{\"text\": \"a\"}\n{\"text\": \"\"}", {"a$", "$"}},
      {"a.jsonl", R"({"text": "ignored", "input_ids": [97, 98], "labels": null})", {"ab"}},
      {"a.jsonl", R"({"instruction": "used", "text": "used", "input_ids": null})", {"used$"}},
      {"a.txt", R"({ "kind" : "text", "text" : "a" })", {"a$"}},
      {"a.jsonl", R"({"hash": 340282366920938463463374607431768211455, "text": "é\n"})", {"é\n$"}},
      {"a.jsonl",
       R"({"input_ids": [97, 98], "position_ids": [0, 1], "seq_lengths": [2], "cu_seqlens": [0, 2]})",
       {"ab"}},
      {"a.jsonl",
       R"({"input_ids": [0, 97, 98], "attention_mask": [0, 1, 1], "position_ids": [1, 0, 1]})",
       {"ab"}},
  };
  for (const Case& test : cases) {
    EXPECT_EQ(texts_of(DataFolder().open(test.name, test.contents)), test.documents) << test.contents;
  }
}

TEST(Readers, JoinALineEndThatStraddlesTwoChunks) {
  const std::string line(Reader::kChunkBytes - 1, 'a');
  EXPECT_TRUE(texts_of(DataFolder().open("a.txt", line + "\r\nb")) == Texts{line + "\nb$"});
}

TEST(Readers, KeepLabelsAndCountTargetsWithoutATokenizer) {
  DataFolder folder;
  folder.tokenizer = nullptr;
  const Dataset dataset = folder.open("a.jsonl", R"({"input_ids": [1, 2, 3]}
{"input_ids": [4, 5, 6, 7], "labels": [4, -100, 9, 7]}
{"input_ids": [8, 9], "labels": [8, -100]})");
  EXPECT_EQ(document_of(dataset, 0).labels, (Ids{1, 2, 3}));
  EXPECT_EQ(document_of(dataset, 1).input_ids, (Ids{4, 5, 6, 7}));
  EXPECT_EQ(document_of(dataset, 1).labels, (Ids{4, -100, 9, 7}));
  EXPECT_EQ(dataset.token_count(), 9);
  EXPECT_EQ(dataset.store().counts().targets, 4);
  EXPECT_TRUE(mentions(folder.reporter.notices.at(0), {"no target in 1 of 3 documents"}));
  EXPECT_TRUE(folder.refuses("b.txt", "words", {"b.txt:1", "model.tokenizer"}));
}

TEST(Readers, RemovePaddingButNotAnEndTokenWithTheSameId) {
  const Dataset dataset = DataFolder().open(
      "a.jsonl", R"({"input_ids": [5, 7, 8, 2, 2, 2], "attention_mask": [1, 1, 1, 1, 0, 0], )"
                 R"("labels": [-100, 7, 8, 2, 2, 2]})");
  EXPECT_EQ(document_of(dataset, 0).input_ids, (Ids{5, 7, 8, 2}));
  EXPECT_EQ(document_of(dataset, 0).labels, (Ids{-100, 7, 8, 2}));
  EXPECT_EQ(dataset.store().counts().targets, 3);
}

TEST(Readers, RefuseFilesThatTheyWouldMisread) {
  const std::string cases[][3] = {
      {"a.txt", "h\0e\0l\0l\0o\0"s, "UTF-16"},
      {"a.txt", "one\ncaf\xe9 au lait", "a.txt:2: the byte 0xE9 is not valid UTF-8"},
      {"a.txt", repeat("a line\n", 100'000) + "\xc3", "a.txt:100001: the byte 0xC3"},
      {"a.jsonl", "\x1f\x8b\x08", "gzip"},
      {"a.jsonl.xz", "x", "xz"},
      {"a.bin", "PK\x03\x04", "zip archive"},
      {"a.idx", "MMIDIDX", "without its .bin"},
      {"a.parquet", "version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"},
      {"a.txt", "", "empty"},
      {"a.txt", "\xef\xbb\xbf", "empty"},
      {"a.jsonl", "\n\r\n", "empty"},
      {"a.jsonl", "{\"input_ids\": [1]}\n{\"input_ids\": [1, 2], \"labels\": [1, -100]}",
       "any of its 2 documents"},
  };
  for (const auto& test : cases) {
    EXPECT_TRUE(DataFolder().refuses(test[0], test[1], {test[0], test[2]}));
  }
}

TEST(Readers, RefuseABadRowByItsLine) {
  const std::string cases[][2] = {
      {R"({"text": "cut off)", "not valid JSON"},
      {R"({"text": "a"} {"text": "b"})", "not valid JSON"},
      {R"({"text": "\ud83d"})", "not valid JSON"},
      {"{\"text\": \"caf\xe9\"}", "0xE9 is not valid UTF-8"},
      {R"({"text": "a", "x": )" + repeat("[", 100) + repeat("]", 100) + "}", "nested more than 64"},
      {R"("just a string")", "must be a JSON object"},
      {R"({"text": 5})", "must be a string"},
      {R"({"text": null})", "'text' (null)"},
      {R"({"txet": "a"})", "this one has 'txet'"},
      {R"({"text": "a", "text": "b"})", "repeated"},
      {R"({"messages": [{"role": "user", "content": "hi"}]})", "needs a chat template"},
      {R"({"input_ids": []})", "empty"},
      {R"({"input_ids": "1 2"})", "list of whole numbers"},
      {R"({"input_ids": [1, 2.5]})", "input_ids[1] must be a whole number"},
      {R"({"input_ids": [1, 1000]})", "input_ids[1] is 1000, outside the model's vocabulary of 1000"},
      {R"({"input_ids": [1, 4294967297]})", "input_ids[1] is 4294967297"},
      {R"({"input_ids": [-100, 1]})", "input_ids[0] is -100"},
      {R"({"input_ids": [1, 2], "labels": [1, -1]})", "labels[1] is -1"},
      {R"({"input_ids": [1, 2], "labels": [1000, 2]})", "labels[0] is 1000"},
      {R"({"input_ids": [1, 2], "labels": [2]})", R"("labels" has 1 entries and "input_ids" has 2)"},
      {R"({"input_ids": [1, 2], "label": [1, 2]})", R"(Rename it to "labels")"},
      {R"({"input_ids": [1, 2], "loss_mask": [0, 1]})", "'loss_mask' is not supported"},
      {R"({"input_ids": [1, 2], "labels": [1, 2], "completion_mask": [0, 1]})",
       "'completion_mask' is not supported"},
      {R"({"input_ids": [1, 2], "attention_mask": [1, 2]})", "must be 0 or 1"},
      {R"({"input_ids": [1, 2], "attention_mask": [0, 0]})", "all padding"},
      {R"({"input_ids": [1, 2, 3], "position_ids": [0, 1, 0]})",
       R"("position_ids" shows that the row holds several)"},
      {R"({"input_ids": [1, 2, 3], "seq_lengths": [2, 1]})", R"("seq_lengths" shows)"},
      {R"({"input_ids": [1, 2, 3], "cu_seqlens": [0, 2, 3]})", R"("cu_seqlens" shows)"},
      {R"({"input_ids": [1, 99999999999999999999]})", "input_ids[1] must be a whole number"},
      {R"({"text": "a", "id": 01})", "not valid JSON"},
  };
  for (const auto& test : cases) {
    DataFolder folder;
    const std::string contents = "{\"text\": \"good\"}\r\n\n" + test[0] + "\n{\"text\": \"good\"}\n";
    EXPECT_TRUE(folder.refuses("a.jsonl", contents, {"a.jsonl:3: ", test[1]}));
    EXPECT_EQ(cache_file_of(folder), "");
  }
}

TEST(Readers, NameTheFirstOfManyBadLinesOnAnyNumberOfThreads) {
  const std::string contents = numbered_rows(20'000) + repeat("broken\n", 200'000);
  for (const int threads : {1, 8}) {
    DataFolder folder;
    folder.threads = threads;
    EXPECT_TRUE(folder.refuses("a.jsonl", contents, {"a.jsonl:20001: "}));
  }
}

TEST(Readers, RefuseWhatIsPastTheirLimits) {
  DataFolder folder;
  folder.tokenizer = load_tokenizer(tokenizer_fixture("gpt2"));
  const std::string run(Reader::kMaxChunkBytes + 2 * Reader::kChunkBytes, 'a');
  EXPECT_TRUE(folder.refuses("a.txt", run, {"a.txt:1", "64.0 MiB"}));
  fs::rename(folder.path() / "a.txt", folder.path() / "a.jsonl");
  EXPECT_TRUE(refused([&] { folder.open("a.jsonl"); }, {"a.jsonl:1", "64.0 MiB"}));
}

TEST(Readers, RefuseATokenizerThatDoesNotSuitTheText) {
  DataFolder folder;
  folder.vocabulary_size = 256;
  EXPECT_TRUE(folder.refuses("a.txt", "abc", {"id 256", "vocabulary of 256"}));
  folder.tokenizer = load_tokenizer(folder.write("tokenizer.json", contents_of(tokenizer_fixture("gpt2"))));
  EXPECT_TRUE(refused([&] { folder.open("a.txt"); }, {"eos_token"}));
}

TEST(FileList, TakesFoldersAndGlobsInSortedOrder) {
  DataFolder folder;
  for (const char* name :
       {"d[1]/b.txt", "d[1]/a.txt", "d[1]/c/deep/e.txt", "d[1]/README.md", "d[1]/.hidden.txt", "d[1]/x.py"}) {
    folder.write(name, fs::path(name).stem().string());
  }
  folder.write("d[1]/b.jsonl", R"({"text": "row"})");
  folder.write("d[1]/nothing.txt", "");
  fs::create_directory_symlink("..", folder.path() / "d[1]/c/loop");
  EXPECT_EQ(texts_of(folder.open("d[1]")), (Texts{"a$", "row$", "b$", "e$"}));
  EXPECT_TRUE(mentions(folder.reporter.notices.at(0), {"Skipped", "README.md", ".hidden.txt", "x.py"}));
  EXPECT_TRUE(mentions(folder.reporter.notices.at(1), {"nothing.txt is empty"}));
  EXPECT_EQ(texts_of(folder.open("d[1]/*.txt")), (Texts{"a$", "b$"}));
  EXPECT_EQ(texts_of(folder.open("d[[]1]/**/?.txt")), (Texts{"a$", "b$", "e$"}));
  EXPECT_EQ(texts_of(folder.open("*/*.py")), (Texts{"x$"}));
  EXPECT_TRUE(refused([&] { folder.open("*/*.rst"); }, {"no data files"}));
  EXPECT_TRUE(refused([&] { folder.open("d[1]/c/deep/e.text"); }, {"no data files"}));
  folder.write("train.txt", "a");
  EXPECT_TRUE(refused([&] { folder.open("trian.txt"); }, {"no such file", "'train.txt'"}));
  folder.write("d[1]/part.jsonl.xz", "x");
  EXPECT_TRUE(refused([&] { folder.open("d[1]"); }, {"part.jsonl.xz", "Decompress"}));
}

TEST(TokenCache, HasTheSameBytesForAnyNumberOfThreads) {
  std::string first;
  for (const int threads : {1, 2, 7}) {
    DataFolder folder;
    folder.threads = threads;
    folder.write("data/a.txt", repeat("some words\n", 60'000));
    folder.write("data/b.jsonl", numbered_rows(30'000));
    const Dataset dataset = folder.open("data");
    ASSERT_EQ(dataset.document_count(), 30'001);
    EXPECT_EQ(document_of(dataset, 1 + 29'997).labels, (Ids{-100, 197, 3}));
    const std::string bytes = contents_of(cache_file_of(folder));
    if (first.empty()) first = bytes;
    EXPECT_TRUE(bytes == first);
  }
}

TEST(TokenCache, IsKeyedByContentAndTokenizerAndNotByName) {
  DataFolder folder;
  const std::string fingerprint = folder.open("a.txt", "same").fingerprint();
  const fs::path file = cache_file_of(folder);
  const auto long_ago = fs::last_write_time(file) - std::chrono::hours(1);
  fs::last_write_time(file, long_ago);
  EXPECT_EQ(folder.open("b.txt", "same").fingerprint(), fingerprint);
  EXPECT_EQ(fs::last_write_time(file), long_ago);
  EXPECT_EQ(texts_of(folder.open("a.txt", "some")), Texts{"some$"});
  folder.tokenizer = load_tokenizer(tokenizer_fixture("gpt2"));
  EXPECT_NE(folder.open("b.txt").fingerprint(), fingerprint);
}

TEST(TokenCache, IsRebuiltAfterAnyDamage) {
  DataFolder folder;
  const Texts expected = texts_of(folder.open("a.jsonl", numbered_rows(2)));
  const fs::path file = cache_file_of(folder);
  const std::string good = contents_of(file);
  for (size_t offset = 0; offset < good.size(); offset += 13) {
    std::string flipped = good;
    flipped[offset] ^= 1;
    for (const std::string& damaged : {flipped, good.substr(0, offset)}) {
      folder.cache.write(file.filename(), damaged);
      folder.reporter.notices.clear();
      ASSERT_EQ(texts_of(folder.open("a.jsonl")), expected);
      ASSERT_EQ(contents_of(file), good);
      ASSERT_TRUE(mentions(folder.reporter.notices.at(0), {"damaged"}));
    }
  }
}

TEST(TokenCache, SweepsUpAfterAKilledJob) {
  DataFolder folder;
  folder.open("a.txt", "words");
  const fs::path file = cache_file_of(folder);
  fs::rename(file, file.string() + ".1234.partial");
  folder.open("a.txt");
  for (const fs::path& path : fs::directory_iterator(folder.cache.path()))
    EXPECT_NE(path.extension(), ".partial");
}

TEST(TokenCache, IsStillCheckedAgainstTheVocabulary) {
  DataFolder folder;
  folder.open("a.jsonl", "{\"input_ids\": [1, 2]}\n{\"input_ids\": [1, 2], \"labels\": [1, 500]}");
  folder.vocabulary_size = 500;
  EXPECT_TRUE(refused([&] { folder.open("a.jsonl"); }, {"a.jsonl:2", "labels[1] is 500"}));
  folder.vocabulary_size = 501;
  EXPECT_EQ(folder.open("a.jsonl").store().counts().targets, 2);
}

TEST(TokenCache, ServesSeveralJobsAtOnce) {
  const DataFolder folder;
  const DatasetSource source{folder.write("a.jsonl", numbered_rows(30'000)), folder.tokenizer.get(), 257,
                             folder.cache.path() / "new", 2};
  std::vector<std::future<Dataset>> jobs(4);
  for (auto& job : jobs) {
    job = std::async(std::launch::async, [&] {
      Reporter quiet;
      return Dataset::open(source, quiet);
    });
  }
  for (auto& job : jobs) EXPECT_EQ(document_of(job.get(), 29'997).input_ids, (Ids{197, 2, 3}));
}

TEST(TokenCache, NamesAFolderThatItCannotMake) {
  DataFolder folder;
  const fs::path file = folder.write("a.txt", "words");
  EXPECT_TRUE(refused(
      [&] {
        Dataset::open({file, folder.tokenizer.get(), 257, file / "cache"}, folder.reporter);
      },
      {"a.txt/cache", "STRATA_CACHE"}));
}

}  // namespace
}  // namespace strata
