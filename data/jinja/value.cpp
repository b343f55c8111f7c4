#include "data/jinja/value.h"

#include <algorithm>

#include "core/error.h"
#include "core/text.h"
#include "data/tokenizer/unicode.h"

namespace strata::data::jinja {
namespace {

constexpr int64_t kValueBytes = 16;

// Sharing lets a value double in size at each step, so its size is bounded as well as its depth.
template <typename Container>
void account_for(const Value& part, Container& container) {
  constexpr int64_t kMaxBytes = int64_t{1} << 40;
  container.bytes += part.bytes();
  container.depth = std::max(container.depth, part.depth() + 1);
  if (container.depth > Value::kMaxDepth || container.bytes > kMaxBytes)
    throw InputError("a value is too large, or nested more than {} levels deep.", Value::kMaxDepth);
}

}  // namespace

void Budget::refuse() const {
  throw InputError("the template takes more than {} steps, which is the limit for this input.", limit_);
}

Value::Value(List items, Sequence kind) {
  Items result{std::move(items), kind, kValueBytes, 1};
  for (const Value& item : result.list) account_for(item, result);
  value_ = std::make_shared<const Items>(std::move(result));
}

Value::Value(Members members, int64_t tag) {
  Dict result{std::move(members), tag, kValueBytes, 1};
  for (const auto& [key, value] : result.members) {
    account_for(key, result);
    account_for(value, result);
  }
  value_ = std::make_shared<const Dict>(std::move(result));
}

Value Value::from_json(const Json& json, int64_t tag) {
  if (const auto* value = json.string()) return *value;
  if (const auto* value = json.boolean()) return *value;
  if (const auto* value = json.integer()) return *value;
  if (const auto* value = json.real()) return *value;
  if (const auto* array = json.array()) {
    List list;
    for (const Json& item : *array) list.push_back(from_json(item));
    return list;
  }
  if (json.object() == nullptr) return None{};
  Members members;
  for (const auto& [key, value] : *json.object()) members.emplace_back(key, from_json(value));
  return {std::move(members), tag};
}

Members* Value::name_space() const {
  Members* const* members = std::get_if<Members*>(&value_);
  return members != nullptr ? *members : nullptr;
}

std::optional<int64_t> Value::integer() const {
  if (const auto* value = std::get_if<int64_t>(&value_)) return *value;
  if (const bool* value = boolean()) return *value ? 1 : 0;
  return std::nullopt;
}

std::optional<double> Value::number() const {
  if (const auto value = integer()) return static_cast<double>(*value);
  return real() != nullptr ? std::optional(*real()) : std::nullopt;
}

bool Value::is_true() const {
  if (const auto value = number()) return *value != 0;
  if (const auto* text = string()) return !text->empty();
  if (const auto* list = items()) return !list->list.empty() || list->kind == Sequence::generator;
  if (const auto* map = dict()) return !map->members.empty();
  return is_given();
}

int64_t Value::bytes() const {
  if (const auto* text = string()) return kValueBytes + std::ssize(*text);
  if (const auto* list = items()) return list->bytes;
  return dict() != nullptr ? dict()->bytes : kValueBytes;
}

int Value::depth() const {
  if (const auto* list = items()) return list->depth;
  if (const auto* state = loop()) return state->items->depth + 1;
  return dict() != nullptr ? dict()->depth : 0;
}

const std::string& Value::as_string() const {
  if (string() == nullptr) throw InputError("{} is used as text.", describe());
  return *string();
}

int64_t Value::as_integer() const {
  if (!integer()) throw InputError("{} is used as a whole number.", describe());
  return *integer();
}

std::shared_ptr<const Items> Value::iterate(Budget& budget) const {
  if (items() != nullptr) return std::get<std::shared_ptr<const Items>>(value_);
  List list;
  if (const auto* text = string()) {
    budget.spend(std::ssize(*text) * 12);
    for (size_t at = 0; at < text->size(); at += character_at(*text, at).bytes)
      list.emplace_back(text->substr(at, character_at(*text, at).bytes));
  } else if (const auto* map = dict()) {
    budget.spend(std::ssize(map->members) * 4);
    for (const auto& member : map->members) list.push_back(member.first);
  } else if (!is_undefined()) {
    throw InputError("{} is used as a list.", describe());
  }
  return Value(std::move(list)).iterate(budget);
}

std::string Value::describe() const {
  if (const auto* missing = std::get_if<Undefined>(&value_))
    return missing->name.empty() ? "an undefined value"
                                 : fmt::format("the undefined {}", quote(missing->name));
  constexpr const char* kNames[] = {"",       "none",      "a boolean",   "a number",   "a number", "text",
                                    "a list", "a mapping", "a namespace", "a function", "a loop"};
  return kNames[value_.index()];
}

bool are_equal(const Value& left, const Value& right, Budget& budget) {
  budget.spend(1);
  if (const auto* a = left.string(), *b = right.string(); a != nullptr && b != nullptr) {
    if (a->size() == b->size()) budget.spend(std::ssize(*a) / 32);
    return *a == *b;
  }
  if (left.integer() && right.integer()) return left.integer() == right.integer();
  if (left.number()) return left.number() == right.number();
  if (const auto* a = left.items(), *b = right.items(); a != nullptr && b != nullptr) {
    return a->kind == b->kind && std::ranges::equal(a->list, b->list, [&](const Value& x, const Value& y) {
             return are_equal(x, y, budget);
           });
  }
  if (const auto* a = left.dict(), *b = right.dict(); a != nullptr && b != nullptr) {
    return a->members.size() == b->members.size() && std::ranges::all_of(a->members, [&](const auto& member) {
             const Value* other = find_member(b->members, member.first, budget);
             return other != nullptr && are_equal(member.second, *other, budget);
           });
  }
  if (left.name_space() != nullptr) return left.name_space() == right.name_space();
  return (left.is_none() && right.is_none()) || (left.is_undefined() && right.is_undefined());
}

bool is_less(const Value& left, const Value& right, Budget& budget) {
  budget.spend(1);
  if (left.integer() && right.integer()) return left.integer() < right.integer();
  if (left.number() && right.number()) return left.number() < right.number();
  if (const auto* a = left.string(), *b = right.string(); a != nullptr && b != nullptr) {
    budget.spend(std::min(std::ssize(*a), std::ssize(*b)) / 32);
    return *a < *b;
  }
  const Items *a = left.items(), *b = right.items();
  if (a == nullptr || b == nullptr)
    throw InputError("{} is compared with {}.", left.describe(), right.describe());
  for (size_t i = 0; i < std::min(a->list.size(), b->list.size()); ++i) {
    if (!are_equal(a->list[i], b->list[i], budget)) return is_less(a->list[i], b->list[i], budget);
  }
  return a->list.size() < b->list.size();
}

const Value* find_member(const Members& members, const Value& key, Budget& budget) {
  for (const auto& [name, value] : members) {
    if (are_equal(name, key, budget)) return &value;
  }
  return nullptr;
}

void set_member(Members& members, const Value& key, Value value, Budget& budget) {
  budget.spend(8);
  for (auto& member : members) {
    if (!are_equal(member.first, key, budget)) continue;
    member.second = std::move(value);
    return;
  }
  members.emplace_back(key, std::move(value));
}

}  // namespace strata::data::jinja
