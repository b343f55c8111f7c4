#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <initializer_list>
#include <string_view>
#include <utility>

#include "core/clock.h"
#include "core/file.h"

namespace strata::engine {

// A new TensorBoard event file in `folder`. Each call reaches the file whole, in one write.
class EventFile {
 public:
  // It supersedes what the folder's earlier files hold from `first_step` on.
  EventFile(const std::filesystem::path& folder, int64_t first_step);

  void add_scalars(int64_t step, std::initializer_list<std::pair<const char*, double>> scalars);

 private:
  void append(std::string_view event);

  File file_;
};

}  // namespace strata::engine
