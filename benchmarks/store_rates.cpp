// Times the NVMe store, and prints one JSON line for each of writing, reading and both at once.
// compare_store.py runs it beside fio.

#include <fmt/core.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <algorithm>
#include <charconv>
#include <chrono>
#include <future>
#include <random>

#include "benchmarks/harness.h"
#include "core/error.h"
#include "core/io/checksum.h"
#include "offload/store.h"

namespace strata {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int64_t kMebibyte = int64_t{1} << 20;

struct Settings {
  offload::StoreOptions store;
  int64_t call_bytes = 0;
  std::chrono::milliseconds duration = {};
  bool has_huge_pages = false;
};

struct Printer : Reporter {
  void notice(std::string_view text) override { fmt::print(stderr, "{}\n", text); }
};

int64_t positive(std::string_view text) {
  int64_t value = 0;
  const auto result = std::from_chars(text.data(), text.data() + text.size(), value);
  if (result.ptr != text.data() + text.size() || value <= 0 || value > 1 << 30) {
    throw InputError("{} is not a positive whole number.", text);
  }
  return value;
}

Settings parse(const std::vector<std::string_view>& words) {
  const auto* engine = std::ranges::find(kIoEngines, words.size() < 6 ? "" : words[0], name_of);
  if (engine == std::end(kIoEngines)) {
    throw InputError(
        "Usage: store_rates io_uring|libaio|threads STORE_MIB CALL_MIB MILLISECONDS huge|small FOLDER...");
  }
  Settings settings = {.store = {{words.begin() + 5, words.end()}, *engine, positive(words[1]) * kMebibyte},
                       .call_bytes = positive(words[2]) * kMebibyte,
                       .duration = std::chrono::milliseconds(positive(words[3])),
                       .has_huge_pages = words[4] == "huge"};
  if (settings.store.bytes % (2 * settings.call_bytes) != 0)
    throw InputError("STORE_MIB must be a multiple of twice CALL_MIB.");
  return settings;
}

// Random, so that no disk can compress it. It lasts until the process ends.
std::span<std::byte> random_memory(const Settings& settings) {
  const size_t bytes = settings.call_bytes;
  void* memory = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) throw Error("Cannot map {} bytes.", bytes);
  ::madvise(memory, bytes, settings.has_huge_pages ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
  std::generate_n(static_cast<uint64_t*>(memory), bytes / 8, std::mt19937_64());
  return {static_cast<std::byte*>(memory), bytes};
}

double cpu_seconds() {
  rusage usage = {};
  ::getrusage(RUSAGE_SELF, &usage);
  const auto seconds = [](timeval time) { return time.tv_sec + time.tv_usec * 1e-6; };
  return seconds(usage.ru_utime) + seconds(usage.ru_stime);
}

// `work` gives the bytes that it moved.
template <typename Work>
void measure(std::string_view name, const Work& work) {
  const double cpu_before = cpu_seconds();
  const Clock::time_point start = Clock::now();
  const int64_t bytes = work();
  fmt::print("{{\"name\": \"{}\", \"bytes\": {}, \"seconds\": {}, \"cpu_seconds\": {}}}\n", name, bytes,
             std::chrono::duration<double>(Clock::now() - start).count(), cpu_seconds() - cpu_before);
}

void run(const Settings& settings) {
  Printer printer;
  offload::Store store(settings.store, printer);
  if (store.engine() != settings.store.engine) throw Error("That engine cannot be timed here.");
  const auto reader = store.open_channel();
  const auto writer = store.open_channel();
  const std::span<std::byte> incoming = random_memory(settings);
  const std::span<std::byte> outgoing = random_memory(settings);
  const auto read = [&](int64_t offset) { reader->read({{{offset, incoming}}}); };
  const auto write = [&](int64_t offset) { writer->write({{{offset, outgoing}}}); };
  // Goes round and round a range of the store, a call at a time.
  const auto sweep = [&](const auto& call, int64_t start, int64_t size) {
    int64_t bytes = 0;
    for (const auto end = Clock::now() + settings.duration; Clock::now() < end;
         bytes += settings.call_bytes) {
      call(start + bytes % size);
    }
    return bytes;
  };

  const int64_t size = settings.store.bytes;
  measure("first write", [&] {
    for (int64_t offset = 0; offset < size; offset += settings.call_bytes) write(offset);
    return size;
  });
  measure("write", [&] { return sweep(write, 0, size); });
  measure("read", [&] { return sweep(read, 0, size); });
  measure("mixed", [&] {
    auto written = std::async(std::launch::async, [&] { return sweep(write, size / 2, size / 2); });
    const int64_t bytes = sweep(read, 0, size / 2);
    return bytes + written.get();
  });
  measure("checksum", [&] {
    for (int64_t done = 0; done < size; done += kMebibyte)
      checksum(incoming.subspan(done % settings.call_bytes, kMebibyte));
    return size;
  });
}

}  // namespace
}  // namespace strata

int main(int count, char** words) {
  return strata::exit_status_of([&] { strata::run(strata::parse({words + 1, words + count})); });
}
