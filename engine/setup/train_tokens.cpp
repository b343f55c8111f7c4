#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "core/text.h"
#include "engine/checkpoints/saved_model.h"
#include "engine/setup/defaults.h"
#include "engine/setup/tuning.h"
#include "models/untrained_rows.h"

namespace strata::engine {
namespace {

std::vector<int32_t> listed_tokens(const Job& job, const Json::Array& listed, const ModelInputs& inputs) {
  std::set<int32_t> ids;
  for (const Json& token : listed) {
    std::optional<int64_t> id;
    if (token.integer() != nullptr) id = *token.integer();
    if (token.string() != nullptr && inputs.tokenizer() != nullptr)
      id = token_with_text(*inputs.tokenizer(), *token.string());
    if (!id || *id >= inputs.model().vocabulary_size) {
      throw InputError(
          "{}.train_tokens has {}, which is not one token of this model. Use an id below {}, the text of a "
          "single token, or auto.",
          job.locate("model.lora"), token.string() != nullptr ? quote(*token.string()) : token.dump(),
          inputs.model().vocabulary_size);
    }
    ids.insert(static_cast<int32_t>(*id));
  }
  if (!ids.empty() && token_tables(inputs.model()).empty())
    throw InputError("{}.train_tokens lists rows of tables that model.freeze names. Remove one of the two.",
                     job.locate("model.lora"));
  return {ids.begin(), ids.end()};
}

// Of a larger source it reads evenly spread documents, so that the start takes seconds.
void mark_used_tokens(const data::Dataset& dataset, std::vector<bool>& is_used) {
  constexpr int64_t kMostTokens = int64_t{1} << 28, kTokensPerRead = int64_t{1} << 16;
  const int64_t stride = 1 + dataset.token_count() / kMostTokens;
  data::ExtentCursor extents(dataset.store());
  std::vector<int32_t> ids;
  for (int64_t document = 0; document < dataset.document_count(); document += stride) {
    const data::DocumentExtent& extent = extents.at(document);
    for (int64_t first = 0; first < std::min(extent.length, kMostTokens); first += kTokensPerRead) {
      ids.resize(std::min(kTokensPerRead, extent.length - first));
      dataset.store().read_ids(extent, first, ids);
      for (const int32_t id : ids) {
        if (id >= 0 && id < std::ssize(is_used)) is_used[id] = true;
      }
    }
  }
}

std::vector<int32_t> find_untrained_tokens(const Job& job, const ModelInputs& inputs, Datasets& datasets,
                                           Reporter& reporter) {
  const Model& model = inputs.model();
  const std::vector<std::string> tables = token_tables(model);
  if (job.model.from.empty() || tables.empty()) return {};
  std::vector<bool> is_used(model.vocabulary_size), is_added(model.vocabulary_size);
  for (const data::Dataset& dataset : datasets.train()) mark_used_tokens(dataset, is_used);

  const data::Tokenizer* tokenizer = inputs.tokenizer();
  const std::unique_ptr<data::Tokenizer> original = inputs.original_tokenizer();
  std::vector<int32_t> used;
  std::set<int32_t> found;
  for (int32_t id = 0; id < model.vocabulary_size; ++id) {
    is_added[id] = tokenizer != nullptr && (id >= tokenizer->vocabulary_size() || tokenizer->is_added(id));
    if (!is_used[id]) continue;
    used.push_back(id);
    // Whatever its row has learnt was for another token.
    if (is_added[id] && original && original->decode({&id, 1}) != tokenizer->decode({&id, 1}))
      found.insert(id);
  }

  const InitialWeights weights = inputs.open_weights(reporter).value();
  for (const models::Parameter& table : model.base_parameters()) {
    if (std::ranges::none_of(tables, [&](const std::string& name) { return table.name == name + ".weight"; }))
      continue;
    for (const int32_t id : models::find_untrained_rows(table, weights.read, used, is_added))
      found.insert(id);
  }
  return {found.begin(), found.end()};
}

std::string describe_tokens(const std::vector<int32_t>& ids, const data::Tokenizer* tokenizer) {
  constexpr size_t kMostShown = 8;
  std::vector<std::string> names;
  for (const int32_t& id : std::span(ids).first(std::min(ids.size(), kMostShown)))
    names.push_back(tokenizer != nullptr ? quote(tokenizer->decode({&id, 1})) : std::to_string(id));
  if (ids.size() > kMostShown) names.push_back(fmt::format("and {} more", ids.size() - kMostShown));
  return fmt::format("{}", fmt::join(names, ", "));
}

}  // namespace

void settle_train_tokens(const Job& job, ModelInputs& inputs, const checkpoint::Manifest* earlier,
                         Datasets& datasets, Ranks& ranks) {
  if (!job.model.lora) return;
  const Auto<Json::Array>& listed = job.model.lora->train_tokens;
  const std::string chosen = ranks.together([&] {
    if (!ranks.is_first()) return std::string();
    if (earlier == nullptr) {
      return pack(listed ? listed_tokens(job, *listed, inputs)
                         : find_untrained_tokens(job, inputs, datasets, ranks.reporter()));
    }
    const std::vector<int32_t> before = ModelIdentity::parse(earlier->identity.model).tokens;
    if (listed && listed_tokens(job, *listed, inputs) != before) {
      throw InputError(
          "{}.train_tokens is {}, but the run trains the rows of [{}]. Use auto, or start a new run with "
          "output=FOLDER.",
          job.locate("model.lora"), Json(*listed).dump(), fmt::join(before, ", "));
    }
    return pack(before);
  });
  const auto ids = unpack<int32_t>(ranks.group().from_first(chosen));
  if (ids.empty()) return;
  inputs.train_tokens(ids);
  ranks.reporter().fact(
      "tokens", fmt::format("LoRA also trains the rows of {}{}", describe_tokens(ids, inputs.tokenizer()),
                            listed ? "" : ", which the base model has not learnt"));
}

}  // namespace strata::engine
