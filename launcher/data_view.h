#pragma once

// What `strata data show` prints.

#include <string>

#include "engine/commands.h"

namespace strata::launcher {

// Trained tokens stand between ⟦ and ⟧. Long documents are cut.
std::string preview_as_text(const engine::DataPreview& preview, bool has_colour);

std::string preview_as_json(const engine::DataPreview& preview);

}  // namespace strata::launcher
