#pragma once

// Templates read an answer's thinking from a field of the message, or, as Mistral's do, from parts of its
// content. Rows may have it in either place.

#include <functional>
#include <string>

#include "data/chat/chat_template.h"

namespace strata::data {

class ThinkingFit {
 public:
  // `render` gives "" for a conversation that the template refuses.
  explicit ThinkingFit(const std::function<std::string(const Conversation&)>& render);

  // Whether the template writes a part of thinking in its place, between two marks.
  bool writes_parts() const { return !open_.empty(); }

  // Turns content that read_parts left as a list into text. Its thinking stays there, between the template's
  // marks, or else moves to the message's field. Returns whether there was such a list.
  bool join_parts(Json& message) const;

  // Moves the thinking from the field to the start of the content, if the template writes parts. Returns
  // whether it did.
  bool move_into_content(Json& message) const;

 private:
  std::string open_;
  std::string close_;
};

void set_thinking(Json& message, const std::string& thinking);

}  // namespace strata::data
