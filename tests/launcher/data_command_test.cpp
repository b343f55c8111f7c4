#include "tests/launcher/command_fixture.h"

namespace strata {
namespace {

class DataCommand : public Command {
 protected:
  DataCommand() {
    std::string rows;
    for (int i = 0; i < 20; ++i) rows += fmt::format("q{},a{}\n", i, i);
    folder.write("chat.csv", "Question,Answer\n" + std::string(40, 'q') + ",lost\nq," + std::string(40, 'a') +
                                 "\n" + rows);
    folder.write("t.jinja",
                 "{{ strftime_now('%Y') }}{% for m in messages %}>{{ m.content + eos_token }}{% endfor %}");
  }

  static Words chat(const Words& words, const Words& more = {}, bool sets_train = true) {
    const Words job = {"job.yaml", "data.eval=null", "data.chat_template=t.jinja",
                       "data.columns.prompt=question", "data.columns.completion=answer"};
    return words + job + (sets_train ? Words{"data.train=chat.csv"} : Words{}) + more;
  }

  std::vector<double> losses(const std::string& run) const { return column(run + "/metrics.jsonl", "loss"); }
};

TEST_F(DataCommand, ShowsWhatIsTrainedTruncatedAndDropped) {
  const Outcome shown = run(chat({"data", "show"}, {"data.date=1999-12-31"}));
  EXPECT_TRUE(mentions(
      shown.out, {"document 1: 52 tokens, dropped", "2: 49 tokens, truncated to 32, 24 ⟦trained⟧",
                  "1999>q0<|endoftext|>>⟦a0<|endoftext|>⟧", "12 to 52 tokens", "truncated  1: document 2"}));
  EXPECT_TRUE(mentions(shown.err, {"1 of 22 rows is truncated", "1 of 22 rows is dropped"}));
  const Json first = json(chat({"data", "show"}, {"--rows", "1"}));
  EXPECT_EQ(first.find("rows")->array()->at(0).find("labels")->array()->size(), 32);
  EXPECT_EQ(*first.find("target_tokens")->integer(), 24 + 10 * 3 + 10 * 4);
  EXPECT_EQ(*first.find("dropped")->integer(), 1);
  EXPECT_TRUE(
      refuses(chat({"train"}, {"data.sequence_length=8"}), {"22 of 22 rows", "data.sequence_length"}));
  EXPECT_TRUE(refuses(chat({"train"}, {"data.columns.promt=a"}), {"Did you mean prompt?"}));
  EXPECT_TRUE(refuses(chat({"train"}, {"data.date=2031-02-30"}), {"a date such as"}));
}

TEST_F(DataCommand, TrainsAlikeOnAPreparedFileAndExportsTheTemplate) {
  succeed(chat({"data", "prepare"}, {"--out", "chat.h5", "data.date=1999-12-31"}));
  EXPECT_TRUE(refuses(chat({"data", "prepare"}, {"--out", "chat.h5"}), {"chat.h5", "exists"}));
  succeed({"train", "job.yaml", "data.train=chat.h5", "data.eval=null", "data.eval_fraction=0.2",
           "output=prepared"});
  EXPECT_TRUE(mentions(succeed(chat({"train"}, {"data.date=1999-12-31", "data.eval_fraction=0.2"})),
                       {"in 4 documents"}));
  EXPECT_EQ(losses("run"), losses("prepared"));
  EXPECT_EQ(contents("run/eval.jsonl"), contents("prepared/eval.jsonl"));
  EXPECT_EQ(contents("run/model/chat_template.jinja"), contents("t.jinja"));
}

TEST_F(DataCommand, ResumesABlendWithItsSplitAndTheDateOnWhichItBegan) {
  const auto job = [](Words more, const std::string& weight = "2", const std::string& fraction = "0.2") {
    more.insert(more.end(), {"data.train=[{path: chat.csv, weight: " + weight + "}, rows.jsonl]",
                             "data.eval_fraction=" + fraction});
    return chat({"train"}, more, false);
  };
  succeed(job({"data.date=1999-12-31", "output=straight"}));
  EXPECT_EQ(run(job({"data.date=1999-12-31", "train.stop_after=2"})).status, 75);
  for (const Words& other : {job({}, "3"), job({}, "2", "0.3"), job({"data.date=2000-01-01"})})
    EXPECT_EQ(run(other).status, 2);
  succeed(job({}));
  EXPECT_EQ(losses("run"), losses("straight"));
  EXPECT_EQ(column("run/eval.jsonl", "loss"), column("straight/eval.jsonl", "loss"));
  EXPECT_TRUE(mentions(contents("run/job.yaml"), {"date: 1999-12-31"}));
}

TEST_F(DataCommand, BlendsSourcesByWeight) {
  folder.write("a.jsonl", R"({"input_ids": [1, 2]})");
  folder.write("b.jsonl", "{\"body\": \"1234\"}\n{\"body\": \"5678\"}");
  const std::string out =
      succeed({"train", "job.yaml", "data.packing=false", "train.global_batch=4",
               "data.train=[{path: a.jsonl, weight: 3}, {path: b.jsonl, columns: {text: body}}]"});
  EXPECT_TRUE(mentions(out, {"a.jsonl: 75% of the sequences, 24 tokens, 12 epochs",
                             "b.jsonl: 25% of the sequences, 20 tokens, 2 epochs"}));
  EXPECT_EQ(column("run/metrics.jsonl", "tokens"), std::vector<double>(4, 3 * 2 + 5));
  succeed({"train", "run/job.yaml", "output=again"});
  EXPECT_EQ(losses("again"), losses("run"));
}

}  // namespace
}  // namespace strata
