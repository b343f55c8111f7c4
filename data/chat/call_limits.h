#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "data/chat/chat_template.h"

namespace strata::data {

// Some chat templates write certain tool calls wrongly, and raise no error.
class CallLimits {
 public:
  // Gives "" for messages that the template refuses.
  using Render = std::function<std::string(Json::Array messages, bool add_generation_prompt)>;

  CallLimits() = default;  // none

  // `call_turn` is an answer with one call, in the form that the template reads.
  CallLimits(const Render& render, const Json& call_turn, std::string_view end_of_sequence);

  // What the template would get wrong in the conversation and the way out, or "". Renders nothing.
  std::string fault_in(const Conversation& conversation) const;

 private:
  bool writes_only_first_call_ = false;  // of a turn, as gpt-oss's does
  bool leaves_call_open_ = false;        // unless another follows it, as DeepSeek-V3's first does
  bool opens_only_first_turn_ = false;   // of those with calls, as DeepSeek-R1's first does
};

}  // namespace strata::data
