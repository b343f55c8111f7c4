// The filters of lists and mappings, and the way to the others.

#include <algorithm>

#include "core/error.h"
#include "core/text.h"
#include "data/jinja/builtins.h"
#include "data/jinja/printing.h"
#include "data/jinja/strings.h"
#include "data/text.h"

namespace strata::data::jinja {
namespace {

constexpr std::string_view kListFilters =
    "batch first groupby join last list map max min reject rejectattr select selectattr slice sort sum "
    "unique";
constexpr std::string_view kOtherFilters =
    "abs attr capitalize center count d default dictsort e escape filesizeformat float forceescape format "
    "indent int items length lower replace reverse round safe string striptags title tojson trim truncate "
    "upper urlencode wordcount wordwrap xmlattr";

// `path` is a key, or keys with dots between.
Value follow(Value value, const Value& path, Budget& budget) {
  if (!path.is_given()) return value;
  if (path.string() == nullptr) return get_item(value, path, budget);
  const Value parts = method(path, "split", {"."}, budget);
  for (const Value& part : parts.items()->list) {
    value = get_item(value, as_index_or_key(*part.string()), budget);
  }
  return value;
}

Value sort_key(const Value& item, const Value& is_case_sensitive, const Value& path, Budget& budget) {
  if (path.string() != nullptr && path.string()->find(',') != std::string::npos) {  // several, in order
    const Value paths = method(path, "split", {","}, budget);
    List keys;
    for (const Value& one : paths.items()->list)
      keys.push_back(sort_key(item, is_case_sensitive, one, budget));
    return keys;
  }
  const Value key = follow(item, path, budget);
  return key.string() != nullptr && !is_case_sensitive.is_true() ? method(key, "lower", {}, budget) : key;
}

List sorted(const List& list, const Value& is_reversed, const Value& is_case_sensitive, const Value& path,
            Budget& budget) {
  Members keyed;
  for (const Value& item : list) keyed.emplace_back(sort_key(item, is_case_sensitive, path, budget), item);
  std::ranges::stable_sort(keyed, [&](const auto& a, const auto& b) {
    return is_reversed.is_true() ? is_less(b.first, a.first, budget) : is_less(a.first, b.first, budget);
  });
  List result;
  for (auto& pair : keyed) result.push_back(std::move(pair.second));
  return result;
}

// The filter or test that the argument at `index` names, with the arguments after it.
Call inner_call(const Call& call, size_t index) {
  if (index >= call.positional()) throw InputError("{} lacks an argument.", quote(call.name));
  call.budget.spend(std::ssize(call.values));
  return {call.values[index].as_string(),
          List(call.values.begin() + static_cast<ptrdiff_t>(index) + 1, call.values.end()), call.keywords,
          call.budget};
}

Value select(const List& list, const Call& call) {
  const size_t paths = call.name.ends_with("attr") ? 1 : 0;
  if (call.positional() < paths) throw InputError("{} lacks an argument.", quote(call.name));
  List kept;
  for (const Value& item : list) {
    const Value subject = paths > 0 ? follow(item, call.values[0], call.budget) : item;
    const bool passes =
        call.values.size() > paths ? apply_test(subject, inner_call(call, paths)) : subject.is_true();
    if (passes == call.name.starts_with("select")) kept.push_back(item);
  }
  return {std::move(kept), Value::Sequence::generator};
}

Value map(const List& list, const Call& call) {
  List results;
  for (const Value& item : list) {
    if (call.positional() > 0) {
      results.push_back(apply_filter(item, inner_call(call, 0)));
      continue;
    }
    const List arguments = call.bind({"attribute", "default"});
    const Value found = follow(item, arguments[0], call.budget);
    results.push_back(found.is_undefined() && arguments[1].is_given() ? arguments[1] : found);
  }
  return {std::move(results), Value::Sequence::generator};
}

// `batch` makes rows of a given length, and `slice` a given number of rows.
Value cut_into_rows(const List& list, const Call& call) {
  const bool is_batch = call.name == "batch";
  const List arguments = call.bind({is_batch ? "linecount" : "slices", "fill_with"});
  const int64_t count = arguments[0].as_integer(), length = std::ssize(list);
  if (count < 1) throw InputError("{} needs a count of at least 1.", quote(call.name));
  if (!is_batch || arguments[1].is_given()) call.budget.spend_bytes(128 * static_cast<double>(count));
  List rows;
  for (int64_t row = 0, at = 0; is_batch ? at < length : row < count; ++row) {
    const int64_t size =
        is_batch ? std::min(count, length - at) : length / count + (row < length % count ? 1 : 0);
    List items(list.begin() + at, list.begin() + at + size);
    if (arguments[1].is_given()) items.resize(is_batch ? count : length / count + 1, arguments[1]);
    rows.emplace_back(std::move(items));
    at += size;
  }
  return {std::move(rows), Value::Sequence::generator};
}

Value group_by(const List& list, const Call& call) {
  const List arguments = call.bind({"attribute", "default", "case_sensitive"});
  Budget& budget = call.budget;
  List pairs, groups, members;  // each pair is a key and its item
  for (const Value& item : list) {
    const Value key = follow(item, arguments[0], budget);
    pairs.emplace_back(List{key.is_undefined() && arguments[1].is_given() ? arguments[1] : key, item});
  }
  pairs = sorted(pairs, false, arguments[2], int64_t{0}, budget);
  const auto key_at = [&](size_t i) { return sort_key(pairs[i], arguments[2], int64_t{0}, budget); };
  for (size_t i = 0; i < pairs.size(); ++i) {
    members.push_back(pairs[i].items()->list[1]);
    if (i + 1 < pairs.size() && are_equal(key_at(i), key_at(i + 1), budget)) continue;
    const Value& first_key = pairs[i + 1 - members.size()].items()->list[0];
    groups.emplace_back(List{first_key, Value(std::exchange(members, {}))}, Value::Sequence::group);
  }
  return groups;
}

Value filter_list(const Value& input, const Call& call) {
  const std::string_view name = call.name;
  Budget& budget = call.budget;
  const bool is_selection =
      name == "select" || name == "reject" || name == "selectattr" || name == "rejectattr";
  if (!is_among(kListFilters, name)) throw InputError("the filter {} is not supported.", quote(name));
  const auto items = ((is_selection || name == "map") && !input.is_true() ? Value() : input).iterate(budget);
  const List& list = items->list;
  if (name == "first" || name == "last")
    return list.empty() ? Value() : name == "first" ? list.front() : list.back();
  budget.spend(8 * std::ssize(list));
  if (is_selection) return select(list, call);
  if (name == "map") return map(list, call);
  if (name == "list") return list;
  if (name == "batch" || name == "slice") return cut_into_rows(list, call);
  if (name == "groupby") return group_by(list, call);
  if (name == "sort") {
    const List arguments = call.bind({"reverse", "case_sensitive", "attribute"});
    return sorted(list, arguments[0], arguments[1], arguments[2], budget);
  }
  if (name == "join") {
    const List arguments = call.bind({"d", "attribute"});
    List parts;
    for (const Value& item : list) parts.emplace_back(to_text(follow(item, arguments[1], budget), budget));
    return method(to_text(arguments[0], budget), "join", {Value(std::move(parts))}, budget);
  }
  if (name == "sum") {
    const List arguments = call.bind({"attribute", "start"});
    Value total = arguments[1].is_given() ? arguments[1] : int64_t{0};
    for (const Value& item : list) total = operate("+", total, follow(item, arguments[0], budget), budget);
    return total;
  }
  const List arguments = call.bind({"case_sensitive", "attribute"});
  if (name != "unique")
    return list.empty() ? Value() : sorted(list, name == "max", arguments[0], arguments[1], budget).front();
  Members seen;
  List kept;
  for (const Value& item : list) {
    set_member(seen, sort_key(item, arguments[0], arguments[1], budget), true, budget);
    if (seen.size() > kept.size()) kept.push_back(item);
  }
  return {std::move(kept), Value::Sequence::generator};
}

}  // namespace

Value apply_filter(const Value& input, const Call& call) {
  const std::string_view name = call.name;
  Budget& budget = call.budget;
  if (name == "length" || name == "count") {
    if (input.string() == nullptr) return std::ssize(input.iterate(budget)->list);
    budget.spend_bytes(static_cast<double>(input.bytes()));
    return count_characters(*input.string());
  }
  if (name == "default" || name == "d") {
    const List arguments = call.bind({"default_value", "boolean"});
    if (arguments[1].is_true() ? input.is_true() : !input.is_undefined()) return input;
    return call.values.empty() ? "" : arguments[0];
  }
  if (name == "items") return input.is_undefined() ? List() : method(input, "items", {}, budget);
  if (name == "dictsort") {
    const List arguments = call.bind({"case_sensitive", "by", "reverse"});
    return sorted(method(input, "items", {}, budget).items()->list, arguments[2], arguments[0],
                  int64_t{are_equal(arguments[1], "value", budget) ? 1 : 0}, budget);
  }
  if (name == "reverse") {
    return get_slice(input.string() != nullptr ? input : filter_list(input, {"list", {}, {}, budget}), {}, {},
                     int64_t{-1}, budget);
  }
  if (name == "attr") {  // never an item of a mapping
    const Value key = call.bind({"name"})[0];
    return input.dict() != nullptr && !has_method(input, key.as_string()) ? Value()
                                                                          : get_attribute(input, key, budget);
  }
  if (std::optional<Value> number = filter_number(input, call)) return std::move(*number);
  if (std::optional<Value> text = filter_text(input, call)) return std::move(*text);
  return filter_list(input, call);
}

bool is_filter(std::string_view name) {
  return is_among(kListFilters, name) || is_among(kOtherFilters, name);
}

}  // namespace strata::data::jinja
