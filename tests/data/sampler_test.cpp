#include "data/sampler.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <numeric>
#include <set>

#include "data/permutation.h"
#include "tests/data/fixtures.h"
#include "tests/data/property.h"

namespace strata {
namespace {

Sequence sample(const Sampler& sampler, int64_t number) {
  Sequence sequence{{1}, {2}, {3}};  // what it held before must not matter
  sampler.read(number, sequence);
  return sequence;
}

std::vector<Ids> epoch_of(const Sampler& sampler, int64_t epoch) {
  std::vector<Ids> sequences(sampler.sequences_per_epoch());
  for (size_t i = 0; i < sequences.size(); ++i)
    sequences[i] = sample(sampler, epoch * sequences.size() + i).tokens;
  return sequences;
}

TEST(Sampler, FillsSequencesWithTextAndKeepsDocumentsApart) {
  const Dataset dataset = DataFolder().open("a.jsonl", "{\"text\": \"ab\"}\n{\"text\": \"cdef\"}");
  const Sampler sampler(dataset, {.sequence_length = 5, .shuffle = false});
  ASSERT_EQ(sampler.sequences_per_epoch(), 2);
  EXPECT_EQ(sample(sampler, 0).tokens, (Ids{'a', 'b', 256, 'c', 'd'}));
  EXPECT_EQ(sample(sampler, 0).targets, (Ids{'b', 256, -100, 'd', 'e'}));
  EXPECT_EQ(sample(sampler, 0).lengths, (Ids{3, 2}));
  EXPECT_EQ(sample(sampler, 1).tokens, (Ids{'e', 'f', 256}));
  EXPECT_EQ(sample(sampler, 1).targets, (Ids{'f', 256, -100}));
}

TEST(Sampler, SplitsOnlyTheRowsThatAreTooLong) {
  const Dataset dataset = DataFolder().open("a.jsonl", R"({"input_ids": [1, 2]}
{"input_ids": [3, 4, 5], "labels": [-100, -100, 9]}
{"input_ids": [6, 7, 8, 9, 10]}
{"input_ids": [11, 12]})");
  const Sampler packed(dataset, {.sequence_length = 4, .shuffle = false});
  EXPECT_EQ(epoch_of(packed, 0), (std::vector<Ids>{{1, 2}, {3, 4, 5, 6}, {7, 8, 9, 10}, {11, 12}}));
  EXPECT_EQ(sample(packed, 1).targets, (Ids{-100, 9, -100, 7}));
  const Sampler unpacked(dataset, {.sequence_length = 4, .shuffle = false, .packing = false});
  EXPECT_EQ(epoch_of(unpacked, 3), (std::vector<Ids>{{1, 2}, {3, 4, 5}, {6, 7, 8, 9}, {10}, {11, 12}}));
}

TEST(Sampler, OrdersRowsBySeedAndEpochOrElseAsInTheFile) {
  std::string lines;
  std::vector<Ids> rows;
  for (int i = 0; i < 700; ++i) {
    rows.push_back({i, 0});
    lines += fmt::format("{{\"input_ids\": [{}, 0]}}\n", i);
  }
  const Dataset dataset = DataFolder().open("a.jsonl", lines);
  const auto order = [&](bool shuffle, uint64_t seed, int64_t epoch) {
    return epoch_of(Sampler(dataset, {8, shuffle, false, seed}), epoch);
  };
  EXPECT_EQ(order(false, 5, 0), rows);
  EXPECT_EQ(order(false, 5, int64_t{1} << 40), rows);
  EXPECT_EQ(order(true, 5, 1), order(true, 5, 1));
  const std::set<std::vector<Ids>> orders = {rows, order(true, 0, 0), order(true, 0, 1), order(true, 1, 0),
                                             order(true, 1, 1)};
  EXPECT_EQ(orders.size(), 5);
}

// Documents in which each pre-tokenized token is unique, and each text is one letter repeated.
struct Corpus {
  explicit Corpus(const std::vector<uint16_t>& draws) {
    int32_t next_id = 300;
    for (const uint16_t draw : draws) {
      const int length = draw / 3 % 40 + 2;
      Document document{Ids(length, 'a' + static_cast<int32_t>(documents.size() % 26)), {}};
      if (draw % 3 == 0) {
        lines += fmt::format("{{\"text\": \"{}\"}}\n",
                             std::string(length - 1, static_cast<char>(document.input_ids[0])));
        document.input_ids.back() = 256;
      } else {
        std::iota(document.input_ids.begin(), document.input_ids.end(),
                  std::exchange(next_id, next_id + length));
        lines += fmt::format("{{\"input_ids\": [{}]", fmt::join(document.input_ids, ","));
      }
      document.labels = document.input_ids;
      if (draw % 3 == 2) {
        std::fill_n(document.labels.begin(), length / 2, -100);
        lines += fmt::format(", \"labels\": [{}]", fmt::join(document.labels, ","));
      }
      if (draw % 3 != 0) lines += "}\n";
      documents.push_back(document);
    }
  }

  std::string lines;
  std::vector<Document> documents;
};

// Walks an unshuffled epoch beside the documents.
void check_epoch(const Sampler& sampler, const SamplerOptions& options,
                 const std::vector<Document>& documents) {
  const auto must_stay_whole = [&](const Document& document) {
    return document.input_ids[0] >= 300 && std::ssize(document.input_ids) <= options.sequence_length;
  };
  size_t index = 0;
  int64_t offset = 0;
  for (int64_t number = 0; number < sampler.sequences_per_epoch(); ++number) {
    const Sequence sequence = sample(sampler, number);
    Ids tokens, targets;
    for (const int32_t length : sequence.lengths) {
      const Document& document = documents.at(index);
      RC_ASSERT(length > 0 && (!must_stay_whole(document) || length == std::ssize(document.input_ids)));
      for (const int64_t end = offset + length; offset < end; ++offset) {
        tokens.push_back(document.input_ids.at(offset));
        targets.push_back(offset + 1 < std::ssize(document.labels) ? document.labels[offset + 1] : -100);
      }
      if (offset == std::ssize(document.input_ids)) {
        ++index;
        offset = 0;
      }
    }
    RC_ASSERT(sequence.tokens == tokens);
    RC_ASSERT(sequence.targets == targets);
    const int64_t room = options.sequence_length - std::ssize(tokens);
    RC_ASSERT(room >= 0 && !tokens.empty() && (room == 0 || offset == 0));
    if (!options.packing) {
      RC_ASSERT(sequence.lengths.size() == 1U);
    } else if (room > 0 && index < documents.size()) {
      RC_ASSERT(must_stay_whole(documents[index]) && std::ssize(documents[index].input_ids) > room);
    }
  }
  RC_ASSERT(index == documents.size());
}

TEST(Sampler, GivesEveryTokenAndTargetOnceInEachEpoch) {
  EXPECT_TRUE(always(
      100, [](std::vector<uint16_t> draws, uint8_t length, bool packing, uint64_t seed, uint16_t epoch) {
        draws.push_back(1);
        const Corpus corpus(draws);
        DataFolder folder;
        folder.vocabulary_size = 1 << 20;
        const Dataset dataset = folder.open("a.jsonl", corpus.lines);
        const SamplerOptions options{length % 64 + 1, false, packing, seed};
        const Sampler in_order(dataset, options);
        check_epoch(in_order, options, corpus.documents);

        const Sampler shuffled(dataset, {options.sequence_length, true, packing, seed});
        std::vector<Ids> expected = epoch_of(in_order, 0), found = epoch_of(shuffled, epoch);
        std::sort(expected.begin(), expected.end());
        std::sort(found.begin(), found.end());
        RC_ASSERT(found == expected);
      }));
}

TEST(Permutation, ReachesEveryPlaceOnce) {
  for (const int64_t count : {1, 2, 3, 255, 256, 257, 1024, 5000}) {
    std::set<int64_t> places;
    for (int64_t i = 0; i < count; ++i) places.insert(permute(i, count, 9));
    EXPECT_EQ(std::ssize(places), count);
    EXPECT_EQ(*places.rbegin(), count - 1);
  }
  EXPECT_GT(permute(0, int64_t{1} << 50, 9), int64_t{1} << 32);
}

TEST(Permutation, FavoursNoOrder) {
  std::map<std::vector<int64_t>, int> counts;
  for (uint64_t key = 0; key < 2400; ++key)
    ++counts[{permute(0, 4, key), permute(1, 4, key), permute(2, 4, key)}];
  EXPECT_EQ(counts.size(), 24);
  for (const auto& entry : counts) EXPECT_NEAR(entry.second, 100, 40);  // four standard deviations
}

}  // namespace
}  // namespace strata
