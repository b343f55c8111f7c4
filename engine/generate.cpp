#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/error.h"
#include "core/file.h"
#include "core/json_fields.h"
#include "core/random.h"
#include "data/chat/chat_template.h"
#include "engine/commands.h"
#include "engine/setup/model_source.h"
#include "engine/setup/prepared_job.h"
#include "models/files/adapter.h"

namespace strata::engine {
namespace {

// `chance` is uniform in [0, 1).
int32_t pick_token(std::span<const float> logits, const GenerateRequest& request, double chance) {
  if (!std::all_of(logits.begin(), logits.end(), [](float logit) { return std::isfinite(logit); })) {
    throw Error("The model's logits are not finite, so its weights are probably damaged.");
  }
  const auto all = static_cast<int64_t>(logits.size());
  const int64_t count = request.temperature == 0 ? 1
                        : request.top_k == 0     ? all
                                                 : std::min(request.top_k, all);
  std::vector<int32_t> ids(all);
  std::iota(ids.begin(), ids.end(), 0);
  std::partial_sort(ids.begin(), ids.begin() + count, ids.end(), [&](int32_t a, int32_t b) {
    return logits[a] != logits[b] ? logits[a] > logits[b] : a < b;
  });
  if (count == 1) return ids.front();

  std::vector<double> sums(count);
  for (int64_t i = 0; i < count; ++i)
    sums[i] = std::exp((logits[ids[i]] - logits[ids[0]]) / request.temperature);
  std::partial_sum(sums.begin(), sums.end(), sums.begin());
  return ids[std::upper_bound(sums.begin(), sums.end() - 1, chance * sums.back()) - sums.begin()];
}

// bf16 rounds GPT-2's logits to halves, which changes the likeliest token. So, as in `transformers`, an fp32
// model stays in fp32.
Auto<DType> precision_for(const Json& config) {
  for (const char* key : {"dtype", "torch_dtype"}) {
    if (text_at(config, key).ends_with("float16")) return {};
  }
  return DType::f32;
}

// Nothing where the prompt is text to continue.
std::optional<data::ChatTemplate> find_template(const GenerateRequest& request, const ModelInputs& inputs) {
  if (inputs.tokenizer() == nullptr)
    throw InputError("{}: there is no tokenizer.json to read the prompt with.", request.model);
  if (!request.raw && data::ChatTemplate::is_among_files_of(*inputs.tokenizer()))
    return data::ChatTemplate(*inputs.tokenizer(), {.variables = request.variables});
  if (request.system || !request.variables.empty())
    throw InputError("{} needs a chat template, and {}.", request.system ? "--system" : "--variable",
                     request.raw ? "--raw does without it" : "this model has none");
  return std::nullopt;
}

std::vector<int32_t> encode_prompt(const GenerateRequest& request,
                                   const std::optional<data::ChatTemplate>& chat, const ModelInputs& inputs) {
  data::Conversation conversation;
  if (request.system) conversation.messages.push_back(data::make_message("system", *request.system));
  conversation.messages.push_back(data::make_message("user", request.prompt));
  std::vector<int32_t> ids =
      chat ? chat->encode_prompt(conversation) : inputs.tokenizer()->encode(request.prompt);
  // Where no token starts a text, the end of the one before it does.
  if (const auto end = inputs.tokenizer()->end_of_sequence(); end && ids.empty()) ids.push_back(*end);
  if (ids.empty()) throw InputError("The prompt is empty, and the tokenizer has no token to start from.");
  const Model& model = inputs.model();
  if (const int32_t highest = *std::max_element(ids.begin(), ids.end()); highest >= model.vocabulary_size) {
    throw InputError("The prompt has token {}, outside the model's vocabulary of {}.", highest,
                     model.vocabulary_size);
  }
  if (static_cast<int64_t>(ids.size()) > model.max_positions) {
    throw InputError("The prompt has {} tokens, but the model has only {} positions.", ids.size(),
                     model.max_positions);
  }
  return ids;
}

// The length of `text` without a UTF-8 character that it ends in the middle of.
size_t whole_characters(std::string_view text) {
  for (size_t back = 1; back <= std::min<size_t>(3, text.size()); ++back) {
    const auto byte = static_cast<unsigned char>(text[text.size() - back]);
    if ((byte & 0xc0) == 0x80) continue;
    const size_t length = byte >= 0xf0 ? 4 : byte >= 0xe0 ? 3 : byte >= 0xc0 ? 2 : 1;
    return text.size() - (length > back ? back : 0);
  }
  return text.size();
}

// If the job names an adapter's folder, or that of a run that wrote only an adapter, it gets that adapter's
// base.
void use_adapter(Job& job) {
  std::filesystem::path folder = job.model.from;
  if (path_exists(folder / "adapter" / models::kAdapterConfigName)) folder /= "adapter";
  if (!path_exists(folder / models::kAdapterConfigName) || path_exists(folder / "config.json")) return;
  job.model.from = models::open_adapter(folder).base.name;
  if (job.model.from.empty())
    throw InputError("{}: base_model_name_or_path names no model.",
                     (folder / models::kAdapterConfigName).string());
  // The run's folder may have been moved, with the copy of the base in it.
  if (const std::filesystem::path kept = folder / ".." / kKeptBaseName;
      std::filesystem::path(job.model.from).filename() == kKeptBaseName && KeptBase::in(kept))
    job.model.from = std::filesystem::canonical(kept);
  job.model.lora = {.from = folder};
  if (path_exists(folder / "tokenizer.json")) job.model.tokenizer = folder;
}

Job job_for(const GenerateRequest& request) {
  if (request.max_tokens < 0 || request.top_k < 0 || !(request.temperature >= 0)) {
    throw InputError("The number of tokens, the temperature and top-k must not be negative.");
  }
  Job job = {.device = request.device, .threads = request.threads};
  job.model.from = newest_result(request.model, /*over_equal_checkpoint=*/true);
  job.train.global_batch = 1;
  if (job.model.from.empty()) throw InputError("Name a model to generate from.");
  use_adapter(job);
  return job;
}

}  // namespace

void generate(const GenerateRequest& request, const Environment& environment, Reporter& reporter,
              const std::function<void(std::string_view)>& emit) {
  Job job = job_for(request);
  ModelInputs inputs(job, environment, reporter, {}, Purpose::predict);
  const std::optional<data::ChatTemplate> chat = find_template(request, inputs);
  std::vector<int32_t> ids = encode_prompt(request, chat, inputs);
  const auto prompt_tokens = static_cast<int64_t>(ids.size());
  const int64_t context =
      prompt_tokens + std::min(request.max_tokens, inputs.model().max_positions - prompt_tokens);
  job.data.template_variables = request.variables;
  const std::vector<int32_t> stops = inputs.serving_configs(job).stop_tokens();
  job.data.sequence_length = context;
  job.train.precision = request.precision ? request.precision : precision_for(inputs.model().config);
  Ranks alone(nullptr, reporter);
  const PreparedJob prepared(job, Purpose::predict, inputs, environment, alone);
  const std::unique_ptr<Engine> engine = prepared.start(prepared.open_weights());

  const data::Tokenizer& tokenizer = *inputs.tokenizer();
  const int64_t choices = std::min(tokenizer.vocabulary_size(), inputs.model().vocabulary_size);
  const uint64_t key = random_key(request.seed, "generate");
  if (!chat) emit(request.prompt);
  size_t emitted = tokenizer.decode(ids).size();
  Sequence window;  // the newest tokens that the model has positions for
  for (int64_t count = 0; count < request.max_tokens; ++count) {
    window.tokens.assign(ids.end() - std::min(context, prompt_tokens + count), ids.end());
    window.targets.assign(window.tokens.size(), kNoTarget);
    window.lengths = {static_cast<int32_t>(window.tokens.size())};
    const int32_t id =
        pick_token(engine->next_logits(window).first(choices), request, random_uniform(key, count));
    if (std::find(stops.begin(), stops.end(), id) != stops.end()) break;
    ids.push_back(id);

    const std::string text = tokenizer.decode(ids);
    const size_t ready = whole_characters(text);
    if (ready > emitted) emit(std::string_view(text).substr(emitted, ready - emitted));
    emitted = std::max(emitted, ready);
  }
}

}  // namespace strata::engine
