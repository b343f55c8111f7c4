#include "data/readers/file_list.h"

#include <fnmatch.h>
#include <sys/stat.h>

#include <algorithm>
#include <map>
#include <optional>
#include <set>
#include <span>

#include "core/error.h"
#include "core/file.h"
#include "core/json_fields.h"
#include "core/text.h"
#include "data/readers/format.h"

namespace strata::data {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMaxFiles = 1'000'000;

// The same for every path and link that leads to a file.
using FileId = std::pair<uint64_t, uint64_t>;

FileId id_of(const fs::path& path) {
  struct stat status {};
  return ::stat(path.c_str(), &status) == 0 ? FileId{status.st_dev, status.st_ino} : FileId{};
}

// Null if it is missing or no JSON, and so not the description that its name suggests.
Json read_description(const fs::path& path) {
  try {
    return is_present(path) ? Json::read(path) : Json();
  } catch (const InputError&) {
    return {};
  }
}

bool is_run_folder(const fs::path& folder) {
  const Json record = read_description(folder / "run.json");
  return record.find("format") != nullptr && record.find("job") != nullptr;
}

// The files that `save_to_disk` wrote, if it wrote this folder. `map` and `filter` add others later.
std::optional<std::set<fs::path>> saved_files(const fs::path& folder) {
  const Json state = read_description(folder / "state.json");
  const Json::Array* listed = member_at(state, "_data_files").array();
  if (listed == nullptr) return std::nullopt;
  if (!items_at(state, "_indices_data_files").empty())
    throw InputError("{}: the dataset chooses its rows by an index. Save it again after flatten_indices().",
                     folder.string());
  std::set<fs::path> files;
  for (const Json& item : *listed) {
    if (const std::string* name = member_at(item, "filename").string()) files.insert(folder / *name);
  }
  return files;
}

// Spark, Hadoop and Delta Lake keep unfinished files and logs in such folders, and `datasets` skips the last.
bool is_work_folder(const std::string& name) {
  return name == "_temporary" || name == "_delta_log" || name == "_spark_metadata" || name.starts_with("__");
}

// Sorted. An empty path is the working directory.
std::set<fs::path> entries_of(const fs::path& folder) {
  std::set<fs::path> entries;
  std::error_code error;
  for (fs::directory_iterator entry(folder.empty() ? "." : folder, error), end; !error && entry != end;
       entry.increment(error)) {
    entries.insert(folder / entry->path().filename());
  }
  if (error) throw InputError("{}: cannot list the folder: {}.", folder.string(), error.message());
  return entries;
}

class Listing {
 public:
  Listing(std::string source, const SourceContext& context) : source_(std::move(source)) {
    for (const fs::path& folder : context.own_folders) {
      if (is_present(folder)) own_folders_.insert(id_of(folder));
    }
  }

  // A file is taken whatever its name.
  void add(const fs::path& path) {
    if (path.empty() || is_folder(path)) return add_folder(path);
    if (underscores_ > 0) underscored_.insert(path);
    const fs::path tokens = fs::path(path).replace_extension(".bin");
    files.insert(path.extension() == ".idx" && is_present(tokens) ? tokens : path);
    if (files.size() > kMaxFiles) {
      throw InputError("{}: there are more than {} files, which is the limit. Join them into JSON Lines.",
                       source_, kMaxFiles);
    }
  }

  // Adds what `parts` match below `base`. ** stands for any number of folders.
  void add_matches(const fs::path& base, std::span<const std::string> parts) {
    if (parts.empty()) return add(base);
    if (!base.empty() && !is_folder(base)) return;
    const std::string& part = parts.front();
    if (is_present(base / part)) return add_matches(base / part, parts.subspan(1));
    if (part == "**") add_matches(base, parts.subspan(1));
    for (const fs::path& entry : entries_of(base)) {
      std::error_code ignored;
      if (part == "**") {
        if (!fs::is_symlink(entry, ignored) && !is_hidden(entry) && is_folder(entry)) consider(entry, parts);
      } else if (::fnmatch(part.c_str(), entry.filename().c_str(), FNM_PERIOD) == 0) {
        part.starts_with('_') || part.starts_with("cache-") ? add_matches(entry, parts.subspan(1))
                                                            : consider(entry, parts.subspan(1));
      }
    }
  }

  // Among Parquet files, pyarrow passes over every name that starts with _. Among texts it may be data.
  void finish() {
    const auto is_table = [&](const fs::path& file) {
      return file.extension() == ".parquet" && !underscored_.contains(file);
    };
    if (std::ranges::any_of(files, is_table)) {
      for (const fs::path& file : underscored_) {
        if (files.erase(file) > 0) skipped.insert(file);
      }
    }
    std::erase_if(skipped, [&](const fs::path& file) { return files.contains(file); });
  }

  std::set<fs::path> files;
  std::set<fs::path> skipped;

 private:
  static bool is_hidden(const fs::path& path) { return path.filename().string().starts_with('.'); }

  const std::optional<std::set<fs::path>>& saved_in(const fs::path& folder) {
    const auto known = saved_.find(folder);
    return known != saved_.end() ? known->second : saved_.emplace(folder, saved_files(folder)).first->second;
  }

  // Whether a program made it while it worked on the data, Strata among them.
  bool is_by_product(const fs::path& entry) {
    const std::string name = entry.filename();
    if (is_folder(entry))
      return is_work_folder(name) || own_folders_.contains(id_of(entry)) || is_run_folder(entry);
    if (const auto& saved = saved_in(entry.parent_path())) return !saved->contains(entry);
    return name.starts_with("cache-") && name.ends_with(".arrow") &&
           is_present(entry.parent_path() / "dataset_info.json");
  }

  // For what the source does not name outright.
  void consider(const fs::path& entry, std::span<const std::string> parts) {
    if (is_by_product(entry)) {
      if (parts.empty() || is_folder(entry)) skipped.insert(entry);
      return;
    }
    const int underscore = entry.filename().string().starts_with('_') ? 1 : 0;
    underscores_ += underscore;
    add_matches(entry, parts);
    underscores_ -= underscore;
  }

  void add_folder(const fs::path& folder) {
    std::error_code ignored;
    if (!visited_.insert(fs::canonical(folder / ".", ignored)).second) return;  // links may form a loop
    if (is_run_folder(folder))
      throw InputError("{}: this is a run folder, which is never data. Name the data's own files.",
                       folder.string());
    if (const auto& saved = saved_in(folder)) {
      for (const fs::path& file : *saved) add(file);  // a missing one is refused when it is opened
      for (const fs::path& entry : entries_of(folder)) {
        if (is_folder(entry) || has_data_name(entry)) skipped.insert(entry);
      }
      return;
    }
    for (const fs::path& entry : entries_of(folder)) {
      if (!is_hidden(entry) && (is_folder(entry) || has_data_name(entry))) {
        consider(entry, {});
      } else {
        skipped.insert(entry);
      }
    }
  }

  std::string source_;
  std::set<FileId> own_folders_;
  std::set<fs::path> visited_;
  std::map<fs::path, std::optional<std::set<fs::path>>> saved_;  // by folder
  int underscores_ = 0;  // names that start with one, on the way to the present entry
  std::set<fs::path> underscored_;
};

std::string names_of(const std::vector<fs::path>& paths, bool with_folder) {
  constexpr size_t kMostNamed = 5;
  std::string names;
  for (const fs::path& path : std::span(paths).first(std::min(paths.size(), kMostNamed)))
    names += (names.empty() ? "" : ", ") +
             quote(((with_folder ? path.parent_path().filename() : "") / path.filename()).string());
  if (paths.size() > kMostNamed) names += fmt::format(" and {} more", paths.size() - kMostNamed);
  return names;
}

[[noreturn]] void refuse_missing(const fs::path& path) {
  std::vector<std::string> siblings;
  std::error_code ignored;
  for (const fs::path& entry : fs::directory_iterator(path.parent_path() / ".", ignored))
    siblings.push_back(entry.filename());
  const std::string meant = nearest_word(path.filename().string(), siblings);
  throw InputError("{}: there is no such file or folder.{}", path.string(),
                   meant.empty() ? "" : fmt::format(" Did you mean {}?", quote(meant)));
}

std::vector<fs::path> list_all(const std::string& path, const SourceContext& context, Reporter& reporter) {
  Listing listing(path, context);
  if (is_present(path)) {
    listing.add(path);
  } else if (is_present(path + ".idx")) {  // as Megatron names a dataset
    listing.add(path + ".idx");
  } else if (path.find_first_of("*?[") != std::string::npos) {
    const fs::path glob = path;
    listing.add_matches({}, std::vector<std::string>(glob.begin(), glob.end()));
  } else {
    refuse_missing(path);
  }
  listing.finish();
  const std::string skipped =
      listing.skipped.empty() ? ""
                              : fmt::format(
                                    " Skipped as hidden, as a program's working files, or as not named like "
                                    "data (.txt, .jsonl, .csv, .parquet...): {}. A glob reads any extension.",
                                    names_of({listing.skipped.begin(), listing.skipped.end()}, false));
  if (listing.files.empty()) throw InputError("{}: no data files were found.{}", path, skipped);
  if (!skipped.empty()) reporter.notice(path + ":" + skipped);
  return {listing.files.begin(), listing.files.end()};
}

// A file that both sides reach is held out, unless a training source has no other.
std::set<FileId> files_of_other_side(const std::string& path, const SourceContext& context) {
  const bool is_training = context.use == DataUse::training;
  const SourceContext other = {is_training ? DataUse::held_out : DataUse::training,
                               is_training ? std::vector<std::string>() : std::vector{path},
                               context.own_folders};
  std::set<FileId> ids;
  for (const std::string& source : context.other_side) {
    Reporter quiet;
    try {
      for (const fs::path& file : list_data_files(source, other, quiet)) ids.insert(id_of(file));
    } catch (const InputError&) {
      continue;  // it is refused if a command opens it
    }
  }
  return ids;
}

}  // namespace

std::vector<fs::path> list_data_files(const std::string& path, const SourceContext& context,
                                      Reporter& reporter) {
  std::vector<fs::path> files = list_all(path, context, reporter);
  const bool is_training = context.use == DataUse::training;
  if (const std::vector<fs::path> others = remove_other_splits(files, context.use); !others.empty()) {
    reporter.notice(
        fmt::format("{}: left out of the {} data, as other splits: {}. To read one, name it as a source.",
                    path, is_training ? "training" : "held-out", names_of(others, true)));
  }
  const std::set<FileId> taken = files_of_other_side(path, context);
  if (taken.empty()) return files;
  std::vector<fs::path> own, shared;
  for (const fs::path& file : files) (taken.contains(id_of(file)) ? shared : own).push_back(file);
  if (own.empty()) return files;
  if (!shared.empty()) {
    reporter.notice(fmt::format("{}: left out, as {} has them: {}.", path,
                                is_training ? "data.eval" : "data.train", names_of(shared, true)));
  }
  return own;
}

}  // namespace strata::data
