#include "data/prepared.h"
#include "data/sampler.h"
#include "tests/data/chat_fixtures.h"

namespace strata {
namespace {

using namespace std::string_literals;
using Documents = std::vector<std::pair<Ids, Ids>>;

// Made by make_files.py.
std::string file_fixture(const std::string& name) {
  return contents_of("tests/data/files/" + name);
}

Documents documents_of(const Dataset& dataset) {
  Documents documents;
  for (int64_t i = 0; i < dataset.document_count(); ++i)
    documents.emplace_back(document_of(dataset, i).input_ids, document_of(dataset, i).labels);
  return documents;
}

template <typename T>
std::string bytes_of(const std::vector<T>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)};
}

std::string megatron_index(char type, const Ids& lengths, const std::vector<int64_t>& offsets,
                           const std::vector<int64_t>& bounds) {
  return "MMIDIDX\0\0"s + bytes_of<int64_t>({1}) + type +
         bytes_of<int64_t>({std::ssize(lengths), std::ssize(bounds)}) + bytes_of(lengths) +
         bytes_of(offsets) + bytes_of(bounds);
}

std::string llmc_header(int32_t magic, int32_t version, int32_t count) {
  return bytes_of<int32_t>({magic, version, count}) + std::string(1012, '\0');
}

TEST(Formats, GiveTheSameRowsHoweverTheyAreSaved) {
  ChatFolder folder;
  const Documents expected =
      documents_of(folder.open("a.jsonl", R"({"prompt": "a, \"b\"\nc", "completion": "😀;"}
{"prompt": "d", "completion": ""})"));
  const std::string cases[][2] = {
      {"a.json",
       "\xef\xbb\xbf[\r\n {\"prompt\": \"a, \\\"b\\\"\\nc\",\r\n  \"completion\": "
       "\"😀;\"},\r\n\r\n{\"prompt\":\"d\",\"completion\":\"\",\"x\":[\"}\\\\\"]}]\r\n"},
      {"a.json",
       "{\n\"prompt\": \"a, \\\"b\\\"\\nc\",\n\"completion\": \"😀;\"\n}\n{\"prompt\": \"d\", \"completion\": "
       "\"\"}"},
      {"a.csv", "prompt,completion\n\"a, \"\"b\"\"\nc\",😀;\nd,"},
      {"a.CSV",
       "\xef\xbb\xbfsep=;\r\n\r\n;\"Prompt\"; COMPLETION \r\n0;\"a, "
       "\"\"b\"\"\r\nc\";\"😀;\"\r\n;;\r\n1;d;\r\n"},
      {"a.csv", "id, prompt, completion\n1, \"a, \"\"b\"\"\nc\", 😀;\n2, d, \n"},
      {"a.tsv", to_utf16(u"completion\tprompt\r\n😀;\t\"a, \"\"b\"\"\nc\"\r\n\td\r\n")},
      {"a.csv", to_utf16(u"completion\tprompt\n😀;\t\"a, \"\"b\"\"\nc\"\n\td", true)},
  };
  for (const auto& test : cases) EXPECT_EQ(documents_of(folder.open(test[0], test[1])), expected) << test[1];
  EXPECT_EQ(document_of(folder.open("a.csv", "input_ids,labels\n\"[1, 2]\",\"[-100, 2]\""), 0).labels,
            (Ids{-100, 2}));
  EXPECT_EQ(folder.open("a.csv", "text,labels\na,\"1, 2\"").document_count(), 1);
}

TEST(Formats, KeepRowsWholeAcrossBlocks) {
  std::string lines, list = "[", table = "text\n";
  for (int i = 0; i < 6000; ++i) {
    const std::string filler(i == 77 ? 600'000 : i % 90, 'a');
    lines += fmt::format("{{\"text\": \"{}\\\"\\n{}\"}}\n", filler, i);
    list += fmt::format("{}{{\n  \"text\": \"{}\\\"\\n{}\"\n}}", i > 0 ? "," : "", filler, i);
    table += fmt::format("\"{}\"\"\n{}\"\n", filler, i);
  }
  DataFolder folder;
  const Documents expected = documents_of(folder.open("a.jsonl", lines));
  EXPECT_TRUE(documents_of(folder.open("a.json", list + "]")) == expected);
  EXPECT_TRUE(documents_of(folder.open("a.csv", table)) == expected);
  EXPECT_TRUE(folder.refuses("a.json", list + ",\n{\n\"text\" 1}]", {"a.json:12003: not valid JSON"}));
  EXPECT_TRUE(folder.refuses("a.csv", table + "a,b", {"a.csv:12002: the row has 2 cells"}));
  const Documents text = documents_of(folder.open("a.txt", repeat("é 😀\n", 50'000)));
  for (const char* name : {"long.txt.gz", "long.txt.zst"})
    EXPECT_TRUE(documents_of(folder.open(name, file_fixture(name))) == text) << name;
}

TEST(Formats, NameTheLineAndCauseOfDamage) {
  const std::string gzip = file_fixture("chat.jsonl.gz"), zstd = file_fixture("chat.jsonl.zst");
  const std::string cases[][3] = {
      {"a.json", "[{\"text\": \"a\"}\n{\"text\": \"b\"}]", ":2: not valid here"},
      {"a.json", "[{\"text\": \"a\"},\n{\"text\": \"b\"}", ":2: the file ends before the ]"},
      {"a.json", "[{\"text\": \"a\"},\n{\"text\": \"b},\n{\"text\": \"c\"}]", ":2: not valid JSON"},
      {"a.json", "[{\"text\": \"a\"}]\n[{\"text\": \"b\"}]", ":2: not valid here"},
      {"a.json", "[\"a\"]", "must be a JSON object"},
      {"a.json", R"({"data": [{"text": "a"}]})", "this one has 'data'"},
      {"a.csv", "word,kind\nfirst,a\ntext,b", ":1: the first line must name the columns"},
      {"a.csv", "id,text\n1,a\n2", ":3: the row has 1 cell and the header 2"},
      {"a.csv", "text\n\"a\nb\"\n\"c\nd", ":4: a cell of this row starts with a quote that is never closed"},
      {"a.tsv", "text\n\"Yes,\" he said", ":2: a cell of this row starts with a quote and goes on"},
      {"a.csv", "text\na\ntext\nb", ":3: the header is repeated"},
      {"a.csv", "text,Text\na,b", "repeated"},
      {"a.csv", "text\ncaf\xe9", ":2: the byte 0xE9"},
      {"a.txt", to_utf16(u"a\n\xd800 b"), ":2: the byte 0x00 is not valid UTF-16"},
      {"a.txt", to_utf16(u"ab") + "c", "not valid UTF-16"},
      {"a.txt.gz", gzip.substr(0, gzip.size() - 3), "gzip data is damaged"},
      {"a.txt.gz", gzip + "more", "gzip data is damaged"},
      {"a.txt.zst", zstd.substr(0, zstd.size() - 3), "ends early"},
      {"a.h5", file_fixture("flat.h5").substr(0, 900), "cannot be read as HDF5"},
  };
  for (const auto& test : cases) EXPECT_TRUE(DataFolder().refuses(test[0], test[1], {test[0], test[2]}));
}

TEST(Formats, ReadWhatOtherLibrariesWrote) {
  ChatFolder folder;
  const auto read = [&](const std::string& name) {
    return documents_of(folder.open(name, file_fixture(name)));
  };
  const Documents chat = read("chat.jsonl"), tokens = {{{1, 2, 3}, {-100, 2, 3}}, {{4, 5}, {4, 5}}};
  ASSERT_EQ(chat.size(), 7);
  for (const char* name : {"chat.jsonl.gz", "chat.jsonl.zst"}) EXPECT_EQ(read(name), chat) << name;
  for (const char* name : {"rows.h5", "flat.h5"}) EXPECT_EQ(read(name), tokens) << name;
#ifdef STRATA_HAS_ARROW
  for (const char* name : {"chat.parquet", "chat.arrow"}) EXPECT_EQ(read(name), chat) << name;
  EXPECT_EQ(read("tokens.parquet"), tokens);
  EXPECT_EQ(read("bytes.parquet"),
            documents_of(folder.open("a.jsonl", R"({"prompt": "Köln?", "completion": "Yes."})")));
  std::string damaged = file_fixture("chat.parquet");
  EXPECT_TRUE(folder.refuses("b.parquet", damaged.substr(0, 2000), {"b.parquet: cannot be read"}));
  damaged[damaged.find("Question")] ^= 1;
  EXPECT_TRUE(folder.refuses("b.parquet", damaged, {"b.parquet: cannot be read", "checksum"}));
  folder.vocabulary_size = 5;
  EXPECT_TRUE(refused([&] { read("tokens.parquet"); }, {"tokens.parquet: row 2: input_ids[1] is 5"}));
#else
  EXPECT_TRUE(refused([&] { read("chat.parquet"); }, {"Arrow plug-in", "scripts/build"}));
#endif
}

TEST(Prepared, GivesBackItsSourceAndRefusesAnotherTokenizer) {
  ChatFolder folder;
  folder.write("data/a.jsonl", file_fixture("chat.jsonl") + repeat("{\"input_ids\": [1, 2, 3]}\n", 1100));
  folder.write("data/b.txt", repeat("q z ", 40'000));
  folder.write("data/c.jsonl", file_fixture("chat.jsonl"));
  const Dataset source = folder.open("data");
  write_prepared(source.store(), folder.tokenizer.get(), folder.path() / "a.h5", folder.reporter);
  const Dataset copy = folder.open("a.h5");
  EXPECT_TRUE(documents_of(copy) == documents_of(source));
  for (int64_t i = 0; i < source.document_count(); ++i)
    ASSERT_EQ(copy.store().extent(i).kind, source.store().extent(i).kind);
  folder.tokenizer = load_tokenizer(tokenizer_fixture("mistral"));
  EXPECT_TRUE(refused([&] { folder.open("a.h5"); }, {"a.h5", "another tokenizer"}));
}

TEST(Prepared, StillReadsFormat1AndNoticesDamage) {
  DataFolder folder;
  const std::string file = file_fixture("format-1.h5");
  const Dataset dataset = folder.open("a.h5", file);
  const Documents expected = {
      {{'h', 'i', 256}, {'h', 'i', 256}}, {{1, 2, 3}, {-100, 9, 3}}, {{'q', 'a', 256}, {-100, 'a', 256}}};
  EXPECT_EQ(documents_of(dataset), expected);
  for (int i = 0; i < 3; ++i) EXPECT_EQ(dataset.store().extent(i).kind, static_cast<DocumentKind>(i));
  std::string damaged = file;
  damaged[damaged.size() - 8] ^= 1;
  EXPECT_TRUE(folder.refuses("a.h5", damaged, {"cannot be read as HDF5"}));
}

TEST(TokenFiles, AreReadInPlace) {
  DataFolder folder;
  folder.tokenizer = nullptr;
  const Ids first = {1, 2, 3}, second = {4, 999}, all = {1, 2, 3, 4, 999};
  const std::string narrow = bytes_of<uint16_t>({1, 2, 3, 4, 999}), wide = bytes_of(all);
  folder.write("m/a_text_document.bin", narrow);
  ASSERT_EQ(
      fs::file_size(folder.write("m/a_text_document.idx", megatron_index(8, {3, 2}, {0, 6}, {0, 1, 2}))), 82);
  folder.write("m/b.bin", wide);
  folder.write("m/b.idx",
               megatron_index(4, {1, 2, 2}, {0, 4, 12}, {0, 2, 2, 3}));  // sentences, and an empty document
  for (const char* name : {"m/a_text_document", "m/a_text_document.idx", "m/a*"})
    EXPECT_EQ(documents_of(folder.open(name)), (Documents{{first, first}, {second, second}})) << name;
  const Dataset both = folder.open("m");
  Sequence sequence;
  Sampler(both, {.sequence_length = 4, .shuffle = false}).read(1, sequence);
  EXPECT_EQ(sequence.tokens, (Ids{999, 1, 2, 3}));
  EXPECT_EQ(sequence.targets, (Ids{-100, 2, 3, -100}));
  EXPECT_EQ(both.store().counts().targets, 6);

  for (const std::string& contents :
       {narrow, llmc_header(20240520, 1, 5) + narrow, llmc_header(20240801, 7, 5) + wide})
    EXPECT_EQ(documents_of(folder.open("a.bin", contents)), (Documents{{all, all}}));
  EXPECT_NE(folder.open("a.bin", narrow).fingerprint(),
            folder.open("b.bin", bytes_of<uint16_t>({1, 2, 3, 4, 5})).fingerprint());
  EXPECT_TRUE(folder.refuses("a.bin", wide, {"a.bin", "4 bytes", "data.token_bytes"}));
  folder.token_bytes = 4;
  EXPECT_EQ(document_of(folder.open("a.bin"), 0).input_ids, all);
  EXPECT_TRUE(fs::is_empty(folder.cache.path()));
}

TEST(TokenFiles, RefuseWhatDoesNotAddUp) {
  const std::string ids = bytes_of<uint16_t>({1, 2, 3, 4, 5}),
                    good = megatron_index(8, {3, 2}, {0, 6}, {0, 1, 2});
  const std::string cases[][3] = {
      {ids + "x", "", "cut off"},
      {bytes_of<uint16_t>({1, 1000}), "", "token 2 has the id 1000"},
      {"This is really a text file.\n", "", "seems to be text"},
      {llmc_header(20240520, 1, 6) + ids, "", "6 ids of 2 bytes make 1036"},
      {llmc_header(20240520, 2, 5) + ids, "", "version 2"},
      {ids.substr(2), good, "do not suit the 8 bytes"},
      {ids, good.substr(0, 80), "cut off"},
      {ids, "TNTIDX\0\0"s + good, "TNTIDX"},
      {ids, megatron_index(4, {3, 2}, {0, 6}, {0, 1, 2}), "of type 4"},
      {ids, megatron_index(8, {3, 2}, {0, 8}, {0, 1, 2}), "sequence 1 starts at byte 8"},
      {ids, megatron_index(8, {-1, 6}, {0, -2}, {0, 1, 2}), "the length -1"},
      {ids, megatron_index(8, {3, 2}, {0, 6}, {0, 7, 2}), "document 0 ends at sequence 7"},
      {ids, megatron_index(8, {3, 2}, {0, 6}, {0, 1}), "from sequence 0 to 2"},
  };
  for (const auto& test : cases) {
    DataFolder folder;
    if (!test[1].empty()) folder.write("a.idx", test[1]);
    EXPECT_TRUE(folder.refuses("a.bin", test[0], {test[2]}));
  }
}

}  // namespace
}  // namespace strata
