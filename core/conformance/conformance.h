#pragma once

// Checks any Device against plain double-precision code. It serves the tests of every back end, and the
// self-test that runs on a GPU before a job does.

#include <cstdint>
#include <functional>
#include <set>
#include <string>
#include <vector>

#include "core/device.h"

namespace strata::conformance {

enum class Depth : uint8_t {
  quick,  // each op on its fast and its general path
  full,   // those, and every awkward shape and option
  large,  // other cases, at real models' sizes and past 2^31 elements; they need a GPU of 40 GiB or more
};

// What could mend a case that fails on a GPU.
enum class Remedy : uint8_t { none, other_attention, unfused_products };

// What only some jobs use.
enum class Feature : uint8_t { experts, quantized_weights, fp8, moments_in_8_bits, transport };

struct Case {
  std::string name;  // letters, digits and underscores; it starts with the op's name
  Remedy remedy = Remedy::none;
  std::function<void(Device&)> check;  // throws an Error that says what is wrong
  std::set<Feature> features = {};     // a job that lacks one of them does not use its kernel
};

std::vector<Case> kernel_cases(Depth depth);

// Forward and backward attention of this shape, on a few short documents of each kind. A window is shortened
// to fit them.
std::vector<Case> attention_cases(ops::AttentionShape shape, DType dtype);

// Enough tiles that blocks of a real GPU's fused and grouped products take several. For the first, the
// emulator would take minutes.
std::vector<Case> many_tile_cases();

// Those of core/fp8_ops.h, which kernel_cases includes. A device without FP8 has no products to check.
std::vector<Case> fp8_cases(Depth depth);

// What core/device.h promises of arenas, copies, streams and events.
std::vector<Case> stream_cases();

// Returns what is wrong, or "" if the case passes.
std::string run_case(Device& device, const Case& test_case);

struct Failure {
  std::string name;
  std::string message;
  Remedy remedy = Remedy::none;
};

std::vector<Failure> run_cases(Device& device, const std::vector<Case>& cases);

}  // namespace strata::conformance
