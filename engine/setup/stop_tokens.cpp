#include "engine/setup/stop_tokens.h"

#include <algorithm>

#include "core/error.h"
#include "core/json_fields.h"
#include "data/chat/chat_template.h"
#include "data/token_batch.h"
#include "models/files/exported_config.h"

namespace strata::engine {
namespace {

constexpr char kEndKey[] = "eos_token_id";

std::vector<int32_t> ids_at(const Json& config, std::string_view key) {
  std::vector<int32_t> ids;
  const Json& stated = member_at(config, key);
  for (const Json& id : stated.array() != nullptr ? *stated.array() : Json::Array{stated}) {
    if (id.integer() != nullptr) ids.push_back(static_cast<int32_t>(*id.integer()));
  }
  return ids;
}

// No file states them, so they are read off short conversations: some templates end a tool call, or an
// earlier answer, with another token than the last answer.
std::vector<int32_t> ends_of_turns(const data::Tokenizer& tokenizer, const Json::Object& variables) {
  if (!data::ChatTemplate::is_among_files_of(tokenizer)) return {};
  const Json samples = Json::parse(R"({
    "question": {"role": "user", "content": "a"},
    "answer": {"role": "assistant", "content": "b"},
    "call": {"role": "assistant", "content": "", "tool_calls": [
      {"id": "123456789", "type": "function", "function": {"name": "f", "arguments": {"x": "y"}}}]},
    "tools": [{"type": "function", "function": {"name": "f", "description": "d", "parameters": {
      "type": "object", "properties": {"x": {"type": "string", "description": "d"}}, "required": ["x"]}}}]})",
                                   "sample conversations");
  std::vector<int32_t> ids;
  const Json &question = *samples.find("question"), &answer = *samples.find("answer");
  const data::Conversation conversations[] = {
      {.messages = {question, answer}, .is_trained = {false, true}},
      {.messages = {question, *samples.find("call")},
       .tools = *samples.find("tools"),
       .is_trained = {false, true}},
      {.messages = {question, answer, question, answer}, .is_trained = {false, true, false, false}}};
  for (const data::Conversation& conversation : conversations) {
    try {
      std::vector<int32_t> labels =
          data::ChatTemplate(tokenizer, {.variables = variables}).encode(conversation).labels;
      std::erase(labels, data::kIgnoredLabel);
      if (!labels.empty() && tokenizer.is_added(labels.back())) ids.push_back(labels.back());
    } catch (const InputError&) {
      continue;  // such a turn cannot have been trained either
    }
  }
  return ids;
}

// The id that now stands for what `id` did in the model's own files.
std::optional<int32_t> translate(int32_t id, const Tokenizers& tokenizers) {
  if (id < 0) return std::nullopt;
  if (tokenizers.original == nullptr) return tokenizers.used->is_added(id) ? std::optional(id) : std::nullopt;
  const std::string text = tokenizers.original->decode({&id, 1});
  return tokenizers.used->decode({&id, 1}) == text ? id : token_with_text(*tokenizers.used, text);
}

// The padding id of config.json stays: it decides which row of the embedding is not trained.
ServingConfigs translate(const ServingConfigs& stated, const std::filesystem::path& folder,
                         const Tokenizers& tokenizers) {
  const auto has_moved = [&](const char* key) {
    return std::ranges::any_of(ids_at(stated.generation, key),
                               [&](int32_t id) { return translate(id, tokenizers) != id; });
  };
  if (!has_moved(kEndKey) && !has_moved("bos_token_id") && !has_moved("pad_token_id")) return stated;

  ServingConfigs result = stated;
  Json::Array ends;
  if (const std::optional<int32_t> end = tokenizers.used->end_of_sequence()) ends.emplace_back(*end);
  const Json end = ends.empty() ? Json() : ends.front();
  for (const int32_t id : ids_at(stated.generation, kEndKey)) {
    if (const std::optional<int32_t> now = translate(id, tokenizers)) ends.emplace_back(*now);
  }
  result.model.set(kEndKey, ends.size() > 1 ? Json(ends) : ends.empty() ? Json() : ends.front());
  if (has_moved("bos_token_id")) {
    const std::vector<int32_t> opening = tokenizers.used->encode("");
    result.model.set("bos_token_id", opening.empty() ? end : Json(opening.front()));
  }
  result.generation = models::exported_generation_config(result.model, folder, /*keeps_token_ids=*/false);
  if (has_moved("pad_token_id")) result.generation.set("pad_token_id", end);
  return result;
}

}  // namespace

std::vector<int32_t> ServingConfigs::stop_tokens() const {
  return ids_at(generation, kEndKey);
}

std::optional<int32_t> token_with_text(const data::Tokenizer& tokenizer, std::string_view text) {
  const std::vector<int32_t> ids = tokenizer.encode_spans(text, {});
  return ids.size() == 1 ? std::optional(ids.front()) : std::nullopt;
}

ServingConfigs serving_configs(const Json& config, const std::filesystem::path& folder,
                               const Tokenizers& tokenizers, const Json::Object& variables,
                               std::span<const int32_t> answer_ends) {
  // An empty path would stand for the working directory.
  const std::filesystem::path source = folder.empty() ? "/dev/null" : folder;
  ServingConfigs configs = {config,
                            models::exported_generation_config(config, source, /*keeps_token_ids=*/true)};
  if (tokenizers.used == nullptr) return configs;
  if (tokenizers.is_replaced) configs = translate(configs, source, tokenizers);

  std::vector<int32_t> trained = ends_of_turns(*tokenizers.used, variables);
  trained.insert(trained.end(), answer_ends.begin(), answer_ends.end());
  if (const std::optional<int32_t> end = tokenizers.used->end_of_sequence()) trained.push_back(*end);
  for (Json* file : {&configs.model, &configs.generation}) {
    const std::vector<int32_t> stated = ids_at(*file, kEndKey);
    std::vector<int32_t> ends;
    for (const std::vector<int32_t>& ids : {stated, trained}) {
      for (const int32_t id : ids) {
        if (std::ranges::count(ends, id) == 0) ends.push_back(id);
      }
    }
    if (ends != stated)
      file->set(kEndKey, ends.size() == 1 ? Json(ends.front()) : Json(Json::Array(ends.begin(), ends.end())));
  }
  return configs;
}

}  // namespace strata::engine
