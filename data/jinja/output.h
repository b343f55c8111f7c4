#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "data/jinja/value.h"

namespace strata::data::jinja {

struct Rendering {
  // Bytes that were written in one go about one thing.
  struct Run {
    size_t begin;
    size_t end;
    Value subject;      // the innermost tagged mapping that a loop was at; else the outermost mapping; else
                        // undefined
    bool is_generated;  // within {% generation %}

    int64_t tag() const { return subject.dict() != nullptr ? subject.dict()->tag : -1; }
  };

  std::string text;
  std::vector<Run> runs;  // in order, covering the text
};

// Builds a Rendering. Some templates gather all their text in an attribute of a namespace, and write that at
// the end. So what is appended to such a *draft* has its runs too, which are found again when it is written.
class Output {
 public:
  void write(std::string_view text, const Value& subject, bool is_generated, Budget& budget);

  // The attribute `name` of a namespace is set to `value`.
  void follow_draft(const Members* owner, std::string_view name, const Value& value, const Value& subject,
                    Budget& budget);

  Rendering finish() { return std::move(result_); }

 private:
  struct Draft {
    Value text = "";
    std::vector<Rendering::Run> runs;
    int64_t first_tag = -1;
    bool has_several_tags = false;  // else it holds just a part of one message, to be put in its place later
  };

  void append(std::string_view text, const Value& subject, bool is_generated);

  Rendering result_;
  std::map<std::pair<const Members*, std::string_view>, Draft> drafts_;
};

}  // namespace strata::data::jinja
