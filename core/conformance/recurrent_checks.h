#pragma once

// As checks.h, for the convolution and the delta rule. The documents' lengths add up to the trial's tokens.

#include <cstdint>
#include <vector>

#include "core/conformance/conformance.h"
#include "core/conformance/trial.h"

namespace strata::conformance {

// What becomes of the gradients of an op's two parameters.
enum class ParameterGradients : uint8_t { written, accumulated, first_only, second_only, none };

struct ConvolutionCase {
  int64_t channels = 0;
  int64_t taps = 0;
  std::vector<int32_t> lengths;
  bool silu = false;
  bool bias = false;
  bool history = false;  // forward only, and without repeats
  ParameterGradients gradients = ParameterGradients::written;
  double radius = 2;  // of x
};
void check_convolution(Trial& trial, const ConvolutionCase& c);
void check_convolution_backward(Trial& trial, const ConvolutionCase& c);

enum class Decay : uint8_t {
  mixed,   // the heads remember from a few tokens to a hundred
  weak,    // a thousand tokens
  strong,  // at some tokens nothing decays, and at others the decay underflows and the gates saturate
};

enum class Keys : uint8_t {
  random,
  repeated,  // runs of 24 tokens have one key, which is their query too, and they write at nearly full
             // strength
  tiny,      // keys and queries are about as long as the epsilon of their norm, and some are zero
};

struct GatedDeltaCase {
  ops::DeltaShape shape;
  std::vector<int32_t> lengths;
  bool fused = false;  // q, k and v are columns of one matrix and a and b of another, as are their gradients
  Decay decay = Decay::mixed;
  Keys keys = Keys::random;
  bool state = false;  // forward only, and without repeats
  ParameterGradients gradients = ParameterGradients::written;
};
void check_gated_delta(Trial& trial, const GatedDeltaCase& c);
void check_gated_delta_backward(Trial& trial, const GatedDeltaCase& c);

// Their part of kernel_cases.
std::vector<Case> recurrent_cases(Depth depth);

}  // namespace strata::conformance
