// cuda_traffic: prints the launches and the bytes moved in each pass of a training step, counted on the
// emulated GPU. docs/cuda.md explains the table.

#include <fmt/core.h>

#include <algorithm>
#include <functional>
#include <span>

#include "benchmarks/harness.h"
#include "models/build_model.h"
#include "tests/core/cuda/unit_traffic.h"

namespace strata {
namespace {

// Tokens, sequence length, widths, head size and vocabulary are all the real ones divided by this. So every
// matrix shrinks by one factor, and ratios of bytes stay as they are.
constexpr int64_t kScale = 8;
constexpr int64_t kTokens = 16384 / kScale;
constexpr int64_t kLogitTokens = 8192 / kScale;

struct ScaleModel {
  std::string name;
  int64_t blocks = 0;
  int64_t sequence_length = 0;
  std::string config;  // with one block
};

std::vector<ScaleModel> scale_models() {
  return {{"GPT-2 124M", 12, 1024 / kScale,
           R"({"model_type": "gpt2", "n_layer": 1, "n_embd": 96, "n_head": 12, "n_positions": 128,
               "vocab_size": 6282})"},
          {"Qwen2.5-1.5B", 28, 2048 / kScale,
           R"({"model_type": "qwen2", "num_hidden_layers": 1, "hidden_size": 192, "intermediate_size": 1120,
               "num_attention_heads": 12, "num_key_value_heads": 2, "vocab_size": 18992,
               "tie_word_embeddings": true})"},
          {"Qwen3-1.7B", 28, 2048 / kScale,
           R"({"model_type": "qwen3", "num_hidden_layers": 1, "hidden_size": 256, "intermediate_size": 768,
               "num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 16, "vocab_size": 18992,
               "tie_word_embeddings": true})"}};
}

struct Pass {
  const char* name;
  PassTraffic StepTraffic::*traffic;
  bool in_each_block;
};

constexpr Pass kPasses[] = {{"Embedding, both ways", &StepTraffic::embedding, false},
                            {"Block forward", &StepTraffic::block_forward, true},
                            {"Block backward", &StepTraffic::block_backward, true},
                            {"Head, both ways", &StepTraffic::head, false},
                            {"Update of a block", &StepTraffic::block_update, true},
                            {"Update of the rest", &StepTraffic::other_update, false}};

bool is_attention(const KernelTraffic& row) {
  return row.op.starts_with("attention");
}

std::string label_of(const KernelTraffic& row) {
  if (row.op == row.kernel) return fmt::format("`{}`", row.kernel);
  return fmt::format("{}: `{}`", row.op, row.kernel);
}

// One model's counts.
class Column {
 public:
  explicit Column(const ScaleModel& scaled) : blocks_(scaled.blocks) {
    Reporter quiet;
    const Model model =
        build_model(Json::parse(scaled.config, scaled.name), scaled.name, models::ConfigOrigin::job, quiet);
    step_ = count_step(model, {.tokens = kTokens,
                               .sequence_length = scaled.sequence_length,
                               .logit_tokens = kLogitTokens,
                               .dtype = DType::bf16});
    unit_bytes_ = static_cast<double>(kTokens * model.width * size_of(DType::bf16));
    step_bytes_ = sum(kPasses, true, std::not_fn(is_attention)).bytes();
  }

  const PassTraffic& of(const Pass& pass) const { return step_.*pass.traffic; }

  // The chosen rows of one pass, once; or of several passes, as often as a step runs them.
  template <typename Chosen>
  std::string cells(std::span<const Pass> passes, const Chosen& chosen, bool with_share) const {
    const Total total = sum(passes, passes.size() > 1, chosen);
    if (total.launches == 0) return " | | |";
    const double share = 100 * sum(passes, true, chosen).bytes() / step_bytes_;
    return fmt::format(" {} | {:.1f} + {:.1f} | {} |", total.launches, total.read_bytes / unit_bytes_,
                       total.written_bytes / unit_bytes_, with_share ? fmt::format("{:.1f}%", share) : "");
  }

 private:
  struct Total {
    int64_t launches = 0;
    double read_bytes = 0, written_bytes = 0;

    double bytes() const { return read_bytes + written_bytes; }
  };

  template <typename Chosen>
  Total sum(std::span<const Pass> passes, bool whole_step, const Chosen& chosen) const {
    Total total;
    for (const Pass& pass : passes) {
      const int64_t times = whole_step && pass.in_each_block ? blocks_ : 1;
      for (const KernelTraffic& row : of(pass)) {
        if (!chosen(row)) continue;
        total.launches += times * row.launches;
        total.read_bytes += static_cast<double>(times * row.read_bytes);
        total.written_bytes += static_cast<double>(times * row.written_bytes);
      }
    }
    return total;
  }

  int64_t blocks_;
  StepTraffic step_;
  double unit_bytes_ = 0;
  double step_bytes_ = 0;
};

// The labels that any model has in this pass, within attention or outside it.
std::vector<std::string> labels_in(const std::vector<Column>& columns, const Pass& pass, bool attention) {
  std::vector<std::string> labels;
  for (const Column& column : columns) {
    for (const KernelTraffic& row : column.of(pass)) {
      if (is_attention(row) == attention && std::ranges::count(labels, label_of(row)) == 0)
        labels.push_back(label_of(row));
    }
  }
  return labels;
}

void print_table() {
  std::vector<Column> columns;
  std::string header = "| Emulated, bf16 |", rule = "|---|";
  for (const ScaleModel& scaled : scale_models()) {
    columns.emplace_back(scaled);
    header += fmt::format(" {}: launches | Read + written | Share |", scaled.name);
    rule += "---:|---:|---:|";
  }
  fmt::print("{}\n{}\n", header, rule);

  // A total in bold, and each kernel of a single pass under it.
  const auto print_part = [&](const std::string& title, std::span<const Pass> passes, bool attention) {
    const auto print_row = [&](const std::string& label, const auto& chosen) {
      fmt::print("| {} |", label);
      for (const Column& column : columns) fmt::print("{}", column.cells(passes, chosen, !attention));
      fmt::print("\n");
    };
    print_row(fmt::format("**{}**", title),
              [&](const KernelTraffic& row) { return is_attention(row) == attention; });
    if (passes.size() > 1) return;
    for (const std::string& label : labels_in(columns, passes.front(), attention))
      print_row(label, [&](const KernelTraffic& row) { return label_of(row) == label; });
  };
  for (const Pass& pass : kPasses) print_part(pass.name, {&pass, 1}, false);
  print_part("A step, with every block, without attention", kPasses, false);
  for (const Pass& pass : kPasses) {
    if (!labels_in(columns, pass, true).empty())
      print_part(fmt::format("{}, attention", pass.name), {&pass, 1}, true);
  }

  fmt::print(
      "\nBytes are in units of one bf16 matrix of tokens x width, for a step of {} tokens, counted on models "
      "at 1/{} scale.\nA share is of a step's bytes without attention. On an H100, Qwen's `activation` and "
      "`activation_backward` run\ninside their products.\n",
      kTokens * kScale, kScale);
}

}  // namespace
}  // namespace strata

int main() {
  return strata::exit_status_of(strata::print_table);
}
