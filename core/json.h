#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

namespace strata {

// A JSON value, for configurations, headers and reports. It keeps the parser's heavy header out of the
// rest of the tree. Objects keep their order, and look-up is linear.
class Json {
 public:
  using Array = std::vector<Json>;
  using Object = std::vector<std::pair<std::string, Json>>;

  static constexpr int kMaxDepth = 64;
  static constexpr int64_t kMaxFileBytes = int64_t{100} << 20;

  Json() = default;
  Json(bool value) : value_(value) {}
  Json(int value) : value_(int64_t{value}) {}
  Json(int64_t value) : value_(value) {}
  Json(double value) : value_(value) {}
  Json(const char* value) : value_(std::string(value)) {}
  Json(std::string value) : value_(std::move(value)) {}
  Json(Array value);
  Json(Object value);
  Json(const Json& other);
  Json(Json&& other) noexcept;
  Json& operator=(const Json& other);
  Json& operator=(Json&& other) noexcept;
  ~Json();

  // Bad syntax, a repeated key or nesting past kMaxDepth is an InputError that starts with `source`.
  static Json parse(std::string_view text, std::string_view source);
  static Json read(const std::filesystem::path& path);

  // Each gives null unless the value is of that type.
  const bool* boolean() const { return std::get_if<bool>(&value_); }
  const int64_t* integer() const { return std::get_if<int64_t>(&value_); }
  const double* real() const { return std::get_if<double>(&value_); }
  const std::string* string() const { return std::get_if<std::string>(&value_); }
  const Array* array() const { return std::get_if<Array>(&value_); }
  const Object* object() const { return std::get_if<Object>(&value_); }
  bool is_null() const { return value_.index() == 0; }

  // The member, or null if there is none or this is no object.
  const Json* find(std::string_view key) const;

  // Adds or replaces a member of an object.
  void set(std::string_view key, Json value);

  // One line unless `indent` is positive. Reals keep every bit; NaN and infinities become null, and bytes
  // that are not UTF-8 become U+FFFD.
  std::string dump(int indent = 0) const;

 private:
  std::variant<std::monostate, bool, int64_t, double, std::string, Array, Object> value_;
};

}  // namespace strata
