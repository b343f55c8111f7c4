#pragma once

#include <chrono>
#include <filesystem>
#include <string>

#include "core/reporter.h"

namespace strata::models {

struct HubSettings {
  std::filesystem::path cache_folder;  // holds models--ORG--NAME, as huggingface_hub lays it out
  std::string endpoint = "https://huggingface.co";
  std::string token;
  bool offline = false;
  // Without the Hub, a file that the cache knows nothing of counts as absent. For a run that goes on, whose
  // checkpoint would show a difference.
  bool trusts_cache = false;
  std::string ca_bundle;  // empty: the system's certificates
  std::string ca_folder;
  std::chrono::seconds stall_limit{60};         // a request that is silent for this long has failed
  std::chrono::milliseconds retry_pause{1000};  // doubles with each failure in a row

  // From HF_HOME, HF_HUB_CACHE, HF_TOKEN, HF_ENDPOINT, HF_HUB_OFFLINE, the token file and the others that
  // docs/models.md lists.
  static HubSettings from_environment();
};

// Which files the caller needs.
struct ModelParts {
  bool config = true;      // config.json, and generation_config.json if there is one
  bool tokenizer = false;  // its absence is an error only without `config`
  bool weights = false;
  bool processor = false;  // a wrapper's files for images, video and audio
};

// The folder of `source`: itself if it is a folder, else the cached snapshot of that Hub id, with the
// wanted files downloaded.
std::filesystem::path find_model_folder(const std::string& source, ModelParts parts,
                                        const HubSettings& settings, Reporter& reporter);

}  // namespace strata::models
