#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "data/jinja/value.h"

namespace strata::data::jinja {

struct Token {
  enum class Kind : uint8_t { text, open_output, open_tag, close, name, string, number, symbol, end };

  Kind kind;
  std::string text;  // of a string, with its escapes resolved
  int line;
};

// Drops comments and applies white-space control, with trim_blocks and lstrip_blocks on. The last token is
// `end`. `source` is UTF-8, and `origin` starts each message.
std::vector<Token> split_into_tokens(std::string_view source, std::string_view origin);

struct Node {
  // Beside each kind stand its children.
  enum class Kind : uint8_t {
    absent,
    constant,
    variable,
    list,         // the items
    tuple,        // the items
    dict,         // key, value, key, value...
    attribute,    // the object
    item,         // the object, the key
    slice,        // the object, start, stop, step
    call,         // the function, the arguments
    method,       // the object, the arguments
    filter,       // the input, the arguments
    test,         // the input, the arguments
    negation,     // the operand of `not`
    conjunction,  // left, right
    disjunction,  // left, right
    operation,    // left, right
    choice,       // the condition, if true, if false
    capture,      // a body, whose output is the value
    spread,       // what follows * or ** among arguments

    body,        // the statements
    output,      // the expression
    branches,    // condition, body, condition, body...
    loop,        // the target, the list, the condition, the body, the else body
    assignment,  // the target, the value
    macro,       // the body, an assignment for each parameter; its value is the function
    scope,       // an assignment, the body
    generation,  // the body
    stop,        // break
    skip,        // continue
  };

  Kind kind = Kind::absent;
  int line = 0;
  std::string name;  // of a variable, attribute, method, filter, test or operator; or a loop's "recursive"
  std::vector<Node> children;
  Value constant;                     // also an attribute's name
  std::vector<std::string> keywords;  // of the last arguments; of a macro, the implicit parameters it uses
  int slot = -1;                      // of a variable
  int depth = 0;
};

struct Syntax {
  Node body;
  std::map<std::string, int, std::less<>> slots;  // a number for each variable's name
};

// `origin` starts each message.
Syntax parse(std::string_view source, std::string_view origin);

}  // namespace strata::data::jinja
