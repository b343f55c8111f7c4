// The installed API's view of a config.

#include <stdexcept>

#include "models/families/families.h"

namespace strata::models {
namespace {

class PublicConfig final : public Config {
 public:
  explicit PublicConfig(const ConfigReader& reader) : reader_(reader) {}

  bool has(std::string_view key) const override {
    const Place place = locate(key);
    return place.object && place.object->find(place.key) != nullptr;
  }

  int64_t size(std::string_view key, std::optional<int64_t> fallback) const override {
    return read(key, fallback, [](const Place& at) { return at.object->size(at.key); });
  }

  int64_t integer(std::string_view key, std::optional<int64_t> fallback) const override {
    return read(key, fallback, [](const Place& at) {
      if (at.object->find(at.key) == nullptr)
        throw at.object->error(at.key, "is missing; it must be a whole number.");
      return at.object->integer(at.key, 0);
    });
  }

  double real(std::string_view key, std::optional<double> fallback) const override {
    return read(key, fallback, [](const Place& at) { return at.object->real(at.key); });
  }

  bool flag(std::string_view key, bool fallback) const override {
    return read<bool>(key, fallback, [](const Place& at) { return at.object->flag(at.key, false); });
  }

  std::string text(std::string_view key, const std::optional<std::string>& fallback) const override {
    return read(key, fallback, [](const Place& at) { return at.object->text(at.key); });
  }

  std::vector<int64_t> integers(std::string_view key) const override {
    return list<int64_t>(key, "whole numbers", [](const Json& entry) { return entry.integer(); });
  }

  std::vector<std::string> texts(std::string_view key) const override {
    return list<std::string>(key, "texts", [](const Json& entry) { return entry.string(); });
  }

  [[noreturn]] void refuse(std::string_view key, std::string_view problem) const override {
    throw reader_.error(key, problem);
  }

 private:
  struct Place {
    std::optional<ConfigReader> object;  // none if an object on the way is absent
    std::string_view key;
  };

  Place locate(std::string_view key) const {
    Place place = {reader_, key};
    for (size_t dot = key.find('.'); place.object && dot != std::string_view::npos; dot = place.key.find('.'))
      place = {place.object->section(place.key.substr(0, dot)), place.key.substr(dot + 1)};
    return place;
  }

  // A fallback is the family's own affair, so it is neither checked nor written into the config.
  template <typename T>
  T read(std::string_view key, const std::optional<T>& fallback, const auto& take) const {
    if (fallback && !has(key)) return *fallback;
    const Place place = locate(key);
    if (!place.object) refuse(key, "is missing.");
    return take(place);
  }

  template <typename T>
  std::vector<T> list(std::string_view key, std::string_view kind, const auto& take) const {
    if (!has(key)) return {};
    const Place place = locate(key);
    const Json::Array* entries = place.object->find(place.key)->array();
    const std::string problem = fmt::format("must be a list of {}.", kind);
    if (entries == nullptr) refuse(key, problem);
    std::vector<T> values;
    for (const Json& entry : *entries) {
      if (take(entry) == nullptr) refuse(key, problem);
      values.push_back(*take(entry));
    }
    return values;
  }

  const ConfigReader& reader_;
};

}  // namespace

Architecture describe_outside(const ConfigReader& config, const Family& family) {
  try {
    return family.describe(PublicConfig(config));
  } catch (const std::invalid_argument& error) {
    throw config.error("model_type",
                       fmt::format("is {}, and that family says: {}", family.model_type, error.what()));
  }
}

}  // namespace strata::models
