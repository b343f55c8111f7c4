#include <algorithm>
#include <cmath>
#include <set>
#include <utility>

#include "core/random.h"
#include "tests/emulator/fixture.h"

namespace strata::emulator {
namespace {

class Runtime : public EmulatorTest {
 protected:
  static void copy(cudaStream_t stream, const Output& from, const Output& to) {
    copy_rows(stream, input(from), to, Flaw::none);
  }

  void order_streams() {
    ok(cudaEventRecord(event_, stream_));
    ok(cudaStreamWaitEvent(other_, event_));
  }

  Output a_ = counting(4, 16);
  Output b_ = fresh(4, 16);
  Output c_ = fresh(4, 16);
};

TEST(Overlap, AgreesWithListingEveryByte) {
  const char memory[256] = {};
  uint64_t draws = 0;
  const auto below = [&](uint64_t bound) { return static_cast<int64_t>(random_bits(1, draws++) % bound); };
  for (int trial = 0; trial < 2000; ++trial) {
    Access accesses[2];
    uint8_t users[sizeof memory] = {};
    for (int side = 0; side < 2; ++side) {
      const int64_t start = below(40), rows = below(6), width = below(8), stride = below(24);
      accesses[side] = Access::matrix(memory + start, rows, width, stride, true);
      for (int64_t i = 0; i < rows * width; ++i) users[start + i / width * stride + i % width] |= 1 << side;
    }
    ASSERT_EQ(overlap(accesses[0], accesses[1]), std::count(users, std::end(users), 3) > 0) << trial;
    for (size_t i = 0; i < sizeof memory && !accesses[0].empty(); ++i) {
      ASSERT_EQ(accesses[0].contains(reinterpret_cast<uintptr_t>(memory + i), 1), users[i] % 2 == 1) << trial;
    }
  }
}

TEST_F(Runtime, AMissingWaitIsCaughtInEveryOrder) {
  struct Case {
    Output from, to;
  };
  // After a copy from a to b: reading b, writing b, and writing a.
  for (const Case& second : {Case{b_, c_}, Case{c_, b_}, Case{c_, a_}}) {
    for (uint64_t seed = 0; seed < 4; ++seed) {
      const auto run = [&](const std::function<void()>& between) {
        const auto both = [&] {
          copy(stream_, a_, b_);
          between();
          copy(other_, second.from, second.to);
        };
        return error_of(both, {.seed = seed});
      };
      EXPECT_TRUE(mentions(run([] {}), {"missing stream wait", "copy_rows"}));
      EXPECT_EQ(run([&] { order_streams(); }), "");
      EXPECT_EQ(run([&] { ok(cudaStreamSynchronize(stream_)); }), "");
      EXPECT_EQ(at(second.to, 3, 15), 63);
    }
  }
}

TEST_F(Runtime, AWaitBindsToTheRecordBeforeIt) {
  const std::string error = error_of([&] {
    order_streams();
    copy(stream_, a_, b_);
    ok(cudaEventRecord(event_, stream_));
    copy(other_, b_, c_);
  });
  EXPECT_TRUE(mentions(error, {"missing stream wait"}));
}

TEST_F(Runtime, SharedReadsAndColumnSlicesNeedNoWait) {
  const auto run = [&](int64_t second_start) {
    return error_of([&] {
      copy(stream_, {a_.data, 4, 8, 16}, {b_.data, 4, 8, 16});
      copy(other_, {a_.data, 4, 8, 16}, {b_.data + second_start, 4, 8, 16});
    });
  };
  EXPECT_EQ(run(8), "");
  EXPECT_TRUE(mentions(run(4), {"missing stream wait"}));
}

TEST_F(Runtime, LazyStreamsRunOnlyWhatTheHostWaitsFor) {
  copy(stream_, a_, b_);
  ok(cudaEventRecord(event_, stream_));
  copy(stream_, b_, c_);
  EXPECT_TRUE(std::isnan(at(b_, 0, 1)));
  ok(cudaEventSynchronize(event_));
  EXPECT_EQ(at(b_, 0, 1), 1);
  EXPECT_TRUE(std::isnan(at(c_, 0, 1)));
}

TEST_F(Runtime, SeedsGiveDifferentOrdersThatRepeat) {
  const auto order_with = [&](uint64_t seed) {
    reset({.seed = seed});
    std::string order;
    for (const char name : std::string("aAbBcCdD")) {
      const auto note = [&order, name] {
        order += name;
        return true;
      };
      ok(enqueue_exchange(name >= 'a' ? stream_ : other_, "note", {}, note));
    }
    ok(cudaDeviceSynchronize());
    return order;
  };
  std::set<std::string> orders;
  for (uint64_t seed = 1; seed <= 8; ++seed) {
    EXPECT_EQ(order_with(seed), order_with(seed));
    orders.insert(order_with(seed));
  }
  EXPECT_GE(orders.size(), 4);
}

TEST_F(Runtime, AnExchangeHoldsUpOnlyItsOwnStream) {
  bool sent = false;
  int polls = 0;
  ok(enqueue_exchange(stream_, "receive", {}, [&] { return sent && ++polls == 3; }));
  EXPECT_EQ(cudaStreamQuery(stream_), cudaErrorNotReady);
  ok(enqueue_exchange(other_, "send", {}, [&] { return sent = true; }));
  ok(cudaStreamSynchronize(stream_));
  EXPECT_EQ(polls, 3);
}

TEST_F(Runtime, MisuseIsRefused) {
  std::vector<float> host(64);
  const auto upload = [&](cudaMemcpyKind kind) {
    ok(cudaMemcpyAsync(b_.data, host.data(), 256, kind, stream_));
  };
  EXPECT_TRUE(mentions(error_of([&] { upload(cudaMemcpyDefault); }), {"cudaMemcpyAsync", "pageable"}));
  ok(cudaHostRegister(host.data(), 256, cudaHostRegisterPortable));
  EXPECT_EQ(error_of([&] { upload(cudaMemcpyDefault); }), "");
  EXPECT_EQ(at(b_, 3, 15), 0);
  EXPECT_TRUE(mentions(error_of([&] { upload(cudaMemcpyDeviceToHost); }), {"direction"}));
  EXPECT_TRUE(mentions(error_of([&] { copy(nullptr, a_, b_); }), {"stream 0"}));
  EXPECT_TRUE(mentions(error_of([&] { ok(cudaMemsetAsync(b_.data, 0, 257, stream_)); }), {"1 bytes past"}));
  EXPECT_TRUE(mentions(error_of([&] { ok(cudaFree(b_.data + 1)); }), {"no allocation"}));

  const auto unregister_busy = [&] {
    upload(cudaMemcpyDefault);
    ok(cudaHostUnregister(host.data()));
  };
  EXPECT_TRUE(mentions(error_of(unregister_busy), {"busy", "cudaMemcpyAsync"}));
  const auto free_busy = [&] {
    copy(stream_, a_, c_);
    ok(cudaFree(std::exchange(allocations_.back(), nullptr)));
  };
  EXPECT_TRUE(mentions(error_of(free_busy), {"busy", "copy_rows"}));
  const auto call_back = [&] {
    ok(enqueue_exchange(stream_, "callback", {},
                        [&] { return cudaStreamQuery(other_) != cudaErrorNotReady; }));
  };
  EXPECT_TRUE(mentions(error_of(call_back), {"cudaStreamQuery", "called from an operation"}));
}

TEST_F(Runtime, PageableMemoryServesOnlyWhereItsPinningWasRefused) {
  std::vector<float> host(128, 5);
  const auto upload = [&](int64_t first) {
    return error_of([&] { ok(cudaMemcpyAsync(b_.data, &host[first], 256, cudaMemcpyDefault, stream_)); });
  };
  reset({.pinnable_bytes = 0});
  EXPECT_EQ(cudaHostRegister(host.data(), 256, cudaHostRegisterPortable), cudaErrorMemoryAllocation);
  EXPECT_EQ(upload(0), "");
  EXPECT_EQ(at(b_, 3, 15), 5);
  EXPECT_TRUE(mentions(upload(64), {"pageable"}));
  EXPECT_EQ(cudaHostUnregister(host.data()), cudaErrorHostMemoryNotRegistered);
  EXPECT_TRUE(mentions(upload(0), {"pageable"}));
}

TEST_F(Runtime, ACopyMayNotSpanTwoRegistrations) {
  std::vector<float> host(128);
  for (const int first : {0, 64}) ok(cudaHostRegister(&host[first], 256, cudaHostRegisterPortable));
  const auto upload = [&](int first) {
    return error_of([&] { ok(cudaMemcpyAsync(b_.data, &host[first], 256, cudaMemcpyDefault, stream_)); });
  };
  EXPECT_EQ(upload(64), "");
  EXPECT_TRUE(mentions(upload(1), {"span two registrations"}));
  for (const int first : {0, 64}) ok(cudaHostUnregister(&host[first]));
}

TEST_F(Runtime, AFaultLastsButRunningOutOfMemoryDoesNot) {
  void* huge = nullptr;
  EXPECT_EQ(cudaMalloc(&huge, size_t{1} << 40), cudaErrorMemoryAllocation);
  EXPECT_EQ(cudaGetLastError(), cudaErrorMemoryAllocation);
  EXPECT_EQ(cudaGetLastError(), cudaSuccess);

  copy_rows(stream_, input(a_), {b_.data, 4, 16, 16}, Flaw::write_to_input);
  EXPECT_EQ(cudaStreamSynchronize(stream_), cudaErrorIllegalAddress);
  EXPECT_EQ(cudaGetLastError(), cudaErrorIllegalAddress);
  EXPECT_EQ(cudaStreamSynchronize(other_), cudaErrorIllegalAddress);
}

TEST_F(Runtime, CountsCalls) {
  const Counts before = counts();
  copy(stream_, a_, fresh(4, 16));
  order_streams();
  copy(other_, a_, b_);
  ok(cudaStreamSynchronize(other_));
  EXPECT_EQ(counts().allocations - before.allocations, 1);
  EXPECT_EQ(counts().launches - before.launches, 2);
  EXPECT_EQ(counts().synchronizations - before.synchronizations, 1);
}

using RuntimeDeathTest = Runtime;

TEST_F(RuntimeDeathTest, TheHostCannotReadDeviceMemory) {
  EXPECT_DEATH(static_cast<void>(*static_cast<volatile float*>(a_.data) == 0), "");
}

}  // namespace
}  // namespace strata::emulator
