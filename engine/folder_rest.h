#pragma once

#include <map>

#include "core/ranks.h"
#include "engine/setup/inputs.h"

namespace strata::engine {

// What a run's exports take from the source's folder unchanged: the carried tensors and the processor's
// files. Only the first rank has those. It keeps a copy of the tensors in the run folder, so that neither the
// run nor its checkpoints need the source for them.
class FolderRest {
 public:
  // All ranks. Refuses tensors other than those of `earlier`, the checkpoint to go on from.
  FolderRest(const Job& job, const ModelInputs& inputs, const checkpoint::Manifest* earlier, Ranks& ranks);

  const models::Carried& carried() const { return source_.carried; }
  const std::string& digest() const { return source_.digest; }  // on every rank
  int64_t bytes_to_keep() const { return is_kept_ ? 0 : carried().bytes(); }

  // Makes the copy. The run folder is claimed.
  void keep();

  void save_processor_files(const std::filesystem::path& folder) const;

  // For checkpoints: the processor's files, and the record of the tensors.
  std::map<std::string, std::string> attachments() const;

 private:
  std::filesystem::path copy_;
  CarriedSource source_;
  bool is_kept_ = false;
  std::map<std::string, std::string> processor_files_;
};

}  // namespace strata::engine
