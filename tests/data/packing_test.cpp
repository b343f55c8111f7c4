#include <fmt/format.h>

#include <numeric>
#include <random>
#include <set>

#include "data/bin_packing.h"
#include "data/blend.h"
#include "data/sampler.h"
#include "tests/data/fixtures.h"

namespace strata {
namespace {

// Without a template, each is a conversation of prompt + answer + 1 tokens.
std::string conversation(const std::string& prompt, const std::string& answer) {
  return fmt::format("{{\"prompt\": \"{}\", \"completion\": \"{}\"}}\n", prompt, answer);
}

// Each piece of an epoch, with $ for the end-of-sequence token.
std::multiset<std::string> pieces_of(const Sampler& sampler, int64_t epoch = 0) {
  std::multiset<std::string> pieces;
  Sequence sequence;
  for (int64_t i = 0; i < sampler.sequences_per_epoch(); ++i) {
    sampler.read(epoch * sampler.sequences_per_epoch() + i, sequence);
    auto id = sequence.tokens.begin();
    for (const int32_t length : sequence.lengths) {
      std::string piece;
      for (const auto end = id + length; id != end; ++id) piece += *id == 256 ? '$' : static_cast<char>(*id);
      pieces.insert(piece);
    }
  }
  return pieces;
}

TEST(BinPacking, WastesUnderTwoPercentAndLosesNothing) {
  std::mt19937 random(1);
  const auto between = [&](int least, int most) {
    return [&random, least, most] { return least + static_cast<int>(random() % (most - least + 1)); };
  };
  const auto long_tailed = [&](double median, double spread) {
    return [&random, median, spread] {
      return static_cast<int>(std::lognormal_distribution(std::log(median), spread)(random)) + 1;
    };
  };
  const std::function<int()> draws[] = {between(20, 200),     between(200, 400),     between(100, 700),
                                        between(1, 1024),     long_tailed(100, 0.5), long_tailed(300, 0.4),
                                        long_tailed(300, 0.9)};
  for (const auto& draw : draws) {
    Ids lengths(5000);
    for (int32_t& length : lengths) length = std::min(draw(), 1024);
    const double total = std::accumulate(lengths.begin(), lengths.end(), 0.0);
    const std::vector<Bin> bins = pack_into_bins(lengths, 1024);
    for (const Bin& bin : bins) {
      int32_t sum = 0;
      for (const uint16_t item : bin) {
        ASSERT_GT(lengths[item], 0);
        sum += std::exchange(lengths[item], 0);
      }
      ASSERT_LE(sum, 1024);
    }
    EXPECT_EQ(lengths, Ids(5000, 0));
    EXPECT_LT(1 - total / 1024 / static_cast<double>(bins.size()), 0.02) << &draw - draws;
  }
}

TEST(Conversations, AreTruncatedOrDroppedButNeverSplit) {
  const Dataset dataset = DataFolder().open(
      "a.jsonl", conversation("ab", "c") + conversation("abcd", "efgh") + conversation("abcdef", "g") +
                     "{\"text\": \"0123456\"}\n" + conversation("x", "") + conversation("abcde", "f"));
  for (const bool packing : {true, false}) {
    const Sampler sampler(dataset, {.sequence_length = 6, .packing = packing});
    EXPECT_EQ(pieces_of(sampler, 3),
              (std::multiset<std::string>{"abc$", "abcdef", "012345", "6$", "x$", "abcdef"}));
    EXPECT_EQ(sampler.sequences_per_epoch(), packing ? 5 : 6);
    EXPECT_EQ(sampler.counts().truncated, 2);
    EXPECT_EQ(sampler.counts().dropped_as_long, 1);
    EXPECT_EQ(sampler.counts().targets, 2 + 2 + 7 + 1 + 1);
  }
  Sequence sequence;
  Sampler(dataset, {.sequence_length = 6, .shuffle = false, .packing = false}).read(1, sequence);
  EXPECT_EQ(sequence.targets, (Ids{-100, -100, -100, 'e', 'f', -100}));
}

TEST(Conversations, AreSplitIntoTwoSidesThatNoSeedChanges) {
  std::string lines;
  std::multiset<std::string> all;
  for (int i = 0; i < kMostPackedItems + 464; ++i) {
    lines += conversation("q", std::to_string(i));
    all.insert(fmt::format("q{}$", i));
  }
  const Dataset dataset = DataFolder().open("a.jsonl", lines);
  std::multiset<std::string> trained =
      pieces_of(Sampler(dataset, {.sequence_length = 64, .seed = 1, .split = {0.01, false}}));
  std::multiset<std::string> held_out =
      pieces_of(Sampler(dataset, {.sequence_length = 50, .seed = 2, .split = {0.01, true}}));
  EXPECT_EQ(held_out.size(), 660);
  trained.merge(held_out);
  EXPECT_TRUE(trained == all);
}

TEST(Selection, HoldsOutTheEndOfALoneText) {
  const Dataset dataset = DataFolder().open("a.txt", "012345678");
  EXPECT_EQ(pieces_of(Sampler(dataset, {.sequence_length = 64, .split = {0.3, false}})),
            std::multiset<std::string>{"0123456"});
  EXPECT_EQ(pieces_of(Sampler(dataset, {.sequence_length = 64, .split = {0.3, true}})),
            std::multiset<std::string>{"78$"});
}

TEST(Blend, GivesEachSourceItsShareAndItsSamplesInOrder) {
  const std::vector<double> shares = {0.5, 0.001, 0.299, 0.2};
  const Blend blend = Blend::of_shares(shares);
  std::vector<int64_t> taken(shares.size());
  for (int64_t number = 0; number < 5000; ++number) {
    const Blend::Pick pick = blend.pick(number);
    ASSERT_EQ(pick.number, taken[pick.source]++);
    ASSERT_EQ(blend.counts(number + 1)[pick.source], taken[pick.source]);
    for (size_t i = 0; i < shares.size(); ++i)
      ASSERT_NEAR(taken[i], shares[i] * static_cast<double>(number + 1), 2);
  }
  const Blend by_size({7, 1, 1000});
  EXPECT_EQ(by_size.counts(int64_t{1008} << 42)[1], int64_t{1} << 42);
}

}  // namespace
}  // namespace strata
