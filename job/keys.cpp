#include "job/keys.h"

#include "core/text.h"
#include "job/key_types.h"
#include "job/run_point.h"

// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a chain of member names.
#define FIELD(member)                           \
  Field<decltype(std::declval<Job>().member)> { \
    [](Job & job) -> auto& {                    \
      return job.member;                        \
    }                                           \
    , [](const Job& job) -> const auto& {       \
      return job.member;                        \
    }                                           \
  }
// NOLINTEND(bugprone-macro-parentheses)

namespace strata::job {
namespace {

using namespace key_types;

constexpr int64_t kMostSteps = 1'000'000'000'000;
constexpr bool kHowNotWhat = false;  // for JobKey::identifies_job

// The top level, and the sections that say what to compute.
std::vector<JobKey> computation_keys() {
  const auto devices = choice<DeviceChoice>({{"cpu", DeviceChoice::cpu},
                                             {"cuda", DeviceChoice::cuda},
                                             {"cuda-emulated", DeviceChoice::cuda_emulated}});
  const auto schedules = choice<RateSchedule>({{"constant", RateSchedule::constant},
                                               {"linear", RateSchedule::linear},
                                               {"cosine", RateSchedule::cosine},
                                               {"wsd", RateSchedule::wsd}});
  const auto turns = choice<AssistantTurns>(
      {{"all", AssistantTurns::all}, {"last", AssistantTurns::last}, {"separate", AssistantTurns::separate}});
  const auto long_rows = choice<LongRows>(
      {{"truncate", LongRows::truncate}, {"drop", LongRows::drop}, {"refuse", LongRows::refuse}});

  return {
      {"output", plain(FIELD(output), folder()), "The run folder.", kHowNotWhat},
      {"seed", plain(FIELD(seed), whole(0)), "Decides random weights and the order of the data."},
      {"device", automatic(FIELD(device), devices),
       "auto takes a GPU if there is one. Only a build tree has cuda-emulated.", kHowNotWhat},
      {"threads", automatic(FIELD(threads), whole(1, 4096)),
       "Compute threads of a rank; auto is its share of the cores allowed.", kHowNotWhat},
      {"deterministic", plain(FIELD(deterministic), flag()),
       "On a GPU, avoid attention kernels whose bits differ from run to run. Also turns recovery.replan off.",
       kHowNotWhat},

      {"model.from", plain(FIELD(model.from), model_source()), "The Hugging Face model to start from."},
      {"model.config", model_config(), "Instead of from: the shape of a model with random weights."},
      {"model.tokenizer", plain(FIELD(model.tokenizer), tokenizer_source()), "Replaces the model's own."},
      {"model.rope_scaling", plain(FIELD(model.rope_scaling), rope_scaling()),
       "Gives the model more positions, in training and in its exported config."},
      {"model.freeze", plain(FIELD(model.freeze), name_patterns()),
       "Tensors or modules that are not trained; * stands for any text."},
      {"model.lora", lora(),
       "Trains low-rank adapters, and freezes the model. Rank is 16 unless given, and alpha twice the rank."},
      {"model.quantize",
       automatic(FIELD(model.quantize), choice<Quantize>({{"none", Quantize::none}, {"nf4", Quantize::nf4}})),
       "The format of the blocks' frozen matrices; auto keeps them as they are stored."},

      {"data.train", training_data(),
       "What to train on. Weights are shares of the sequences; without any, each source counts by its size."},
      {"data.eval", held_out_data(), "Held-out data. Each set in a list gets a loss of its own."},
      {"data.eval_fraction", plain(FIELD(data.eval_fraction), fraction_or_off()),
       "Instead of eval: the part of each source to hold out."},
      {"data.sequence_length", automatic(FIELD(data.sequence_length), whole(2, kMostSequences)),
       "Tokens in a sequence; auto is about 1024, and covers the longest conversation."},
      {"data.phases", plain(FIELD(data.phases), phase_list()),
       "Later parts of the run, each from a point in it. What one leaves out stays as it was."},
      {"data.long_rows", automatic(FIELD(data.long_rows), long_rows),
       "For conversations beyond sequence_length; auto truncates if that is given, and else refuses."},
      {"data.shuffle", plain(FIELD(data.shuffle), flag()), "false keeps file order."},
      {"data.packing", plain(FIELD(data.packing), flag()), "false gives each document its own sequence."},
      {"data.columns", plain(FIELD(data.columns), column_names()),
       "Your files' names for the fields that Strata reads; ignore lists fields to pass over."},
      {"data.roles", plain(FIELD(data.roles), role_names()), "Your files' names for the roles of messages."},
      {"data.chat_template", automatic(FIELD(data.chat_template), template_file()),
       "auto is the model's own, or else a plain one. A file replaces that, in the exported model too."},
      {"data.template_variables", plain(FIELD(data.template_variables), template_variables()),
       "Passed to the chat template."},
      {"data.date", automatic(FIELD(data.date), date()),
       "The chat template's today; auto is the day on which the run began."},
      {"data.assistant_turns", plain(FIELD(data.assistant_turns), turns),
       "Those to train on. separate makes a document for each, which ends with it."},
      {"data.encoding", automatic(FIELD(data.encoding), text_encoding()),
       "Of text files without a byte-order mark; auto is UTF-8."},
      {"data.token_bytes", automatic(FIELD(data.token_bytes), choice<int>({{"2", 2}, {"4", 4}})),
       "Of an id in a .bin file without header or index; auto is 2 where nothing speaks against it."},

      {"train.steps", optional(FIELD(train.steps), whole(1, kMostSteps)),
       "Steps to train for, running on into further epochs."},
      {"train.epochs", optional(FIELD(train.epochs), positive()),
       "Instead of steps: passes over the data. The last step may be short."},
      {"train.tokens", optional(FIELD(train.tokens), whole(1)),
       "Instead of steps: tokens to train on. The step that reaches them is the last."},
      {"train.global_batch", automatic(FIELD(train.global_batch), whole(1, kMostSequences)),
       "Sequences in a step; auto is 32, or with model.from so few that an epoch has 48 steps."},
      {"train.batch_ramp", batch_ramp(),
       "The batch starts at so many sequences, and rises in steps of as many to global_batch."},
      {"train.micro_batch", automatic(FIELD(train.micro_batch), whole(1, kMostSequences)),
       "The most sequences computed at once.", kHowNotWhat},
      {"train.precision",
       automatic(FIELD(train.precision),
                 choice<DType>({{"fp32", DType::f32}, {"bf16", DType::bf16}, {"fp8", kFp8Precision}})),
       "bf16 keeps fp32 master weights, and fp8 is bf16 with the blocks' products in FP8; auto is bf16 where "
       "the hardware has it."},
      {"train.router_loss", automatic(FIELD(train.router_loss), non_negative()),
       "The weight of the experts' balancing loss; auto is the config's router_aux_loss_coef."},
      {"train.router_bias_rate", automatic(FIELD(train.router_bias_rate), non_negative()),
       "How far a sigmoid router's bias moves in a step; auto is 0.001, or 0 with model.from."},
      {"train.z_loss", plain(FIELD(train.z_loss), non_negative()),
       "The weight of logsumexp(logits)^2 for each target, which is trained on but not reported; PaLM has "
       "1e-4."},
      {"train.eval_every", plain(FIELD(train.eval_every), run_point()),
       "Between held-out losses; 0: only before the first step and after the last.", kHowNotWhat},
      {"train.trace_steps", plain(FIELD(train.trace_steps), whole_or_off(0, 1000)),
       "The first steps, to time in trace.json; --trace makes it 5.", kHowNotWhat},
      {"train.stop_after", plain(FIELD(train.stop_after), run_point()),
       "Save and exit with 75 at this point, unless it is the end; the same command then goes on.",
       kHowNotWhat},
      {"train.time_limit", plain(FIELD(train.time_limit), time_or_off()),
       "Save and exit with 75 at the last step that ends within this time of the command's start.",
       kHowNotWhat},

      {"optimizer.lr", automatic(FIELD(optimizer.lr), non_negative()),
       "AdamW's peak learning rate; auto is 2e-5 for full fine-tuning, and 3e-4 with LoRA or from random "
       "weights."},
      {"optimizer.betas", plain(FIELD(optimizer.betas), two_fractions()), "Decay rates of the two moments."},
      {"optimizer.eps", plain(FIELD(optimizer.eps), positive_in_fp32()),
       "Added to the root of the second moment."},
      {"optimizer.weight_decay", plain(FIELD(optimizer.weight_decay), non_negative()),
       "Applies to tensors of two or more dimensions."},
      {"optimizer.no_decay", plain(FIELD(optimizer.no_decay), name_patterns()),
       "Tensors or modules without weight decay, named as in model.freeze."},
      {"optimizer.clip_norm", plain(FIELD(optimizer.clip_norm), non_negative()),
       "Gradients are scaled by min(1, clip_norm / (norm + 1e-6)); 0 turns it off."},
      {"optimizer.schedule", automatic(FIELD(optimizer.schedule), schedules),
       "The rate after warm-up. wsd holds it, then lowers it over decay_steps. auto is cosine, or constant "
       "for a very short fine-tune."},
      {"optimizer.warmup_steps", plain(FIELD(optimizer.warmup_steps), run_point()),
       "Up to this point the rate rises: step s uses lr * s / warmup_steps."},
      {"optimizer.decay_steps", automatic(FIELD(optimizer.decay_steps), run_point()),
       "For wsd only: the last part, in which the rate falls; auto is 10%."},
      {"optimizer.min_lr", plain(FIELD(optimizer.min_lr), non_negative()), "The rate that a decay ends at."},
      {"optimizer.state",
       plain(FIELD(optimizer.state),
             choice<DType>({{"fp32", DType::f32}, {"bf16", DType::bf16}, {"int8", DType::dynamic8}})),
       "bf16 keeps the moments in bf16 and no master copy of the weights, and rounds at random; int8 keeps a "
       "byte for each moment, and the master copy."},
  };
}

// The sections that say only how and where, so that none of their keys identifies the job.
std::vector<JobKey> execution_keys() {
  const auto recomputations = choice<Recompute>(
      {{"none", Recompute::none}, {"selective", Recompute::selective}, {"full", Recompute::full}});
  auto tiers = choice<Tier>({{"device", Tier::device}, {"host", Tier::host}, {"nvme", Tier::nvme}});
  tiers.parse = [named = tiers.parse](const Setting& value, const PathRules& paths) {
    if (to_lower(value.text) == "cpu") return std::optional(Tier::host);  // as DeepSpeed calls it
    return means_off(value) ? Tier::device : named(value, paths);
  };
  const auto engines = choice<IoEngine>(
      {{"io_uring", IoEngine::io_uring}, {"libaio", IoEngine::libaio}, {"threads", IoEngine::threads}});
  const auto orders = choice<Order>({{"1f1b", Order::one_f_one_b},
                                     {"interleaved", Order::interleaved},
                                     {"zero-bubble", Order::zero_bubble},
                                     {"layer-major", Order::layer_major},
                                     {"round-robin", Order::round_robin}});
  const auto transports =
      choice<Transport>({{"fp32", Transport::fp32}, {"bf16", Transport::bf16}, {"int8", Transport::int8}});
  const auto degree = whole_or_off(1, kMostRanks);

  return {
      {"parallel.data", automatic(FIELD(parallel.data), degree),
       "Replicas, each with a part of the batch; auto uses the ranks that tensor and pipeline leave."},
      {"parallel.tensor", automatic(FIELD(parallel.tensor), degree),
       "Ranks that split each layer; it divides the key/value heads. auto is 1."},
      {"parallel.pipeline", automatic(FIELD(parallel.pipeline), degree),
       "Stages, each with a part of the layers; auto is 1."},
      {"parallel.expert", automatic(FIELD(parallel.expert), degree),
       "Replicas of a stage that divide the experts between them; it divides data."},
      {"parallel.zero", automatic(FIELD(parallel.zero), whole_or_off(0, 3)),
       "Replicas shard optimizer state at 1, gradients too at 2, and weights too at 3. auto is 0, or 3 if "
       "shard_group or state_shares is given."},
      {"parallel.shard_group", automatic(FIELD(parallel.shard_group), whole_or_off(0, kMostRanks)),
       "Shard within groups of this many ranks, and replicate across groups; auto and 0 are a stage's all."},
      {"parallel.sequence", automatic(FIELD(parallel.sequence), flag()),
       "Tensor-parallel ranks also split the tokens between sublayers; auto is true."},
      {"parallel.schedule", automatic(FIELD(parallel.schedule), orders),
       "The order of compute; auto is layer-major under ZeRO 2 and 3, else zero-bubble if it fits without "
       "recomputation, else 1f1b."},
      {"parallel.virtual_stages", automatic(FIELD(parallel.virtual_stages), degree),
       "Runs of layers for each stage; auto is 2 when interleaved, and as many as stay balanced in "
       "layer-major order."},
      {"parallel.wave", automatic(FIELD(parallel.wave), whole_or_off(1, kMostSequences)),
       "In layer-major and round-robin order: a replica's micro-batches for each visit to a layer; auto is "
       "the most that fit and keep the ranks busy."},
      {"parallel.stages", plain(FIELD(parallel.stages), stage_list()),
       "Instead of data, tensor and pipeline: each stage by itself."},
      {"parallel.expert_order", plain(FIELD(parallel.expert_order), expert_orders()),
       "The order in which experts are dealt to ranks. strata plan --out writes one that evens a run's "
       "loads."},
      {"parallel.transport", plain(FIELD(parallel.transport), transports),
       "How replicas send gradients between nodes, or between ranks if the job has one node. bf16 and int8 "
       "round them; sums are in fp32."},

      {"offload.parameters", automatic(FIELD(offload.parameters), tiers),
       "Where the working weights are kept. For each of these four, auto fills the fastest tier first, layer "
       "by layer."},
      {"offload.gradients", automatic(FIELD(offload.gradients), tiers),
       "Where gradients wait for their update."},
      {"offload.optimizer", automatic(FIELD(offload.optimizer), tiers),
       "Where master weights and moments are kept."},
      {"offload.activations", automatic(FIELD(offload.activations), tiers),
       "Where activations wait for the backward pass."},
      {"offload.recompute", automatic(FIELD(offload.recompute), recomputations),
       "Activations to compute again in the backward pass instead of keeping them."},
      {"offload.nvme_paths", plain(FIELD(offload.nvme_paths), folders()),
       "Folders for the nvme tier, which is striped over them. With none it is in the run folder."},
      {"offload.io", automatic(FIELD(offload.io), engines),
       "How to reach the disk; one that is blocked falls back to the next."},
      {"offload.host_updates", automatic(FIELD(offload.host_updates), share()),
       "The part of offloaded optimizer state that the host updates; auto lets it and the device finish "
       "together."},
      {"offload.gradient_dtype", plain(FIELD(offload.gradient_dtype), float_type()),
       "bf16 halves the traffic of gradients on the host or nvme, and rounds them after each wave."},

      {"memory.device", automatic(FIELD(memory.device), size()),
       "Budget on each GPU; auto is what it allows."},
      {"memory.host", automatic(FIELD(memory.host), size()),
       "Budget in each host's RAM; auto is what the machine or container allows. On the CPU it bounds "
       "everything."},

      {"checkpoint.every", plain(FIELD(checkpoint.every), interval()),
       "Between checkpoints in the run folder. The last step is saved too, unless this is 0."},
      {"checkpoint.keep", plain(FIELD(checkpoint.keep), whole(0, 1'000'000)),
       "The newest that stay in the run folder; 0 keeps all."},
      {"checkpoint.keep_every", plain(FIELD(checkpoint.keep_every), run_point()),
       "Between milestones: checkpoints in the run folder that keep never removes."},
      {"checkpoint.resume", plain(FIELD(checkpoint.resume), resume_choice()),
       "Where to go on from; auto is the run's own newest checkpoint, if it has one."},
      {"checkpoint.allow_changes", plain(FIELD(checkpoint.allow_changes), allowed_changes()),
       "What may differ from the checkpoint's job."},
      {"checkpoint.memory_every", plain(FIELD(checkpoint.memory_every), interval()),
       "Between checkpoints in shared memory, which outlive the process."},
      {"checkpoint.local_path", plain(FIELD(checkpoint.local_path), folder_or_off()),
       "A disk on each host, for checkpoints with a copy on the next host."},
      {"checkpoint.local_every", automatic(FIELD(checkpoint.local_every), interval()),
       "Between those; auto is 5m."},

      {"recovery.timeout", plain(FIELD(recovery.timeout), time_or_off()),
       "No progress for this long ends the job."},
      {"recovery.max_skipped_steps", plain(FIELD(recovery.max_skipped_steps), whole(0, kMostSteps)),
       "Steps with a non-finite loss or gradient are skipped; this many in a row end the job."},
      {"recovery.spike_factor", plain(FIELD(recovery.spike_factor), factor_or_off()),
       "A loss this many times the recent mean sends the run back to a checkpoint, and past the data since."},
      {"recovery.compare_every", plain(FIELD(recovery.compare_every), interval()),
       "Between comparisons of the replicas' weights. The last step is compared too, unless this is 0."},
      {"recovery.replan", plain(FIELD(recovery.replan), flag()),
       "Lets strata launch change the plan when a rank's speed changes or a host returns, which changes the "
       "order of sums."},

      {"export.at_end", plain(FIELD(export_.at_end), flag()), "Write the trained model into the run folder."},
      {"export.dtype", automatic(FIELD(export_.dtype), float_type()),
       "Of the exported weights; auto is fp32, or the source's for a run in bf16 without LoRA."},
      {"export.merge", plain(FIELD(export_.merge), flag()),
       "With LoRA: beside the adapter, write the model with it merged in."},
  };
}

std::vector<JobKey> make_keys() {
  std::vector<JobKey> keys = computation_keys();
  for (const JobKey& key : execution_keys()) keys.push_back({key.name, key.type, key.meaning, kHowNotWhat});
  return keys;
}

}  // namespace

std::string_view JobKey::section() const {
  const size_t dot = name.find('.');
  return name.substr(0, dot == std::string_view::npos ? 0 : dot);
}

std::string_view JobKey::leaf() const {
  return name.substr(section().empty() ? 0 : section().size() + 1);
}

void JobKey::assign(const Setting& value, const PathRules& paths, Job& job) const {
  // An empty value is no error where leaving the key out says the same. `clip_norm:` could mean 0 or 1.
  const Setting usual = default_value();
  if (value.is_auto() || (value.is_empty() && (usual.is_empty() || usual.is_auto()))) {
    type.reset(job);
    job.origins.erase(std::string(name));
    return;
  }
  if (!type.read(value, paths, job))
    refuse(value, "{} is {}, but it takes {}{}.", name, describe(value), usual.is_auto() ? "auto, or " : "",
           type.accepts);
  job.origins[std::string(name)] = value.origin;
}

const std::vector<JobKey>& job_keys() {
  static const std::vector<JobKey> keys = make_keys();
  return keys;
}

const JobKey* find_job_key(std::string_view name) {
  for (const JobKey& key : job_keys()) {
    if (key.name == name) return &key;
  }
  return nullptr;
}

const std::vector<std::vector<std::string_view>>& alternative_keys() {
  static const std::vector<std::vector<std::string_view>> groups = {
      {"model.from", "model.config"}, {"train.steps", "train.epochs", "train.tokens"}};
  return groups;
}

}  // namespace strata::job
