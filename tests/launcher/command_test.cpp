#include <fcntl.h>
#include <fmt/format.h>
#include <unistd.h>

#include <cmath>

#include "core/file.h"
#include "core/json.h"
#include "job/keys.h"
#include "launcher/job_file.h"
#include "tests/launcher/command_fixture.h"

namespace strata {
namespace {

TEST_F(Command, TrainsAndFillsTheRunFolder) {
  const std::string log = succeed({"train", "job.yaml"});
  EXPECT_TRUE(mentions(log, {"model ", "data ", "memory ", "step 4/4", "after step 4", "run/model"}));
  EXPECT_EQ(log.find_first_of("\r\x1b"), std::string::npos);
  ASSERT_EQ(column("run/metrics.jsonl", "step"), (std::vector<double>{1, 2, 3, 4}));
  EXPECT_NEAR(column("run/metrics.jsonl", "loss")[0], std::log(257), 0.2);
  ASSERT_EQ(column("run/eval.jsonl", "step"), (std::vector<double>{0, 4}));
  const std::vector<double> held_out = column("run/eval.jsonl", "loss");
  EXPECT_LT(held_out[1], held_out[0]);

  const Json trained = json({"eval", "job.yaml", "model.from=run/model"});
  EXPECT_NEAR(*trained.find("loss")->real(), held_out[1], 1e-6);
  EXPECT_NEAR(*trained.find("perplexity")->real(), std::exp(held_out[1]), 1e-3);
  EXPECT_EQ(*trained.find("tokens")->integer(), 3 + 10);
}

TEST_F(Command, TheResolvedJobRepeatsTheRun) {
  succeed({"train", "job.yaml", "train.epochs=3", "train.precision=auto", "data.sequence_length=auto"});
  const Job resolved = read_job(at("run/job.yaml"));
  EXPECT_EQ(resolved.data.sequence_length, 64);
  EXPECT_TRUE(resolved.train.precision && resolved.train.micro_batch && resolved.offload.recompute &&
              resolved.memory.host && resolved.export_.dtype);
  succeed({"train", "run/job.yaml", "output=again"});
  EXPECT_EQ(column("again/metrics.jsonl", "loss"), column("run/metrics.jsonl", "loss"));
  EXPECT_TRUE(contents("again/model/model.safetensors") == contents("run/model/model.safetensors"));
}

TEST_F(Command, NeverOverwritesAFinishedRun) {
  succeed({"train", "job.yaml"});
  const std::string metrics = contents("run/metrics.jsonl");
  EXPECT_TRUE(exits(run({"train", "job.yaml"}), 2, {"job.yaml:1: output", "finished run"}));
  EXPECT_EQ(contents("run/metrics.jsonl"), metrics);
}

TEST_F(Command, AKilledRunRestartsAndALiveOneIsLeftAlone) {
  const Words endless = {"train", "job.yaml", "train.steps=1e9"};
  Process first(options(endless));
  ASSERT_TRUE(first.prints("tokens/s"));
  EXPECT_TRUE(exits(run(endless), 2, {"a running job"}));
  first.kill();
  EXPECT_TRUE(mentions(run({"train", "job.yaml"}).err, {"train.steps=4", "train.steps=1000000000"}));

  Process second(options(endless));
  ASSERT_TRUE(second.prints("tokens/s"));
  EXPECT_TRUE(mentions(second.kill().err, {"restarts from step 0"}));
  const std::string metrics = contents("run/metrics.jsonl");
  EXPECT_EQ(metrics.rfind("{\"step\":1,"), 0U);
}

TEST_F(Command, AFailureWhileRunningExits1) {
  const Outcome diverged =
      run({"train", "job.yaml", "optimizer.lr=1e30", "train.steps=20", "recovery.max_skipped_steps=2"});
  EXPECT_EQ(diverged.status, 1) << diverged.err;
  EXPECT_TRUE(mentions(contents("run/metrics.jsonl"), {"\"skipped\":true"}));
  EXPECT_FALSE(fs::exists(at("run/model")));

  Process::Options full_disk = options({"data", "show", "job.yaml"});
  full_disk.out = "/dev/full";
  EXPECT_EQ(Process(full_disk).wait().status, 1);
}

TEST_F(Command, ShowsData) {
  const Json shown =
      Json::parse(succeed({"data", "show", "job.yaml", "--json", "--rows", "1", "seed=3"}), "show");
  ASSERT_EQ(shown.find("rows")->array()->size(), 1U);
  EXPECT_EQ(shown.find("rows")->array()->front().find("input_ids")->dump(), "[97,98,99,256]");
  EXPECT_EQ(*shown.find("documents")->integer(), 2);
  EXPECT_TRUE(mentions(succeed({"data", "show", "job.yaml"}), {"a⟦bc", "cab \\x1b[2J"}));
}

TEST_F(Command, ShowsTheStartOfALongDocument) {
  folder.write("rows.jsonl", fmt::format("{{\"text\": \"{}\"}}\n", std::string(1000, 'a')) +
                                 R"({"input_ids": [1, 2, 3, 4], "labels": [-100, -100, 3, 4]})");
  EXPECT_TRUE(mentions(succeed({"data", "show", "job.yaml"}),
                       {"1: 1001 tokens, 1000 ", "a⟧ and 745 more tokens", "2: 4 tokens, 2 "}));
  const Json shown = json({"data", "show", "job.yaml"});
  EXPECT_EQ(shown.find("rows")->array()->front().find("labels")->array()->size(), 1001U);
}

TEST_F(Command, GeneratesTextThatCannotCommandATerminal) {
  succeed({"train", "job.yaml"});
  const Words words = {"generate", "run", "--prompt", "-\x1b[2J", "--max-tokens", "1e1", "--device", "cpu"};
  const std::string piped = succeed(words);
  EXPECT_TRUE(piped.starts_with("-\x1b[2J"));
  EXPECT_EQ(succeed(words), piped);

  const int terminal = ::posix_openpt(O_RDWR | O_NOCTTY);
  if (terminal < 0 || ::grantpt(terminal) != 0 || ::unlockpt(terminal) != 0)
    GTEST_SKIP() << "no pseudo-terminals";
  Process::Options on_terminal = options(words);
  on_terminal.out = ::ptsname(terminal);
  const File keep_open = File::append_to(on_terminal.out);
  ASSERT_EQ(Process(on_terminal).wait().status, 0);
  std::string screen(4096, '\0');
  screen.resize(std::max<ssize_t>(0, ::read(terminal, screen.data(), screen.size())));
  ::close(terminal);
  EXPECT_TRUE(screen.starts_with("-\\x1b[2J")) << screen;
  EXPECT_EQ(screen.find('\x1b'), std::string::npos);
}

TEST_F(Command, GeneratesInThePrecisionOfTheModel) {
  succeed({"train", "job.yaml", "output=wide"});
  const std::string log =
      succeed({"train", "job.yaml", "output=narrow", "export.dtype=bf16", "train.precision=auto"});
  const char* usual = mentions(log, {"plan      bf16"}) ? "plan      bf16" : "plan      fp32";
  const auto start_up = [&](const char* model, const char* precision) {
    return run({"generate", model, "--prompt=a", "--max-tokens=1", "--device=cpu", "--precision", precision})
        .err;
  };
  EXPECT_TRUE(mentions(start_up("wide", "auto"), {"plan      fp32"}));
  EXPECT_TRUE(mentions(start_up("wide", "bf16"), {"plan      bf16"}));
  EXPECT_TRUE(mentions(start_up("narrow", "auto"), {usual}));
  EXPECT_TRUE(mentions(start_up("narrow", "fp32"), {"plan      fp32"}));
  EXPECT_TRUE(mentions(start_up("wide", "fp8"), {"precision is 'fp8'"}));
}

TEST_F(Command, GeneratesAnAnswerThroughTheChatTemplate) {
  succeed({"train", "job.yaml"});
  EXPECT_TRUE(mentions(run({"generate", "run", "--prompt=a", "--system=s"}).err, {"--system", "has none"}));
  folder.write(
      "run/model/chat_template.jinja",
      "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}{{ '>' if add_generation_prompt }}");
  const std::string prompt = "[system]s[user]a>";
  const std::string answer = succeed({"generate", "run", "--prompt=a", "--system=s", "--max-tokens=9"});
  EXPECT_GT(answer.size(), 1U);
  EXPECT_EQ(succeed({"generate", "run", "--raw", "--prompt", prompt, "--max-tokens=9"}), prompt + answer);
}

TEST_F(Command, GeneratesWithTheVariablesOfAChatTemplate) {
  succeed({"train", "job.yaml", "output=chat"});
  const auto words = [](const char* variable) {
    return Words{"generate", "--variable", variable, "chat", "--variable=mood=a,b=c", "--prompt=a"};
  };
  EXPECT_TRUE(refuses(words("think=false"), {"--variable", "has none"}));
  folder.write("chat/model/chat_template.jinja", "{{ raise_exception([think, mood] | tojson) }}");
  EXPECT_TRUE(refuses(words("think=false"), {R"([false, "a,b=c"])"}));
  EXPECT_TRUE(refuses(words("think=[1, 'no']"), {R"([[1, "no"], "a,b=c"])"}));
  EXPECT_TRUE(refuses(words("think"), {"--variable is 'think'", "NAME=VALUE"}));
  EXPECT_TRUE(refuses(words("messages=a"), {"cannot set messages"}));
}

TEST_F(Command, GeneratesWithAnAdapterAsWithItsMergedModel) {
  succeed({"train", "job.yaml", "output=base"});
  EXPECT_TRUE(mentions(
      succeed({"train", "job.yaml", "model.from=base/model", "model.lora.rank=2", "optimizer.lr=0.3"}),
      {"LoRA of rank 2 on 7 modules", "run/adapter"}));
  const auto sample = [&](const char* model) {
    return succeed({"generate", model, "--prompt=a", "--max-tokens=30", "--top-k=3"});
  };
  const std::string merged = sample("run");
  EXPECT_NE(sample("base"), merged);
  EXPECT_EQ(sample("run/adapter"), merged);
  EXPECT_EQ(sample("run/checkpoints"), merged);
}

TEST_F(Command, EvaluatesAnAdapterWithTheJobThatTrainedIt) {
  succeed({"train", "job.yaml", "output=lora", "model.lora.targets=[q_proj, v_proj]", "model.freeze=*.v_proj",
           "optimizer.lr=0.1"});
  EXPECT_TRUE(mentions(contents("lora/job.yaml"), {"rank: 16, alpha: 32"}));
  EXPECT_TRUE(mentions(run({"eval", "lora/job.yaml"}).err, {"model.lora.from="}));

  const Outcome trained = run({"eval", "lora/job.yaml", "model.lora.from=lora/adapter", "--json"});
  ASSERT_EQ(trained.status, 0) << trained.err;
  EXPECT_EQ(*Json::parse(trained.out, "eval").find("loss")->real(), column("lora/eval.jsonl", "loss").back());
  EXPECT_FALSE(mentions(trained.err, {"model.lora.from="}));
  EXPECT_TRUE(refuses({"eval", "lora/job.yaml", "model.lora.from=lora/adapter", "model.freeze=off"},
                      {"its own targets"}));
  EXPECT_TRUE(refuses({"eval", "lora/job.yaml", "model.lora.from=lora"}, {"Use lora/adapter."}));
  EXPECT_TRUE(mentions(run({"train", "lora/job.yaml", "train.steps=5", "export.merge=false"}).err,
                       {"model is of an earlier step"}));
}

TEST_F(Command, StopsAtTheTokensOfTheGenerationConfig) {
  succeed({"train", "job.yaml"});
  const Words words = {"generate", "run", "--prompt=a", "--max-tokens=1", "--temperature=0", "--device=cpu"};
  const std::string text = succeed(words);
  ASSERT_EQ(text.size(), 3U) << text;
  folder.write("run/model/generation_config.json",
               fmt::format(R"({{"eos_token_id": [256, {:d}]}})", text[1]));
  EXPECT_EQ(succeed(words), "a\n");
}

TEST_F(Command, RefusesBadKeys) {
  folder.write("misspelt.yaml", std::string(kJob) + "export:\n  at_edn: true\n");
  EXPECT_TRUE(refuses({"train", "misspelt.yaml"}, {"misspelt.yaml:12: ", "export.at_end?"}));
  EXPECT_TRUE(
      refuses({"train", "job.yaml", "recovery.spike_factor=0.5"}, {"recovery.spike_factor", "above 1"}));
  EXPECT_TRUE(refuses({"train", "job.yaml", "output=null"}, {"job.yaml: output is missing"}));
  EXPECT_TRUE(refuses({"train", "absent\x1b.yaml"}, {"absent\\x1b.yaml: cannot read"}));
  const Outcome failed = run({"eval", "job.yaml", "--json", "data.eval=absent.txt"});
  EXPECT_EQ(failed.status, 2);
  EXPECT_EQ(failed.out, "");
}

TEST_F(Command, RefusesBadData) {
  folder.write("broken.jsonl", "{\"text\": \"a\"}\n\n{\"text\": \"b\n");
  EXPECT_TRUE(refuses({"train", "job.yaml", "data.train=broken.jsonl"}, {"broken.jsonl:3"}));
  folder.write("ids.jsonl", "{\"input_ids\": [1, 2]}\n{\"input_ids\": [1, 300]}\n");
  EXPECT_TRUE(refuses({"train", "job.yaml", "data.train=ids.jsonl"}, {"ids.jsonl:2", "300", "257"}));
  EXPECT_TRUE(refuses({"train", "job.yaml", "data.eval=ids.jsonl"}, {"ids.jsonl:2"}));
  EXPECT_TRUE(refuses({"train", "job.yaml", "data.train=none/*.txt"}, {"none/*.txt"}));
}

TEST_F(Command, RefusesBadModels) {
  succeed({"train", "job.yaml", "output=source"});
  const Words words = {"train", "job.yaml", "model.from=source/model"};
  const std::string weights = contents("source/model/model.safetensors");

  const std::string config = contents("source/model/config.json");
  Json wider = Json::parse(config, "config");
  wider.set("intermediate_size", 48);
  folder.write("source/model/config.json", wider.dump());
  EXPECT_TRUE(refuses(words, {"mlp", "48"}));
  folder.write("source/model/config.json", config);

  folder.write("source/model/model.safetensors", weights.substr(0, weights.size() - 10));
  EXPECT_TRUE(refuses(words, {"model.safetensors"}));
  folder.write("source/model/model.safetensors",
               "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n");
  EXPECT_TRUE(refuses(words, {"model.safetensors", "LFS"}));
  EXPECT_TRUE(refuses({"train", "job.yaml", "model.from=owner/absent"}, {"owner/absent"}));
  EXPECT_TRUE(refuses({"train", "job.yaml", "model.config.model_type=mamba"}, {"mamba"}));
}

TEST_F(Command, RefusesAJobThatDoesNotFit) {
  EXPECT_TRUE(refuses({"train", "job.yaml", "memory.host=1KiB"}, {"memory.host", "1.00 KiB"}));
  EXPECT_TRUE(refuses({"train", "job.yaml", "model.config.hidden_size=65536",
                       "model.config.num_attention_heads=512", "model.config.num_hidden_layers=500"},
                      {"TiB"}));
}

TEST_F(Command, RefusesBadUsage) {
  EXPECT_TRUE(refuses({}, {"needs a command", "train"}));
  EXPECT_TRUE(refuses({"trian", "job.yaml"}, {"Did you mean train?"}));
  EXPECT_TRUE(refuses({"train"}, {"JOB.yaml", "strata train --help"}));
  EXPECT_TRUE(refuses({"train", "job.yaml", "--optimizer.lr=1"}, {"--optimizer.lr", "KEY=VALUE"}));
  EXPECT_TRUE(refuses({"data", "show", "job.yaml", "--rows", "-1"}, {"--rows is '-1'"}));
  EXPECT_TRUE(refuses({"generate", "model", "--prompt", "a", "--temperature", "nan"}, {"--temperature"}));
}

TEST_F(Command, RefusesRanksThatWereStartedApart) {
  const Words train = {"train", "job.yaml"};
  for (const Words& variables : std::vector<Words>{{"SLURM_STEP_NUM_TASKS=4"},
                                                   {"SLURM_NTASKS=4", "SLURM_STEP_ID=0"},
                                                   {"WORLD_SIZE=4", "LOCAL_RANK=0"}}) {
    EXPECT_TRUE(exits(run(train, variables), 2, {"started 4", "one rank", "mpirun"}));
  }
  EXPECT_FALSE(fs::exists(at("run")));
  EXPECT_EQ(run(train, {"SLURM_NTASKS=4"}).status, 0);  // a batch script
}

TEST_F(Command, DescribesItself) {
  EXPECT_TRUE(succeed({"--version"}).starts_with("strata "));
  EXPECT_TRUE(mentions(succeed({"--help"}), {"train", "eval", "generate", "data", "doctor"}));
  EXPECT_TRUE(mentions(succeed({"data", "show", "--help"}), {"strata data show", "--rows"}));
  const std::string help = succeed({"train", "--help"});
  for (const JobKey& key : job_keys()) EXPECT_TRUE(mentions(help, {key.name}));
}

TEST_F(Command, DoctorsStatusFollowsItsFindings) {
  const Outcome outcome = run({"doctor", "--json"});
  const Json report = Json::parse(outcome.out, "doctor");
  const std::string cpu = *report.find("findings")->array()->at(0).find("text")->string();
  EXPECT_EQ(cpu.find("bf16"), cpu.size() - 4) << "once, at the end: " << cpu;
  EXPECT_TRUE(mentions(outcome.out, {"io_uring is", "libaio is", "threads is available", "memlock"}));
  EXPECT_EQ(outcome.status, outcome.out.find("\"ok\":false") == std::string::npos ? 0 : 1);
}

TEST_F(Command, ConfigsThatNeedNoDownloadRunAStep) {
  int count = 0;
  for (const fs::directory_entry& entry : fs::directory_iterator(fs::absolute("configs"))) {
    if (entry.path().extension() != ".yaml" || read_job(entry.path()).model.tokenizer != "bytes") continue;
    const fs::path output = entry.path().stem();
    succeed({"train", entry.path(), "parallel.pipeline=1", "train.steps=1", "device=cpu",
             "output=" + output.string()});
    EXPECT_NEAR(column(output / "metrics.jsonl", "loss").at(0), std::log(257), 0.5) << output;
    ++count;
  }
  EXPECT_GE(count, 2);
}

TEST_F(Command, TheExampleTrains) {
  const Outcome outcome =
      Process(command({STRATA_PROGRAMS "/train_example", fs::absolute("configs/text/train.txt"), "run"}))
          .wait();
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_TRUE(mentions(outcome.out, {"step 40: loss"}));
  const std::vector<double> losses = column("run/metrics.jsonl", "loss");
  EXPECT_LT(losses.back(), losses.front() - 1);
}

}  // namespace
}  // namespace strata
