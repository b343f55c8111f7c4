// The gated delta rule, one token of one head at a time.
//
// A back end may work in chunks of up to 64 tokens, with sums of log decays within a chunk. In bf16 it may
// round the factors of every product, as tensor cores require, but it keeps the state in fp32.
//
// Worst-case bounds on each element would grow exponentially, although a step never lengthens a column of the
// state. So an error is a few roundings of the size that a result's terms have together, where independent
// terms add up in squares.

#include <algorithm>
#include <numeric>
#include <span>

#include "core/conformance/recurrent_reference.h"

namespace strata::conformance::reference {
namespace {

constexpr int64_t kLongestChunk = 64;

using Row = std::vector<double>;

double inner(std::span<const double> a, std::span<const double> b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

double rms_of(std::span<const double> x) {
  return std::sqrt(inner(x, x) / static_cast<double>(x.size()));
}

double logistic(double x) {
  return 1 / (1 + std::exp(-x));
}

// x^T m
Row mix_rows(const Row& x, const Matrix& m) {
  Row result(m.columns);
  for (int64_t i = 0; i < m.rows; ++i) {
    for (int64_t j = 0; j < m.columns; ++j) result[j] += x[i] * m(i, j);
  }
  return result;
}

// m x
Row mix_columns(const Matrix& m, const Row& x) {
  Row result(m.rows);
  for (int64_t i = 0; i < m.rows; ++i) result[i] = inner({&m(i, 0), x.size()}, x);
  return result;
}

// m += factor * left right^T
void add_outer(Matrix& m, double factor, const Row& left, const Row& right) {
  for (int64_t i = 0; i < m.rows; ++i) {
    for (int64_t j = 0; j < m.columns; ++j) m(i, j) += factor * left[i] * right[j];
  }
}

struct UnitVector {
  explicit UnitVector(Row x) : length(std::sqrt(inner(x, x) + 1e-6)), values(std::move(x)) {
    for (double& value : values) value /= length;
  }

  // Adds the gradient of x, given that of the unit vector and the error of each of its elements.
  void backward(const Row& gradient, double error, Bounded* dx) const {
    const double along = inner(values, gradient);
    for (size_t i = 0; i < values.size(); ++i)
      dx[i] += {(gradient[i] - along * values[i]) / length, error * (1 + std::abs(values[i])) / length};
  }

  double length;
  Row values;
};

struct DeltaToken {
  UnitVector q, k;
  Row v, dy;
  double g, g_slope, beta;  // the log of the decay, its slope by a, and the strength of the write

  Matrix decayed;  // the state that the token finds, after its decay
  Row miss;        // v - decayed^T k

  // Sizes: of the write's terms, and of a column of the state and of its gradient, had nothing been erased.
  double write_size = 0, state_size = 0, gradient_size = 0;
};

// One value head in one document.
class Recurrence {
 public:
  Recurrence(const ops::DeltaShape& shape, DType dtype, const GatedDeltaInputs& in, Range rows, int64_t head)
      : first_(rows.first),
        head_(head),
        key_size_(shape.key_size),
        value_size_(shape.value_size),
        key_column_(head / (shape.value_heads / shape.key_heads) * key_size_),
        value_column_(head * value_size_),
        scale_(1 / std::sqrt(static_cast<double>(key_size_))) {
    const auto part = [](const Matrix& x, int64_t t, int64_t first, int64_t size) {
      return x.empty() ? Row() : Row(&x(t, first), &x(t, first) + size);
    };
    const double rate = std::exp(in.a_log(0, head));
    for (int64_t t = rows.first; t < rows.first + rows.count; ++t) {
      const double x = in.a(t, head) + in.dt_bias(0, head);
      const double softplus = std::max(x, 0.0) + std::log1p(std::exp(-std::abs(x)));
      tokens_.push_back({UnitVector(part(in.q, t, key_column_, key_size_)),
                         UnitVector(part(in.k, t, key_column_, key_size_)),
                         part(in.v, t, value_column_, value_size_),
                         part(in.dy, t, value_column_, value_size_), -rate * softplus, -rate * logistic(x),
                         logistic(in.b(t, head))});
    }
    overlap_ = largest_overlap();
    rounding_ = fp32_error() + (dtype == DType::bf16 ? 4 * kBf16Rounding : 0);
  }

  // Returns the last state.
  Expected forward(Matrix state, Expected& y) {
    double size = rms_of(state.cells) / scale_;
    for (int64_t t = 0; t < std::ssize(tokens_); ++t) {
      DeltaToken& token = tokens_[t];
      const double decay = std::exp(token.g);
      for (double& cell : state.cells) cell *= decay;
      if (!token.dy.empty()) token.decayed = state;
      token.miss = mix_rows(token.k.values, state);
      for (int64_t j = 0; j < value_size_; ++j) token.miss[j] = token.v[j] - token.miss[j];
      add_outer(state, token.beta, token.k.values, token.miss);
      const Row read = mix_rows(token.q.values, state);

      const double written = token.beta * std::max(rms_of(token.v), rms_of(token.miss));
      token.state_size = size = std::hypot(decay * size, written);
      token.write_size = std::hypot(written, token.beta * overlap_ * size);
      for (int64_t j = 0; j < value_size_; ++j) {
        y(first_ + t, value_column_ + j) = {scale_ * read[j],
                                            scale_ * rounding_ * std::hypot(read[j], overlap_ * size)};
      }
    }
    Expected last(key_size_, value_size_);
    for (size_t i = 0; i < last.cells.size(); ++i)
      last.cells[i] = {state.cells[i], rounding_ * std::hypot(state.cells[i], 2 * scale_ * size)};
    return last;
  }

  void backward(GatedDeltaResults& results) {
    Matrix dstate(key_size_, value_size_);
    Row dg(tokens_.size());
    double size = 0;
    for (int64_t t = std::ssize(tokens_) - 1; t >= 0; --t) {
      DeltaToken& token = tokens_[t];
      token.gradient_size = size = std::hypot(size, scale_ * rms_of(token.dy));
      step_back(t, dstate, results);
      dg[t] = inner(dstate.cells, token.decayed.cells);
      for (double& cell : dstate.cells) cell *= std::exp(token.g);
      size *= std::exp(token.g);
    }
    decays_backward(dg, results);
  }

 private:
  // Turns the gradient of the state that the next token finds into that of this token's decayed state.
  void step_back(int64_t t, Matrix& dstate, GatedDeltaResults& results) const {
    const DeltaToken& token = tokens_[t];
    const int64_t row = first_ + t;
    const double beta = token.beta, root_values = std::sqrt(static_cast<double>(value_size_));

    add_outer(dstate, scale_, token.q.values, token.dy);
    const Row dwrite = mix_rows(token.k.values, dstate);
    Row dq = mix_columns(token.decayed, token.dy), dk = mix_columns(dstate, token.miss);
    const Row through_miss = mix_columns(token.decayed, dwrite);
    const double written_along_dy = beta * inner(token.miss, token.dy);
    for (int64_t i = 0; i < key_size_; ++i) {
      dq[i] = scale_ * (dq[i] + token.k.values[i] * written_along_dy);
      dk[i] = beta * (dk[i] - through_miss[i]);
    }
    add_outer(dstate, -beta, token.k.values, dwrite);

    const double dwrite_size = overlap_ * token.gradient_size, spread = 2 * scale_ * root_values;
    for (int64_t j = 0; j < value_size_; ++j) {
      results.dv(row, value_column_ + j) = {beta * dwrite[j],
                                            beta * rounding_ * std::hypot(dwrite[j], dwrite_size)};
    }
    // 1 - beta errs by a rounding of 1, however small it is.
    const double db_size = 2 * root_values * dwrite_size * token.write_size;
    results.db(row, head_) = {beta * (1 - beta) * inner(dwrite, token.miss),
                              (rounding_ * (1 - beta) + 4 * kFp32Rounding) * db_size};
    token.q.backward(dq, rounding_ * spread * token.state_size * scale_ * rms_of(token.dy),
                     &results.dq(row, key_column_));
    token.k.backward(dk, rounding_ * spread * token.write_size * token.gradient_size,
                     &results.dk(row, key_column_));
  }

  // In chunks, the gradient of g may be a sum over the chunk of what each token reads less what it writes.
  // These terms cancel, and their errors do not.
  void decays_backward(const Row& dg, GatedDeltaResults& results) const {
    Row reads_and_writes;
    for (const DeltaToken& token : tokens_) {
      reads_and_writes.push_back(
          std::hypot(token.state_size * scale_ * rms_of(token.dy), token.write_size * token.gradient_size));
    }
    Row by_a_log, by_a;  // errors
    for (int64_t t = 0; t < std::ssize(tokens_); ++t) {
      const DeltaToken& token = tokens_[t];
      const std::span<const double> near = chunk_around(reads_and_writes, t);
      const double size = std::hypot(token.state_size * token.gradient_size, std::sqrt(inner(near, near)));
      const double error =
          rounding_ * std::hypot(dg[t], overlap_ * std::sqrt(static_cast<double>(value_size_)) * size);
      by_a.push_back(-token.g_slope * error);
      by_a_log.push_back(-token.g * error);
      results.da(first_ + t, head_) = {dg[t] * token.g_slope, by_a.back()};
      results.ddt_bias(0, head_).value += dg[t] * token.g_slope;
      results.da_log(0, head_).value += dg[t] * token.g;
    }
    // Neighbours share some of their errors.
    const auto together = [](const Row& errors) {
      return std::min(std::reduce(errors.begin(), errors.end()), 3 * std::sqrt(inner(errors, errors)));
    };
    results.ddt_bias(0, head_).error += together(by_a);
    results.da_log(0, head_).error += together(by_a_log);
  }

  // The tokens that may share a chunk with token t.
  static std::span<const double> chunk_around(const Row& x, int64_t t) {
    return {x.begin() + std::max<int64_t>(0, t - kLongestChunk + 1),
            x.begin() + std::min(std::ssize(x), t + kLongestChunk)};
  }

  // The most that a key or a query picks up of what another key wrote: little for random ones, all for equal
  // ones.
  double largest_overlap() const {
    double largest = std::min(1.0, 3 * scale_);
    for (size_t t = 0; t < tokens_.size(); ++t) {
      const Row& key = tokens_[t].k.values;
      largest = std::max(largest, std::abs(inner(key, tokens_[t].q.values)));
      if (t > 0) largest = std::max(largest, std::abs(inner(key, tokens_[t - 1].k.values)));
    }
    return largest;
  }

  // Of the sums, of each decay for as long as the state remembers it, and of the exponential of a chunk's sum
  // of g.
  double fp32_error() const {
    double memory = 0, longest_memory = 0, sum = 0, largest_sum = 0;
    for (int64_t t = 0; t < std::ssize(tokens_); ++t) {
      memory = 1 + std::exp(tokens_[t].g) * memory;
      sum += (t >= kLongestChunk ? tokens_[t - kLongestChunk].g : 0) - tokens_[t].g;
      longest_memory = std::max(longest_memory, memory);
      largest_sum = std::max(largest_sum, sum);
    }
    return sum_error(key_size_ + value_size_ + kLongestChunk) +
           2 * kFp32Rounding * (longest_memory + largest_sum);
  }

  int64_t first_, head_, key_size_, value_size_, key_column_, value_column_;
  double scale_;
  std::vector<DeltaToken> tokens_;
  double overlap_ = 0;
  double rounding_ = 0;  // the error allowed, relative to a size
};

}  // namespace

GatedDeltaResults gated_delta(const ops::DeltaShape& shape, DType dtype, const std::vector<int32_t>& lengths,
                              const GatedDeltaInputs& in) {
  const auto like = [](const Matrix& x) { return Expected(x.rows, x.columns); };
  GatedDeltaResults results{like(in.v), like(in.state), like(in.q),     like(in.k),      like(in.v),
                            like(in.a), like(in.b),     like(in.a_log), like(in.dt_bias)};
  int64_t start = 0;
  for (const int32_t length : lengths) {
    for (int64_t head = 0; head < shape.value_heads; ++head) {
      const bool continues = start == 0 && !in.state.empty();
      Matrix state(shape.key_size, shape.value_size);
      if (continues)
        std::copy_n(&in.state(head * shape.key_size, 0), state.cells.size(), state.cells.begin());
      Recurrence recurrence(shape, dtype, in, {start, length}, head);
      const Expected last = recurrence.forward(std::move(state), results.y);
      if (continues) std::ranges::copy(last.cells, &results.state(head * shape.key_size, 0));
      if (!in.dy.empty()) recurrence.backward(results);
    }
    start += length;
  }
  return results;
}

}  // namespace strata::conformance::reference
