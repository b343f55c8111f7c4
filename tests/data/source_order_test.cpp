#include "data/source_order.h"

#include <fmt/format.h>

#include <map>
#include <numeric>
#include <random>

#include "data/permutation.h"
#include "tests/data/fixtures.h"

namespace strata {
namespace {

TEST(Permutation, CanBeUndone) {
  for (const int64_t count : {1, 2, 255, 257, 5000}) {
    for (int64_t index = 0; index < count; ++index)
      ASSERT_EQ(permute(permute(index, count, 7), count, 7, Permuting::inverse), index);
  }
}

using TrainedPairs = std::map<std::pair<int32_t, int32_t>, int>;  // how often each token had each target

void count_pairs(const Sequence& sequence, TrainedPairs& pairs) {
  for (size_t i = 0; i < sequence.tokens.size(); ++i) ++pairs[{sequence.tokens[i], sequence.targets[i]}];
}

// Texts, and rows with labels whose tokens are all different.
std::string mixed_rows(std::mt19937& random) {
  std::string rows;
  for (int next = 300; next < 900;) {
    std::vector<int> ids(2 + random() % 40);
    std::iota(ids.begin(), ids.end(), next);
    next += static_cast<int>(ids.size());
    std::vector<int> labels = ids;
    std::fill_n(labels.begin(), random() % (ids.size() - 1), -100);
    rows += fmt::format("{{\"input_ids\": [{}], \"labels\": [{}]}}\n", fmt::join(ids, ","),
                        fmt::join(labels, ","));
    std::string text(1 + random() % 60, ' ');
    for (char& letter : text) letter = static_cast<char>('a' + random() % 26);
    rows += fmt::format("{{\"text\": \"{}\"}}\n", text);
  }
  return rows;
}

std::string short_conversations(std::mt19937& random) {
  std::string rows;
  for (char name = 'A'; name <= 'Z'; ++name)
    rows +=
        fmt::format("{{\"prompt\": \"q\", \"completion\": \"{}\"}}\n", std::string(1 + random() % 5, name));
  return rows;
}

TEST(SourceOrder, AnyChangesLeaveEachTargetTrainedOnceAnEpoch) {
  for (uint32_t seed = 0; seed < 60; ++seed) {
    std::mt19937 random(seed);
    DataFolder folder;
    const Dataset dataset =
        folder.open("a.jsonl", seed % 3 == 0 ? short_conversations(random) : mixed_rows(random));
    const Split split = {.held_out = seed % 4 == 0 ? 0.2 : 0};
    const auto any_options = [&] {
      return SamplerOptions{static_cast<int64_t>(8 + random() % 50), random() % 4 > 0, random() % 4 > 0,
                            random(), split};
    };
    TrainedPairs expected, trained;
    Sequence sequence;
    const Sampler plain(dataset, any_options());
    for (int64_t number = 0; number < 3 * plain.sequences_per_epoch(); ++number) {
      plain.read(number, sequence);
      count_pairs(sequence, expected);
    }

    std::vector<SourceOrder::Phase> phases;
    for (bool has_ended = false; !has_ended;) {
      const Sampler sampler(dataset, any_options());
      const SourceOrder order(sampler, phases, folder.reporter);
      const int64_t most = 1 + static_cast<int64_t>(random()) % sampler.sequences_per_epoch();
      int64_t read = 0;
      for (; read < most && !has_ended; ++read) {
        order.read(read, sequence);
        ASSERT_LE(std::ssize(sequence.tokens), sampler.options().sequence_length);
        count_pairs(sequence, trained);
        has_ended = order.progress(read + 1) >= 3 * static_cast<double>(sampler.sequences_per_epoch());
      }
      phases.push_back({sampler.options(), read});
    }
    ASSERT_GE(phases.size(), 2U);
    ASSERT_EQ(trained, expected) << "seed " << seed;
  }
}

TEST(SourceOrder, LongerSequencesJoinWhatWasCut) {
  DataFolder folder;
  const Dataset dataset = folder.open("a.txt", "abcdefghijk");
  const Sampler sampler(dataset, {.sequence_length = 6, .shuffle = false});
  const SourceOrder::Phase before = {{.sequence_length = 2, .shuffle = false}, 1};
  Sequence sequence;
  SourceOrder(sampler, {&before, 1}, folder.reporter).read(0, sequence);
  EXPECT_EQ(sequence.tokens, (Ids{'c', 'd', 'e', 'f', 'g', 'h'}));
  EXPECT_EQ(sequence.lengths, Ids{6});
}

}  // namespace
}  // namespace strata
