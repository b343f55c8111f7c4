#pragma once

// One run of kernels on a device: declare the operands, say what the outputs should be, and run.

#include <cstdint>
#include <deque>
#include <functional>
#include <string>
#include <vector>

#include "core/conformance/matrix.h"
#include "core/device.h"

namespace strata::conformance {

enum class Layout : uint8_t {
  dense,       // starts at a multiple of 256 bytes, with no gaps between rows
  strided,     // with gaps, and each row at a multiple of 16 bytes
  misaligned,  // starts one element later, and has an odd stride
};

struct Setting {
  DType dtype = DType::f32;
  Layout layout = Layout::dense;
  int64_t tokens = 0;

  // The device sees the same tokens this many times over, and the reference only once, so it stays quick at
  // any size. A dozen repeats are checked, evenly spread from the first to the last.
  int64_t repeats = 1;
};

// An element's first value, from its row-major index and a random number in [-1, 1).
using Fill = std::function<double(int64_t index, double random)>;
Fill uniform(double radius = 1, double centre = 0);
Fill poison();

// A matrix in the trial's device memory, with the contents of one repeat.
struct Storage {
  struct Output {
    std::string name;
    int64_t first_column = 0;
    int64_t columns = 0;
    Expected expected;                           // empty: anything
    std::function<void(const Matrix&)> require;  // optional
  };

  std::string name;
  Tensor once;   // over `image`
  Tensor whole;  // on the device, once the trial runs
  int64_t repeats = 1;
  bool misaligned = false;
  std::vector<std::byte> image;
  std::vector<Output> outputs;
};

// Some columns of a Storage. A default-constructed one is an optional operand that is left out.
struct Operand {
  Storage* storage = nullptr;
  int64_t first_column = 0;
  int64_t columns = 0;

  Operand slice(int64_t first, int64_t count) const { return {storage, first_column + first, count}; }

  // What one repeat holds before the run.
  Matrix values() const;

  // Only inside Trial::run.
  operator Tensor() const;
  operator ConstTensor() const { return operator Tensor(); }
};

class Trial {
 public:
  Trial(Device& device, const Setting& setting, uint64_t seed);

  Device& device() const { return device_; }
  const Setting& setting() const { return setting_; }

  // [T, columns], in the working dtype.
  Operand per_token(const std::string& name, int64_t columns, const Fill& fill);
  Operand per_token(const std::string& name, DType dtype, int64_t columns, const Fill& fill, Layout layout);

  // [T]
  Operand token_vector(const std::string& name, DType dtype, const Fill& fill);

  // Does not grow with the repeats.
  Operand matrix(const std::string& name, DType dtype, int64_t rows, int64_t columns, const Fill& fill);
  Operand contiguous_matrix(const std::string& name, DType dtype, int64_t rows, int64_t columns,
                            const Fill& fill);

  // Whatever is not declared an output must come back unchanged. An empty `expected` accepts any values.
  void expect(const std::string& name, const Operand& output, Expected expected);

  // For an output that has no single right value. `require` gets its values, and throws an Error at wrong
  // ones.
  void expect_that(const Operand& output, std::function<void(const Matrix&)> require);

  // Launches the ops in order, each with just the scratch it asks for, full of NaN. If they are deterministic
  // it does so twice, and wants the same bits. Throws an Error that describes the first fault.
  void run(const std::function<std::vector<Op>()>& make_ops, bool deterministic = true,
           size_t ops_per_launch = 1);

  // The same, for two ops that go to Stream::launch_pair, or three that go to launch_adapted_pair.
  void run_pair(const std::function<std::vector<Op>()>& make_ops) { run(make_ops, true, 2); }
  void run_adapted_pair(const std::function<std::vector<Op>()>& make_ops) { run(make_ops, true, 3); }

 private:
  Storage& add(const std::string& name, DType dtype, int64_t rows, int64_t columns, const Fill& fill,
               Layout layout);

  Device& device_;
  Setting setting_;
  uint64_t seed_;
  std::deque<Storage> storages_;
};

}  // namespace strata::conformance
