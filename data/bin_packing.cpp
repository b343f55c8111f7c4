// Best-fit decreasing is nearly perfect where short items abound. Where lengths are alike it is not, and
// filling each bin exactly is. The better result is taken.

#include "data/bin_packing.h"

#include <algorithm>
#include <bit>
#include <list>
#include <map>

#include "core/error.h"

namespace strata::data {
namespace {

using Lengths = std::span<const int32_t>;

std::vector<Bin> pack_best_fit(const Bin& longest_first, Lengths lengths, int32_t capacity) {
  std::vector<Bin> bins;
  std::multimap<int32_t, size_t> by_room;
  for (const uint16_t item : longest_first) {
    auto tightest = by_room.lower_bound(lengths[item]);
    if (tightest == by_room.end()) {
      tightest = by_room.emplace(capacity, bins.size());
      bins.emplace_back();
    }
    auto bin = by_room.extract(tightest);
    bins[bin.mapped()].push_back(item);
    bin.key() -= lengths[item];
    by_room.insert(std::move(bin));
  }
  return bins;
}

// Takes items in their own order, so that those that remain are as mixed as all were.
class ExactFiller {
 public:
  ExactFiller(Bin items, Lengths lengths, int32_t capacity) : lengths_(lengths), capacity_(capacity) {
    longest_ = lengths[items.front()];
    std::ranges::sort(items);
    waiting_.assign(items.begin(), items.end());
  }

  std::vector<Bin> run() {
    std::vector<Bin> bins;
    while (!waiting_.empty()) {
      Bin& bin = bins.emplace_back();
      int32_t room = capacity_;
      do {
        room -= take(waiting_.begin(), bin);
      } while (!waiting_.empty() && room > int64_t{4} * longest_);
      for (int32_t sum = best_sum(room); sum > 0;) sum -= take(last_item_[sum], bin);
    }
    return bins;
  }

 private:
  using Place = std::list<uint16_t>::iterator;

  int32_t take(Place place, Bin& bin) {
    bin.push_back(*place);
    waiting_.erase(place);
    return lengths_[bin.back()];
  }

  // The largest sum, up to `room`, of some of the first waiting items. last_item_ leads back through them.
  int32_t best_sum(int32_t room) {
    constexpr int kMostTried = 512;
    last_item_.resize(std::max<size_t>(last_item_.size(), room + 1));
    reached_.assign(room / 64 + 1, 0);
    reached_[0] = 1;
    int32_t best = 0;
    auto place = waiting_.begin();
    for (int tried = 0; tried < kMostTried && place != waiting_.end() && best < room; ++tried, ++place) {
      const int32_t words = lengths_[*place] / 64, bits = lengths_[*place] % 64;
      for (int32_t word = room / 64; word >= words; --word) {
        const uint64_t carried = bits > 0 && word > words ? reached_[word - words - 1] >> (64 - bits) : 0;
        uint64_t fresh = (reached_[word - words] << bits | carried) & ~reached_[word];
        for (reached_[word] |= fresh; fresh != 0; fresh &= fresh - 1) {
          const int32_t sum = word * 64 + std::countr_zero(fresh);
          if (sum > room) break;
          last_item_[sum] = place;
          best = std::max(best, sum);
        }
      }
    }
    return best;
  }

  Lengths lengths_;
  int32_t capacity_;
  int32_t longest_;
  std::list<uint16_t> waiting_;
  std::vector<uint64_t> reached_;  // a bit for each sum
  std::vector<Place> last_item_;   // by sum
};

}  // namespace

std::vector<Bin> pack_into_bins(Lengths lengths, int32_t capacity) {
  STRATA_CHECK(std::ssize(lengths) <= kMostPackedItems);
  Bin items;
  int64_t total = 0;
  for (size_t i = 0; i < lengths.size(); ++i) {
    if (lengths[i] > 0) items.push_back(static_cast<uint16_t>(i));
    total += lengths[i];
  }
  std::ranges::stable_sort(items, std::greater(), [&](uint16_t item) { return lengths[item]; });
  std::vector<Bin> bins = pack_best_fit(items, lengths, capacity);
  const int64_t least = (total + capacity - 1) / capacity;
  if (std::ssize(bins) > least + least / 500) {
    std::vector<Bin> exact = ExactFiller(items, lengths, capacity).run();
    if (exact.size() < bins.size()) bins = std::move(exact);
  }
  for (Bin& bin : bins) std::ranges::sort(bin);
  std::ranges::sort(bins);
  return bins;
}

}  // namespace strata::data
