#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "core/text.h"
#include "data/jinja/builtins.h"
#include "data/jinja/printing.h"
#include "data/jinja/strings.h"
#include "data/text.h"
#include "data/tokenizer/unicode.h"

namespace strata::data::jinja {
namespace {

constexpr int64_t kStepsPerItem = 4;

bool contains(const Value& container, const Value& part, Budget& budget) {
  if (const auto* text = container.string()) {
    budget.spend_bytes(static_cast<double>(text->size()));
    return has_part(*text, part.as_string());
  }
  if (const Dict* dict = container.dict()) return find_member(dict->members, part, budget) != nullptr;
  return std::ranges::any_of(container.iterate(budget)->list,
                             [&](const Value& item) { return are_equal(item, part, budget); });
}

// The kind of a slice, a sum or a multiple of `items`.
Value::Sequence kind_of_part(const Items& items) {
  return items.kind == Value::Sequence::group ? Value::Sequence::tuple : items.kind;
}

Value repeat(const Value& value, int64_t times, Budget& budget) {
  budget.spend_bytes(2 * static_cast<double>(value.bytes()) *
                     static_cast<double>(std::max<int64_t>(times, 0)));
  std::string text;
  List list;
  for (int64_t i = 0; i < times; ++i) {
    if (const Items* items = value.items()) list.insert(list.end(), items->list.begin(), items->list.end());
    if (value.string() != nullptr) text += *value.string();
  }
  return value.items() != nullptr ? Value(std::move(list), kind_of_part(*value.items()))
                                  : Value(std::move(text));
}

Value on_integers(std::string_view name, int64_t a, int64_t b) {
  __extension__ using Wide = __int128;
  Wide result = name == "+" ? Wide{a} + b : name == "-" ? Wide{a} - b : name == "*" ? Wide{a} * b : 1;
  if (name == "//" || name == "%") {
    const Wide rest = (Wide{a} % b + b) % b;
    result = name == "%" ? rest : (a - rest) / b;
  } else if (name == "**") {
    if (b > 64) b = 64 + b % 2;  // only -1, 0 and 1 have such powers
    for (; b > 0 && result == static_cast<int64_t>(result); --b) result *= a;
  }
  if (result != static_cast<int64_t>(result)) throw InputError("a whole number needs more than 64 bits.");
  return static_cast<int64_t>(result);
}

Value on_numbers(std::string_view name, const Value& left, const Value& right) {
  const double a = *left.number(), b = *right.number();
  if (b == 0 && (name[0] == '/' || name == "%")) throw InputError("a number is divided by zero.");
  if (left.integer() && right.integer() && name != "/" && (name != "**" || b >= 0))
    return on_integers(name, *left.integer(), *right.integer());
  if (name == "//") return std::floor(a / b);
  if (name == "%") return a - b * std::floor(a / b);
  if (name == "**") return std::pow(a, b);
  return name == "+" ? a + b : name == "-" ? a - b : name == "*" ? a * b : a / b;
}

Value loop_attribute(const Loop& loop, std::string_view name) {
  const List& list = loop.items->list;
  const int64_t index = loop.index, length = std::ssize(list);
  if (name == "index" || name == "index0") return index + (name == "index" ? 1 : 0);
  if (name == "revindex" || name == "revindex0") return length - index - (name == "revindex" ? 0 : 1);
  if (name == "first" || name == "last") return index == (name == "first" ? 0 : length - 1);
  if (name == "length") return length;
  if (name == "previtem") return index > 0 ? list[index - 1] : Value();
  if (name == "nextitem") return index + 1 < length ? list[index + 1] : Value();
  if (name == "depth" || name == "depth0") return loop.depth + (name == "depth" ? 1 : 0);
  return {};
}

// In Jinja, schema.items is the method even if there is such a key, and schema['items'] if there is none.
Value method_named(const Value& object, const Value& key) {
  return key.string() != nullptr && has_method(object, *key.string()) ? Function{"method"} : Value();
}

}  // namespace

Value operate(std::string_view name, const Value& left, const Value& right, Budget& budget) {
  if (name == "==" || name == "!=") return are_equal(left, right, budget) == (name == "==");
  if (name == "in") return contains(right, left, budget);
  if (name[0] == '<' || name[0] == '>') {
    return (name[0] == '<' ? is_less(left, right, budget) : is_less(right, left, budget)) ||
           (name.size() == 2 && are_equal(left, right, budget));
  }
  if (name == "~" || (name == "+" && left.string() != nullptr && right.string() != nullptr))
    return to_text(left, budget) + to_text(right, budget);
  if (left.number() && right.number()) return on_numbers(name, left, right);
  if (const Items* a = left.items(), *b = right.items(); name == "+" && a != nullptr && b != nullptr) {
    budget.spend(kStepsPerItem * (std::ssize(a->list) + std::ssize(b->list)));
    List list = a->list;
    list.insert(list.end(), b->list.begin(), b->list.end());
    return {std::move(list), kind_of_part(*a)};
  }
  const auto is_repeatable = [](const Value& value) { return value.string() || value.items(); };
  if (name == "*" && is_repeatable(left) && right.integer()) return repeat(left, *right.integer(), budget);
  if (name == "*" && is_repeatable(right) && left.integer()) return repeat(right, *left.integer(), budget);
  if (name == "%" && left.string() != nullptr) return format_with_percent(*left.string(), right, budget);
  throw InputError("{} is applied to {} and {}.", quote(name), left.describe(), right.describe());
}

Value get_attribute(const Value& object, const Value& key, Budget& budget) {
  Value method = method_named(object, key);
  return method.is_undefined() ? get_item(object, key, budget) : std::move(method);
}

Value get_item(const Value& object, const Value& key, Budget& budget) {
  if (object.is_undefined()) throw InputError("a part of {} is asked for.", object.describe());
  if (const Members* members = object.dict() != nullptr ? &object.dict()->members : object.name_space()) {
    const Value* member = find_member(*members, key, budget);
    return member != nullptr ? *member : method_named(object, key);
  }
  if (object.loop() != nullptr && key.string() != nullptr)
    return loop_attribute(*object.loop(), *key.string());
  if (const Items* pair = object.items();
      pair != nullptr && pair->kind == Value::Sequence::group && key.string() != nullptr)
    return *key.string() == "grouper" ? pair->list[0] : *key.string() == "list" ? pair->list[1] : Value();
  if (!key.integer()) return method_named(object, key);
  const int64_t index = *key.integer();
  if (object.string() != nullptr) {
    Value letter =
        get_slice(object, index, index == -1 || index == INT64_MAX ? Value() : index + 1, {}, budget);
    return letter.is_true() ? std::move(letter) : Value();
  }
  const int64_t length = object.items() != nullptr ? std::ssize(object.items()->list) : 0;
  return index >= -length && index < length ? object.items()->list[index < 0 ? index + length : index]
                                            : Value();
}

Value as_index_or_key(std::string_view part) {
  const std::optional<int64_t> index = parse_integer(part);
  return index && *index >= 0 ? Value(*index) : Value(part);
}

Value get_slice(const Value& object, const Value& start, const Value& stop, const Value& step,
                Budget& budget) {
  const std::string* text = object.string();
  if (text == nullptr && object.items() == nullptr) throw InputError("{} is sliced.", object.describe());
  if (text != nullptr) budget.spend(std::ssize(*text) / 2);
  const int64_t length = text != nullptr ? count_characters(*text) : std::ssize(object.items()->list);
  const int64_t stride = std::clamp(step.integer_or(1), -length - 1, length + 1);
  if (stride == 0) throw InputError("a slice has a step of 0.");
  const int64_t low = stride > 0 ? 0 : -1, high = length + low;
  const auto bound = [&](const Value& value, int64_t usual) {
    if (!value.is_given()) return usual;
    return std::clamp(value.as_integer() + (value.as_integer() < 0 ? length : 0), low, high);
  };
  const int64_t end = bound(stop, stride > 0 ? high : low);
  List list;
  std::string letters;
  size_t offset = 0;
  for (int64_t i = bound(start, stride > 0 ? low : high), at = 0; stride > 0 ? i < end : i > end;
       i += stride) {
    if (text == nullptr) {
      budget.spend(kStepsPerItem);
      list.push_back(object.items()->list[i]);
      continue;
    }
    for (; at < i; ++at) offset += character_at(*text, offset).bytes;
    for (; at > i; --at) offset -= character_before(*text, offset).bytes;
    letters.append(*text, offset, character_at(*text, offset).bytes);
  }
  return text != nullptr ? Value(std::move(letters)) : Value(std::move(list), kind_of_part(*object.items()));
}

}  // namespace strata::data::jinja
