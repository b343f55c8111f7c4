// Busy servers, proxies, half-filled caches and locks that hold nobody back.

#include <chrono>

#include "tests/models/files/hub_fixture.h"

namespace strata::hub_tests {
namespace {

using Clock = std::chrono::steady_clock;

TEST_F(Hub, WaitsAsLongAsARateLimitAsks) {
  Clock::time_point limit_ends;
  const auto limit_once = [&](const char* header, const char* value) {
    return [&, header, value, is_first = true](const Reply& reply) mutable {
      if (std::exchange(is_first, false)) limit_ends = Clock::now() + std::chrono::seconds(1);
      return Clock::now() < limit_ends ? Reply{429, {{header, value}}} : reply;
    };
  };
  alter_hub = limit_once("Retry-After", "1");
  alter_store = limit_once("RateLimit", R"("resolvers"; r=0; t=1)");
  EXPECT_TRUE(has_weights(find()));
  EXPECT_EQ(store.take_requests().size(), 2);
}

TEST_F(Hub, ARateLimitThatLastsIsNotTheUsersMistake) {
  alter_hub = [](const Reply& /*reply*/) { return Reply{429}; };
  EXPECT_TRUE(fails_with({"org/model", "429"}));
  EXPECT_EQ(hub.take_requests().size(), 6);
  alter_hub = [](const Reply& /*reply*/) { return Reply{429, {{"Retry-After", "86400"}}}; };
  EXPECT_TRUE(fails_with({"429"}));
}

TEST_F(Hub, ABare404MeansAbsentOnlyIfTheListOfFilesAgrees) {
  files["chat_template.jinja"] = {"template", "template"};
  bare_404 = {"chat_template.jinja"};
  for (const bool lists : {true, false}) {
    lists_files = lists;
    EXPECT_TRUE(fails_with({"chat_template.jinja", "404"}));
  }
  lists_files = true;
  bare_404 = {"special_tokens_map.json"};
  EXPECT_EQ(contents_of(find() / "chat_template.jinja"), "template");
}

TEST_F(Hub, OfflineAFileThatMayExistIsAnError) {
  files["chat_template.jinja"] = {"template", "template"};
  files["tokenizer_config.json"] = {"{}", "tokenizer-config"};
  files["generation_config.json"] = {"{}", "generation-config"};
  for (const char* name : {"chat_template.jinja", "tokenizer_config.json", "generation_config.json"}) {
    settings.offline = false;
    fs::remove(find({.tokenizer = true}) / name);
    settings.offline = true;
    EXPECT_TRUE(refused([&] { find({.tokenizer = true}); }, {name, "HF_HUB_OFFLINE"}));
  }
  settings.trusts_cache = true;
  EXPECT_TRUE(fs::exists(find({.tokenizer = true}) / "config.json")) << "for a run that goes on";
  settings.trusts_cache = false;
  settings.offline = false;
  alter_hub = [](const Reply& /*reply*/) { return Reply{503}; };
  EXPECT_TRUE(refused([&] { find({.tokenizer = true}); }, {"generation_config.json", "503"}));
}

TEST_F(Hub, OfflineACacheOfAnotherToolOrAnEarlierReleaseServes) {
  const fs::path folder = find({.tokenizer = true});
  settings.offline = true;
  for (const char* name : {"added_tokens.json", "chat_template.json", "additional_chat_templates"})
    ASSERT_TRUE(fs::remove(root / ".no_exist" / commit / name));
  EXPECT_EQ(find({.tokenizer = true}), folder);

  // `hf download` lists what there is, and notes nothing as absent.
  fs::remove_all(root / ".no_exist");
  const auto list_also = [&](const char* name) {
    home.write(fs::relative(root, home.path()) / "trees" / (commit + ".json"),
               fmt::format(R"({{"format_version": 1, "files": {{"config.json": {{}}, "{}": {{}}}}}})", name));
  };
  list_also("README.md");
  EXPECT_EQ(find({.tokenizer = true}), folder);
  for (const char* name : {"chat_template.jinja", "added_tokens.json", "additional_chat_templates/a.jinja"}) {
    list_also(name);
    EXPECT_TRUE(refused([&] { find({.tokenizer = true}); }, {name}));
  }
}

TEST_F(Hub, FetchesNamedTemplatesAndAddedTokens) {
  const char* const names[] = {"additional_chat_templates/rag.jinja",
                               "additional_chat_templates/tool_use.jinja", "added_tokens.json"};
  for (const char* name : names) files[name] = {name, fs::path(name).stem()};
  files["additional_chat_templates/notes.txt"] = {"notes", "notes"};
  const fs::path folder = find({.tokenizer = true});
  for (const char* name : names) EXPECT_EQ(contents_of(folder / name), name);
  EXPECT_EQ(names_in(folder / "additional_chat_templates").size(), 2);
}

TEST_F(Hub, AMirrorNeedNotListFiles) {
  files["additional_chat_templates/rag.jinja"] = {"rag", "rag"};
  lists_files = false;
  EXPECT_TRUE(has_weights(find()));
  lists_files = true;
  EXPECT_TRUE(fs::exists(find() / "additional_chat_templates/rag.jinja"));
}

TEST_F(Hub, NeedsNoLengthBeforeADownload) {
  alter_hub = [](Reply reply) {
    reply.states_length = reply.status != 200;  // that of a redirect is not the file's
    reply.headers.erase("X-Linked-Size");
    return reply;
  };
  alter_store = [is_first = true](Reply reply) mutable {
    if (std::exchange(is_first, false)) reply.hang_up_after = 1000;
    return reply;
  };
  const fs::path folder = find();
  EXPECT_TRUE(has_weights(folder));
  EXPECT_EQ(contents_of(folder / "tokenizer.json"), "tokens");
}

// A second job starts in the middle of the first one's download, and gets the lock too.
TEST_F(Hub, TwoDownloadsAtOnceNeedNoLock) {
  struct Interrupter : Reporter {
    void progress(std::string_view /*task*/, int64_t /*done_bytes*/, int64_t /*total_bytes*/) override {
      if (action) std::exchange(action, nullptr)();
    }
    std::function<void()> action;
  } interrupter;
  files["model.safetensors"].etag = "no-hash";
  for (const bool second_succeeds : {true, false}) {
    fs::remove_all(root);
    // The first download gets a part, so that the store is free to answer the second.
    int requests = 0;
    alter_store = [&](Reply reply) {
      if (++requests == 1) reply.hang_up_after = 1000;
      return requests == 2 && !second_succeeds ? Reply{400} : reply;
    };
    interrupter.action = [&] {
      fs::remove_all(settings.cache_folder / ".locks");
      EXPECT_EQ(static_cast<bool>(fails_with({})), !second_succeeds);
    };
    EXPECT_TRUE(has_weights(find_model_folder("org/model", kEverything, settings, interrupter)));
    EXPECT_EQ(interrupter.action, nullptr);
  }
}

}  // namespace
}  // namespace strata::hub_tests
