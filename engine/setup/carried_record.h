#pragma once

// A checkpoint holds none of the tensors that its model's folder carries. Its run keeps one copy of them, and
// a file in the checkpoint says which they are, and in which form that folder has the experts.

#include <filesystem>
#include <string>

#include "models/files/carried.h"
#include "models/files/hub.h"
#include "models/model.h"

namespace strata::engine {

constexpr char kCarriedRecordName[] = "carried.json";       // in a checkpoint
constexpr char kCarriedCopyName[] = "carried.safetensors";  // in a run folder

struct CarriedSource {
  models::Carried carried;
  std::string origin;  // the folder or Hub id that they first came from
  std::string digest;  // Carried::digest
};

// The record's contents. Empty where a folder has nothing but the model, under its plain names and with
// separate experts.
std::string to_text(const CarriedSource& source);

// From the copy in the checkpoint's run folder, or else from their origin. If neither has the same tensors
// any more, it is an InputError. The caller has verified the checkpoint's small files.
CarriedSource open_saved_carried(const std::filesystem::path& checkpoint, const Model& model,
                                 const models::HubSettings& hub, Reporter& reporter);

// Whether `file` holds just these tensors. If so, they are read from it from now on.
bool use_carried_copy(const std::filesystem::path& file, CarriedSource& source);

}  // namespace strata::engine
