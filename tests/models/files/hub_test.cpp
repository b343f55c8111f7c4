#include <thread>

#include "tests/models/files/hub_fixture.h"

namespace strata::hub_tests {
namespace {

TEST_F(Hub, DownloadsIntoTheStandardLayout) {
  const fs::path folder = find();
  EXPECT_EQ(folder, root / "snapshots" / commit);
  EXPECT_EQ(names_in(folder), (Words{"config.json", "model.safetensors", "tokenizer.json"}));
  EXPECT_EQ(fs::read_symlink(folder / "model.safetensors"), fs::path("../../blobs") / kWeightsHash);
  EXPECT_EQ(contents_of(root / "refs/main"), commit);
  EXPECT_TRUE(has_weights(folder));
  EXPECT_EQ(reporter.last, std::pair(kWeightsBytes, kWeightsBytes));
}

TEST_F(Hub, FetchesOnlyWhatIsAskedForAndOnlyOnce) {
  EXPECT_EQ(names_in(find({})), Words{"config.json"});
  EXPECT_EQ(names_in(find({.tokenizer = true})), (Words{"config.json", "tokenizer.json"}));
  find();
  hub.take_requests();
  find();
  EXPECT_EQ(hub.take_requests().size(), 1);  // for the newest commit
  EXPECT_EQ(store.take_requests().size(), 1);
}

TEST_F(Hub, FetchesTheProcessorsFilesOrKnowsThatItLacksThem) {
  files["preprocessor_config.json"] = {"images", "one"};
  files["video_preprocessor_config.json"] = {"video", "two"};
  lists_files = false;
  EXPECT_EQ(names_in(find({})), Words{"config.json"});
  settings.offline = true;
  EXPECT_TRUE(refused([&] { find({.processor = true}); }, {"preprocessor_config.json"}));
  for (const bool offline : {false, true}) {
    settings.offline = offline;
    EXPECT_EQ(names_in(find({.processor = true})),
              (Words{"config.json", "preprocessor_config.json", "video_preprocessor_config.json"}));
  }
}

TEST_F(Hub, FetchesATokenizerThatHasNoModel) {
  constexpr ModelParts kTokenizer{.config = false, .tokenizer = true};
  files.erase("config.json");
  EXPECT_EQ(names_in(find(kTokenizer)), Words{"tokenizer.json"});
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
  EXPECT_EQ(contents_of(root / "refs/main"), commit);
  EXPECT_EQ(store.take_requests().size(), 1);
}

TEST_F(Hub, FetchesADeletedBlobAgain) {
  find();
  fs::remove(root / "blobs" / kWeightsHash);
  EXPECT_TRUE(has_weights(find()));
}

TEST_F(Hub, FollowsARenamedModel) {
  EXPECT_EQ(contents_of(find({}, "old-name") / "config.json"), "{}");
}

TEST_F(Hub, FetchesTheShardsThatTheIndexNames) {
  files.erase("model.safetensors");
  files["model.safetensors.index.json"] = {
      R"({"weight_map": {"a": "one.safetensors", "b": "two #2.safetensors"}})", "index"};
  files["one.safetensors"] = {"1", "one"};
  files["two%20%232.safetensors"] = {"2", "two"};
  files["consolidated.safetensors"] = {"12", "both"};
  const fs::path folder = find();
  EXPECT_EQ(contents_of(folder / "one.safetensors") + contents_of(folder / "two #2.safetensors"), "12");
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
  EXPECT_TRUE(fails_with({"org/model", "503", "again"}));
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
    EXPECT_TRUE(fails_with({name, "checksum"}));
    EXPECT_FALSE(fs::exists(root / "blobs" / files[name].etag));
    files[name].contents[1] ^= 1;
  }
  alter_store = [](const Reply& reply) { return Reply{200, {}, reply.body + "x"}; };
  EXPECT_TRUE(fails_with({"model.safetensors", "1500000 bytes"}));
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
  EXPECT_EQ(names_in(home.path()), Words{"hub"});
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

TEST(HubSettings, ExpandPathsAsPythonDoes) {
  const Variables base{{"HOME", "/home/me"},
                       {"SCRATCH", "/scratch"},
                       {"UNSET", nullptr},
                       {"HF_HUB_CACHE", nullptr},
                       {"HUGGINGFACE_HUB_CACHE", nullptr}};
  const char* const rows[][2] = {{"$SCRATCH/hf", "/scratch/hf/hub"},
                                 {"${SCRATCH}_2$SCRATCH", "/scratch_2/scratch/hub"},
                                 {"~", "/home/me/hub"},
                                 {"/a/$UNSET/${SCRATCH/$", "/a/$UNSET/${SCRATCH/$/hub"}};
  for (const auto& [given, expected] : rows) {
    const Variables moved{{"HF_HOME", given}};
    EXPECT_EQ(HubSettings::from_environment().cache_folder, expected);
  }
}

TEST(HubSettings, WithholdTheTokenOnRequest) {
  const Variables given{{"HF_TOKEN", "given"}, {"HF_HUB_DISABLE_IMPLICIT_TOKEN", "0"}};
  EXPECT_EQ(HubSettings::from_environment().token, "given");
  const Variables disabled{{"HF_HUB_DISABLE_IMPLICIT_TOKEN", "1"}};
  EXPECT_EQ(HubSettings::from_environment().token, "");
}

}  // namespace
}  // namespace strata::hub_tests
