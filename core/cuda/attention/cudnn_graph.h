#pragma once

// A thin skin over cuDNN's front end, whose headers take a minute to compile.

#include <cuda_runtime_api.h>

#include <array>
#include <compare>
#include <cstdint>
#include <memory>
#include <string>

namespace strata::cuda::cudnn {

enum Operand : uint8_t { kQ, kK, kV, kY, kStatistics, kDy, kDq, kDk, kDv, kOperands };

enum class Layout : uint8_t {
  // Every document has `length` tokens. Statistics are [batch, heads, length].
  dense,
  // Documents lie at given offsets. Statistics, and cuDNN's workspace, are padded to [batch, heads, length].
  padded,
  // Documents lie at given offsets, and so do their statistics, [tokens, heads]. The workspace follows
  // `tokens`.
  packed,
};

// All that is fixed when a graph is compiled. Operands are bf16, and attention is causal.
struct GraphShape {
  bool backward = false;
  Layout layout = Layout::dense;
  int64_t batch = 0;   // documents; unless dense, some may be empty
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
  virtual std::string version() const = 0;

  // Throws an Error with cuDNN's reason if it has no kernel for the shape.
  virtual std::unique_ptr<Graph> plan(const GraphShape& shape) = 0;
};

std::unique_ptr<Library> open_library();

}  // namespace strata::cuda::cudnn
