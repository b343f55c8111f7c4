#pragma once

// LoRA adapters in PEFT's format: adapter_config.json and adapter_model.safetensors.

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "models/files/model_writer.h"
#include "models/files/weight_files.h"
#include "models/tuning.h"

namespace strata::models {

constexpr char kAdapterConfigName[] = "adapter_config.json";

// Holds all of an AdapterBase but its name. PEFT warns of any key in its own config that it does not know.
constexpr char kAdapterBaseName[] = "strata_base.json";

// The weights that an adapter was trained on.
struct AdapterBase {
  std::string name;    // a folder or a Hub id, if the config names one
  std::string digest;  // if Strata wrote the adapter
  bool nf4 = false;    // as in Tuning
};

struct StoredAdapter {
  Lora lora;  // its targets are the whole names of the modules that the file has, without experts' numbers
  AdapterBase base;
  std::map<std::string, std::vector<int32_t>> token_order;  // lora.tokens, in the order of the file's rows
  std::vector<WeightFile> files;
};

// Anything but plain or rank-stabilized LoRA is an InputError that names the key or the tensor.
StoredAdapter open_adapter(const std::filesystem::path& folder);

// `parameters` are the model's, adapters included. Writes fp32 weights into an existing folder.
// The adapter of a wrapped model is for the wrapper's class.
void write_adapter(const std::filesystem::path& folder, const Lora& lora, const AdapterBase& base,
                   const std::vector<Parameter>& parameters, const ReadParameter& read,
                   const FileNaming& naming);

// Reads each matrix that has an adapter as W + scale * B A, a table with its trained rows, and any other
// tensor as `read` does.
ReadParameter merge_adapters(const std::vector<Parameter>& parameters, const Lora& lora, ReadParameter read);

}  // namespace strata::models
