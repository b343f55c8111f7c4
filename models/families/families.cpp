#include "models/families/families.h"

#include "core/text.h"

namespace strata::models {
namespace {

constexpr BuiltInFamily kFamilies[] = {
    {"gpt2", describe_gpt2},   {"llama", describe_llama}, {"mistral", describe_mistral},
    {"qwen2", describe_qwen2}, {"qwen3", describe_qwen3},
};

}  // namespace

std::span<const BuiltInFamily> built_in_families() {
  return kFamilies;
}

const BuiltInFamily& find_built_in(const ConfigReader& config, std::span<const Family> others) {
  const std::string type = config.text("model_type");
  std::vector<std::string_view> known;
  for (const Family& family : others) known.push_back(family.model_type);
  for (const BuiltInFamily& family : kFamilies) {
    if (family.model_type == type) return family;
    known.push_back(family.model_type);
  }
  throw config.unsupported("model_type", fmt::format("It has {}.", list_of(known, "and")));
}

MlpSpec::Activation read_activation(const ConfigReader& config, std::string_view key,
                                    const std::string& fallback) {
  const std::string name = config.text(key, fallback);
  if (name == "silu" || name == "swish") return MlpSpec::Activation::silu;
  if (name == "gelu_new" || name == "gelu_pytorch_tanh" || name == "gelu_fast")
    return MlpSpec::Activation::gelu_tanh;
  throw config.unsupported(key, "It has silu, swish, gelu_new, gelu_fast and gelu_pytorch_tanh.");
}

}  // namespace strata::models
