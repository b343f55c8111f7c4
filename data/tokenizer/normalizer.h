#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "data/tokenizer/section.h"
#include "data/tokenizer/stretch.h"

namespace strata::data {

// The "normalizer" of tokenizer.json: rewrites text before it is split.
class Normalizer {
 public:
  explicit Normalizer(const Section& section);

  // The result is the stretch's own text, or lies in `storage`.
  std::string_view apply(Stretch stretch, std::string& storage) const;

  // What a space becomes, or "" if it stays.
  std::string space_marker() const;

 private:
  struct Step {
    enum class Kind { kNfc, kPrepend, kReplace } kind;
    std::string from;
    std::string to;
  };

  std::vector<Step> steps_;
};

}  // namespace strata::data
