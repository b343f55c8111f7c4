#pragma once

// Values that skip layers, such as keys that later blocks share.
//
// They travel as further columns of each block's output, after those of the residual stream, for as long as a
// later block reads them. So a program sees one matrix between any two units, and pipeline stages, offloading
// and recomputation need know nothing of them.

#include <optional>
#include <vector>

#include "models/unit.h"

namespace strata::models {

// A [T, columns] matrix that one block makes, and that it or later ones read parts of.
struct SkipRoute {
  enum class Kind : uint8_t { keys, values, layer_embeddings };
  struct Reader {
    int64_t block = 0;
    Range columns;
  };

  Kind kind = Kind::keys;
  int64_t maker = 0;
  int64_t columns = 0;
  std::vector<Reader> readers;
};

// Some columns of such a value, as one sublayer sees them. Between sublayers a rank holds rows of it, as of
// the stream. These calls take and give the rank's equal part of the columns, for all tokens.
class Skip {
 public:
  // For the maker. The gradient is complete once the block's later branches have gone backward.
  void write(const UnitContext& context, ConstTensor part) const;
  ConstTensor fetch_gradient(const UnitContext& context) const;

  // For a reader. What it fetches lasts as a cheap activation does.
  void fetch(const UnitContext& context) const;
  ConstTensor fetched(const UnitContext& context) const;
  void add_gradient(const UnitContext& context, ConstTensor part) const;

 private:
  friend class Skips;

  ConstTensor held(const UnitContext& context) const;
  Tensor d_held(const UnitContext& context) const;
  ConstTensor to_rows(const UnitContext& context, ConstTensor part) const;

  std::optional<Activation>
      made_;                    // if this block makes the value: that going forward, its gradient going back
  Range columns_;               // of that, or else of UnitContext::skipped
  Activation whole_, partial_;  // for the ways between rows and columns
};

// What one block takes in, makes and passes on.
class Skips {
 public:
  Skips(const std::vector<SkipRoute>& routes, int64_t block, int64_t width, ActivationLayout& layout);

  bool empty() const { return values_.empty(); }
  int64_t output_columns() const { return width_ + out_columns_; }

  // The whole of a value that the block makes, if anything reads it; and the part that the block reads of
  // one.
  std::optional<Skip> made(SkipRoute::Kind kind, ActivationLayout& layout) const;
  Skip read(SkipRoute::Kind kind, int64_t maker, Range columns, ActivationLayout& layout) const;

  // The context of the branches, whose input, output and gradients are those of the stream alone. The three
  // calls after it take the block's own context.
  UnitContext inside(const UnitContext& context) const;
  void end_forward(const UnitContext& context) const;
  void start_backward(const UnitContext& context) const;
  void end_backward(const UnitContext& context) const;

 private:
  struct Value {
    SkipRoute::Kind kind = SkipRoute::Kind::keys;
    int64_t maker = 0;
    Range in,
        out;  // the value's columns that enter and leave the block; its maker has them all to begin with
    int64_t in_at = 0, out_at = 0;  // where those lie, counted from the end of the stream's
    std::optional<Activation> made;
  };

  static Skip part_of_value(const Value& value, Range columns);

  int64_t width_;
  int64_t out_columns_ = 0;
  std::vector<Value> values_;
  Activation stream_;  // the stream's output or its input's gradient, contiguous as collectives need it
};

}  // namespace strata::models
