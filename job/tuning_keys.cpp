#include "core/text.h"
#include "job/key_types.h"

namespace strata::job::key_types {
namespace {

// A bare whole number is an id, and anything else the text of a token.
Format<Json::Array> token_list() {
  const auto parse = [](const Setting& value, const PathRules& /*paths*/) -> std::optional<Json::Array> {
    Json::Array tokens;
    if (!value.is_quoted && value.text != "0" && means_off(value)) return tokens;
    for (const Setting& item : value.as_list()) {
      if (item.text.empty()) return std::nullopt;
      const Json token = to_json(item);
      if (token.integer() != nullptr ? *token.integer() < 0 : token.string() == nullptr) return std::nullopt;
      tokens.push_back(token);
    }
    return tokens;
  };
  const auto print = [](const Json::Array& tokens) {
    return tokens.empty() ? Setting::bare("none") : from_json(tokens);
  };
  return {"auto, none, or a list of token ids and texts in quotes", parse, print};
}

bool is_dropout(const Setting& value) {
  return value.name == "dropout" || value.name == "lora_dropout";
}

[[noreturn]] void refuse_member(const Setting& value) {
  const std::vector<std::string> members = {"rank", "alpha", "targets", "train_tokens", "experts", "from"};
  const std::string name = to_lower(value.name);
  if (is_dropout(value))
    refuse(value, "model.lora.{} is set, but Strata applies no dropout. Remove it.", value.name);
  const std::string meant = name == "r"                         ? "rank"
                            : name == "lora_alpha"              ? "alpha"
                            : name == "target_modules"          ? "targets"
                            : name == "trainable_token_indices" ? "train_tokens"
                                                                : name;
  refuse(value, "{} is no key of model.lora. {}", quote(value.name), suggest(meant, members));
}

std::optional<Job::Lora> read_members(const Setting& map, const PathRules& paths) {
  Job::Lora lora;
  for (const Setting& value : map.items) {
    check_not_repeated(map, value, "model.lora");
    const std::string name = "model.lora." + value.name;
    const bool is_given = !value.is_auto() && value.kind != Setting::Kind::null;
    if (value.name == "rank") {
      if (is_given) lora.rank = read_value(value, name, whole_or_off(0, Job::Lora::kMostRank), paths);
    } else if (value.name == "alpha") {
      if (is_given) lora.alpha = read_value(value, name, positive(), paths);
    } else if (value.name == "targets") {
      if (!is_given) continue;
      lora.targets = read_value(value, name, name_patterns(), paths);
      if (lora.targets.empty())
        refuse(value, "model.lora.targets is empty. List modules, as in [q_proj, v_proj], or use all.");
      if (lora.targets.size() == 1 && (to_lower(lora.targets[0]) == "all" || lora.targets[0] == "all-linear"))
        lora.targets.clear();
    } else if (value.name == "train_tokens") {
      if (is_given) lora.train_tokens = read_value(value, name, token_list(), paths);
    } else if (value.name == "experts") {
      if (is_given) lora.experts = read_value(value, name, flag(), paths);
    } else if (value.name == "from") {
      if (is_given) lora.from = read_value(value, name, folder(), paths);
    } else if (!is_dropout(value) || !means_off(value)) {
      refuse_member(value);
    }
  }
  if (lora.rank == 0) return std::nullopt;
  return lora;
}

Setting print_lora(const Job& job) {
  if (!job.model.lora) return {};
  const Job::Lora& lora = *job.model.lora;
  Setting map = {.kind = Setting::Kind::map};
  const auto add = [&](const char* name, Setting value) {
    value.name = name;
    map.items.push_back(std::move(value));
  };
  add("rank", lora.rank ? whole(0).print(*lora.rank) : Setting::bare("auto"));
  if (lora.alpha) add("alpha", positive().print(*lora.alpha));
  if (!lora.targets.empty()) add("targets", name_patterns().print(lora.targets));
  if (lora.train_tokens) add("train_tokens", token_list().print(*lora.train_tokens));
  if (!lora.experts) add("experts", flag().print(false));
  if (!lora.from.empty()) add("from", folder().print(lora.from));
  return map;
}

}  // namespace

Format<std::vector<std::string>> name_patterns() {
  using Names = std::vector<std::string>;
  const auto parse = [](const Setting& value, const PathRules& /*paths*/) -> std::optional<Names> {
    if (value.kind == Setting::Kind::map) return std::nullopt;
    Names names;
    if (!value.is_quoted && means_off(value)) return names;
    for (const Setting& item : value.as_list()) {
      if (item.text.empty() || item.text.find('\0') != std::string::npos) return std::nullopt;
      names.push_back(item.text);
    }
    return names;
  };
  const auto print = [](const Names& names) {
    return names.empty() ? Setting{} : from_json(Json::Array(names.begin(), names.end()));
  };
  return {"a name, or a list of names", parse, print};
}

KeyType lora() {
  const auto read = [](const Setting& value, const PathRules& paths, Job& job) {
    if (means_off(value)) {
      job.model.lora.reset();
    } else if (value.kind == Setting::Kind::map) {
      job.model.lora = read_members(value, paths);
    } else if (parse_flag(value.text) == true) {
      job.model.lora.emplace();
    } else {
      return false;
    }
    return true;
  };
  return {.accepts = "true, or {rank, alpha, targets, train_tokens, experts, from}",
          .read = read,
          .write = print_lora,
          .reset = [](Job& job) { job.model.lora.reset(); },
          .has_members = true,
          .members_turn_it_on = true};
}

}  // namespace strata::job::key_types
