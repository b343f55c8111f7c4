#include "engine/checkpoints/saved_model.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <optional>
#include <sstream>

#include "core/text.h"
#include "models/files/safetensors.h"

namespace strata::engine {
namespace {

constexpr std::string_view kTokensPart = ", tokens ", kTokenizerPart = ", the adapter's tokenizer",
                           kBasePart = ", base ", kCarriedPart = ", carried ";

// Removes `label` and what follows it from `text`, and gives the latter.
std::optional<std::string> take_last_part(std::string& text, std::string_view label) {
  const size_t at = text.find(label);
  if (at == std::string::npos) return std::nullopt;
  std::string part = text.substr(at + label.size());
  text.resize(at);
  return part;
}

}  // namespace

using checkpoint::Manifest;
using checkpoint::SavedTensor;

void check_tensors(const Manifest& manifest, const std::vector<models::Parameter>& parameters,
                   const std::vector<std::string_view>& kinds, std::string_view source) {
  const checkpoint::TensorIndex index(manifest);
  for (const models::Parameter& parameter : parameters) {
    for (const std::string_view kind : kinds) {
      const SavedTensor* tensor = index.find(parameter.name, kind);
      if (tensor != nullptr && tensor->shape == parameter.checkpoint_shape()) continue;
      throw InputError("{} does not fit the model: its tensor {} ({}) {}, and should have the shape {}.",
                       source, quote(parameter.name), kind,
                       tensor ? "has the shape " + models::format_shape(tensor->shape) : "is missing",
                       models::format_shape(parameter.checkpoint_shape()));
    }
  }
}

std::vector<const checkpoint::StoredFile*> attachments_in(const Manifest& manifest) {
  std::vector<bool> holds_tensors(manifest.files.size());
  for (const SavedTensor& tensor : manifest.tensors) {
    for (const checkpoint::Extent& extent : tensor.extents) holds_tensors[extent.file] = true;
  }
  std::vector<const checkpoint::StoredFile*> files;
  for (size_t file = 0; file < manifest.files.size(); ++file) {
    // A rank's share may be all padding.
    if (!holds_tensors[file] && !manifest.files[file].name.ends_with(".bin"))
      files.push_back(&manifest.files[file]);
  }
  return files;
}

DType lossless_dtype(DType source, DType precision, bool has_adapters) {
  return precision != DType::f32 && !has_adapters ? source : DType::f32;
}

// The key has no word for fp16, and stays `auto`.
DType export_dtype_of(const Manifest& manifest) {
  const checkpoint::SavedSetting* setting = manifest.find_setting("export.dtype");
  if (setting == nullptr || setting->value == "fp32") return DType::f32;
  const DType dtype = setting->value == "bf16" ? DType::bf16 : DType::f16;
  if (!setting->was_auto) return dtype;
  // Version 0.1 settled `auto` as the source's dtype.
  const auto precision = manifest.value_of("train.precision");
  return lossless_dtype(dtype, precision == "bf16" || precision == "fp8" ? DType::bf16 : DType::f32,
                        std::ranges::any_of(manifest.tensors, [](const SavedTensor& each) {
                          return each.name.ends_with(models::kLoraA);
                        }));
}

models::ReadParameter weights_in(const std::shared_ptr<checkpoint::Reader>& reader) {
  std::map<std::string_view, const SavedTensor*> tensors;
  for (const SavedTensor& tensor : reader->manifest().tensors) {
    if (tensor.kind == checkpoint::kWeights) tensors[tensor.name] = &tensor;
  }
  return [reader, tensors](const models::Parameter& parameter, int64_t first, std::span<float> values) {
    reader->read(*tensors.at(parameter.name), first, values);
  };
}

ModelIdentity ModelIdentity::parse(std::string text) {
  ModelIdentity identity;
  identity.carried_digest = take_last_part(text, kCarriedPart).value_or("");
  identity.base_digest = take_last_part(text, kBasePart).value_or("");
  identity.has_adapter_tokenizer = take_last_part(text, kTokenizerPart).has_value();
  std::istringstream ids(take_last_part(text, kTokensPart).value_or(""));
  for (int32_t id = 0; ids >> id;) identity.tokens.push_back(id);
  identity.start = std::move(text);
  return identity;
}

std::string ModelIdentity::to_text() const {
  std::string text = start;
  if (!tokens.empty()) text += fmt::format("{}{}", kTokensPart, fmt::join(tokens, " "));
  if (has_adapter_tokenizer) text += kTokenizerPart;
  if (!base_digest.empty()) text += fmt::format("{}{}", kBasePart, base_digest);
  if (!carried_digest.empty()) text += fmt::format("{}{}", kCarriedPart, carried_digest);
  return text;
}

}  // namespace strata::engine
