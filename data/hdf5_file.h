#pragma once

// As much of HDF5 as a dataset needs: arrays of integers, and attributes of the root.

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace strata::data {

// Owns any of the library's objects.
class Hdf5Handle {
 public:
  explicit Hdf5Handle(int64_t id) : id_(id) {}
  Hdf5Handle(const Hdf5Handle&) = delete;
  Hdf5Handle& operator=(const Hdf5Handle&) = delete;
  ~Hdf5Handle();
  operator int64_t() const { return id_; }

 private:
  int64_t id_;
};

// A failure to read is an InputError and one to write an Error. For one thread at a time.
class Hdf5File {
 public:
  enum class Mode : uint8_t { read, create };

  Hdf5File(std::filesystem::path path, Mode mode);
  Hdf5File(const Hdf5File&) = delete;
  Hdf5File& operator=(const Hdf5File&) = delete;
  ~Hdf5File();

  const std::filesystem::path& path() const { return path_; }

  // Nothing if there is no such thing.
  std::optional<std::vector<int64_t>> shape(const std::string& name);
  std::optional<int64_t> number(const std::string& attribute) const;
  std::optional<std::string> text(const std::string& attribute) const;

  // `count` entries of the first dimension, each with all of the others.
  std::vector<int64_t> read(const std::string& name, int64_t first, int64_t count);

  void set(const std::string& attribute, int64_t value);
  void set(const std::string& attribute, const std::string& value);

  // One dimension of signed integers, compressed and with checksums.
  void create(const std::string& name, int64_t length, int bytes);
  void write(const std::string& name, int64_t first, std::span<const int64_t> values);
  void close();

 private:
  int64_t check(int64_t result) const;

  std::filesystem::path path_;
  Mode mode_;
  int64_t file_ = -1;
  std::map<std::string, int64_t> arrays_;  // kept open, with their caches
};

}  // namespace strata::data
