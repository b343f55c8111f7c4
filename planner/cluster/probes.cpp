#include "planner/cluster/probes.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <functional>

#include "core/communicator.h"
#include "core/random.h"
#include "core/topology/topology.h"
#include "models/dry_run.h"
#include "planner/cost_model.h"

namespace strata::planner {
namespace {

constexpr double kQuotaPeriodSeconds = 0.099;  // or a little more

// Past the caches, and no more than a small job would take.
struct Sizes {
  int64_t tokens, width, sequence_length, head_size, updated_elements, message_bytes;
};
constexpr Sizes kCpuSizes = {1024, 768, 512, 64, 4 * kMiB, 16 * kMiB};
constexpr Sizes kGpuSizes = {8192, 4096, 2048, 128, 64 * kMiB, 256 * kMiB};
constexpr Sizes kEmulatedSizes = {32, 32, 16, 16, 4096, 65536};

Sizes sizes_for(const Device& device) {
  return device.info().shares_host_memory ? kCpuSizes
         : device.info().kind == "cuda"   ? kGpuSizes
                                          : kEmulatedSizes;
}

// Operands and a stream, for one measurement.
class Bench {
 public:
  Bench(Device& device, Ranks& ranks)
      : device_(device), ranks_(ranks), stream_(device.create_stream(StreamKind::compute)) {}

  Stream& stream() { return *stream_; }

  std::byte* allocate(Tier tier, int64_t bytes) {
    return arenas_.emplace_back(device_.allocate(tier, std::max<int64_t>(bytes, 1)))->bytes().data();
  }

  // Zeros would spare a GPU power, and so raise its clock.
  Tensor matrix(DType dtype, int64_t rows, int64_t columns) {
    const Tensor tensor =
        Tensor::matrix(allocate(Tier::device, rows * columns * size_of(dtype)), dtype, rows, columns);
    const int64_t count = std::min(tensor.elements(), kMiB / 4), bytes = count * size_of(dtype);
    std::vector<float> values(count);
    for (int64_t i = 0; i < count; ++i)
      values[i] = static_cast<float>(random_bits(arenas_.size(), i) % 2001) / 1000 - 1;
    std::byte* pattern = allocate(Tier::host, bytes);
    encode_floats(values.data(), dtype, count, pattern);
    for (int64_t first = 0; first < tensor.extent_bytes(); first += bytes)
      stream_->copy(pattern, tensor.data + first, std::min(bytes, tensor.extent_bytes() - first));
    return tensor;
  }

  double seconds_of(const std::function<void()>& queue, int64_t repeats) {
    stream_->synchronize();
    const auto start = std::chrono::steady_clock::now();
    for (int64_t repeat = 0; repeat < repeats; ++repeat) queue();
    stream_->synchronize();
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }

  // The median of some windows, so that one stall does not count.
  // Each is long enough for a CPU quota to show.
  double mean_seconds(const std::function<void()>& queue, double duration) {
    seconds_of(queue, 1);
    ranks_.group().barrier();
    std::vector<double> means(duration >= 3 * kQuotaPeriodSeconds ? 3 : 1);
    for (double& mean : means) mean = mean_over(queue, duration / static_cast<double>(means.size()));
    std::sort(means.begin(), means.end());
    return means[means.size() / 2];
  }

  // Ranks that talk must repeat it equally often, so all go by the slowest.
  double mean_seconds_together(const std::function<void()>& queue, double duration) {
    seconds_of(queue, 1);
    ranks_.group().barrier();
    const double once = std::ranges::max(ranks_.share(seconds_of(queue, 1)));
    const auto repeats = static_cast<int64_t>(std::clamp(duration / once, 1.0, 200.0));
    return seconds_of(queue, repeats) / static_cast<double>(repeats);
  }

  double mean_over(const std::function<void()>& queue, double duration) {
    double taken = 0;
    int64_t done = 0;
    while (taken < duration) {
      const int64_t repeats =
          done == 0 ? 1 : 1 + static_cast<int64_t>(duration / 8 * static_cast<double>(done) / taken);
      taken += seconds_of(queue, repeats);
      done += repeats;
    }
    return taken / static_cast<double>(done);
  }

  double flops_per_second(const std::vector<Op>& ops, const Card& card, double duration) {
    int64_t scratch = 0;
    Work all;
    for (const Op& op : ops) {
      device_.prepare(op);
      scratch = std::max(scratch, device_.scratch_bytes(op));
      all.flops += models::work_of(op).flops;
      all.bytes += models::work_of(op).bytes;
    }
    stream_->set_scratch({allocate(Tier::device, scratch), static_cast<size_t>(scratch)});
    const auto queue = [&] {
      for (const Op& op : ops) stream_->launch(op);
    };
    return all.flops / arithmetic_seconds(all, mean_seconds(queue, duration), card);
  }

 private:
  Device& device_;
  Ranks& ranks_;
  std::vector<std::unique_ptr<Arena>> arenas_;
  std::unique_ptr<Stream> stream_;  // ends first
};

double measure_products(Device& device, Ranks& ranks, DType dtype, const Card& card, double seconds) {
  const Sizes sizes = sizes_for(device);
  Bench bench(device, ranks);
  const int64_t outputs = 3 * sizes.width;
  const Tensor x = bench.matrix(dtype, sizes.tokens, sizes.width),
               y = bench.matrix(dtype, sizes.tokens, outputs);
  const Tensor weight = bench.matrix(dtype, outputs, sizes.width);
  return bench.flops_per_second(
      {ops::Linear{.x = x, .weight = weight, .y = y},
       ops::LinearBackwardInput{y, weight, bench.matrix(dtype, sizes.tokens, sizes.width)},
       ops::LinearBackwardWeights{
           .dy = y, .x = x, .dweight = bench.matrix(DType::f32, outputs, sizes.width), .accumulate = true}},
      card, seconds);
}

double measure_attention(Device& device, Ranks& ranks, DType dtype, const Card& card, double seconds) {
  const Sizes sizes = sizes_for(device);
  Bench bench(device, ranks);
  const int64_t count = sizes.tokens / sizes.sequence_length + 1, heads = sizes.width / sizes.head_size;
  const Tensor on_host = Tensor::vector(bench.allocate(Tier::host, 4 * count), DType::i32, count);
  const Tensor offsets = Tensor::vector(bench.allocate(Tier::device, 4 * count), DType::i32, count);
  for (int64_t i = 0; i < count; ++i)
    on_host.as<int32_t>()[i] = static_cast<int32_t>(i * sizes.sequence_length);
  bench.stream().copy(on_host.data, offsets.data, offsets.extent_bytes());

  const auto values = [&] { return bench.matrix(dtype, sizes.tokens, sizes.width); };
  const ops::Attention forward = {
      .shape = {.heads = heads, .kv_heads = heads, .head_size = sizes.head_size, .scale = 0.125F},
      .documents = {offsets, on_host.as<int32_t>(), sizes.sequence_length},
      .q = values(),
      .k = values(),
      .v = values(),
      .y = values(),
      .log_sum_exp = bench.matrix(DType::f32, sizes.tokens, heads)};
  const ops::AttentionBackward backward = {
      forward.shape,       forward.documents, forward.q, forward.k, forward.v, forward.y,
      forward.log_sum_exp, values(),          values(),  values(),  values()};
  return bench.flops_per_second({forward, backward}, card, seconds);
}

// Pairs the hosts as in a round of a tournament. One that is paired with itself rests.
int opponent_of(int host, int round, int hosts) {
  return (round + hosts - host) % hosts;
}

}  // namespace

double measure_memory_rate(Device& device, Ranks& ranks, double seconds, int64_t host_room_bytes) {
  constexpr int64_t kBytesOfElement = 4 * sizeof(float);
  Bench bench(device, ranks);
  int64_t count = sizes_for(device).updated_elements;
  if (device.info().shares_host_memory)
    count = std::max(count, std::min(4 * last_level_cache_bytes(), host_room_bytes) / kBytesOfElement);
  const auto values = [&] { return bench.matrix(DType::f32, 1, count); };
  const ops::AdamW update = {
      .coefficients = {.one_minus_beta1 = 0.1F, .one_minus_beta2 = 1, .step_size = 1e-6F, .epsilon = 1e-8F},
      .gradient = values(),
      .master = values(),
      .m = values(),
      .v = values()};
  const double bytes = 7 * static_cast<double>(update.master.extent_bytes());
  return bytes / bench.mean_seconds([&] { bench.stream().launch(update); }, seconds);
}

void measure_card(Device& device, Ranks& ranks, double seconds, int64_t host_room_bytes, Card& card) {
  {
    Bench bench(device, ranks);
    const ops::Zero tiny = {bench.matrix(DType::f32, 1, 16)};
    card.launch_seconds = bench.mean_seconds([&] { bench.stream().launch(tiny); }, seconds / 16);
  }
  if (!card.is_cpu()) {
    Bench bench(device, ranks);
    const int64_t bytes = sizes_for(device).message_bytes;
    std::byte *from = bench.allocate(Tier::host, bytes), *to = bench.allocate(Tier::device, bytes);
    card.pcie_rate = static_cast<double>(bytes) /
                     bench.mean_seconds([&] { bench.stream().copy(from, to, bytes); }, seconds / 2);
  }
  card.memory_rate = measure_memory_rate(device, ranks, seconds / 2, host_room_bytes);
  const auto measure = [&](DType dtype) {
    return Card::Arithmetic{measure_products(device, ranks, dtype, card, seconds),
                            measure_attention(device, ranks, dtype, card, seconds / 2)};
  };
  card.fp32 = measure(DType::f32);
  // A rank without bf16 keeps the others company.
  if (std::ranges::max(ranks.share(device.info().has_bf16 ? 1 : 0)) == 0) return;
  const Card::Arithmetic narrow = measure(device.info().has_bf16 ? DType::bf16 : DType::f32);
  if (device.info().has_bf16) card.bf16 = narrow;
}

Disk measure_disk(Device& device, offload::StoreOptions store) {
  Reporter silent;  // the job's own store gives the same notices
  store.bytes = 64 * kMiB;
  const std::unique_ptr<offload::Store::Channel> channel = offload::Store(store, silent).open_channel();
  const std::unique_ptr<Arena> memory = device.allocate(Tier::host, store.bytes);
  std::ranges::fill(memory->bytes(), std::byte{0x3c});
  const offload::Extent extent = {0, memory->bytes()};
  const auto best_rate = [&](const auto& transfer) {
    std::chrono::duration<double> least(HUGE_VAL);
    for (int run = 0; run < 3; ++run) {
      const auto start = std::chrono::steady_clock::now();
      transfer();
      least = std::min<decltype(least)>(least, std::chrono::steady_clock::now() - start);
    }
    return static_cast<double>(store.bytes) / least.count();
  };
  const double write_rate = best_rate([&] { channel->write({&extent, 1}); });
  return {best_rate([&] { channel->read({&extent, 1}); }), write_rate};
}

Link measure_local_link(Device& device, Ranks& ranks, double seconds) {
  if (ranks.size() == 1) return {};
  const std::unique_ptr<Communicator> local =
      open_communicator(device, ranks.group().split(ranks.host_of(ranks.rank()), ranks.rank()));
  Bench bench(device, ranks);
  const int64_t each = sizes_for(device).message_bytes / 4 / local->size();
  const Tensor all = bench.matrix(DType::f32, 1, each * local->size());
  const auto seconds_to_gather = [&](int64_t count, double duration) {
    const Tensor whole = all.slice_columns(0, count * local->size());
    return bench.mean_seconds_together(
        [&] { local->all_gather(whole.slice_columns(count * local->rank(), count), whole, bench.stream()); },
        duration);
  };
  const double small = seconds_to_gather(1, seconds / 8), large = seconds_to_gather(each, seconds / 2);
  if (local->size() == 1) return {};
  const int hops = device.info().shares_host_memory ? 1 : local->size() - 1;
  return {4 * static_cast<double>(each * (local->size() - 1)) / std::max(large - small, large / 2),
          small / hops};
}

std::vector<std::vector<Link>> measure_network(Device& device, Ranks& ranks,
                                               const std::vector<std::vector<int>>& hosts, double seconds) {
  const auto count = static_cast<int>(hosts.size());
  std::vector<std::vector<Link>> links(count, std::vector<Link>(count));
  if (count == 1) return links;
  const std::unique_ptr<Communicator> everyone =
      open_communicator(device, ranks.group().split(0, ranks.rank()));
  Bench bench(device, ranks);
  const int64_t most = sizes_for(device).message_bytes / 4;
  const Tensor out = bench.matrix(DType::f32, 1, most), in = bench.matrix(DType::f32, 1, most);
  int own = 0;
  while (std::ranges::count(hosts[own], ranks.rank()) == 0) ++own;
  const size_t place = std::ranges::find(hosts[own], ranks.rank()) - hosts[own].begin();

  for (int round = 0; round < count; ++round) {
    const int other = opponent_of(own, round, count);
    const bool takes_part = other != own && place < hosts[other].size();
    // Gives each host's time: that of its slowest rank, or its opponent's.
    const auto exchange = [&](int64_t elements, int64_t repeats) {
      const auto queue = [&] {
        const Send send = {out.slice_columns(0, elements), hosts[other][place]};
        const Receive receive = {in.slice_columns(0, elements), hosts[other][place]};
        everyone->exchange({&send, 1}, {&receive, 1}, bench.stream());
      };
      const std::vector<double> taken = ranks.share(
          takes_part && elements > 0 ? bench.seconds_of(queue, repeats) / static_cast<double>(repeats) : 0);
      std::vector<double> slowest(count);
      for (int host = 0; host < count; ++host) {
        for (const int end : {host, opponent_of(host, round, count)}) {
          for (const int rank : hosts[end]) slowest[host] = std::max(slowest[host], taken[rank]);
        }
      }
      return slowest;
    };
    exchange(1, 1);
    const std::vector<double> latencies = exchange(1, 20);

    // Messages grow until they take long enough, so that a slow link is soon done.
    std::vector<bool> done(count);
    for (int64_t elements = std::min<int64_t>(most, 16384); std::ranges::count(done, false) > 0;
         elements = std::min(4 * elements, most)) {
      const std::vector<double> taken = exchange(done[own] ? 0 : elements, 3);
      for (int host = 0; host < count; ++host) {
        const int opponent = opponent_of(host, round, count);
        if (opponent == host) done[host] = true;
        if (done[host]) continue;
        const auto bytes =
            static_cast<double>(4 * elements * std::min(hosts[host].size(), hosts[opponent].size()));
        links[host][opponent] = {bytes / std::max(taken[host] - latencies[host], taken[host] / 2),
                                 latencies[host]};
        done[host] = elements == most || taken[host] > seconds / 6;
      }
    }
  }
  return links;
}

}  // namespace strata::planner
