// Attention, one query of one head at a time. In bf16, a back end may round the probabilities and the
// gradients of the scores before it multiplies by them, as tensor cores require.

#include <algorithm>
#include <limits>

#include "core/conformance/reference.h"

namespace strata::conformance::reference {
namespace {

struct Query {
  int64_t token = 0;
  int64_t column = 0;     // where its head starts in q
  int64_t kv_column = 0;  // and in k and v
  int64_t first_key = 0;
};

Bounded dot(const double* a, const double* b, int64_t size) {
  double total = 0;
  double magnitude = 0;
  for (int64_t i = 0; i < size; ++i) {
    total += a[i] * b[i];
    magnitude += std::abs(a[i] * b[i]);
  }
  return {total, sum_error(size) * magnitude};
}

// to += factor * row
void add_scaled(Bounded* to, Bounded factor, const double* row, int64_t size) {
  for (int64_t i = 0; i < size; ++i) to[i] += {factor.value * row[i], factor.error * std::abs(row[i])};
}

struct Problem {
  const ops::AttentionShape& shape;
  const Matrix &q, &k, &v, &dy;
  double rounding;  // relative, of an intermediate result in the working dtype
  double summing;   // relative, of a sum over keys or queries

  std::vector<Bounded> probabilities(const Query& query) const {
    std::vector<Bounded> result;
    double largest = -std::numeric_limits<double>::infinity();
    double score_error = 0;
    for (int64_t key = query.first_key; key <= query.token; ++key) {
      const Bounded score = dot(&q(query.token, query.column), &k(key, query.kv_column), shape.head_size);
      result.push_back({score.value * shape.scale});
      largest = std::max(largest, result.back().value);
      score_error = std::max(score_error, score.error * shape.scale);
    }
    double total = 0;
    for (const Bounded& score : result) total += std::exp(score.value - largest);
    for (Bounded& entry : result) {
      entry.value = std::exp(entry.value - largest) / total;
      // The rounding counts twice because the total may be that of the rounded values.
      entry.error = entry.value * (score_error + summing + 2 * rounding) +
                    4 * std::numeric_limits<float>::min();  // underflow
    }
    return result;
  }

  // dy . y, which back ends take from their own, rounded y. Its elements err independently.
  Bounded output_dot(const Query& query, const Bounded* y) const {
    Bounded result;
    double squares = 0;
    for (int64_t i = 0; i < shape.head_size; ++i) {
      const double gradient = dy(query.token, query.column + i);
      const double error = std::abs(gradient) * (y[i].error + rounding * std::abs(y[i].value));
      result += {gradient * y[i].value, error};
      squares += error * error;
    }
    result.error = std::min(result.error, 2 * std::sqrt(squares));
    return result;
  }

  void add(const Query& query, AttentionResults& results) const {
    const int64_t size = shape.head_size;
    const std::vector<Bounded> weights = probabilities(query);
    Bounded* y = &results.y(query.token, query.column);
    for (int64_t key = query.first_key; key <= query.token; ++key) {
      add_scaled(y, weights[key - query.first_key], &v(key, query.kv_column), size);
    }

    const Bounded mean = output_dot(query, y);
    const double* gradient = &dy(query.token, query.column);
    for (int64_t key = query.first_key; key <= query.token; ++key) {
      const Bounded& weight = weights[key - query.first_key];
      const Bounded dweight = dot(gradient, &v(key, query.kv_column), size);
      const double excess = dweight.value - mean.value;
      const Bounded dscore{
          shape.scale * weight.value * excess,
          shape.scale * (weight.error * std::abs(excess) + weight.value * (dweight.error + mean.error))};
      add_scaled(&results.dq(query.token, query.column), dscore, &k(key, query.kv_column), size);
      add_scaled(&results.dk(key, query.kv_column), dscore, &q(query.token, query.column), size);
      add_scaled(&results.dv(key, query.kv_column), weight, gradient, size);
    }
  }
};

}  // namespace

AttentionResults attention(const ops::AttentionShape& shape, DType dtype, const std::vector<int32_t>& lengths,
                           const Matrix& q, const Matrix& k, const Matrix& v, const Matrix& dy) {
  const int64_t group = shape.heads / shape.kv_heads;
  const int64_t longest = *std::max_element(lengths.begin(), lengths.end());
  const Problem problem{
      shape, q, k, v, dy, dtype == DType::bf16 ? kBf16Rounding : 0, sum_error(longest * group)};
  AttentionResults results{
      {q.rows, q.columns}, {q.rows, q.columns}, {k.rows, k.columns}, {k.rows, k.columns}};
  int64_t start = 0;
  for (const int32_t length : lengths) {
    for (int64_t head = 0; head < shape.heads; ++head) {
      for (int64_t token = start; token < start + length; ++token) {
        const int64_t first_key = shape.window > 0 ? std::max(start, token - shape.window + 1) : start;
        problem.add({token, head * shape.head_size, head / group * shape.head_size, first_key}, results);
      }
    }
    start += length;
  }
  return results;
}

}  // namespace strata::conformance::reference
