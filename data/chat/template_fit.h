#pragma once

// Fits a conversation to a chat template, so that the template writes all of it, once and in its own syntax.

#include <optional>
#include <string>
#include <vector>

#include "data/chat/call_limits.h"
#include "data/chat/chat_template.h"
#include "data/chat/thinking_fit.h"

namespace strata::data {

class TemplateFit {
 public:
  // Learns what the template wants by rendering small conversations. Keeps a reference to it.
  TemplateFit(const ChatTemplate& chat, const Tokenizer& tokenizer);

  // Gives calls, their arguments and their ids the form that the template reads, puts thinking
  // where it looks for that, and removes an end token that it would repeat. Returns whether anything
  // changed.
  bool adjust(Conversation& conversation) const;

  // Whether it has something that the template may well not write. Renders nothing.
  bool may_lose(const Conversation& conversation) const;

  // Refuses a conversation whose tools, calls, some whole message or a part of one make no difference to its
  // rendering, or whose calls the template writes wrongly.
  void refuse_losses(const Conversation& conversation) const;

 private:
  std::string render_or_nothing(const Conversation& conversation, bool add_generation_prompt = false) const;
  std::string render_call(const Json& arguments, const std::optional<Json>& content, const char* id) const;
  bool set_empty_content(Json& message) const;
  bool remove_end_token(Json& message) const;
  void refuse_lost_fields(const Conversation& conversation, const std::string& text) const;

  const ChatTemplate& chat_;
  ThinkingFit thinking_;
  CallLimits call_limits_;
  std::optional<Json> empty_content_;  // of a turn that only calls: absent, "" or null, as the template wants
  bool takes_empty_text_ = false;      // there
  bool needs_long_ids_ = false;        // of nine characters, as Mistral's templates do
  bool writes_tools_ = false;
  bool writes_object_arguments_ = false;
  bool writes_string_arguments_ = false;  // as they are, with no quotes added
  bool writes_thinking_with_calls_ = false;
  std::vector<std::string> end_tokens_;  // none if the template does not end an answer with a token
};

}  // namespace strata::data
