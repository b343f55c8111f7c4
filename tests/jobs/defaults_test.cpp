// What a job gets when it does not say, and what becomes of a run that goes wrong.

#include "tests/jobs/bare_job.h"

namespace strata {
namespace {

class Defaults : public BareJob {
 protected:
  // A job that fine-tunes a model for one epoch.
  Words fine_tune(int conversations, int answer_bytes) const {
    if (!fs::exists(at("base")))
      succeed(train + Words{"output=base", "train.steps=1", "train.global_batch=1"});
    std::string rows;
    for (int row = 0; row < conversations; ++row)
      rows += fmt::format("{{\"prompt\": \"{:03}?\", \"completion\": \"{}\"}}\n", row,
                          std::string(answer_bytes, 'a'));
    folder.write("chat.jsonl", rows);
    return train + Words{"model.from=base/model", "data.train=chat.jsonl", "train.epochs=1"};
  }
};

TEST_F(Defaults, ASmallFineTuneTakesDozensOfStepsAndNoneAtRateZero) {
  EXPECT_TRUE(mentions(succeed(fine_tune(200, 20)),
                       {"optimizer.lr is", "train.global_batch is 1", "data.sequence_length is"}));
  const std::vector<double> rates = metric("lr");
  EXPECT_GE(rates.size(), 48U);
  EXPECT_LE(rates.size(), 110U);
  EXPECT_EQ(rates.front(), 2e-5);
  EXPECT_GT(rates.back(), 0);
  EXPECT_LT(rates.back(), 1e-6);
  EXPECT_EQ(total("target_tokens"), 200 * 21);
  EXPECT_NE(contents("run/model/model.safetensors"), contents("base/model/model.safetensors"));
}

TEST_F(Defaults, AFineTuneOfAFewStepsHoldsItsRateUnlessItSetsOne) {
  const Words job = fine_tune(20, 20);
  stop(job + Words{"train.stop_after=3"});
  succeed(job);
  EXPECT_EQ(metric("lr"), std::vector<double>(20, 2e-5));
  EXPECT_TRUE(
      mentions(succeed(job + Words{"output=set", "optimizer.lr=2e-5"}), {"optimizer.schedule is cosine"}));
  EXPECT_LT(column("set/metrics.jsonl", "lr").back(), 1e-6);
}

TEST_F(Defaults, ABaseModelGetsATemplateForConversationsAlone) {
  const Words job = fine_tune(1, 5);
  succeed(job + Words{"output=joined"});
  EXPECT_FALSE(fs::exists(at("joined/model/chat_template.jinja")));
  folder.write("chat.jsonl",
               R"({"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "bc"}]})");
  EXPECT_TRUE(refuses(job + Words{"data.chat_template=none"}, {"chat.jsonl", "data.chat_template"}));
  stop(job + Words{"train.steps=2", "train.stop_after=1"});
  succeed(job + Words{"train.steps=2"});
  EXPECT_EQ(metric("target_tokens"), (std::vector<double>{3, 3}));
  EXPECT_EQ(contents("run/model/chat_template.jinja"), contents_of("configs/chat/plain.jinja"));
  succeed(job + Words{"output=own", "model.tokenizer=base/model"});
  EXPECT_EQ(column("own/metrics.jsonl", "target_tokens").at(0), 3) << "with the tokenizer as it is exported";
}

TEST_F(Defaults, RandomWeightsAndAdaptersKeepTheHigherRate) {
  succeed(fine_tune(3, 20) + Words{"model.lora=true"});
  EXPECT_EQ(metric("lr").front(), 3e-4);
  succeed(train + Words{"output=new", "train.steps=1"});
  EXPECT_EQ(column("new/metrics.jsonl", "lr"), std::vector{3e-4});
  EXPECT_EQ(resolved("new").train.global_batch, 32);
  EXPECT_EQ(resolved("new").data.sequence_length, 1024);
}

TEST_F(Defaults, TheLengthCoversTheLongestConversation) {
  succeed(fine_tune(2, 1500));
  EXPECT_EQ(resolved().data.sequence_length, 1536);
  EXPECT_EQ(total("target_tokens"), 2 * 1501);
}

TEST_F(Defaults, OneLongRowDoesNotLeaveAFineTuneWithAFewSteps) {
  const Words job = fine_tune(100, 10);
  File::append_to(at("chat.jsonl"))
      .write(fmt::format("{{\"prompt\": \"q\", \"completion\": \"{}\"}}\n", std::string(600, 'a')));
  stop(job + Words{"train.stop_after=5"});
  succeed(job);
  EXPECT_GE(metric("step").size(), 48U);
  EXPECT_EQ(total("target_tokens"), 100 * 11 + 601);
}

TEST_F(Defaults, AConversationIsCutOnlyOnRequestAndThatIsRecorded) {
  const Words job = fine_tune(2, 20);
  File::append_to(at("chat.jsonl"))
      .write(fmt::format("{{\"prompt\": \"q\", \"completion\": \"{}\"}}\n", std::string(3000, 'a')));
  EXPECT_TRUE(refuses(job, {"chat.jsonl", "row 3", "2048", "data.long_rows", "data.sequence_length"}));
  EXPECT_TRUE(
      refuses(job + Words{"data.sequence_length=64", "data.long_rows=refuse"}, {"1 of 3 rows", "64"}));
  succeed(job + Words{"data.sequence_length=64"});
  EXPECT_TRUE(mentions(start_event("cut_rows"), {"\"truncated\":1", "\"dropped\":0"}));
  fs::remove_all(at("run"));
  succeed(job + Words{"data.long_rows=drop"});
  EXPECT_TRUE(mentions(start_event("cut_rows"), {"\"truncated\":0", "\"dropped\":1"}));
  EXPECT_EQ(total("target_tokens"), 2 * 21);
  EXPECT_LE(resolved().data.sequence_length, 64);
}

TEST_F(Defaults, AWarmUpThatOutlastsTheRunIsNamed) {
  const Words job = {"train", "job.yaml", "train.steps=6"};
  EXPECT_TRUE(mentions(run(job + Words{"optimizer.warmup_steps=2000"}).err,
                       {"optimizer.warmup_steps", "2000", "6 steps"}));
  EXPECT_EQ(run(job + Words{"optimizer.warmup_steps=30%", "output=share"}).err, "");
  const std::vector<double> rates = column("share/metrics.jsonl", "lr");
  EXPECT_EQ(std::vector(rates.begin(), rates.begin() + 3), (std::vector{5e-3, 1e-2, 1e-2}));
}

TEST_F(Defaults, PointsInARunTakeSharesTokensAndEpochs) {
  write_rows("rows.jsonl", std::vector(10, 20));
  const Words job = {"train",
                     "job.yaml",
                     "train.epochs=2",
                     "train.global_batch=3",
                     "train.eval_every=epoch",
                     "checkpoint.every=25%",
                     "checkpoint.keep=0",
                     "optimizer.warmup_steps=120 tokens",
                     "train.stop_after=0.5 epochs"};
  stop(job);
  EXPECT_EQ(metric("lr"), (std::vector{5e-3, 1e-2}));
  succeed(job);
  EXPECT_EQ(column("run/eval.jsonl", "step"), (std::vector<double>{0, 4, 7}));
  EXPECT_EQ(checkpoints(), (Words{"step-00000002", "step-00000004", "step-00000005", "step-00000007"}));
  fs::remove_all(at("run"));
  for (const char* value : {"101%", "-1", "1.5", "3 lines", "0.5 tokens"})
    EXPECT_TRUE(refuses({"train", "job.yaml", std::string("train.eval_every=") + value},
                        {"train.eval_every", value}));
}

TEST_F(Defaults, ABudgetOfTokensCountsRealOnes) {
  write_rows("rows.jsonl", std::vector(50, 17));
  succeed({"train", "job.yaml", "train.tokens=10000", "train.global_batch=8"});
  EXPECT_EQ(total("tokens"), 74 * 8 * 17);  // the first step to reach 10,000
}

TEST_F(Defaults, ADivergedRunExportsNothingAndKeepsItsLastGoodCheckpoint) {
  // The rate is harmless for four steps. Then the ruin shows in later steps, or only after the last.
  const Words job = {
      "train",         "job.yaml", "checkpoint.every=1", "checkpoint.keep=1", "optimizer.schedule=constant",
      "data.eval=null"};
  for (const auto& [rate, steps] : {std::pair("1e6", "12"), {"1e6", "5"}, {"1e30", "40"}, {"5", "40"}}) {
    fs::remove_all(at("run"));
    stop(job + Words{"train.steps=40", "train.stop_after=4"});
    const Outcome outcome =
        run(job + Words{std::string("optimizer.lr=") + rate, std::string("train.steps=") + steps});
    EXPECT_EQ(outcome.status, 1) << rate << ", " << steps << ": " << outcome.err;
    EXPECT_FALSE(fs::exists(at("run/model")));
    succeed(job + Words{"optimizer.lr=1e-2", "train.steps=6"});
    EXPECT_LT(metric("loss").at(4), 6) << "goes on from step 4";
  }
}

TEST_F(Defaults, AStopDoesNotLeaveARuinedModelToGoOnFrom) {
  const Words job = {"train", "job.yaml", "train.steps=40", "optimizer.schedule=constant", "data.eval=null"};
  stop(job + Words{"train.stop_after=4"});
  EXPECT_EQ(run(job + Words{"train.stop_after=6", "optimizer.lr=1e6"}).status, 1);
  stop(job + Words{"train.stop_after=7", "optimizer.lr=1e-2"});
  EXPECT_LT(metric("loss").at(4), 6);
}

TEST_F(Defaults, AFineTuneThatEndsWorseThanABlindGuessExportsNothing) {
  succeed({"train", "job.yaml", "output=base", "train.steps=40"});
  const Words job = {"train", "job.yaml", "model.from=base/model", "optimizer.schedule=constant",
                     "train.steps=1"};
  EXPECT_EQ(run(job + Words{"optimizer.lr=0.3"}).status, 1);
  EXPECT_FALSE(fs::exists(at("run/model")));
}

TEST_F(Defaults, TheRateThatRuinedARunBindsNoLaterStart) {
  const Words job = train + Words{"train.global_batch=1", "optimizer.schedule=constant", "train.steps=12"};
  EXPECT_EQ(run(job + Words{"optimizer.lr=1e6"}).status, 1);
  stop(job + Words{"optimizer.lr=1e-3", "train.stop_after=2"});
  EXPECT_EQ(run(job + Words{"optimizer.lr=1e6"}).status, 1);
  succeed(job);
  EXPECT_EQ(metric("lr"), std::vector<double>(12, 1e-3));
}

TEST_F(Defaults, ADivergedRunThatOnlyAHostHasSavedKeepsItsSettings) {
  const Words job = train + Words{"train.global_batch=1", "train.steps=60", "checkpoint.local_path=local",
                                  "checkpoint.local_every=1"};
  // The rate rises until it ruins the model.
  ASSERT_EQ(
      run(job + Words{"optimizer.lr=20", "optimizer.warmup_steps=60", "optimizer.clip_norm=0.5"}).status, 1);
  run(job + Words{"optimizer.lr=1e-3"});  // which may be too late to save it
  EXPECT_NE(start_event("step"), "0");
  EXPECT_EQ(resolved().optimizer.lr, 1e-3);
  EXPECT_EQ(resolved().optimizer.clip_norm, 0.5);
}

TEST_F(Defaults, ATemplateThatWouldWasteTheRunIsRefused) {
  const Words job = train + Words{"train.steps=1", "data.chat_template=turns.jinja"};
  folder.write("rows.jsonl", R"({"messages": [{"role": "user", "content": "a"},)"
                             R"({"role": "assistant", "content": "b", "reasoning_content": "why"}]})");
  folder.write("turns.jinja",
               "{% for m in messages %}{{ m.reasoning_content }}{{ m.content }}<end>{% endfor %}");
  EXPECT_TRUE(refuses(job, {"rows.jsonl", "eos_token"}));
  folder.write("turns.jinja", "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}");
  EXPECT_TRUE(refuses(job, {"rows.jsonl", "thinking", "data.chat_template"}));
  succeed(job + Words{"data.columns={ignore: [reasoning_content]}"});
}

TEST_F(Defaults, EvalFailsOnALossThatIsNotFinite) {
  succeed({"train", "job.yaml"});
  const std::string weights = contents("run/model/model.safetensors");
  folder.write("run/model/model.safetensors",
               weights.substr(0, weights.size() - 2000) + std::string(2000, '\xff'));
  const Outcome outcome = run({"eval", "job.yaml", "model.from=run/model", "--json"});
  EXPECT_EQ(outcome.status, 1) << outcome.err;
  EXPECT_EQ(outcome.out, "");
}

}  // namespace
}  // namespace strata
