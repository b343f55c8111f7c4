#pragma once

// A thin skin over cuDNN's front end, whose headers take a minute to compile.

#include <cuda_runtime_api.h>

#include <array>
#include <compare>
#include <cstdint>
#include <memory>

namespace strata::cuda::cudnn {

enum Operand : uint8_t { kQ, kK, kV, kY, kLogSumExp, kDy, kDq, kDk, kDv, kOperands };

enum class Layout : uint8_t {
  dense,   // every document has `length` tokens, and the log-sum-exp is [batch, heads, length]
  packed,  // documents lie at given offsets, and so does their log-sum-exp, [tokens, heads]
};

// All that is fixed when a graph is compiled. Operands are bf16, and attention is causal.
struct GraphShape {
  bool backward = false;
  Layout layout = Layout::dense;
  int64_t batch = 0;   // documents; if packed, some may be empty
  int64_t length = 0;  // of the longest
  int64_t tokens = 0;  // packed only: a bound on all together
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_size = 0;
  int64_t window = 0;
  float scale = 0;
  std::array<int64_t, kOperands> strides{};  // elements from one token to the next

  // NOLINTNEXTLINE(modernize-use-nullptr): clang-tidy 14 takes the 0 in a defaulted comparison for a pointer
  auto operator<=>(const GraphShape&) const = default;
};

// Device memory, 16-byte aligned. A dense graph reads neither offsets nor lengths.
struct Arguments {
  std::array<const void*, kOperands> operands{};
  std::array<const int64_t*, kOperands> offsets{};  // [batch + 1] each, in elements
  const int32_t* lengths = nullptr;                 // [batch]
  void* workspace = nullptr;
};

class Graph {
 public:
  virtual ~Graph() = default;

  // Takes up to a second or two. Call it once, before the other functions.
  virtual void compile() = 0;

  virtual int64_t workspace_bytes() const = 0;
  virtual void launch(const Arguments& arguments, cudaStream_t stream) = 0;
};

// A cuDNN handle on the current GPU. It outlives its graphs, and one thread at a time uses it or them.
class Library {
 public:
  virtual ~Library() = default;
  virtual int version() const = 0;       // 91900 for 9.19.0
  virtual int architecture() const = 0;  // of the GPU: 90 for sm_90

  // Throws an Error with cuDNN's reason if it has no kernel for the shape.
  virtual std::unique_ptr<Graph> plan(const GraphShape& shape) = 0;
};

// It lives in a module beside the plug-in, so that the plug-in loads without cuDNN. The module's entry point
// returns a new Library, or throws.
constexpr const char* kModule = "libstrata_cudnn.so";
constexpr const char* kEntry = "strata_open_cudnn_2";
using OpenLibrary = Library* (*)(int architecture);

}  // namespace strata::cuda::cudnn
