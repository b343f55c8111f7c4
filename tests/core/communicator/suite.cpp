// What core/communicator.h promises, for any back end and any number of ranks. Every rank runs every test.

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>
#include <map>
#include <numeric>

#include "core/communicator.h"
#include "core/compressed_sum.h"
#include "core/error.h"
#include "core/random.h"
#include "tests/core/communicator/ranks.h"

namespace strata {
namespace {

using Values = std::vector<double>;

constexpr double kUnwritten = 99;

// Small integers, whose sums are exact in every dtype and every order.
Values values_of(int rank, int64_t count, int round = 0) {
  Values values(count);
  for (int64_t i = 0; i < count; ++i)
    values[i] = static_cast<int>(random_bits(rank + 100 * round, i) % 41) - 20;
  return values;
}

Values reduced(int ranks, int64_t count, Reduction reduction) {
  Values result = values_of(0, count);
  for (int rank = 1; rank < ranks; ++rank) {
    const Values term = values_of(rank, count);
    for (int64_t i = 0; i < count; ++i) {
      result[i] = reduction == Reduction::sum ? result[i] + term[i] : std::max(result[i], term[i]);
    }
  }
  return result;
}

Values slice(const Values& values, int64_t first, int64_t count) {
  return {values.begin() + first, values.begin() + first + count};
}

class Collectives : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    device_ = open_device_under_test();
    if (!device_) GTEST_SKIP() << "There is no NVIDIA driver.";
    stream_ = device_->create_stream(StreamKind::communication);
    other_stream_ = device_->create_stream(StreamKind::communication);
    // Not open_communicator, so that one rank uses the back end too. `split` gives the identity.
    communicator_ = device_->connect(ranks_under_test().split(0, 0));
    rank_ = communicator_->rank();
    size_ = communicator_->size();
  }

  void TearDown() override {
    if (!device_) return;
    stream_->synchronize();
    other_stream_->synchronize();
  }

  // Queues the copy and does not wait, so whatever comes next has to keep the stream's order. The tensor is
  // aligned only to its element.
  Tensor upload(const Values& values, DType dtype, Stream* stream = nullptr) {
    const int64_t bytes = std::ssize(values) * size_of(dtype);
    const Tensor host = Tensor::vector(allocate(Tier::host, bytes), dtype, std::ssize(values));
    for (int64_t i = 0; i < host.columns; ++i) {
      if (dtype == DType::f32) host.as<float>()[i] = static_cast<float>(values[i]);
      if (dtype == DType::bf16) host.as<uint16_t>()[i] = float_to_bf16(static_cast<float>(values[i]));
      if (dtype == DType::i32) host.as<int32_t>()[i] = static_cast<int32_t>(values[i]);
      if (dtype == DType::f64) host.as<double>()[i] = values[i];
    }
    std::byte* data = allocate(Tier::device, bytes + size_of(dtype)) + size_of(dtype);
    (stream != nullptr ? *stream : *stream_).copy(host.data, data, bytes);
    return Tensor::vector(data, dtype, host.columns);
  }

  Tensor unwritten(int64_t count, DType dtype) { return upload(Values(count, kUnwritten), dtype); }

  Values download(ConstTensor x, Stream* stream = nullptr) {
    if (stream == nullptr) stream = stream_.get();
    const Tensor host = Tensor::vector(allocate(Tier::host, x.extent_bytes()), x.dtype, x.columns);
    stream->copy(x.data, host.data, x.extent_bytes());
    stream->synchronize();
    Values values(x.columns);
    for (int64_t i = 0; i < x.columns; ++i) {
      if (x.dtype == DType::f32) values[i] = host.as<float>()[i];
      if (x.dtype == DType::bf16) values[i] = bf16_to_float(host.as<uint16_t>()[i]);
      if (x.dtype == DType::i32) values[i] = host.as<int32_t>()[i];
      if (x.dtype == DType::f64) values[i] = host.as<double>()[i];
    }
    return values;
  }

  // Runs `check` for even and uneven shares, in two dtypes, in place and not.
  using ShareCheck = std::function<void(std::span<const int64_t> shares, int64_t first, int64_t own,
                                        int64_t total, DType dtype, bool in_place)>;
  void for_each_sharing(const ShareCheck& check) const {
    const std::vector<std::vector<int64_t>> patterns{
        {1}, {1001}, {7, 0, 300, 2}, {0, 0, 5, 0}, {3, 140001, 9, 1}};
    for (const std::vector<int64_t>& pattern : patterns) {
      std::vector<int64_t> shares(size_);
      for (int rank = 0; rank < size_; ++rank) shares[rank] = pattern[rank % pattern.size()];
      const int64_t first = std::accumulate(shares.begin(), shares.begin() + rank_, int64_t{0});
      const int64_t total = std::accumulate(shares.begin(), shares.end(), int64_t{0});
      for (const DType dtype : {DType::f32, DType::bf16}) {
        for (const bool in_place : {false, true}) {
          SCOPED_TRACE(fmt::format("{} {} values, in place: {}", total, name_of(dtype), in_place));
          check(pattern.size() == 1 ? std::span<const int64_t>() : shares, first, shares[rank_], total, dtype,
                in_place);
        }
      }
    }
  }

  std::unique_ptr<Communicator> split(int colour, int key) const {
    return open_communicator(*device_, ranks_under_test().split(colour, key));
  }

  int next() const { return (rank_ + 1) % size_; }
  int previous() const { return (rank_ + size_ - 1) % size_; }

  std::unique_ptr<Device> device_;
  std::vector<std::unique_ptr<Arena>> arenas_;
  std::unique_ptr<Communicator> communicator_;
  std::unique_ptr<Stream> stream_, other_stream_;
  int rank_ = 0;
  int size_ = 0;

 private:
  std::byte* allocate(Tier tier, int64_t bytes) {
    return arenas_.emplace_back(device_->allocate(tier, std::max<int64_t>(bytes, 1)))->bytes().data();
  }
};

TEST_P(Collectives, AllReduceSumsAndTakesMaxima) {
  for (const DType dtype : {DType::f32, DType::bf16, DType::f64, DType::i32}) {
    for (const Reduction reduction : {Reduction::sum, Reduction::max}) {
      for (const int64_t count : {0, 1, 5, 4099}) {
        const Tensor x = upload(values_of(rank_, count + 1), dtype);
        communicator_->all_reduce(x.slice_columns(0, count), reduction, *stream_);
        Values expected = reduced(size_, count, reduction);
        expected.push_back(values_of(rank_, count + 1).back());
        EXPECT_EQ(download(x), expected) << count << " values of " << name_of(dtype);
      }
    }
  }
}

TEST_P(Collectives, AllReduceOfManyPieces) {
  constexpr int64_t kCount = 2200001;
  const Tensor x = upload(values_of(rank_, kCount), DType::f64);
  communicator_->all_reduce(x, Reduction::sum, *stream_);
  EXPECT_EQ(download(x), reduced(size_, kCount, Reduction::sum));
}

TEST_P(Collectives, InexactSumsAreTheSameOnEveryRank) {
  constexpr int64_t kCount = 1000;
  for (const DType dtype : {DType::f32, DType::bf16}) {
    const auto round = [&](float x) { return dtype == DType::bf16 ? bf16_to_float(float_to_bf16(x)) : x; };
    const auto term = [&](int rank, int64_t i) {
      return round(static_cast<float>(random_uniform(rank, i) / 3));
    };
    Values own(kCount);
    Values in_order(kCount);
    for (int64_t i = 0; i < kCount; ++i) {
      float total = 0;
      for (int rank = 0; rank < size_; ++rank) total += term(rank, i);
      own[i] = term(rank_, i);
      in_order[i] = round(total);
    }
    const Tensor x = upload(own, dtype);
    communicator_->all_reduce(x, Reduction::sum, *stream_);
    const Values sums = download(x);
    const std::string bits(reinterpret_cast<const char*>(sums.data()), kCount * sizeof(double));
    EXPECT_TRUE(ranks_under_test().all_gather(bits) == std::vector<std::string>(size_, bits));
    if (device_->info().kind == "cpu") {
      EXPECT_EQ(sums, in_order);
    }
  }
}

TEST_P(Collectives, AllGatherJoinsShards) {
  for_each_sharing([&](auto shares, int64_t first, int64_t own, int64_t total, DType dtype, bool in_place) {
    const Values whole = values_of(0, total);
    Values initial(total, kUnwritten);
    if (in_place) std::copy_n(whole.begin() + first, own, initial.begin() + first);
    const Tensor full = upload(initial, dtype);
    const Tensor shard = in_place ? full.slice_columns(first, own) : upload(slice(whole, first, own), dtype);
    communicator_->all_gather(shard, full, *stream_, shares);
    EXPECT_EQ(download(full), whole);
  });
}

TEST_P(Collectives, ReduceScatterSumsShards) {
  for_each_sharing([&](auto shares, int64_t first, int64_t own, int64_t total, DType dtype, bool in_place) {
    Values expected = values_of(rank_, total);
    const Values sums = slice(reduced(size_, total, Reduction::sum), first, own);
    const Tensor full = upload(expected, dtype);
    const Tensor shard = in_place ? full.slice_columns(first, own) : unwritten(own, dtype);
    communicator_->reduce_scatter(full, shard, *stream_, shares);
    if (in_place) std::copy(sums.begin(), sums.end(), expected.begin() + first);
    EXPECT_EQ(download(shard), sums);
    EXPECT_EQ(download(full), expected);
  });
}

// With two ranks, both messages go to one peer, and with one, to the rank itself.
TEST_P(Collectives, ExchangesInBothDirectionsAtOnce) {
  const Tensor activations = unwritten(40000 + previous(), DType::bf16);
  const Tensor gradients = unwritten(3, DType::f32);
  const Send sends[] = {{upload(values_of(rank_, 40000 + rank_), DType::bf16), next()},
                        {{}, next()},
                        {upload(values_of(rank_, 3, 1), DType::f32), previous()}};
  const Receive receives[] = {{activations, previous()}, {gradients, next()}};
  communicator_->exchange(sends, receives, *stream_);
  EXPECT_EQ(download(activations), values_of(previous(), activations.columns));
  EXPECT_EQ(download(gradients), values_of(next(), 3, 1));
}

TEST_P(Collectives, ExchangesInvolveOnlyTheirPeers) {
  const Tensor x = upload(values_of(rank_, 10), DType::i32);
  if (rank_ > 0) communicator_->exchange({}, std::vector<Receive>{{x, previous()}}, *stream_);
  if (next() > 0) communicator_->exchange(std::vector<Send>{{x, next()}}, {}, *stream_);
  EXPECT_EQ(download(x), values_of(0, 10));
}

TEST_P(Collectives, HundredsMayBeQueued) {
  constexpr int64_t kCount = 300;
  const Tensor x = upload(values_of(rank_, kCount), DType::f32);
  for (int64_t i = 0; i < kCount; ++i)
    communicator_->all_reduce(x.slice_columns(i, 1), Reduction::sum, *stream_);
  EXPECT_EQ(download(x), reduced(size_, kCount, Reduction::sum));
}

TEST_P(Collectives, SplitsByColourAndOrdersByKey) {
  const auto half = split(rank_ % 2, -rank_);
  Values members;
  for (int rank = size_ - 1; rank >= 0; --rank) {
    if (rank % 2 == rank_ % 2) members.push_back(rank);
  }
  const Tensor gathered = unwritten(half->size(), DType::i32);
  half->all_gather(upload({static_cast<double>(rank_)}, DType::i32), gathered, *stream_);
  EXPECT_EQ(download(gathered), members);
  EXPECT_EQ(members.at(half->rank()), rank_);

  const auto rest = ranks_under_test().split(rank_ == 0 ? -1 : 7, 0);
  EXPECT_EQ(rest ? rest->rank() : -1, rank_ - 1);
}

TEST_P(Collectives, TwoCommunicatorsRunOnTwoStreams) {
  const auto second = split(0, 0);
  const Tensor x = upload(values_of(rank_, 5000), DType::f32);
  const Tensor y = upload(values_of(rank_, 5000), DType::f32, other_stream_.get());
  for (int64_t first = 0; first < 5000; first += 500) {
    communicator_->all_reduce(x.slice_columns(first, 500), Reduction::sum, *stream_);
    second->all_reduce(y.slice_columns(first, 500), Reduction::max, *other_stream_);
  }
  ranks_under_test().barrier();
  EXPECT_EQ(download(y, other_stream_.get()), reduced(size_, 5000, Reduction::max));
  EXPECT_EQ(download(x), reduced(size_, 5000, Reduction::sum));
}

TEST_P(Collectives, OneRankAloneCopies) {
  const auto alone = split(rank_, 0);
  const Tensor x = upload(values_of(rank_, 9), DType::f32);
  const Tensor y = unwritten(9, DType::f32);
  const Tensor z = unwritten(9, DType::f32);
  alone->all_reduce(x, Reduction::sum, *stream_);
  alone->reduce_scatter(x, y, *stream_);
  alone->exchange(std::vector<Send>{{y, 0}}, std::vector<Receive>{{z, 0}}, *stream_);
  EXPECT_EQ(download(z), values_of(rank_, 9));
}

// Compressed sums need aligned memory.
class CompressedSums : public Collectives {
 protected:
  void SetUp() override {
    Collectives::SetUp();
    if (size_ < 2) GTEST_SKIP() << "One rank sends nothing.";
  }

  Tensor aligned(Values values) {
    values.insert(values.begin(), 3, 0);
    return upload(values, DType::f32).slice_columns(3, std::ssize(values) - 3);
  }

  CompressedSum::Call call_with(int64_t staging_bytes, int number = 0) {
    const Tensor staging = aligned(Values(staging_bytes / 4, NAN));
    return {{staging.data, static_cast<size_t>(staging_bytes)},
            static_cast<uint32_t>(random_bits(rank_, number)),
            *stream_};
  }

  // Each rank alone; pairs that interleave; and the first rank apart from the others.
  std::vector<std::vector<int>> arrangements() const {
    std::vector<std::vector<int>> all = {{0, 1, 2, 3}, {7, 5, 7, 5}, {0, 1, 1, 1}};
    for (std::vector<int>& nodes : all) nodes.resize(size_);
    all.resize(size_ == 2 ? 1 : 3);
    return all;
  }

  // Whole numbers of up to 2^17, whose sums are exact in fp32. Blocks differ in size.
  static Values gradient_of(int rank, int64_t count) {
    Values values(count);
    for (int64_t i = 0; i < count; ++i)
      values[i] = static_cast<int>(random_bits(rank, i) % 2001 - 1000) * (1 << i / 16 % 8);
    return values;
  }

  // The most that rounding moves an element: a whole step of int8, or half of one of bf16.
  static double rounding_of(Transport format, const Values& values, int64_t index, double slack = 0) {
    if (format == Transport::bf16) return (std::abs(values[index]) + slack) * 0x1p-8;
    double largest = 0;
    for (const double value : slice(values, index / 16 * 16, 16))
      largest = std::max(largest, std::abs(value));
    return 2 * (largest + slack) / 127;
  }

  // The sum of the gradients of each node's ranks.
  static std::map<int, Values> sums_of_nodes(const std::vector<int>& nodes, int64_t count) {
    std::map<int, Values> sums;
    for (size_t rank = 0; rank < nodes.size(); ++rank) {
      Values& sum = sums.try_emplace(nodes[rank], count).first->second;
      std::ranges::transform(sum, gradient_of(static_cast<int>(rank), count), sum.begin(), std::plus());
    }
    return sums;
  }
};

TEST_P(CompressedSums, ReduceScatterRoundsOnlyWhatOtherNodesSend) {
  std::vector<int64_t> shares = {208, 48, 0, 96};
  shares.resize(size_);
  const int64_t first = std::accumulate(shares.begin(), shares.begin() + rank_, int64_t{0});
  const int64_t total = std::accumulate(shares.begin(), shares.end(), int64_t{0});
  for (const Transport format : {Transport::bf16, Transport::int8}) {
    for (const std::vector<int>& nodes : arrangements()) {
      const CompressedSum sum(*communicator_, format, nodes);
      const Tensor full = aligned(gradient_of(rank_, total)), apart = aligned(Values(shares[rank_], NAN));
      sum.reduce_scatter(full, apart, shares, call_with(8192));
      const Values got = download(apart);
      const Tensor in_place = full.slice_columns(first, shares[rank_]);
      sum.reduce_scatter(full, in_place, shares, call_with(CompressedSum::least_staging_bytes(size_)));
      EXPECT_EQ(download(in_place), got) << "in rounds";

      const std::map<int, Values> terms = sums_of_nodes(nodes, total);
      for (int64_t i = 0; i < shares[rank_]; ++i) {
        double exact = 0, bound = 0;
        for (const auto& [node, term] : terms) {
          exact += term[first + i];
          bound += node == nodes[rank_] ? 0 : rounding_of(format, term, first + i);
        }
        EXPECT_NEAR(got[i], exact, bound) << name_of(format) << " " << i;
      }
    }
  }
}

TEST_P(CompressedSums, AllReduceGivesAllTheSameBitsAndKeepsWhatIsNotFiniteApart) {
  for (const auto& [format, count] : {std::pair(Transport::bf16, 80), {Transport::int8, 400}}) {
    for (const std::vector<int>& nodes : arrangements()) {
      const CompressedSum sum(*communicator_, format, nodes);
      Values own = gradient_of(rank_, count);
      const int64_t spoilt[] = {3, count - 1};
      if (rank_ == 1) own[spoilt[0]] = own[spoilt[1]] = HUGE_VAL;
      const Tensor x = aligned(own);
      sum.all_reduce(x, call_with(CompressedSum::least_staging_bytes(size_)));
      const Values got = download(x);
      EXPECT_EQ(std::ranges::count(ranks_under_test().all_gather(pack(got)), pack(got)), size_);

      Values exact(count), bounds(count);
      for (const auto& [node, term] : sums_of_nodes(nodes, count)) {
        for (int64_t i = 0; i < count; ++i) {
          exact[i] += term[i];
          bounds[i] += rounding_of(format, term, i);
        }
      }
      for (int64_t i = 0; i < count; ++i) {
        if (std::ranges::count(spoilt, i) > 0) {
          EXPECT_FALSE(std::isfinite(got[i]));
        } else {
          EXPECT_NEAR(got[i], exact[i], bounds[i] + rounding_of(format, exact, i, bounds[i])) << i;
        }
      }
    }
  }
}

// Each small value is an eighth of a step, so rounding to nearest would lose them all.
TEST_P(CompressedSums, KeepSmallValuesBesideALargeOneOnAverage) {
  constexpr int64_t kBlocks = 400;
  Values own(16 * kBlocks, -0.125);
  for (int64_t block = 0; block < kBlocks; ++block) own[16 * block] = 100;
  const Tensor x = aligned(own);
  CompressedSum(*communicator_, Transport::int8, arrangements().front()).all_reduce(x, call_with(1 << 15));
  const Values got = download(x);
  double small = 0;
  for (size_t i = 0; i < got.size(); ++i) small += i % 16 == 0 ? 0 : got[i] / (15 * kBlocks * size_);
  EXPECT_NEAR(small, -0.125, 0.025);  // five deviations
}

TEST_P(Collectives, HostsShareTextOfAnyLength) {
  std::vector<std::string> texts(size_);
  for (int rank = 0; rank < size_; ++rank) texts[rank].assign(rank * 30001, static_cast<char>(rank - 1));
  EXPECT_TRUE(ranks_under_test().all_gather(texts[rank_]) == texts);
}

INSTANTIATE_TEST_SUITE_P(On, Collectives, testing::ValuesIn(back_end_names()),
                         [](const auto& info) { return info.param; });
INSTANTIATE_TEST_SUITE_P(On, CompressedSums, testing::ValuesIn(back_end_names()),
                         [](const auto& info) { return info.param; });

}  // namespace
}  // namespace strata
