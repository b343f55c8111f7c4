#include "models/files/exported_config.h"

#include <algorithm>

#include "core/error.h"

namespace strata {
namespace {

// The keys of generation_config.json that hold token ids.
constexpr std::string_view kTokenIdKeys[] = {
    "bad_words_ids",       "begin_suppress_tokens", "bos_token_id",        "decoder_start_token_id",
    "eos_token_id",        "force_words_ids",       "forced_bos_token_id", "forced_decoder_ids",
    "forced_eos_token_id", "pad_token_id",          "sequence_bias",       "suppress_tokens"};

// What `transformers` takes from config.json for a model that has no generation_config.json.
constexpr const char* kSamplingKeys[] = {
    "do_sample", "length_penalty",     "max_length",  "min_length", "no_repeat_ngram_size",
    "num_beams", "repetition_penalty", "temperature", "top_k",      "top_p"};

Json without(const Json& object, std::span<const std::string_view> keys) {
  Json::Object members = *object.object();
  std::erase_if(members, [&](const auto& member) { return std::ranges::count(keys, member.first) > 0; });
  return members;
}

void copy_if_set(const Json& from, std::string_view key, Json& to) {
  if (const Json* value = from.find(key); value != nullptr && !value->is_null()) to.set(key, *value);
}

// As in `transformers`, a file that cannot be read counts as none.
Json read_generation_config(const std::filesystem::path& folder, const Json& config) {
  try {
    Json stored = Json::read(folder / "generation_config.json");
    if (stored.object() != nullptr) return stored;
  } catch (const InputError&) {  // NOLINT(bugprone-empty-catch)
  }
  Json implied = Json::Object{};
  for (const char* key : kSamplingKeys) copy_if_set(config, key, implied);
  return implied;
}

void add_end_tokens(const Json& object, Json::Array& ids) {
  const Json* stated = object.find("eos_token_id");
  if (stated == nullptr) return;
  for (const Json& id : stated->array() != nullptr ? *stated->array() : Json::Array{*stated}) {
    const auto is_same = [&](const Json& other) { return *other.integer() == *id.integer(); };
    if (id.integer() != nullptr && std::ranges::none_of(ids, is_same)) ids.push_back(id);
  }
}

}  // namespace

Json exported_generation_config(const Json& config, const std::filesystem::path& source_folder,
                                bool keeps_token_ids) {
  Json generation = read_generation_config(source_folder, config);
  if (!keeps_token_ids) generation = without(generation, kTokenIdKeys);
  for (const char* key : {"bos_token_id", "pad_token_id"}) {
    if (generation.find(key) == nullptr) copy_if_set(config, key, generation);
  }
  Json::Array ends;
  add_end_tokens(config, ends);
  add_end_tokens(generation, ends);
  if (!ends.empty()) generation.set("eos_token_id", ends.size() == 1 ? ends.front() : Json(ends));
  return generation;
}

}  // namespace strata
