#pragma once

// Tool calls, from the ways in which files keep them to the one that a chat template reads.

#include <string>

#include "core/json.h"

namespace strata::data {

inline constexpr size_t kMostCalls = 1024;  // that are gathered into one turn

// A tool or a call within {"type": "function", "function": ...}, if it is not already.
Json as_function(const Json& item);

// The reverse: what such a wrapper holds, or else the item itself.
const Json& function_of(const Json& item);

// Gives the arguments of a call that name, if they have another. Returns whether it did.
bool name_arguments(Json& call);

// A turn that has a role of its own for calling tools.
struct CallTurn {
  std::string thinking;  // from <think> and </think>
  std::string text;      // whatever else comes before the calls
  Json::Array calls;
  bool has_renamed_arguments = false;  // see name_arguments
};

// `content` is a call or a list of calls, or text that ends with that as JSON or within <tool_call> tags.
CallTurn read_call_turn(const Json& content);

// Gives each call's arguments as an object, or as JSON in a string. Returns whether any changed. Text that is
// no JSON object is an InputError, unless it `may_stay`.
bool set_argument_form(Json& message, bool as_string, bool may_stay);

// Replaces each call's id that has not nine characters, in its result too. Results that name no call are
// taken in order. Returns whether any changed.
bool give_long_ids(Json::Array& messages);

}  // namespace strata::data
