#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/error.h"
#include "core/random.h"
#include "engine/commands.h"
#include "engine/job/paths.h"
#include "engine/setup/prepared_job.h"

namespace strata {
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

void add_stop_tokens(const Json& config, std::vector<int64_t>& ids) {
  const Json* stated = config.find("eos_token_id");
  if (stated == nullptr) return;
  for (const Json& id : stated->array() != nullptr ? *stated->array() : Json::Array{*stated}) {
    if (id.integer() != nullptr) ids.push_back(*id.integer());
  }
}

// Chat models often name their end-of-turn token in generation_config.json alone.
std::vector<int64_t> stop_tokens(const ModelInputs& inputs) {
  std::vector<int64_t> ids;
  if (const auto end = inputs.tokenizer()->end_of_sequence()) ids.push_back(*end);
  add_stop_tokens(inputs.model().config, ids);
  const std::filesystem::path generation = inputs.folder() / "generation_config.json";
  if (path_exists(generation)) add_stop_tokens(Json::read(generation), ids);
  return ids;
}

// bf16 rounds GPT-2's logits to halves, which changes the likeliest token. So, as in `transformers`, an fp32
// model stays in fp32.
Auto<DType> precision_for(const Json& config) {
  for (const char* key : {"dtype", "torch_dtype"}) {
    const Json* name = config.find(key);
    if (name != nullptr && name->string() != nullptr && name->string()->ends_with("float16")) return {};
  }
  return DType::f32;
}

std::vector<int32_t> encode_prompt(const GenerateRequest& request, const ModelInputs& inputs) {
  if (inputs.tokenizer() == nullptr)
    throw InputError("{}: there is no tokenizer.json to read the prompt with.", request.model);
  std::vector<int32_t> ids = inputs.tokenizer()->encode(request.prompt);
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

Job job_for(const GenerateRequest& request) {
  if (request.max_tokens < 0 || request.top_k < 0 || !(request.temperature >= 0)) {
    throw InputError("The number of tokens, the temperature and top-k must not be negative.");
  }
  Job job = {.device = request.device, .threads = request.threads};
  const std::filesystem::path trained = std::filesystem::path(request.model) / "model";
  job.model.from = path_exists(trained / "config.json") ? trained.string() : request.model;
  job.train.global_batch = 1;
  if (job.model.from.empty()) throw InputError("Name a model to generate from.");
  return job;
}

}  // namespace

void generate(const GenerateRequest& request, const Environment& environment, Reporter& reporter,
              const std::function<void(std::string_view)>& emit) {
  Job job = job_for(request);
  const ModelInputs inputs(job, environment, reporter);
  std::vector<int32_t> ids = encode_prompt(request, inputs);
  const auto prompt_tokens = static_cast<int64_t>(ids.size());
  const int64_t context =
      prompt_tokens + std::min(request.max_tokens, inputs.model().max_positions - prompt_tokens);
  const std::vector<int64_t> stops = stop_tokens(inputs);
  job.data.sequence_length = context;
  job.train.precision = request.precision ? request.precision : precision_for(inputs.model().config);
  Ranks alone(nullptr, reporter);
  const PreparedJob prepared(job, Purpose::predict, inputs, environment, alone);
  const std::unique_ptr<Engine> engine = prepared.start(prepared.open_weights());

  const Tokenizer& tokenizer = *inputs.tokenizer();
  const int64_t choices = std::min(tokenizer.vocabulary_size(), inputs.model().vocabulary_size);
  const uint64_t key = random_key(request.seed, "generate");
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

}  // namespace strata
