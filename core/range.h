#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace strata {

// The indices [first, first + count).
struct Range {
  int64_t first = 0;
  int64_t count = 0;

  constexpr int64_t end() const { return first + count; }
  constexpr bool empty() const { return count == 0; }
  constexpr bool holds(int64_t index) const { return index >= first && index < end(); }

  // The same indices, counted from `origin`.
  constexpr Range from(int64_t origin) const { return {first - origin, count}; }

  bool operator==(const Range&) const = default;
};

constexpr Range overlap(const Range& a, const Range& b) {
  const int64_t first = std::max(a.first, b.first);
  return {first, std::max<int64_t>(std::min(a.end(), b.end()) - first, 0)};
}

// One of `parts` equal parts of [0, total). Where they do not divide it, the last ones are short or empty.
constexpr Range part_of(int64_t total, int64_t parts, int64_t index) {
  const int64_t size = (total + parts - 1) / parts;
  const int64_t first = std::min(total, index * size);
  return {first, std::min(size, total - first)};
}

// Whether the parts, in any order, hold each index of `whole` once, and no other.
inline bool tile(std::vector<Range> parts, Range whole) {
  std::sort(parts.begin(), parts.end(), [](const Range& a, const Range& b) { return a.first < b.first; });
  int64_t end = whole.first;
  for (const Range& part : parts) {
    if (part.first != end) return false;
    end = part.end();
  }
  return end == whole.end();
}

}  // namespace strata
