#pragma once

// What a template computes with. Values behave as Python's do, since that is what templates are written for.

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "core/json.h"

namespace strata::data::jinja {

class Value;
struct Node;
struct Items;
struct Dict;
using List = std::vector<Value>;
using Members = std::vector<std::pair<Value, Value>>;

// Bounds the time and the memory of one rendering. A step is an operation, an item, or 8 bytes of text.
class Budget {
 public:
  explicit Budget(int64_t steps) : limit_(steps), left_(steps) {}

  void spend(int64_t steps) {
    left_ -= steps;
    if (left_ < 0) refuse();
  }
  void spend_bytes(double bytes) { spend(bytes < 0x1p60 ? static_cast<int64_t>(bytes) / 8 + 1 : limit_ + 1); }

 private:
  [[noreturn]] void refuse() const;

  int64_t limit_;
  int64_t left_;
};

struct Undefined {
  std::string_view name;  // of what was looked for
};
struct None {};
struct Function {
  std::string_view name;
  const Node* macro = nullptr;  // null if it is built in
  int64_t closure = -1;         // the frame of a macro's definition, or the namespace with a built-in's state
};
struct Loop {
  std::shared_ptr<const Items> items;
  int64_t index;
  int64_t depth = 0;  // of a recursive loop
};

// Immutable and cheap to copy. Only a namespace changes, and the rendering owns those.
class Value {
 public:
  static constexpr int kMaxDepth = 128;

  enum class Sequence : uint8_t { list, tuple, generator, group };  // a group is a pair from `groupby`

  Value() = default;
  Value(Undefined value) : value_(value) {}
  Value(None value) : value_(value) {}
  Value(bool value) : value_(value) {}
  Value(int64_t value) : value_(value) {}
  Value(double value) : value_(value) {}
  Value(std::string text) : value_(std::make_shared<const std::string>(std::move(text))) {}
  Value(std::string_view text) : Value(std::string(text)) {}
  Value(const char* text) : Value(std::string(text)) {}
  Value(List items, Sequence kind = Sequence::list);
  Value(Members members, int64_t tag = -1);
  Value(Members* name_space) : value_(name_space) {}
  Value(Function value) : value_(value) {}
  Value(Loop value) : value_(std::move(value)) {}

  static Value from_json(const Json& json, int64_t tag = -1);

  bool is_undefined() const { return std::holds_alternative<Undefined>(value_); }
  bool is_none() const { return std::holds_alternative<None>(value_); }

  bool is_given() const { return !is_undefined() && !is_none(); }

  // Each gives null unless the value is of that type.
  const bool* boolean() const { return std::get_if<bool>(&value_); }
  const double* real() const { return std::get_if<double>(&value_); }
  const std::string* string() const { return shared<std::string>(); }
  const Items* items() const { return shared<Items>(); }
  const Dict* dict() const { return shared<Dict>(); }
  const Function* function() const { return std::get_if<Function>(&value_); }
  const Loop* loop() const { return std::get_if<Loop>(&value_); }
  Members* name_space() const;

  // A boolean counts as 0 or 1.
  std::optional<int64_t> integer() const;
  std::optional<double> number() const;

  bool is_true() const;
  int64_t bytes() const;  // roughly, with all that it holds
  int depth() const;

  // These refuse a value of another type.
  const std::string& as_string() const;
  int64_t as_integer() const;
  int64_t integer_or(int64_t usual) const { return is_given() ? as_integer() : usual; }
  std::shared_ptr<const Items> iterate(Budget& budget) const;

  // For a message: "a list", "'content', which is undefined,".
  std::string describe() const;

 private:
  template <typename T>
  const T* shared() const {
    const auto* pointer = std::get_if<std::shared_ptr<const T>>(&value_);
    return pointer != nullptr ? pointer->get() : nullptr;
  }

  std::variant<Undefined, None, bool, int64_t, double, std::shared_ptr<const std::string>,
               std::shared_ptr<const Items>, std::shared_ptr<const Dict>, Members*, Function, Loop>
      value_;
};

struct Items {
  List list;
  Value::Sequence kind;
  int64_t bytes;
  int depth;
};

struct Dict {
  Members members;
  int64_t tag;  // lets the caller learn what was written for it; -1: none
  int64_t bytes;
  int depth;
};

bool are_equal(const Value& left, const Value& right, Budget& budget);
bool is_less(const Value& left, const Value& right, Budget& budget);

// Null if there is none.
const Value* find_member(const Members& members, const Value& key, Budget& budget);
void set_member(Members& members, const Value& key, Value value, Budget& budget);

}  // namespace strata::data::jinja
