#include "core/conformance/trial.h"

#include <algorithm>
#include <cstring>
#include <limits>
#include <string_view>
#include <utility>

#include "core/error.h"
#include "core/random.h"

namespace strata::conformance {
namespace {

constexpr std::byte kPoison{0xff};     // NaN in every floating-point dtype
constexpr int64_t kGuardBytes = 1024;  // of poison, on each side of each operand and after the scratch
constexpr int64_t kPoisonBlockBytes = int64_t{256} << 10;
constexpr int64_t kWindowBytes = int64_t{4} << 20;
constexpr int64_t kSampledRepeats = 12;

template <typename T>
T load(const std::byte* at) {
  T value;
  std::memcpy(&value, at, sizeof value);
  return value;
}

template <typename T>
void store(T value, std::byte* at) {
  std::memcpy(at, &value, sizeof value);
}

// Searches the codes, which rise with their magnitudes. A tie goes to the even one.
uint8_t nearest_fp8(double value, DType dtype) {
  if (std::isnan(value)) return 0x7f;
  const double magnitude = std::min<double>(std::abs(value), largest_fp8(dtype));
  int below = 0;
  for (int step = 64; step > 0; step /= 2) below += decode_fp8(below + step, dtype) <= magnitude ? step : 0;
  const double middle = (double{decode_fp8(below, dtype)} + decode_fp8(below + 1, dtype)) / 2;
  return below + (magnitude > middle || (magnitude == middle && below % 2 == 1) ? 1 : 0) +
         (value < 0 ? 0x80 : 0);
}

double read_element(const std::byte* at, DType dtype) {
  if (is_fp8(dtype)) return decode_fp8(load<uint8_t>(at), dtype);
  if (dtype == DType::bf16) return bf16_to_float(load<uint16_t>(at));
  if (dtype == DType::i32) return load<int32_t>(at);
  return dtype == DType::f64 ? load<double>(at) : load<float>(at);
}

void write_element(double value, DType dtype, std::byte* at) {
  if (is_fp8(dtype)) return store(nearest_fp8(value, dtype), at);
  if (dtype == DType::bf16) return store(float_to_bf16(static_cast<float>(value)), at);
  if (dtype == DType::i32) return store(static_cast<int32_t>(value), at);
  return dtype == DType::f64 ? store(value, at) : store(static_cast<float>(value), at);
}

double rounded(double value, DType dtype) {
  std::byte bytes[sizeof value];
  write_element(value, dtype, bytes);
  return read_element(bytes, dtype);
}

int64_t byte_offset(const Tensor& tensor, int64_t row, int64_t column) {
  return (row * tensor.stride + column) * size_of(tensor.dtype);
}

bool acceptable(double actual, const Bounded& expected, DType dtype) {
  if (std::isnan(expected.error) || std::isinf(expected.error)) return !std::isfinite(actual);
  if (std::isnan(expected.value)) return std::isnan(actual);
  return rounded(expected.value - expected.error, dtype) <= actual &&
         actual <= rounded(expected.value + expected.error, dtype);
}

Matrix read_columns(const Tensor& shape, const std::byte* image, Range columns) {
  Matrix result(shape.rows, columns.count);
  for (int64_t row = 0; row < shape.rows; ++row) {
    for (int64_t column = 0; column < columns.count; ++column)
      result(row, column) =
          read_element(image + byte_offset(shape, row, columns.first + column), shape.dtype);
  }
  return result;
}

void check_values(const Storage& storage, const Storage::Output& output, int64_t repeat,
                  const std::byte* image) {
  const Tensor& shape = storage.once;
  if (output.require) output.require(read_columns(shape, image, {output.first_column, output.columns}));
  const Expected& expected = output.expected;
  int64_t wrong = 0;
  std::string first;
  for (int64_t row = 0; row < expected.rows; ++row) {
    for (int64_t column = 0; column < expected.columns; ++column) {
      const double actual =
          read_element(image + byte_offset(shape, row, output.first_column + column), shape.dtype);
      const Bounded& cell = expected(row, column);
      if (acceptable(actual, cell, shape.dtype) || wrong++ > 0) continue;
      first = fmt::format("{}[{}, {}] is {:.9g}, but should be {:.9g} ± {:.2g} rounded to {}", output.name,
                          row, column, actual, cell.value, cell.error, name_of(shape.dtype));
    }
  }
  if (wrong == 0) return;
  throw Error("{}. {} of {} values are wrong{}.", first, wrong, expected.cells.size(),
              storage.repeats > 1 ? fmt::format(" in repeat {} of {}", repeat, storage.repeats) : "");
}

void check_rest_unchanged(const Storage& storage, const std::byte* image) {
  const Tensor& shape = storage.once;
  std::vector<std::byte> allowed = storage.image;
  for (const Storage::Output& output : storage.outputs) {
    for (int64_t row = 0; row < shape.rows; ++row) {
      const int64_t at = byte_offset(shape, row, output.first_column);
      std::memcpy(&allowed[at], image + at, output.columns * size_of(shape.dtype));
    }
  }
  if (std::memcmp(allowed.data(), image, allowed.size()) == 0) return;
  const int64_t element =
      (std::mismatch(allowed.begin(), allowed.end(), image).first - allowed.begin()) / size_of(shape.dtype);
  const int64_t column = element % shape.stride;
  throw Error("{}[{}, {}] was overwritten, but {}.", storage.name, element / shape.stride, column,
              column < shape.columns ? "is not an output" : "lies in the gap after a row");
}

int64_t device_bytes(const Storage& storage) {
  return std::ssize(storage.image) * storage.repeats;
}

// The trial's memory on the device, and the way to and from it.
class Stage {
 public:
  // Gives each storage its place.
  Stage(Device& device, std::deque<Storage>& storages) : device_(device), storages_(storages) {
    std::vector<int64_t> offsets;
    int64_t total = 0;
    int64_t image_bytes = 0;
    int64_t largest = 0;
    for (const Storage& storage : storages) {
      offsets.push_back(total + kGuardBytes + (storage.misaligned ? size_of(storage.once.dtype) : 0));
      total = round_up(offsets.back() + device_bytes(storage) + kGuardBytes, 256);
      image_bytes += std::ssize(storage.image);
      largest = std::max(largest, std::ssize(storage.image));
    }
    operands_ = device.allocate(Tier::device, total);
    end_ = operands_->bytes().data() + total;
    window_bytes_ = std::min(total, std::max(kWindowBytes, largest));
    host_ = device.allocate(Tier::host, kPoisonBlockBytes + window_bytes_ + image_bytes);
    std::fill_n(poison_block(), kPoisonBlockBytes, kPoison);
    for (size_t i = 0; i < storages.size(); ++i)
      storages[i].whole.data = operands_->bytes().data() + offsets[i];
    stream_ = device.create_stream(StreamKind::compute);
  }

  // Returns a digest of each storage's final contents.
  std::vector<uint64_t> run(std::span<const Op> ops, size_t ops_per_launch) {
    upload();
    for (size_t i = 0; i < ops.size(); i += ops_per_launch) launch(ops.subspan(i, ops_per_launch));
    std::vector<uint64_t> digests;
    digests.reserve(storages_.size());
    for (const Storage& storage : storages_) digests.push_back(check(storage));
    return digests;
  }

 private:
  std::byte* poison_block() const { return host_->bytes().data(); }
  std::byte* window() const { return poison_block() + kPoisonBlockBytes; }

  void fill_with_poison(std::byte* at, int64_t bytes) {
    for (int64_t done = 0; done < bytes; done += kPoisonBlockBytes) {
      stream_->copy(poison_block(), at + done, std::min(kPoisonBlockBytes, bytes - done));
    }
  }

  void upload() {
    std::byte* staged = window() + window_bytes_;
    for (const Storage& storage : storages_) {
      std::byte* start = storage.whole.data;
      const int64_t total = device_bytes(storage);
      std::memcpy(staged, storage.image.data(), storage.image.size());
      stream_->copy(staged, start, std::ssize(storage.image));
      staged += storage.image.size();
      for (int64_t done = std::ssize(storage.image); done < total; done *= 2) {
        stream_->copy(start, start + done, std::min(done, total - done));
      }
      fill_with_poison(start - kGuardBytes, kGuardBytes);
      fill_with_poison(start + total, kGuardBytes);
    }
  }

  // One op, a pair, or a pair with adapters.
  void launch(std::span<const Op> ops) {
    const Op& op = ops.front();
    if (const std::string fallback = device_.prepare(op); !fallback.empty()) throw Error("{}", fallback);
    int64_t bytes = 0;
    for (const Op& each : ops) bytes = std::max(bytes, device_.scratch_bytes(each));
    if (!scratch_ || std::ssize(scratch_->bytes()) < bytes + kGuardBytes) {
      stream_->set_scratch({});
      scratch_ = device_.allocate(Tier::device, bytes + kGuardBytes);
    }
    std::byte* scratch = scratch_->bytes().data();
    fill_with_poison(scratch, bytes + kGuardBytes);
    stream_->set_scratch({scratch, static_cast<size_t>(bytes)});
    if (ops.size() == 1) {
      stream_->launch(op);
    } else if (ops.size() == 2) {
      stream_->launch_pair(op, ops.back());
    } else {
      stream_->launch_adapted_pair(op, std::get<ops::LoraExpand>(ops[1]), ops.back());
    }
    download(scratch + bytes, kGuardBytes);
    if (!is_guard(window())) throw Error("{} wrote past its {} bytes of scratch.", name_of(op), bytes);
    window_start_ = nullptr;
  }

  void download(const std::byte* from, int64_t bytes) {
    stream_->copy(from, window(), bytes);
    stream_->synchronize();
  }

  // A copy of some operand bytes, valid until the next call. Calls come in order of address.
  const std::byte* fetch(const std::byte* at, int64_t bytes) {
    if (window_start_ == nullptr || at + bytes - window_start_ > window_bytes_) {
      download(at, std::min(window_bytes_, end_ - at));
      window_start_ = at;
    }
    return window() + (at - window_start_);
  }

  bool is_guard(const std::byte* bytes) const { return std::memcmp(bytes, poison_block(), kGuardBytes) == 0; }

  uint64_t check(const Storage& storage) {
    const int64_t bytes = std::ssize(storage.image);
    if (!is_guard(fetch(storage.whole.data - kGuardBytes, kGuardBytes))) {
      throw Error("Memory before the start of {} was overwritten.", storage.name);
    }
    std::string accepted;
    uint64_t digest = 0;
    const int64_t samples = std::min(storage.repeats, kSampledRepeats);
    for (int64_t sample = 0; sample < samples; ++sample) {
      const int64_t repeat = sample == 0 ? 0 : sample * (storage.repeats - 1) / (samples - 1);
      const std::byte* image = fetch(storage.whole.data + repeat * bytes, bytes);
      const std::string_view contents(reinterpret_cast<const char*>(image), bytes);
      if (contents == accepted) continue;
      check_rest_unchanged(storage, image);
      for (const Storage::Output& output : storage.outputs) check_values(storage, output, repeat, image);
      accepted = contents;
      digest = random_bits(digest ^ std::hash<std::string>{}(accepted), repeat);
    }
    if (!is_guard(fetch(storage.whole.data + device_bytes(storage), kGuardBytes))) {
      throw Error("Memory after the end of {} was overwritten.", storage.name);
    }
    return digest;
  }

  Device& device_;
  std::deque<Storage>& storages_;
  std::unique_ptr<Arena> operands_;
  std::unique_ptr<Arena> scratch_;
  std::unique_ptr<Arena> host_;     // a block of poison, the window for downloads, then the images
  std::unique_ptr<Stream> stream_;  // after the arenas, so that it has finished before they are freed
  const std::byte* end_ = nullptr;
  const std::byte* window_start_ = nullptr;
  int64_t window_bytes_ = 0;
};

}  // namespace

Fill uniform(double radius, double centre) {
  return [=](int64_t, double random) { return centre + radius * random; };
}

Fill poison() {
  return [](int64_t, double) { return std::numeric_limits<double>::quiet_NaN(); };
}

Matrix Operand::values() const {
  if (storage == nullptr) return {};
  return read_columns(storage->once, storage->once.data, {first_column, columns});
}

Operand::operator Tensor() const {
  if (storage == nullptr) return {};
  STRATA_CHECK(storage->whole.data != nullptr);
  return columns == storage->once.columns ? storage->whole
                                          : storage->whole.slice_columns(first_column, columns);
}

Trial::Trial(Device& device, const Setting& setting, uint64_t seed)
    : device_(device), setting_(setting), seed_(seed) {}

Storage& Trial::add(const std::string& name, DType dtype, int64_t rows, int64_t columns, const Fill& fill,
                    Layout layout) {
  int64_t stride = columns;
  if (rows > 1 && layout != Layout::dense) {
    // Strides differ between operands, so a kernel cannot use one for another.
    stride = round_up(columns, 8) + 8 * (std::ssize(storages_) + 1) + (layout == Layout::misaligned ? 1 : 0);
  }
  Storage& storage = storages_.emplace_back();
  storage.name = name;
  storage.misaligned = setting_.layout == Layout::misaligned;
  storage.image.assign(rows * stride * size_of(dtype), kPoison);
  storage.once = {storage.image.data(), dtype, rows, columns, stride};
  storage.whole = {nullptr, dtype, rows, columns, stride};

  const uint64_t key = random_key(seed_, name);
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = 0; column < columns; ++column) {
      const int64_t index = row * columns + column;
      write_element(fill(index, 2 * random_uniform(key, index) - 1), dtype,
                    &storage.image[byte_offset(storage.once, row, column)]);
    }
  }
  return storage;
}

Operand Trial::per_token(const std::string& name, int64_t columns, const Fill& fill) {
  return per_token(name, setting_.dtype, columns, fill, setting_.layout);
}

Operand Trial::per_token(const std::string& name, DType dtype, int64_t columns, const Fill& fill,
                         Layout layout) {
  Storage& storage = add(name, dtype, setting_.tokens, columns, fill, layout);
  storage.repeats = setting_.repeats;
  storage.whole.rows *= setting_.repeats;
  return {&storage, 0, columns};
}

Operand Trial::token_vector(const std::string& name, DType dtype, const Fill& fill) {
  Storage& storage = add(name, dtype, 1, setting_.tokens, fill, Layout::dense);
  storage.repeats = setting_.repeats;
  storage.whole = Tensor::vector(nullptr, dtype, setting_.tokens * setting_.repeats);
  return {&storage, 0, setting_.tokens};
}

Operand Trial::matrix(const std::string& name, DType dtype, int64_t rows, int64_t columns, const Fill& fill) {
  return {&add(name, dtype, rows, columns, fill, setting_.layout), 0, columns};
}

Operand Trial::contiguous_matrix(const std::string& name, DType dtype, int64_t rows, int64_t columns,
                                 const Fill& fill) {
  return {&add(name, dtype, rows, columns, fill, Layout::dense), 0, columns};
}

void Trial::expect_that(const Operand& output, std::function<void(const Matrix&)> require) {
  output.storage->outputs.push_back(
      {output.storage->name, output.first_column, output.columns, {}, std::move(require)});
}

void Trial::expect(const std::string& name, const Operand& output, Expected expected) {
  STRATA_CHECK(expected.empty() ||
               (expected.rows == output.storage->once.rows && expected.columns == output.columns));
  output.storage->outputs.push_back({name, output.first_column, output.columns, std::move(expected)});
}

void Trial::run(const std::function<std::vector<Op>()>& make_ops, bool deterministic, size_t ops_per_launch) {
  Stage stage(device_, storages_);
  const std::vector<Op> ops = make_ops();
  const std::vector<uint64_t> first = stage.run(ops, ops_per_launch);
  if (!deterministic) return;
  const std::vector<uint64_t> second = stage.run(ops, ops_per_launch);
  for (size_t i = 0; i < first.size(); ++i) {
    if (first[i] != second[i]) throw Error("A second run gave other bits in {}.", storages_[i].name);
  }
}

}  // namespace strata::conformance
