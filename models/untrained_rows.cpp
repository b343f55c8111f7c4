#include "models/untrained_rows.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace strata::models {
namespace {

// In SmolLM2-135M, the cosine of <|im_end|> with other unused rows is 0.9999. After instruction tuning it is
// 0.991, and an ordinary row's with its nearest about 0.9 at most.
constexpr float kParallelCosine = 0.995F;
constexpr double kVanishedShare = 0.05;  // of the mean length
constexpr size_t kMostProbes = 256;

// Gives the length that the row had.
double normalize_row(std::span<float> row) {
  const double length = std::sqrt(std::inner_product(row.begin(), row.end(), row.begin(), 0.0));
  for (float& value : row) value = static_cast<float>(value / length);
  return length;
}

// Of unit vectors. Their squared distance is 2 - 2 cos, which most pairs exceed within a few elements.
bool are_parallel(std::span<const float> a, std::span<const float> b) {
  constexpr float kLimit = 2 - 2 * kParallelCosine;
  const float *x = a.data(), *y = b.data();
  float distance = 0;
  for (size_t i = 0, size = a.size(); i < size && distance < kLimit; ++i)
    distance += (x[i] - y[i]) * (x[i] - y[i]);
  return distance < kLimit;
}

void for_each_table_row(const Parameter& table, const ReadParameter& read,
                        const std::function<void(int64_t id, std::span<float> row)>& visit) {
  constexpr int64_t kRowsPerRead = 256;
  const int64_t width = table.row_length();
  std::vector<float> rows;
  for (int64_t first = 0; first < table.shape[0]; first += kRowsPerRead) {
    const int64_t count = std::min(kRowsPerRead, table.shape[0] - first);
    rows.resize(count * width);
    read(table, first * width, rows);
    for (int64_t row = 0; row < count; ++row) visit(first + row, std::span(rows).subspan(row * width, width));
  }
}

// Comparing all pairs of rows would take minutes, so each row is compared with the likeliest few: the added
// tokens in question, the other added ones, and then the last, which are the rarest.
std::vector<int32_t> choose_probes(const std::vector<int32_t>& ids, const std::vector<bool>& is_added) {
  std::vector<int32_t> probes(is_added.size());
  std::iota(probes.rbegin(), probes.rend(), 0);
  const auto others = std::ranges::stable_partition(probes, [&](int32_t id) { return is_added[id]; });
  std::stable_partition(probes.begin(), others.begin(),
                        [&](int32_t id) { return std::ranges::binary_search(ids, id); });
  probes.resize(std::min(probes.size(), kMostProbes));
  return probes;
}

}  // namespace

std::vector<int32_t> find_untrained_rows(const Parameter& table, const ReadParameter& read,
                                         const std::vector<int32_t>& ids, const std::vector<bool>& is_added) {
  const int64_t entries = table.shape[0], width = table.row_length();
  std::vector<float> mean(width);
  double mean_length = 0;
  for_each_table_row(table, read, [&](int64_t /*id*/, std::span<float> row) {
    std::ranges::transform(mean, row, mean.begin(), std::plus());
    mean_length += normalize_row(row) / static_cast<double>(entries);
  });
  normalize_row(mean);

  std::vector<std::pair<int32_t, std::vector<float>>> probes;
  for (const int32_t id : choose_probes(ids, is_added)) {
    std::vector<float>& row = probes.emplace_back(id, width).second;
    read(table, id * width, row);
    normalize_row(row);
  }

  // A random row is known by its length, where that is unlike the others'.
  const double drawn_length = table.initializer.deviation * std::sqrt(width);
  const bool tells_drawn = std::abs(mean_length / drawn_length - 1) > 0.5;
  std::vector<bool> is_untrained(entries);
  for_each_table_row(table, read, [&](int64_t id, std::span<float> row) {
    const double length = normalize_row(row);
    const bool is_drawn = is_added[id] && tells_drawn && std::abs(length / drawn_length - 1) < 0.1;
    if (is_drawn || length < kVanishedShare * mean_length || are_parallel(row, mean)) is_untrained[id] = true;
    for (const auto& [probe, its_row] : probes) {
      if (probe != id && are_parallel(row, its_row)) is_untrained[id] = is_untrained[probe] = true;
    }
  });
  std::vector<int32_t> found = ids;
  std::erase_if(found, [&](int32_t id) { return !is_untrained[id]; });
  return found;
}

}  // namespace strata::models
