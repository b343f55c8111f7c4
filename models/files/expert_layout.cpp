#include "models/files/expert_layout.h"

#include <fmt/format.h>

#include <algorithm>

namespace strata::models {
namespace {

constexpr std::string_view kFormNames[] = {"separate", "mixtral", "fused", "interleaved"};
constexpr std::string_view kMlp = ".mlp.", kSparseBlock = ".block_sparse_moe.";

// EXPERTS.NUMBER.MODULE.END
struct ExpertName {
  std::string experts;
  int64_t number = 0;
  bool is_gate_up = false;
  std::string end;  // with its dot, such as ".weight" or kLoraA
};

std::optional<ExpertName> parse_expert_name(const std::string& name) {
  constexpr std::string_view kExperts = ".experts";
  const std::string plain = without_expert_number(name);
  if (plain.size() == name.size()) return {};
  const size_t length = name.rfind(".experts.") + kExperts.size();
  const std::string rest = plain.substr(length);
  for (const std::string_view module : {kGateUp, kDown}) {
    if (!rest.starts_with(module)) continue;
    return ExpertName{name.substr(0, length), std::stoll(name.substr(length + 1)), module == kGateUp,
                      rest.substr(module.size())};
  }
  return {};
}

// The gate's rows go to the even places of `part`, and the others to the odd ones.
std::vector<StoredPart> interleave(const StoredPart& part) {
  std::vector<StoredPart> halves(2, part);
  for (const int half : {0, 1}) {
    halves[half].rows = part_of(part.rows.count, 2, half);
    halves[half].first += half * part.row_stride;
    halves[half].row_stride *= 2;
  }
  return halves;
}

std::vector<StoredPart> separate_parts(const Parameter& parameter, const ExpertName& name, bool is_mixtral) {
  using Names = std::vector<std::string_view>;
  const Names modules = name.is_gate_up ? (is_mixtral ? Names{"w1", "w3"} : Names{"gate_proj", "up_proj"})
                                        : Names{is_mixtral ? "w2" : "down_proj"};
  std::vector<StoredPart> parts;
  for (const std::string_view module : modules) {
    StoredPart part = {.tensor = fmt::format("{}.{}.{}{}", name.experts, name.number, module, name.end),
                       .shape = parameter.shape,
                       .rows = part_of(parameter.shape[0], std::ssize(modules), std::ssize(parts)),
                       .row_stride = parameter.row_length()};
    part.shape[0] = part.rows.count;
    parts.push_back(std::move(part));
  }
  return parts;
}

std::vector<StoredPart> fused_parts(const Parameter& parameter, const ExpertName& name, int64_t experts,
                                    bool is_interleaved) {
  const bool is_bias = parameter.shape.size() == 1;
  StoredPart part = {.tensor = fmt::format("{}{}{}", name.experts, name.is_gate_up ? kGateUp : kDown,
                                           is_bias ? "_bias" : ""),
                     .shape = parameter.shape,
                     .rows = {0, parameter.shape[0]},
                     .first = name.number * parameter.elements(),
                     .row_stride = parameter.row_length()};
  if (is_interleaved) {
    std::ranges::reverse(part.shape);
    part.row_stride = 1;
    part.column_stride = parameter.shape[0];
    part.block = {part.first, parameter.elements()};
  }
  part.shape.insert(part.shape.begin(), experts);
  return is_interleaved && name.is_gate_up ? interleave(part) : std::vector{part};
}

// An expert has neighbouring rows of A, [experts * rank, inputs], and every experts-th column of B,
// [outputs, rank * experts].
std::vector<StoredPart> adapter_parts(const Parameter& parameter, const ExpertName& name, int64_t experts,
                                      bool is_inner, bool is_interleaved) {
  StoredPart part = {.tensor = fmt::format("{}{}{}", name.experts, is_inner ? kInnerAdapter : "", name.end),
                     .shape = parameter.shape,
                     .rows = {0, parameter.shape[0]}};
  if (name.end == kLoraA) {
    part.shape[0] *= experts;
    part.first = name.number * parameter.elements();
    part.row_stride = parameter.row_length();
    return {part};
  }
  part.shape[1] *= experts;
  part.first = name.number;
  part.row_stride = part.shape[1];
  part.column_stride = experts;
  part.block = {0, experts * parameter.elements()};
  return is_interleaved && name.is_gate_up ? interleave(part) : std::vector{part};
}

std::string replace_once(std::string name, std::string_view from, std::string_view to) {
  const size_t at = name.find(from);
  return at == std::string::npos ? name : name.replace(at, from.size(), to);
}

}  // namespace

ExpertLayout::ExpertLayout(const std::vector<Parameter>& parameters) {
  for (const Parameter& parameter : parameters) {
    const std::optional<ExpertName> name = parse_expert_name(parameter.name);
    if (!name) continue;
    Layer& layer = layers_[name->experts];
    layer.experts = std::max(layer.experts, name->number + 1);
    layer.adapts_down |= parameter.is_adapter && !name->is_gate_up;
  }
}

std::vector<StoredPart> ExpertLayout::parts_of(const Parameter& parameter, ExpertFiles form) const {
  const std::optional<ExpertName> name = parse_expert_name(parameter.name);
  if (!name) return {};
  const Layer& layer = layers_.at(name->experts);
  const bool is_interleaved = form == ExpertFiles::interleaved;
  if (parameter.is_adapter)
    return adapter_parts(parameter, *name, layer.experts, name->is_gate_up && layer.adapts_down,
                         is_interleaved);
  if (is_interleaved || form == ExpertFiles::fused)
    return fused_parts(parameter, *name, layer.experts, is_interleaved);
  return separate_parts(parameter, *name, form == ExpertFiles::mixtral);
}

std::string name_in_files(std::string name, ExpertFiles form) {
  return form == ExpertFiles::mixtral ? replace_once(std::move(name), kMlp, kSparseBlock) : name;
}

std::string name_in_memory(std::string name, ExpertFiles form) {
  return form == ExpertFiles::mixtral ? replace_once(std::move(name), kSparseBlock, kMlp) : name;
}

std::string_view name_of_form(ExpertFiles form) {
  return kFormNames[static_cast<int>(form)];
}

std::optional<ExpertFiles> form_named(std::string_view name) {
  const auto* found = std::ranges::find(kFormNames, name);
  if (found == std::end(kFormNames)) return {};
  return static_cast<ExpertFiles>(found - kFormNames);
}

}  // namespace strata::models
