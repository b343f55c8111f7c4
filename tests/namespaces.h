#pragma once

// A test speaks of several folders at once, and so sees all their names. Those of `checkpoint` and `planner`
// stay apart.

#include <filesystem>

namespace strata {

namespace fs = std::filesystem;

namespace job {}
namespace data {}
namespace models {}
namespace offload {}
namespace engine {}
namespace launcher {}

using namespace job;
using namespace data;
using namespace models;
using namespace offload;
using namespace engine;
using namespace launcher;

}  // namespace strata
