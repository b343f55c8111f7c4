#pragma once

#include <filesystem>
#include <string>

#include "core/reporter.h"

namespace strata {

struct HubSettings {
  std::filesystem::path cache_folder;  // holds models--ORG--NAME, as huggingface_hub lays it out
  std::string endpoint = "https://huggingface.co";
  std::string token;
  bool offline = false;

  // From HF_HOME, HF_HUB_CACHE, HF_TOKEN, HF_ENDPOINT, HF_HUB_OFFLINE and the token file.
  static HubSettings from_environment();
};

// Which files the caller needs. config.json, and generation_config.json if there is one, always come.
struct ModelParts {
  bool tokenizer = false;  // a model without one is no error here
  bool weights = false;
};

// The folder of `source`: itself if it is a folder, else the cached snapshot of that Hub id, with the
// wanted files downloaded.
std::filesystem::path find_model_folder(const std::string& source, ModelParts parts,
                                        const HubSettings& settings, Reporter& reporter);

}  // namespace strata
