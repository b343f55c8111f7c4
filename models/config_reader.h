#pragma once

#include <cstdint>
#include <list>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/error.h"
#include "core/json.h"

namespace strata::models {

// Typed access to an object of a config.json. A key without a fallback is required, and null counts as
// absent. Every InputError names the source and the key.
class ConfigReader {
 public:
  static constexpr int64_t kMaxSize = int64_t{1} << 24;

  // Keeps a reference to `object`.
  ConfigReader(const Json& object, std::string source);

  // A reader that finds the members of `defaults`, a JSON object, where this object lacks them. Numbers among
  // them become part of as_read.
  ConfigReader with_defaults(std::string_view defaults) const;

  bool has_default(std::string_view key) const;  // in any reader of this config
  Json default_of(std::string_view key) const;   // or null

  const Json* find(std::string_view key) const;
  bool is_null(std::string_view key) const;  // present, and null

  int64_t size(std::string_view key, std::optional<int64_t> fallback = {},
               int64_t most = kMaxSize) const;  // from 1
  int64_t integer(std::string_view key, int64_t fallback) const;
  double real(std::string_view key, std::optional<double> fallback = {}, double least = 0) const;
  double positive(std::string_view key, std::optional<double> fallback = {}) const;
  bool flag(std::string_view key, bool fallback) const;
  std::string text(std::string_view key, const std::optional<std::string>& fallback = {}) const;
  std::vector<double> positives(std::string_view key, int64_t count) const;
  std::optional<ConfigReader> section(std::string_view key) const;  // nothing for an empty object too

  // "config.json: KEY PROBLEM"
  InputError error(std::string_view key, std::string_view problem) const;

  // For a feature that Strata does not implement.
  InputError unsupported(std::string_view key, std::string_view supported) const;

  // The keys of this object that were asked for, present or not, through any reader of it.
  std::vector<std::string> asked() const;

  const Json::Object& members() const { return *object_->object(); }

  // The whole config, with each top-level value as it was read: 16.0 as 16 for a size, 1 as 1.0 for a real,
  // and null as its fallback. `transformers` 5 refuses a value of another type.
  const Json& as_read() const { return record_->as_read; }

 private:
  // Shared with the readers of sections.
  struct Record {
    std::vector<std::pair<const Json*, std::string>> asked;  // an object, and a key
    Json as_read;
    std::list<Json> defaults;
  };

  InputError expected(std::string_view key, std::string_view what) const;

  template <typename T>
  T recorded(std::string_view key, T value) const;

  const Json* object_;
  const Json* defaults_ = nullptr;
  std::string source_;
  std::string prefix_;  // of the keys of a section
  std::shared_ptr<Record> record_;
};

}  // namespace strata::models
