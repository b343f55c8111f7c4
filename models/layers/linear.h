#pragma once

#include <optional>
#include <vector>

#include "models/layers/adapters.h"
#include "models/layers/fp8_products.h"
#include "strata/family.h"

namespace strata::models {

// y = x W^T + b, and what its adapters add.
class Linear {
 public:
  // Rows of a module's matrix that this rank has, with room for them.
  struct Rows {
    size_t module = 0;
    int64_t outputs = 0;  // of the whole module
    Range own;
    int64_t room = own.count;
  };

  // The rank's part of each of the sections that a module's outputs consist of.
  static void add_sections(size_t module, const std::vector<int64_t>& sections, const TensorShare& share,
                           std::vector<Rows>& rows);

  // The outputs are those of `rows`, in which each module's are neighbours.
  static Linear of_rows(const LinearSpec& spec, int64_t inputs, const std::vector<Rows>& rows,
                        UnitGroups& groups, ActivationLayout& layout);

  // Each rank has a part of each of `outputs`, which are the modules or, with one name, the sections of one.
  static Linear split_by_outputs(const LinearSpec& spec, int64_t inputs, const std::vector<int64_t>& outputs,
                                 UnitGroups& groups, ActivationLayout& layout);

  // Each rank takes a part of the inputs, and gives a partial result. Only the first has the bias.
  static Linear split_by_inputs(const LinearSpec& spec, int64_t inputs, int64_t outputs, UnitGroups& groups,
                                ActivationLayout& layout);

  int64_t inputs() const { return stacks_.front().weight.columns; }
  int64_t outputs() const { return stacks_.back().columns.end(); }
  double flops_per_token() const;
  bool takes_fp8(const UnitContext& context) const { return stacks_.front().products.are_used(context); }

  // With an empty `y`, only restores what the backward pass needs. `residual` does not overlap `y`.
  void forward(const UnitContext& context, ConstTensor x, Tensor y, ConstTensor residual = {}) const;
  void backward_input(const UnitContext& context, ConstTensor dy, Tensor dx) const;
  void backward_weights(const UnitContext& context, ConstTensor x, ConstTensor dy) const;

  // `forward` and `backward_input`, with the activation that reads their result: see Stream::launch_pair.
  void forward_into(const UnitContext& context, ConstTensor x, Tensor y, const Op& activation) const;
  void backward_into(const UnitContext& context, ConstTensor dy, Tensor dx, const Op& activation) const;

  // `forward` as one kernel, if it is no more.
  std::optional<ops::Linear> as_product(const UnitContext& context, ConstTensor x, Tensor y) const;

 private:
  // Neighbouring modules that one product serves: all of them, unless only some are frozen or quantized.
  struct Stack {
    ParameterView weight, bias;
    Range columns;  // of y
    Fp8Products products;

    template <typename View>
    View of(const View& y) const {
      return y.empty() ? y : y.slice_columns(columns.first, columns.count);
    }
  };

  // A layer whose sizes FP8 cannot take stays in the working dtype, on every back end.
  void allow_fp8(ActivationLayout& layout);

  // Whether the stream is to get the product together with its activation.
  bool pairs_with_activation(const UnitContext& context) const;

  std::vector<Stack> stacks_;
  Adapters adapters_;
};

}  // namespace strata::models
