#include "engine/checkpoints/model_identity.h"

#include <fmt/format.h>

#include <optional>
#include <sstream>

namespace strata::engine {
namespace {

constexpr std::string_view kTokensPart = ", tokens ", kTokenizerPart = ", the adapter's tokenizer",
                           kBasePart = ", base ";

// Removes `label` and what follows it from `text`, and gives the latter.
std::optional<std::string> take_last_part(std::string& text, std::string_view label) {
  const size_t at = text.find(label);
  if (at == std::string::npos) return std::nullopt;
  std::string part = text.substr(at + label.size());
  text.resize(at);
  return part;
}

}  // namespace

ModelIdentity ModelIdentity::parse(std::string text) {
  ModelIdentity identity;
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
  return text;
}

}  // namespace strata::engine
