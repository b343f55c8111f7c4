#pragma once

#include <fmt/core.h>

#include <stdexcept>
#include <utility>

namespace strata {

// A failure in the outside world: a full disk, a lost device. The command exits 1.
class Error : public std::runtime_error {
 public:
  template <typename... Args>
  explicit Error(fmt::format_string<Args...> format, Args&&... args)
      : std::runtime_error(fmt::format(format, std::forward<Args>(args)...)) {}
};

// Input that is wrong or does not fit, found before training. The command exits 2.
class InputError : public Error {
 public:
  using Error::Error;
};

[[noreturn]] void fail_check(const char* condition, const char* file, int line);

}  // namespace strata

// An invariant of Strata itself. It is checked in every build, and aborts.
#define STRATA_CHECK(...) \
  ((__VA_ARGS__) ? static_cast<void>(0) : ::strata::fail_check(#__VA_ARGS__, __FILE__, __LINE__))
