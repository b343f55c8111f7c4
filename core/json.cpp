#include "core/json.h"

#include <limits>
#include <nlohmann/json.hpp>
#include <set>

#include "core/error.h"
#include "core/file.h"
#include "core/text.h"

namespace strata {
namespace {

// Receives the parser's events.
class Builder {
 public:
  explicit Builder(std::string_view source) : source_(source) {}

  Json take() { return std::move(result_); }

  bool null() { return add({}); }
  bool boolean(bool value) { return add(value); }
  bool number_integer(int64_t value) { return add(value); }
  bool number_unsigned(uint64_t value) {
    if (value > std::numeric_limits<int64_t>::max()) return add(static_cast<double>(value));
    return add(static_cast<int64_t>(value));
  }
  bool number_float(double value, const std::string& /*text*/) { return add(value); }
  bool string(std::string& value) { return add(std::move(value)); }
  static bool binary(nlohmann::json::binary_t& /*value*/) { return false; }
  bool start_object(size_t /*size*/) { return open(); }
  bool start_array(size_t /*size*/) { return open(); }
  bool end_object() { return add(std::move(close().members)); }
  bool end_array() { return add(std::move(close().items)); }

  bool key(std::string& key) {
    if (!open_.back().keys.insert(key).second)
      throw InputError("{}: the key {} is repeated.", source_, quote(key));
    open_.back().members.emplace_back(std::move(key), Json());
    return true;
  }

  bool parse_error(size_t /*offset*/, const std::string& /*token*/, const std::exception& error) {
    std::string_view cause = error.what();  // "[json.exception...] parse error at line 1...; last read: ..."
    cause = cause.substr(cause.find(']') + 2);
    throw InputError("{}: not valid JSON: {}.", source_,
                     cause.substr(0, cause.find("; last read")).substr(0, 200));
  }

 private:
  struct Container {
    Json::Array items;
    Json::Object members;
    std::set<std::string> keys;
  };

  bool open() {
    if (open_.size() == Json::kMaxDepth) {
      throw InputError("{}: JSON is nested more than {} levels deep.", source_, Json::kMaxDepth);
    }
    open_.emplace_back();
    return true;
  }

  Container close() {
    Container container = std::move(open_.back());
    open_.pop_back();
    return container;
  }

  bool add(Json value) {
    if (open_.empty()) {
      result_ = std::move(value);
    } else if (open_.back().members.empty()) {
      open_.back().items.push_back(std::move(value));
    } else {
      open_.back().members.back().second = std::move(value);
    }
    return true;
  }

  std::string_view source_;
  std::vector<Container> open_;
  Json result_;
};

nlohmann::ordered_json to_library(const Json& json) {
  if (const auto* value = json.boolean()) return *value;
  if (const auto* value = json.integer()) return *value;
  if (const auto* value = json.real()) return *value;
  if (const auto* value = json.string()) return *value;
  nlohmann::ordered_json result;
  if (const auto* items = json.array()) {
    result = nlohmann::ordered_json::array();
    for (const Json& item : *items) result.push_back(to_library(item));
  } else if (const auto* members = json.object()) {
    result = nlohmann::ordered_json::object();
    auto& entries = result.get_ref<nlohmann::ordered_json::object_t&>();  // whose own insertion is linear
    entries.reserve(members->size());
    for (const auto& [key, value] : *members) entries.emplace_back(key, to_library(value));
  }
  return result;
}

}  // namespace

Json::Json(Array value) : value_(std::move(value)) {}
Json::Json(Object value) : value_(std::move(value)) {}
Json::Json(const Json& other) = default;
Json::Json(Json&& other) noexcept = default;
Json& Json::operator=(const Json& other) = default;
Json& Json::operator=(Json&& other) noexcept = default;
Json::~Json() = default;

Json Json::parse(std::string_view text, std::string_view source) {
  Builder builder(source);
  nlohmann::json::sax_parse(text, &builder);
  return builder.take();
}

Json Json::read(const std::filesystem::path& path) {
  return parse(read_file(path, kMaxFileBytes), path.string());
}

const Json* Json::find(std::string_view key) const {
  if (const Object* members = object()) {
    for (const auto& [name, value] : *members) {
      if (name == key) return &value;
    }
  }
  return nullptr;
}

void Json::set(std::string_view key, Json value) {
  auto& members = std::get<Object>(value_);
  for (auto& member : members) {
    if (member.first == key) {
      member.second = std::move(value);
      return;
    }
  }
  members.emplace_back(key, std::move(value));
}

std::string Json::dump(int indent) const {
  return to_library(*this).dump(indent > 0 ? indent : -1, ' ', false,
                                nlohmann::json::error_handler_t::replace);
}

}  // namespace strata
