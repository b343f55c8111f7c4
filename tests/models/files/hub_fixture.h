#pragma once

#include <cstdlib>
#include <optional>
#include <set>

#include "core/error.h"
#include "models/files/hub.h"
#include "tests/models/files/loopback_server.h"
#include "tests/support.h"

namespace strata::hub_tests {

using Request = LoopbackServer::Request;
using Reply = LoopbackServer::Reply;

// From `git hash-object` and `sha256sum`.
inline constexpr char kConfigHash[] = "9e26dfeeb6e641a33dae4961196235bdb965b21b";
inline constexpr char kWeightsHash[] = "90848f2346a466b917edc91df7a6258cbef8de9bb78c1a574521769e14c8cab2";
inline constexpr int64_t kWeightsBytes = 1'500'000;
inline constexpr ModelParts kEverything{.tokenizer = true, .weights = true};

inline std::string weights_contents() {
  std::string text;
  while (std::ssize(text) < kWeightsBytes) text += "0123456789abcde";
  return text;
}

// Sets environment variables, or with null unsets them, until the end of the scope.
class Variables {
 public:
  Variables(std::initializer_list<std::pair<const char*, const char*>> values) {
    for (const auto& [name, value] : values) {
      const char* old = std::getenv(name);
      saved_[name] = old ? std::optional<std::string>(old) : std::nullopt;
      assign(name, value);
    }
  }
  ~Variables() {
    for (const auto& [name, value] : saved_) assign(name, value ? value->c_str() : nullptr);
  }

 private:
  static void assign(const char* name, const char* value) {
    value ? ::setenv(name, value, 1) : ::unsetenv(name);
  }

  std::map<const char*, std::optional<std::string>> saved_;
};

struct ProgressReporter : RecordingReporter {
  void progress(std::string_view /*task*/, int64_t done_bytes, int64_t total_bytes) override {
    last = {done_bytes, total_bytes};
  }
  std::pair<int64_t, int64_t> last;
};

// Like the Hub, `hub` serves small files itself and redirects to `store` for weights.
class Hub : public testing::Test {
 protected:
  struct Served {
    std::string contents;
    std::string etag;
  };

  // `rest` is "?QUERY" or "/FOLDER?QUERY". Each page has one file.
  Reply list(const std::string& rest) {
    if (!lists_files) return {404};
    const std::string folder = rest.substr(0, rest.find('?'));
    std::vector<std::string> paths;
    for (const auto& file : files) {
      if (fs::path("/" + file.first).parent_path() == (folder.empty() ? "/" : folder))
        paths.push_back(file.first);
    }
    if (paths.empty()) return {404, {{"X-Error-Code", "EntryNotFound"}}};
    const size_t cursor = rest.find("cursor=");
    const size_t page = cursor == std::string::npos ? 0 : std::stoul(rest.substr(cursor + 7));
    Reply reply = {200, {}, fmt::format(R"([{{"type": "file", "path": "{}"}}])", paths.at(page))};
    if (page + 1 < paths.size()) {
      reply.headers["Link"] = fmt::format("<{}/api/models/org/model/tree/{}{}?cursor={}>; rel=\"next\"",
                                          hub.url(), commit, folder, page + 1);
    }
    return reply;
  }

  Reply answer_as_hub(const Request& request) {
    const std::string tree = "/api/models/org/model/tree/" + commit;
    if (request.path.starts_with(tree)) return list(request.path.substr(tree.size()));
    const std::string name =
        request.path.substr(request.path.find('/', request.path.find("/resolve/") + 9) + 1);
    if (bare_404.contains(name)) return {404};
    if (request.path.starts_with("/old-name/"))
      return {307, {{"Location", "/org/model/resolve/main/" + name}}};
    if (!request.path.starts_with("/org/model/")) return {401, {{"X-Error-Code", "RepoNotFound"}}};
    if (!files.contains(name)) return {404, {{"X-Error-Code", "EntryNotFound"}}, "Entry not found"};
    const Served& file = files[name];
    if (!name.ends_with(".safetensors")) {
      return {200, {{"X-Repo-Commit", commit}, {"ETag", "W/\"" + file.etag + '"'}}, file.contents};
    }
    return {302,
            {{"X-Repo-Commit", commit},
             {"X-Linked-ETag", '"' + file.etag + '"'},
             {"X-Linked-Size", std::to_string(file.contents.size())},
             {"Location", store.url() + "/" + name}},
            "Found"};
  }

  Reply answer_as_store(const Request& request) {
    const std::string& contents = files[request.path.substr(1)].contents;
    const auto range = request.headers.find("Range");
    if (range == request.headers.end() || !honours_ranges) return {200, {}, contents};
    const size_t first = std::stoul(range->second.substr(6));
    const std::string span = fmt::format("bytes {}-{}/{}", first, contents.size() - 1, contents.size());
    return {206, {{"Content-Range", span}}, contents.substr(first)};
  }

  fs::path find(ModelParts parts = kEverything, const std::string& id = "org/model") {
    return find_model_folder(id, parts, settings, reporter);
  }

  testing::AssertionResult fails_with(Phrases parts) {
    return fails([&] { find(); }, parts);
  }

  static bool has_weights(const fs::path& folder) {
    return contents_of(folder / "model.safetensors") == weights_contents();
  }

  Variables no_proxy{{"no_proxy", "*"}};
  std::string commit = std::string(40, 'a');
  std::map<std::string, Served> files = {{"config.json", {"{}", kConfigHash}},
                                         {"tokenizer.json", {"tokens", "mirror-etag"}},
                                         {"pytorch_model.bin", {"pickle", "unwanted"}},
                                         {"model.safetensors", {weights_contents(), kWeightsHash}}};
  std::set<std::string> bare_404;  // answered as by a proxy, whether the file exists or not
  bool lists_files = true;
  bool honours_ranges = true;
  std::function<Reply(Reply)> alter_hub = [](Reply reply) { return reply; };
  std::function<Reply(Reply)> alter_store = alter_hub;
  LoopbackServer store{[this](const Request& request) { return alter_store(answer_as_store(request)); }};
  LoopbackServer hub{[this](const Request& request) { return alter_hub(answer_as_hub(request)); }};
  TemporaryFolder home;
  fs::path root = home.path() / "hub/models--org--model";
  fs::path partial = root / "blobs" / (std::string(kWeightsHash) + ".incomplete");
  HubSettings settings{.cache_folder = home.path() / "hub", .endpoint = hub.url() + "/", .retry_pause = {}};
  ProgressReporter reporter;
};

}  // namespace strata::hub_tests
