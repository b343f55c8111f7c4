// The value of model.rope_scaling. The model's family checks what the members mean.

#include <algorithm>

#include "core/text.h"
#include "job/key_types.h"

namespace strata::job::key_types {

Format<Json::Object> rope_scaling() {
  const auto parse = [](const Setting& value, const PathRules& /*paths*/) -> std::optional<Json::Object> {
    if (means_off(value)) return Json::Object();
    if (value.kind != Setting::Kind::map) return std::nullopt;
    const std::vector<std::string> members = {"rope_type",
                                              "type",
                                              "factor",
                                              "rope_theta",
                                              "max_position_embeddings",
                                              "original_max_position_embeddings",
                                              "attention_factor",
                                              "beta_fast",
                                              "beta_slow",
                                              "mscale",
                                              "mscale_all_dim",
                                              "truncate",
                                              "low_freq_factor",
                                              "high_freq_factor",
                                              "short_factor",
                                              "long_factor"};
    for (const Setting& member : value.items) {
      check_not_repeated(value, member, "model.rope_scaling");
      if (std::ranges::count(members, member.name) == 0)
        refuse(member, "{} is no key of model.rope_scaling. {}", quote(member.name),
               suggest(member.name, members));
    }
    return *to_json(value).object();
  };
  return {.accepts = "the keys of a config's rope_scaling, as in {rope_type: yarn, factor: 4}",
          .parse = parse,
          .print = from_json,
          .has_members = true};
}

}  // namespace strata::job::key_types
