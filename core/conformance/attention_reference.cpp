// Attention, one query of one head at a time. In bf16, a back end may round the probabilities and the
// gradients of the scores before it multiplies by them, as tensor cores require.

#include <algorithm>
#include <limits>

#include "core/conformance/reference.h"

namespace strata::conformance::reference {
namespace {

struct Query {
  int64_t token = 0;
  int64_t head = 0;
  int64_t first_key = 0;
};

struct Softmax {
  std::vector<Bounded> weights;
  std::vector<Bounded> slopes;  // of each score, by its q . k
  Bounded sink_weight, log_sum_exp;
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

Bounded times(Bounded a, Bounded b) {
  return {a.value * b.value, a.error * std::abs(b.value) + std::abs(a.value) * b.error};
}

// to += factor * row
void add_scaled(Bounded* to, Bounded factor, const double* row, int64_t size) {
  for (int64_t i = 0; i < size; ++i) to[i] += {factor.value * row[i], factor.error * std::abs(row[i])};
}

struct Problem {
  const ops::AttentionShape& shape;
  const AttentionInputs& in;
  double rounding;  // relative, of an intermediate result in the working dtype
  double summing;   // relative, of a sum over keys or queries

  // Where the query's head starts in q, k, v and y.
  int64_t kv_head(const Query& query) const { return query.head / (shape.heads / shape.kv_heads); }
  int64_t q_column(const Query& query) const { return query.head * shape.head_size; }
  int64_t k_column(const Query& query) const { return kv_head(query) * shape.head_size; }
  int64_t v_column(const Query& query) const { return kv_head(query) * shape.value_size; }
  int64_t y_column(const Query& query) const { return query.head * shape.value_size; }

  Softmax softmax(const Query& query) const {
    Softmax result;
    const double sink = shape.has_sinks ? in.sinks(0, query.head) : -std::numeric_limits<double>::infinity();
    double largest = sink;
    double score_error = 0;
    for (int64_t key = query.first_key; key <= query.token; ++key) {
      const Bounded product =
          dot(&in.q(query.token, q_column(query)), &in.k(key, k_column(query)), shape.head_size);
      Bounded score{product.value * shape.scale, product.error * shape.scale};
      Bounded& slope = result.slopes.emplace_back(Bounded{shape.scale});
      if (shape.cap > 0) {
        // A tanh that is made from an exponential errs by a few roundings of 1, however small it is.
        const Bounded share{std::tanh(score.value / shape.cap), score.error / shape.cap + 4 * kFp32Rounding};
        score = {shape.cap * share.value, shape.cap * share.error};
        slope = {shape.scale * (1 - share.value * share.value), shape.scale * 2 * share.error};
      }
      result.weights.push_back({score.value});
      largest = std::max(largest, score.value);
      score_error = std::max(score_error, score.error);
    }
    double total = std::exp(sink - largest);
    for (const Bounded& score : result.weights) total += std::exp(score.value - largest);
    const auto weight_of = [&](double score) {
      const double weight = std::exp(score - largest) / total;
      // The rounding counts twice because the total may be that of the rounded values.
      return Bounded{weight, weight * (score_error + summing + 2 * rounding) +
                                 4 * std::numeric_limits<float>::min()};  // underflow
    };
    for (Bounded& entry : result.weights) entry = weight_of(entry.value);
    result.sink_weight = weight_of(sink);
    result.log_sum_exp = {largest + std::log(total),
                          score_error + summing + rounding + 4 * kFp32Rounding * std::abs(largest)};
    return result;
  }

  void add_values(const Query& query, const Softmax& softmax, Bounded* y) const {
    for (int64_t key = query.first_key; key <= query.token; ++key)
      add_scaled(y, softmax.weights[key - query.first_key], &in.v(key, v_column(query)), shape.value_size);
  }

  // dy . y, which back ends take from their own, rounded y. Its elements err independently.
  Bounded output_dot(const Query& query, const Bounded* y) const {
    Bounded result;
    double squares = 0;
    for (int64_t i = 0; i < shape.value_size; ++i) {
      const double gradient = in.dy(query.token, y_column(query) + i);
      const double error = std::abs(gradient) * (y[i].error + rounding * std::abs(y[i].value));
      result += {gradient * y[i].value, error};
      squares += error * error;
    }
    result.error = std::min(result.error, 2 * std::sqrt(squares));
    return result;
  }

  void add(const Query& query, AttentionResults& results) const {
    const Softmax own = softmax(query);
    Bounded* y = &results.y(query.token, y_column(query));
    add_values(query, own, y);
    results.log_sum_exp(query.token, query.head) = own.log_sum_exp;

    const Bounded mean = output_dot(query, y);
    results.dsinks(0, query.head) += times(own.sink_weight, {-mean.value, mean.error});
    const double* gradient = &in.dy(query.token, y_column(query));
    for (int64_t key = query.first_key; key <= query.token; ++key) {
      const Bounded &weight = own.weights[key - query.first_key], &slope = own.slopes[key - query.first_key];
      const Bounded dweight = dot(gradient, &in.v(key, v_column(query)), shape.value_size);
      const Bounded dproduct =
          times(slope, times(weight, {dweight.value - mean.value, dweight.error + mean.error}));
      add_scaled(&results.dq(query.token, q_column(query)), dproduct, &in.k(key, k_column(query)),
                 shape.head_size);
      add_scaled(&results.dk(key, k_column(query)), dproduct, &in.q(query.token, q_column(query)),
                 shape.head_size);
      add_scaled(&results.dv(key, v_column(query)), weight, gradient, shape.value_size);
    }
  }
};

Problem problem_of(const ops::AttentionShape& shape, DType dtype, const AttentionInputs& in,
                   int64_t longest) {
  return {shape, in, dtype == DType::bf16 ? kBf16Rounding : 0,
          sum_error(longest * shape.heads / shape.kv_heads)};
}

}  // namespace

AttentionResults attention(const ops::AttentionShape& shape, DType dtype, const std::vector<int32_t>& lengths,
                           const AttentionInputs& in) {
  const Problem problem = problem_of(shape, dtype, in, *std::max_element(lengths.begin(), lengths.end()));
  const auto like = [](const Matrix& x) { return Expected(x.rows, x.columns); };
  AttentionResults results{like(in.dy), {in.q.rows, shape.heads}, like(in.q), like(in.k),
                           like(in.v),  {1, shape.heads}};
  int64_t start = 0;
  for (const int32_t length : lengths) {
    for (int64_t head = 0; head < shape.heads; ++head) {
      for (int64_t token = start; token < start + length; ++token)
        problem.add({token, head, shape.window > 0 ? std::max(start, token - shape.window + 1) : start},
                    results);
    }
    start += length;
  }
  return results;
}

Expected cached_attention(const ops::AttentionShape& shape, DType dtype, const AttentionInputs& in) {
  const Problem problem = problem_of(shape, dtype, in, in.k.rows);
  Expected y(1, shape.heads * shape.value_size);
  for (int64_t head = 0; head < shape.heads; ++head) {
    const Query query{in.k.rows - 1, head};
    problem.add_values(query, problem.softmax(query), &y(0, problem.y_column(query)));
  }
  return y;
}

}  // namespace strata::conformance::reference
