// Which hosts `strata launch` blames, and when it takes them back.

#include "launcher/launch/host_pool.h"

#include "launcher/launch/shared_storage.h"
#include "tests/support.h"

namespace strata {
namespace {

using HostList = std::vector<launch::Host>;

TEST(DroppedHosts, AreTriedEverLaterAndReturnToTheirPlaces) {
  const HostList all = {{"a", 2}, {"b", 2}, {"c", 2}};
  launch::HostPool pool(all, 6);
  double now = 0;
  for (const double rest : {10, 20, 40}) {
    pool.drop("a", now, 10);
    EXPECT_EQ(pool.take_due(now + rest - 1, 5), Words());
    EXPECT_EQ(pool.take_due(now += rest, 5), Words{"a"});
    EXPECT_EQ(pool.take_due(now + 4, 5), Words());
    EXPECT_EQ(pool.take_due(now += 5, 5), Words{"a"});
    EXPECT_EQ(pool.take_back_answering(), Words());
    pool.note_answer("a");
    EXPECT_EQ(pool.ranks(), 4);
    EXPECT_EQ(pool.ranks_with_answering(), 6);
    EXPECT_EQ(pool.take_back_answering(), Words{"a"});
    EXPECT_EQ(pool.kept(), all);
  }
}

TEST(DroppedHosts, DoNotDisplaceTheirSpares) {
  launch::HostPool pool({{"a", 2}, {"b", 2}, {"spare", 2}}, 4);
  pool.drop("a", 0, 10);
  pool.note_answer("a");
  EXPECT_EQ(pool.ranks_with_answering(), pool.ranks());
  pool.take_back_answering();
  EXPECT_EQ(pool.kept(), (HostList{{"b", 2}, {"spare", 2}, {"a", 2}}));
}

TEST(SharedStorage, IsTheRunFolderTheDataAndItsCache) {
  Job job = {.output = "run"};
  job.data.train_sources = {{"/data/web/*.bin"}, {"/data/code.jsonl"}};
  const std::pair<std::string, bool> causes[] = {
      {"rank 0 on a, in step 9: run/metrics.jsonl: cannot write: No space left on device.", true},
      {"rank 0 on a: " + fs::absolute("run/memory.json").string() + ": cannot write: Stale file handle.",
       true},
      {"rank 3 on b, in step 9: /data/web/07.bin: cannot read: Input/output error.", true},
      {"rank 3 on b: cannot open '/data/code.jsonl'.", true},
      {"rank 3 on b, in step 9: /cache/strata/tokens/1f: cannot read: Input/output error.", true},
      {"rank 3 on b, in step 9: /nvme/run/store: cannot read: Input/output error.", false},
      {"rank 3 on b, in step 9: a kernel failed to run on GPU 1.", false},
      {"Rank 3 was ended by signal 9 (Killed).", false}};
  for (const auto& [cause, is_shared] : causes)
    EXPECT_EQ(launch::concerns_shared_storage(cause, job, "/cache/strata"), is_shared) << cause;
}

}  // namespace
}  // namespace strata
