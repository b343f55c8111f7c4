// Rules about the repository itself.

#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <set>
#include <sstream>

#include "job/reference.h"
#include "launcher/job_file.h"
#include "tests/support.h"

namespace strata {
namespace {

using Includes = std::map<std::string, std::vector<std::string>>;  // by file

// What each folder may include besides itself and the installed headers. The rest of the tree may include
// anything.
const std::map<std::string, std::set<std::string>>& folder_table() {
  static const std::map<std::string, std::set<std::string>> table = {
      {"include", {}},
      {"core", {}},
      {"job", {"core"}},
      {"data", {"core"}},
      {"models", {"core"}},
      {"parallel", {"core"}},
      {"offload", {"core", "parallel"}},
      {"checkpoint", {"core"}},
      {"planner", {"core", "job", "models", "parallel", "offload"}},
      {"engine", {"core", "job", "data", "models", "parallel", "offload", "checkpoint", "planner"}},
      {"launcher",
       {"core", "job", "data", "models", "parallel", "offload", "checkpoint", "planner", "engine"}},
  };
  return table;
}

struct Vendor {
  std::string_view header;  // how the names of its headers start
  std::string_view folder;  // the only one that may see them
  bool is_heavy;            // too slow to compile for a project header
};

constexpr Vendor kVendors[] = {
    {"cuda", "core/cuda/", false},
    {"cublas", "core/cuda/", false},
    {"cub/", "core/cuda/", false},
    {"cudnn", "core/cuda/", false},
    {"cudnn_frontend", "core/cuda/", true},
    {"nccl", "core/cuda/", false},
    {"hwy/", "core/cpu/", false},
    {"mpi.h", "core/mpi/", true},
    {"hwloc", "core/topology/", true},
    {"liburing", "core/io/", true},
    {"libaio.h", "core/io/", false},
    {"yaml-cpp/", "job/", true},
    {"CLI/", "launcher/", true},
    {"nlohmann/", "", true},
    {"simdjson", "", true},
    {"curl/", "", true},
    {"hdf5", "", true},
    {"arrow/", "data/arrow/", true},
    {"parquet/", "data/arrow/", true},
};

std::string top_folder(const std::string& path) {
  return path.substr(0, path.find('/'));
}

// Names keep their first delimiter: `<vector` or `"core/file.h`.
std::vector<std::string> includes_in(const std::string& text) {
  std::vector<std::string> names;
  for (const std::string& line : split_lines(text)) {
    const size_t open = line.find_first_of("<\"");
    if (!line.starts_with("#include") || open == std::string::npos) continue;
    names.push_back(line.substr(open, line.find_first_of(">\"", open + 1) - open));
  }
  return names;
}

// Also through other project files.
std::set<std::string> all_included_by(const std::string& file, const Includes& includes) {
  std::set<std::string> seen;
  for (std::vector<std::string> waiting = {file}; !waiting.empty();) {
    const auto found = includes.find(waiting.back());
    waiting.pop_back();
    if (found == includes.end()) continue;
    for (const std::string& name : found->second) {
      if (seen.insert(name.substr(1)).second) waiting.push_back(name.substr(1));
    }
  }
  return seen;
}

std::vector<std::string> find_violations(const Includes& includes) {
  std::vector<std::string> violations;
  for (const auto& [file, names] : includes) {
    const std::string folder = top_folder(file);
    for (const std::string& name : names) {
      const std::string other = top_folder(name.substr(1));
      const bool is_ours = folder_table().contains(other) || other == "tests" || other == "benchmarks";
      const bool is_allowed = !is_ours || other == folder || folder_table().at(folder).contains(other);
      if (!is_allowed || name.find("..") != std::string::npos) {
        violations.push_back(fmt::format("{} includes {}", file, name.substr(1)));
      }
    }
    const bool is_header = file.ends_with(".h") || file.ends_with(".cuh");
    for (const std::string& name : all_included_by(file, includes)) {
      const auto forbids = [&, &path = file](const Vendor& vendor) {
        return name.starts_with(vendor.header) &&
               (!path.starts_with(vendor.folder) || (vendor.is_heavy && is_header));
      };
      if (std::any_of(std::begin(kVendors), std::end(kVendors), forbids)) {
        violations.push_back(fmt::format("{} sees {}", file, name));
      }
    }
  }
  return violations;
}

TEST(Includes, FollowTheFolderTable) {
  Includes includes;
  for (const auto& [folder, allowed] : folder_table()) {
    if (!fs::exists(folder)) continue;
    for (const fs::directory_entry& entry : fs::recursive_directory_iterator(folder)) {
      const fs::path extension = entry.path().extension();
      if (extension == ".cpp" || extension == ".h" || extension == ".cu" || extension == ".cuh") {
        includes[entry.path()] = includes_in(contents_of(entry.path()));
      }
    }
  }
  ASSERT_FALSE(includes["launcher/main.cpp"].empty());
  EXPECT_EQ(find_violations(includes), std::vector<std::string>{});
}

TEST(Includes, PlantedViolationsAreFound) {
  const Includes includes = {
      {"core/a.cpp", includes_in("#include \"tests/support.h\"\n#include \"../data/b.h\"\n")},
      {"core/cuda/a.h", includes_in("#include <cuda_runtime.h>\n")},
      {"data/a.h", includes_in("#include \"models/a.h\"\n#include <simdjson.h>\n#include \"core/file.h\"\n")},
      {"engine/a.cpp", includes_in("#include \"core/cuda/a.h\"\n")},
  };
  EXPECT_EQ(find_violations(includes),
            (std::vector<std::string>{"core/a.cpp includes tests/support.h",
                                      "core/a.cpp includes ../data/b.h", "data/a.h includes models/a.h",
                                      "data/a.h sees simdjson.h", "engine/a.cpp sees cuda_runtime.h"}));
}

TEST(Reference, AgreesWithTheKeyTable) {
  const std::string page = contents_of("docs/reference.md");
  const std::string table = job_keys_as_markdown();
  EXPECT_TRUE(page.find("\n\n" + table + "\n") != std::string::npos)
      << "docs/reference.md needs this table:\n"
      << table;
}

// Long messages are split over several literals.
TEST(Troubleshooting, QuotesRealMessages) {
  std::string sources;
  for (const auto& [name, allowed] : folder_table()) {
    for (const fs::directory_entry& entry : fs::recursive_directory_iterator(name)) {
      if (entry.path().extension() != ".cpp") continue;
      std::istringstream lines(contents_of(entry.path()));
      for (std::string line; std::getline(lines >> std::ws, line);) {
        const bool goes_on = sources.ends_with('"') && line.starts_with('"');
        if (goes_on) sources.pop_back();
        sources += line.substr(goes_on ? 1 : 0);
      }
    }
  }
  int messages = 0;
  for (const std::string& line : split_lines(contents_of("docs/troubleshooting.md"))) {
    if (!line.starts_with("| `")) continue;
    ++messages;
    EXPECT_NE(sources.find(line.substr(3, line.find('`', 3) - 3)), std::string::npos) << line;
  }
  EXPECT_GT(messages, 20);
}

TEST(Configs, AreCompleteAndNameFilesThatExist) {
  int count = 0;
  for (const fs::directory_entry& entry : fs::directory_iterator("configs")) {
    if (entry.path().extension() != ".yaml") continue;
    const Job job = read_job(entry.path());
    validate(job, JobUse::train);
    EXPECT_TRUE(fs::exists(job.data.train)) << entry.path();
    EXPECT_TRUE(job.data.eval.empty() || fs::exists(job.data.eval)) << entry.path();
    EXPECT_EQ(job.output, "runs" / entry.path().stem());
    ++count;
  }
  EXPECT_GE(count, 4);
}

}  // namespace
}  // namespace strata
