#include "models/config_reader.h"

#include <algorithm>
#include <cmath>

#include "core/text.h"

namespace strata::models {
namespace {

// The range of fp32, which they are used in.
constexpr double kSmallestReal = 1e-37;
constexpr double kLargestReal = 1e38;

std::string spell(const Json& value) {
  return quote(value.string() != nullptr ? *value.string() : value.dump());
}

std::optional<double> number_in(const Json* value) {
  if (value != nullptr && value->integer() != nullptr) return static_cast<double>(*value->integer());
  if (value != nullptr && value->real() != nullptr && std::isfinite(*value->real())) return *value->real();
  return {};
}

std::optional<int64_t> whole_number_in(const Json* value) {
  const std::optional<double> number = number_in(value);
  if (!number || *number != std::floor(*number) || std::abs(*number) > 1e15) return {};
  return static_cast<int64_t>(*number);
}

}  // namespace

ConfigReader::ConfigReader(const Json& object, std::string source)
    : object_(&object),
      source_(std::move(source)),
      record_(std::make_shared<Record>(Record{.as_read = object})) {
  if (object.object() == nullptr)
    throw InputError("{}: a model's configuration must be a JSON object.", source_);
}

template <typename T>
T ConfigReader::recorded(std::string_view key, T value) const {
  const bool is_stated =
      object_->find(key) != nullptr || (defaults_ != nullptr && defaults_->find(key) != nullptr);
  if (prefix_.empty() && is_stated) record_->as_read.set(key, value);
  return value;
}

ConfigReader ConfigReader::with_defaults(std::string_view defaults) const {
  ConfigReader reader = *this;
  reader.defaults_ = &record_->defaults.emplace_back(Json::parse(defaults, "a family's defaults"));
  return reader;
}

bool ConfigReader::has_default(std::string_view key) const {
  return std::ranges::any_of(record_->defaults,
                             [&](const Json& defaults) { return defaults.find(key) != nullptr; });
}

Json ConfigReader::default_of(std::string_view key) const {
  for (const Json& defaults : record_->defaults) {
    if (const Json* value = defaults.find(key)) return *value;
  }
  return {};
}

std::vector<std::string> ConfigReader::asked() const {
  std::vector<std::string> keys;
  for (const auto& [object, key] : record_->asked) {
    if (object == object_) keys.push_back(key);
  }
  return keys;
}

const Json* ConfigReader::find(std::string_view key) const {
  if (is_null(key)) return nullptr;
  const Json* own = object_->find(key);
  return own != nullptr || defaults_ == nullptr ? own : defaults_->find(key);
}

bool ConfigReader::is_null(std::string_view key) const {
  record_->asked.emplace_back(object_, key);
  const Json* value = object_->find(key);
  return value != nullptr && value->is_null();
}

int64_t ConfigReader::size(std::string_view key, std::optional<int64_t> fallback, int64_t most) const {
  const Json* value = find(key);
  const std::optional<int64_t> number = value != nullptr ? whole_number_in(value) : fallback;
  if (!number || *number < 1 || *number > most)
    throw expected(key, fmt::format("a whole number from 1 to {}", most));
  return recorded(key, *number);
}

int64_t ConfigReader::integer(std::string_view key, int64_t fallback) const {
  const Json* value = find(key);
  const std::optional<int64_t> number = value != nullptr ? whole_number_in(value) : fallback;
  if (!number) throw expected(key, "a whole number");
  return value != nullptr ? recorded(key, *number) : *number;  // its null may mean "none"
}

double ConfigReader::real(std::string_view key, std::optional<double> fallback, double least) const {
  const Json* value = find(key);
  const std::optional<double> number = value != nullptr ? number_in(value) : fallback;
  if (!number || *number < least || *number > kLargestReal)
    throw expected(key, fmt::format("a number from {} to {}", least, kLargestReal));
  return recorded(key, *number);
}

double ConfigReader::positive(std::string_view key, std::optional<double> fallback) const {
  return real(key, fallback, kSmallestReal);
}

bool ConfigReader::flag(std::string_view key, bool fallback) const {
  const Json* value = find(key);
  if (value == nullptr) return recorded(key, fallback);
  if (value->boolean() == nullptr) throw expected(key, "true or false");
  return *value->boolean();
}

std::string ConfigReader::text(std::string_view key, const std::optional<std::string>& fallback) const {
  const Json* value = find(key);
  if (value == nullptr && fallback) return recorded(key, *fallback);
  if (value == nullptr || value->string() == nullptr) throw expected(key, "text");
  return *value->string();
}

std::vector<double> ConfigReader::positives(std::string_view key, int64_t count) const {
  const Json* list = find(key);
  std::vector<double> numbers;
  for (const Json& entry : list != nullptr && list->array() != nullptr ? *list->array() : Json::Array())
    numbers.push_back(number_in(&entry).value_or(0));
  const auto is_positive = [](double number) { return number >= kSmallestReal && number <= kLargestReal; };
  if (std::ssize(numbers) != count || !std::ranges::all_of(numbers, is_positive))
    throw error(key, fmt::format("must be a list of {} numbers above 0.", count));
  return numbers;
}

std::optional<ConfigReader> ConfigReader::section(std::string_view key) const {
  const Json* value = find(key);
  if (value == nullptr) return {};
  if (value->object() == nullptr) throw expected(key, "an object");
  if (value->object()->empty()) return {};
  ConfigReader reader = *this;
  reader.object_ = value;
  reader.defaults_ = nullptr;
  reader.prefix_ = fmt::format("{}{}.", prefix_, key);
  return reader;
}

InputError ConfigReader::error(std::string_view key, std::string_view problem) const {
  constexpr std::string_view kIs = "is ";
  if (problem.starts_with(kIs) && object_->find(key) == nullptr && defaults_ != nullptr &&
      defaults_->find(key) != nullptr)
    return InputError("{}: {}{} is missing and defaults to {}", source_, prefix_, key,
                      problem.substr(kIs.size()));
  return InputError("{}: {}{} {}", source_, prefix_, key, problem);
}

InputError ConfigReader::unsupported(std::string_view key, std::string_view supported) const {
  return error(key, fmt::format("is {}, which Strata does not implement. {}",
                                spell(find(key) != nullptr ? *find(key) : Json()), supported));
}

InputError ConfigReader::expected(std::string_view key, std::string_view what) const {
  if (const Json* value = find(key))
    return error(key, fmt::format("is {}, but must be {}.", spell(*value), what));
  std::vector<std::string> present;
  for (const auto& member : *object_->object()) {
    if (member.first != key) present.push_back(member.first);
  }
  const std::string near = nearest_word(key, present);
  return error(key, fmt::format("is missing; it must be {}.{}", what,
                                near.empty() ? "" : fmt::format(" Is {} meant to be it?", quote(near))));
}

}  // namespace strata::models
