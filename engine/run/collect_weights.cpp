#include "engine/run/collect_weights.h"

#include <algorithm>
#include <cstring>

#include "core/error.h"

namespace strata {
namespace {

// A request is a Range and a parameter's name, or empty for the end. An answer is any number of Ranges, each
// followed by its values.

void append(std::string& message, const void* data, size_t bytes) {
  message.append(static_cast<const char*>(data), bytes);
}

Range take_range(std::string_view& message) {
  Range range;
  std::memcpy(&range, message.data(), sizeof range);
  message.remove_prefix(sizeof range);
  return range;
}

void answer_requests(Engine& engine, RankGroup& ranks) {
  for (std::string text; !(text = ranks.all_gather("").front()).empty();) {
    std::string_view request = text;
    const Range wanted = take_range(request);
    std::string answer;
    engine.read({std::string(request), wanted}, [&](int64_t first, std::span<const float> values) {
      const Range run = {first, std::ssize(values)};
      append(answer, &run, sizeof run);
      append(answer, values.data(), values.size_bytes());
    });
    ranks.gather(answer);
  }
}

void request(Engine& engine, RankGroup& ranks, const Parameter& parameter, int64_t first,
             std::span<float> values) {
  const Range wanted = {first, std::ssize(values)};
  std::string text;
  append(text, &wanted, sizeof wanted);
  ranks.all_gather(text + parameter.name);

  int64_t filled = 0;
  const auto place = [&](Range run, const void* data) {
    STRATA_CHECK(overlap(run, wanted) == run);
    std::memcpy(&values[run.first - first], data, run.count * sizeof(float));
    filled += run.count;
  };
  engine.read({parameter.name, wanted}, [&](int64_t start, std::span<const float> own) {
    place({start, std::ssize(own)}, own.data());
  });
  for (std::string_view answer : ranks.gather("")) {
    while (!answer.empty()) {
      const Range run = take_range(answer);
      place(run, answer.data());
      answer.remove_prefix(run.count * sizeof(float));
    }
  }
  STRATA_CHECK(filled == wanted.count);
}

}  // namespace

void collect_weights(Engine& engine, RankGroup& ranks, const std::function<void(const ReadParameter&)>& use) {
  engine.finish_updates();
  if (ranks.rank() != 0) return answer_requests(engine, ranks);
  use([&](const Parameter& parameter, int64_t first, std::span<float> values) {
    request(engine, ranks, parameter, first, values);
  });
  ranks.all_gather("");
}

}  // namespace strata
