#include "models/files/hub.h"

#include <cstdlib>
#include <optional>
#include <set>
#include <thread>

#include "core/error.h"
#include "core/file.h"
#include "tests/models/files/loopback_server.h"
#include "tests/support.h"

namespace strata {
namespace {

namespace fs = std::filesystem;
using Request = LoopbackServer::Request;
using Reply = LoopbackServer::Reply;

// From `git hash-object` and `sha256sum`.
constexpr char kConfigHash[] = "9e26dfeeb6e641a33dae4961196235bdb965b21b";
constexpr char kWeightsHash[] = "90848f2346a466b917edc91df7a6258cbef8de9bb78c1a574521769e14c8cab2";
constexpr int64_t kWeightsBytes = 1'500'000;
constexpr ModelParts kEverything{.tokenizer = true, .weights = true};

std::string weights_contents() {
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

  Reply answer_as_hub(const Request& request) {
    const std::string name = request.path.substr(request.path.rfind('/') + 1);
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

  // The message of a failure that is not the user's input.
  std::string failure() {
    try {
      find();
    } catch (const InputError& error) {
      return "";
    } catch (const Error& error) {
      return error.what();
    }
    return "";
  }

  static std::set<std::string> names_in(const fs::path& folder) {
    std::set<std::string> names;
    for (const auto& entry : fs::directory_iterator(folder)) names.insert(entry.path().filename());
    return names;
  }

  static bool has_weights(const fs::path& folder) {
    return read_file(folder / "model.safetensors", kWeightsBytes) == weights_contents();
  }

  Variables no_proxy{{"no_proxy", "*"}};
  std::string commit = std::string(40, 'a');
  std::map<std::string, Served> files = {{"config.json", {"{}", kConfigHash}},
                                         {"tokenizer.json", {"tokens", "mirror-etag"}},
                                         {"pytorch_model.bin", {"pickle", "unwanted"}},
                                         {"model.safetensors", {weights_contents(), kWeightsHash}}};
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

TEST_F(Hub, DownloadsIntoTheStandardLayout) {
  const fs::path folder = find();
  EXPECT_EQ(folder, root / "snapshots" / commit);
  EXPECT_EQ(names_in(folder), (std::set<std::string>{"config.json", "model.safetensors", "tokenizer.json"}));
  EXPECT_EQ(fs::read_symlink(folder / "model.safetensors"), fs::path("../../blobs") / kWeightsHash);
  EXPECT_EQ(read_file(root / "refs/main", 100), commit);
  EXPECT_TRUE(has_weights(folder));
  EXPECT_EQ(reporter.last, std::pair(kWeightsBytes, kWeightsBytes));
}

TEST_F(Hub, FetchesOnlyWhatIsAskedForAndOnlyOnce) {
  EXPECT_EQ(names_in(find({})), std::set<std::string>{"config.json"});
  EXPECT_EQ(names_in(find({.tokenizer = true})), (std::set<std::string>{"config.json", "tokenizer.json"}));
  find();
  hub.take_requests();
  find();
  EXPECT_EQ(hub.take_requests().size(), 1);  // for the newest commit
  EXPECT_EQ(store.take_requests().size(), 1);
}

TEST_F(Hub, FetchesATokenizerThatHasNoModel) {
  constexpr ModelParts kTokenizer{.config = false, .tokenizer = true};
  files.erase("config.json");
  EXPECT_EQ(names_in(find(kTokenizer)), std::set<std::string>{"tokenizer.json"});
  EXPECT_TRUE(refused([&] { find({.tokenizer = true}); }, {"no config.json"}));
  files.erase("tokenizer.json");
  settings.offline = true;
  EXPECT_EQ(find(kTokenizer), root / "snapshots" / commit);
  settings.offline = false;
  fs::remove_all(root);
  EXPECT_TRUE(refused([&] { find(kTokenizer); }, {"no tokenizer.json"}));
}

TEST_F(Hub, ANewCommitReusesUnchangedBlobs) {
  find();
  commit = std::string(40, 'b');
  EXPECT_TRUE(has_weights(find()));
  EXPECT_EQ(read_file(root / "refs/main", 100), commit);
  EXPECT_EQ(store.take_requests().size(), 1);
}

TEST_F(Hub, FetchesADeletedBlobAgain) {
  find();
  fs::remove(root / "blobs" / kWeightsHash);
  EXPECT_TRUE(has_weights(find()));
}

TEST_F(Hub, FollowsARenamedModel) {
  EXPECT_EQ(read_file(find({}, "old-name") / "config.json", 100), "{}");
}

TEST_F(Hub, FetchesTheShardsThatTheIndexNames) {
  files.erase("model.safetensors");
  files["model.safetensors.index.json"] = {
      R"({"weight_map": {"a": "one.safetensors", "b": "two #2.safetensors"}})", "index"};
  files["one.safetensors"] = {"1", "one"};
  files["two%20%232.safetensors"] = {"2", "two"};
  files["consolidated.safetensors"] = {"12", "both"};
  const fs::path folder = find();
  EXPECT_EQ(read_file(folder / "one.safetensors", 9) + read_file(folder / "two #2.safetensors", 9), "12");
  EXPECT_EQ(store.take_requests().size(), 2);
}

TEST_F(Hub, TheTokenGoesToTheEndpointOnly) {
  settings.token = "hf_test";
  find();
  for (Request request : hub.take_requests()) EXPECT_EQ(request.headers["Authorization"], "Bearer hf_test");
  const std::vector<Request> redirected = store.take_requests();
  ASSERT_EQ(redirected.size(), 1);
  EXPECT_FALSE(redirected[0].headers.contains("Authorization"));
}

TEST_F(Hub, ResumesAfterEachBrokenConnection) {
  alter_store = [](const Reply& reply) { return Reply{reply.status, reply.headers, reply.body, 200'000}; };
  EXPECT_TRUE(has_weights(find()));
  const std::vector<Request> requests = store.take_requests();
  ASSERT_EQ(requests.size(), 8);
  EXPECT_EQ(requests[7].headers.at("Range"), "bytes=1400000-");
}

TEST_F(Hub, ALaterRunGoesOnFromWhereTheDownloadStopped) {
  alter_store = [](const Reply& reply) {
    return reply.status == 200 ? Reply{200, {}, reply.body, 1000} : Reply{503};
  };
  EXPECT_TRUE(mentions(failure(), {"org/model", "503", "again"}));
  EXPECT_FALSE(fs::exists(root / "snapshots" / commit / "model.safetensors"));
  alter_store = alter_hub;
  store.take_requests();
  EXPECT_TRUE(has_weights(find()));
  EXPECT_EQ(store.take_requests().at(0).headers.at("Range"), "bytes=1000-");
}

TEST_F(Hub, RecoversFromAnyLeftoverAndFromAServerWithoutRanges) {
  for (const bool ranges : {true, false}) {
    for (const std::string& leftover :
         {std::string("0123"), std::string("damaged"), weights_contents(), weights_contents() + "x"}) {
      honours_ranges = ranges;
      fs::remove_all(root);
      home.write(fs::relative(partial, home.path()), leftover);
      EXPECT_TRUE(has_weights(find())) << ranges << " " << leftover.size();
    }
  }
}

TEST_F(Hub, DiscardsAFileWithTheWrongHashOrSize) {
  for (const char* name : {"config.json", "model.safetensors"}) {
    files[name].contents[1] ^= 1;
    EXPECT_TRUE(mentions(failure(), {name, "checksum"}));
    EXPECT_FALSE(fs::exists(root / "blobs" / files[name].etag));
    files[name].contents[1] ^= 1;
  }
  alter_store = [](const Reply& reply) { return Reply{200, {}, reply.body + "x"}; };
  EXPECT_TRUE(mentions(failure(), {"model.safetensors", "1500000 bytes"}));
}

TEST_F(Hub, RefusesAFileLargerThanTheDisk) {
  alter_hub = [](Reply reply) {
    if (reply.status == 302) reply.headers["X-Linked-Size"] = "9000000000000000000";
    return reply;
  };
  EXPECT_TRUE(refused([&] { find(); }, {"model.safetensors", "EiB", "HF_HOME"}));
}

TEST_F(Hub, ProcessesThatShareACacheDownloadOnce) {
  std::vector<std::jthread> others;
  others.reserve(3);
  for (int i = 0; i < 3; ++i) {
    others.emplace_back([this] {
      Reporter silent;
      EXPECT_TRUE(has_weights(find_model_folder("org/model", kEverything, settings, silent)));
    });
  }
  others.clear();
  EXPECT_EQ(store.take_requests().size(), 1);
}

TEST_F(Hub, UsesTheCacheWhenTheHubIsDown) {
  const fs::path folder = find({});
  alter_hub = [](const Reply& /*reply*/) { return Reply{503}; };
  EXPECT_EQ(find({}), folder);
  EXPECT_TRUE(mentions(reporter.notices.at(0), {"cached", "503"}));
  EXPECT_TRUE(refused([&] { find(); }, {"org/model", "503"}));  // the weights were never cached

  alter_hub = [](const Reply& /*reply*/) { return Reply{.status = 0}; };  // not HTTP at all
  EXPECT_EQ(find({}), folder);
}

TEST_F(Hub, OfflineMakesNoRequest) {
  const fs::path folder = find({.tokenizer = true});
  hub.take_requests();
  settings.offline = true;
  EXPECT_EQ(find({.tokenizer = true}), folder);
  EXPECT_TRUE(refused([&] { find(); }, {"model.safetensors", "HF_HUB_OFFLINE"}));
  EXPECT_TRUE(refused([&] { find({}, "org/other"); }, {"org/other", "HF_HUB_OFFLINE"}));
  EXPECT_TRUE(hub.take_requests().empty());
}

TEST_F(Hub, SaysWhyAModelIsNotAvailable) {
  EXPECT_TRUE(refused([&] { find({}, "org/other"); }, {"org/other", "spelling", "HF_TOKEN"}));
  EXPECT_FALSE(fs::exists(settings.cache_folder));
  files.erase("model.safetensors");
  EXPECT_TRUE(refused([&] { find(); }, {"org/model", "only safetensors"}));
  files.erase("config.json");
  EXPECT_TRUE(refused([&] { find(); }, {"org/model", "no config.json"}));
  alter_hub = [](const Reply& /*reply*/) { return Reply{403, {{"X-Error-Code", "GatedRepo"}}}; };
  EXPECT_TRUE(refused([&] { find(); }, {"gated", hub.url() + "/org/model", "HF_TOKEN"}));
  alter_hub = [](const Reply& /*reply*/) { return Reply{302, {{"Location", "/again"}}}; };
  EXPECT_TRUE(refused([&] { find(); }, {"redirects more than 10"}));
  settings.token = "two\nlines";
  EXPECT_TRUE(refused([&] { find(); }, {"HF_TOKEN"}));
  settings.endpoint = "no-scheme";
  EXPECT_TRUE(refused([&] { find(); }, {"HF_ENDPOINT", "no-scheme"}));
}

TEST_F(Hub, NamesFromTheServerStayInsideTheCache) {
  commit = "../../../outside";
  EXPECT_TRUE(refused([&] { find(); }, {"no valid commit"}));
  commit = std::string(40, 'a');
  files["config.json"].etag = "../../../outside";
  EXPECT_TRUE(refused([&] { find(); }, {"no valid commit, ETag"}));
  files["config.json"].etag = kConfigHash;
  files.erase("model.safetensors");
  files["model.safetensors.index.json"] = {R"({"weight_map": {"a": "../../../../outside"}})", "index"};
  EXPECT_TRUE(refused([&] { find(); }, {"../outside", "same folder"}));
  EXPECT_EQ(names_in(home.path()), std::set<std::string>{"hub"});
}

TEST_F(Hub, LocalPathsNeverReachTheHub) {
  const fs::path config = home.write("my-model/config.json", "{}");
  EXPECT_EQ(find(kEverything, config.parent_path()), config.parent_path());
  EXPECT_TRUE(refused([&] { find({}, config); }, {"is a file"}));
  EXPECT_TRUE(refused([&] { find({}, home.path() / "my-modle"); }, {"Did you mean", "my-model'"}));
  for (const char* source : {"", "./absent", "../absent", "a/b/c", "org/..", "a--b", "a b", "a?b"}) {
    EXPECT_TRUE(refused([&] { find({}, source); }, {"neither a folder"})) << source;
  }
  EXPECT_TRUE(hub.take_requests().empty());
}

TEST_F(Hub, SaysWhatAFolderWithoutAConfigHolds) {
  const char* const rows[][3] = {{"done", "model/config.json", "done/model'?"},
                                 {"killed", "run.json", "exported no model"},
                                 {"lora", "adapter_config.json", "adapter"},
                                 {"cached", "snapshots/a/config.json", "Hub id"},
                                 {"other", "notes.txt", "beside the weights"}};
  for (const auto& row : rows) {
    home.write(fs::path(row[0]) / row[1], "{}");
    EXPECT_TRUE(refused([&] { find({}, home.path() / row[0]); }, {"no config.json", row[2]}));
  }
}

TEST(HubSettings, ComeFromTheEnvironment) {
  const TemporaryFolder home;
  home.write("hf/token", "from_file\n");
  const Variables base{{"HOME", home.path().c_str()},
                       {"XDG_CACHE_HOME", nullptr},
                       {"HF_HOME", nullptr},
                       {"HF_HUB_CACHE", nullptr},
                       {"HUGGINGFACE_HUB_CACHE", nullptr},
                       {"HF_TOKEN", nullptr},
                       {"HUGGING_FACE_HUB_TOKEN", nullptr},
                       {"HF_TOKEN_PATH", nullptr},
                       {"HF_ENDPOINT", ""},
                       {"HF_HUB_OFFLINE", "0"}};
  HubSettings settings = HubSettings::from_environment();
  EXPECT_EQ(settings.cache_folder, home.path() / ".cache/huggingface/hub");
  EXPECT_EQ(settings.endpoint, "https://huggingface.co");
  EXPECT_EQ(settings.token, "");
  EXPECT_FALSE(settings.offline);

  const Variables moved{{"HF_HOME", "~/hf"}};
  settings = HubSettings::from_environment();
  EXPECT_EQ(settings.cache_folder, home.path() / "hf/hub");
  EXPECT_EQ(settings.token, "from_file");

  const Variables all{{"HF_HUB_CACHE", "models"},
                      {"HF_TOKEN", "given"},
                      {"HF_HUB_OFFLINE", "True"},
                      {"HF_ENDPOINT", "https://mirror.example"},
                      {"REQUESTS_CA_BUNDLE", "ca.pem"}};
  settings = HubSettings::from_environment();
  EXPECT_EQ(settings.cache_folder, "models");
  EXPECT_EQ(settings.token, "given");
  EXPECT_EQ(settings.endpoint, "https://mirror.example");
  EXPECT_EQ(settings.ca_bundle, "ca.pem");
  EXPECT_TRUE(settings.offline);
}

}  // namespace
}  // namespace strata
