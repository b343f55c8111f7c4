#pragma once

// A model family says which layers a config.json describes, and what their tensors are called. Strata
// supplies the arithmetic, both passes, every kind of parallelism, offloading, LoRA and checkpoints.
//
// A later release may add members at the end of a struct. Their defaults will change nothing.

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace strata {

// The keys of a config.json; "a.b" is the key b of the object a. One without a fallback is required, and null
// counts as absent. A value of the wrong kind ends the job as bad input. Only Strata implements this.
class Config {
 public:
  virtual bool has(std::string_view key) const = 0;
  virtual int64_t size(std::string_view key, std::optional<int64_t> fallback = {}) const = 0;  // from 1
  virtual int64_t integer(std::string_view key, std::optional<int64_t> fallback = {}) const = 0;
  virtual double real(std::string_view key, std::optional<double> fallback = {}) const = 0;  // from 0
  virtual bool flag(std::string_view key, bool fallback) const = 0;
  virtual std::string text(std::string_view key, const std::optional<std::string>& fallback = {}) const = 0;

  // Lists. An absent one is empty.
  virtual std::vector<int64_t> integers(std::string_view key) const = 0;
  virtual std::vector<std::string> texts(std::string_view key) const = 0;

  // Ends the job as bad input, with the message "config.json: KEY PROBLEM".
  [[noreturn]] virtual void refuse(std::string_view key, std::string_view problem) const = 0;

 protected:
  ~Config() = default;
};

// NAME.weight, and for a layer norm NAME.bias.
struct NormSpec {
  enum class Kind : uint8_t { rms, layer };

  std::string name;
  Kind kind = Kind::rms;
  double epsilon = 1e-5;
  double offset = 0;              // is added to the weight: Gemma's norms multiply by 1 + w
  std::string weight = "weight";  // what follows NAME in the weight's name
};

// NAME.weight and NAME.bias, of one module or of several that take the same input.
struct LinearSpec {
  std::vector<std::string> names;
  bool bias = false;
  double deviation = 0.02;         // of random weights
  bool stored_transposed = false;  // files hold [inputs, outputs], as GPT-2's do
};

// Rotary positions, which turn the first 2 n elements of each head in pairs (i, i + n).
struct RopeSpec {
  std::vector<float> frequencies;  // [n], in radians for each position
  float amplitude = 1;             // multiplies the cosines and sines

  int64_t context = 0;                  // the length that a model was first trained on, for the next two
  std::vector<float> long_frequencies;  // LongRoPE: [n], for all tokens of a document longer than that
  float query_growth = 0;  // queries are multiplied by 1 + this * ln(1 + floor(position / context))

  bool operator==(const RopeSpec&) const = default;
};

// Causal self-attention.
struct AttentionSpec {
  int64_t heads = 0;
  int64_t kv_heads = 0;         // divides `heads`
  int64_t head_size = 0;        // even
  int64_t window = 0;           // a query sees this many positions, ending at its own; 0: all earlier ones
  std::optional<double> scale;  // multiplies the scores; by default 1 / sqrt(head_size)
  LinearSpec qkv;               // {q, k, v}, or one module whose outputs are those three in turn
  LinearSpec out;
  bool rope = false;  // rotates each element of a head's first half with its match in the second
  std::optional<NormSpec> q_norm, k_norm;  // of each head, before RoPE; both or neither

  std::optional<RopeSpec> own_rope;      // with `rope`, in place of the one that the config describes
  double cap = 0;                        // if positive, a scaled score s becomes cap * tanh(s / cap)
  bool norms_span_heads = false;         // q_norm and k_norm each take all heads as one vector
  std::optional<double> v_norm_epsilon;  // each head's values get an RMS norm without weights

  // q's module gives [query, gate] for each head, and sigmoid(gate) multiplies that head's result.
  bool gated = false;

  // The values are the keys, as they are before k_norm. `qkv` is {q, k}.
  bool values_are_keys = false;

  // The number of an earlier block, whose keys and values this one uses. `qkv` is {q}, and there is no
  // k_norm.
  std::optional<int64_t> keys_from;

  // If not empty, the whole name of a tensor with a score for each head, which joins its softmax and has no
  // value.
  std::string sinks;
};

// DeepSeek's latent attention, where [c | latent | shared] = in(x). Each head's query is [plain | rotated],
// from query_up(query_norm(c)). key_up(key_norm(latent)) gives [plain | value] for each head, and all heads
// have `shared` as the rotated part of their key.
struct LatentAttentionSpec {
  int64_t heads = 0;
  int64_t query_rank = 0;  // the width of c; 0: c is the queries themselves, without query_norm and query_up
  int64_t key_rank = 0;    // the width of the latent vector
  int64_t plain_size = 0;  // even
  int64_t value_size = 0;  // even
  double scale = 1;        // multiplies the scores
  RopeSpec rope;           // its n frequencies make the rotated part 2 n wide
  bool rope_pairs_neighbours = false;  // (2 i, 2 i + 1) in place of (i, i + n)
  LinearSpec in;                       // two modules: that of c, and that of the rest
  NormSpec query_norm, key_norm;
  LinearSpec query_up, key_up, out;
};

// NAME.weight, [channels, 1, taps], and NAME.bias: a causal convolution of each channel by itself.
struct ConvolutionSpec {
  std::string name;
  int64_t taps = 0;  // at most 8
  bool bias = false;
  double deviation = 0.02;
};

// out(c * convolution(b * x)), where [b | c | x] = in(input) and each is as wide as the model.
struct ShortConvolutionSpec {
  LinearSpec in;  // one module
  ConvolutionSpec convolution;
  LinearSpec out;
};

// Gated DeltaNet: out(norm(delta_rule(q, k, v, a, b)) * silu(z)), where [q | k | v] = silu(convolution(qkv)).
struct GatedDeltaSpec {
  int64_t key_heads = 0;
  int64_t value_heads = 0;  // a multiple of key_heads
  int64_t key_size = 0;     // both at most 256
  int64_t value_size = 0;
  LinearSpec in;  // {qkv, z, b, a}, or {qkvz, ba}, whose outputs are those parts for each key head in turn
  ConvolutionSpec convolution;
  std::string a_log, dt_bias;  // the whole names of these tensors
  NormSpec norm;               // of each head
  LinearSpec out;
};

// down(activation(up(x))), or with two names in `up`, down(activation(gate(x)) * up(x)).
struct MlpSpec {
  enum class Activation : uint8_t { silu, gelu_tanh };

  int64_t hidden_width = 0;
  Activation activation = Activation::silu;
  LinearSpec up;  // {up} or {gate, up}
  LinearSpec down;
  bool up_holds_gate = false;  // `up` is one module, whose outputs are the gate's and then its own
};

// Chooses a token's experts by the scores of its logits, and weighs them by those scores.
struct RouterSpec {
  enum class Scores : uint8_t { softmax, sigmoid };

  LinearSpec logits;  // one module
  Scores scores = Scores::softmax;
  int64_t chosen = 0;         // experts for each token; at most 32
  bool renormalises = false;  // their weights are divided by their sum
  double scale = 1;           // and then multiplied by this

  // The experts form equal runs, and only those of the best `kept_groups` may be chosen. A run counts as the
  // sum of its two best experts.
  int64_t groups = 1;
  int64_t kept_groups = 1;

  // If not empty, the whole names of tensors with a value for each expert.
  std::string choice_bias;   // is added to the scores for choosing only, and follows the experts' loads
  std::string expert_scale;  // multiplies the weights
};

// The weighted sum of down(activation(gate(x)) * up(x)) over a token's chosen experts.
struct ExpertsSpec {
  // Gemma 4: after_mlp(mlp(mlp_norm(x))) + after(experts(before(x))), and the router reads
  // router_norm(x) / sqrt(width).
  struct OwnNorms {
    NormSpec after_mlp, before, after, router_norm;
  };

  // How files hold the experts. `fused` ones are read in place of the first two as well.
  enum class Files : uint8_t {
    separate,     // NAME.N.gate_proj, up_proj and down_proj
    mixtral,      // NAME.N.w1, w3 and w2, and names have block_sparse_moe for mlp
    fused,        // NAME.gate_up_proj, [count, 2 * hidden_width, width], and NAME.down_proj
    interleaved,  // gpt-oss's: those with each matrix transposed, and the gate in the even columns
  };

  // Ends in ".experts". Expert N has NAME.N.gate_up_proj and NAME.N.down_proj, however files hold them.
  std::string name;
  int64_t count = 0;  // at most 1,024
  int64_t hidden_width = 0;
  MlpSpec::Activation activation = MlpSpec::Activation::silu;
  bool bias = false;
  double deviation = 0.02;
  RouterSpec router;

  // With a positive limit the activation is gpt-oss's: (clamp(up) + 1) * g * sigmoid(alpha * g), where
  // g = min(gate, limit).
  double limit = 0, alpha = 0;

  bool has_shared = false;            // the block's `mlp` is a shared expert, which takes every token
  std::string shared_gate;            // if not empty, a module with one output, whose sigmoid multiplies that
  std::optional<OwnNorms> own_norms;  // with a shared expert that has no gate

  Files files = Files::separate;  // the same in every block. An export from random weights has this form
};

// Gemma 4's per-layer embeddings. Block l gets the l-th run of `width` values of
// (sqrt(width) * table[id] + norm(projection(embedding))) / sqrt(2).
struct LayerEmbeddingsSpec {
  int64_t width = 0;
  std::string table;    // the module's name
  int64_t entries = 0;  // of the table; no fewer than the vocabulary has
  LinearSpec projection;
  NormSpec norm;  // of each run
};

// The third branch of such a block: norm(out(activation(gate(x)) * its per-layer embedding)).
struct LayerInputSpec {
  MlpSpec::Activation activation = MlpSpec::Activation::gelu_tanh;
  LinearSpec gate, out;
  NormSpec norm;
};

// middle = input + attention(norm(input)), output = middle + mlp(norm(middle))
struct BlockSpec {
  std::string name;
  NormSpec attention_norm;
  AttentionSpec attention;
  NormSpec mlp_norm;
  MlpSpec mlp;

  // Norms of a branch's result. Where there is one, the norm before it may be left out, with an empty name.
  std::optional<NormSpec> after_attention_norm, after_mlp_norm;
  double residual_scale = 1;  // multiplies what attention and the MLP add

  // Either takes the place of `attention`, between the same norms.
  std::optional<GatedDeltaSpec> gated_delta;
  std::optional<ShortConvolutionSpec> short_convolution;

  std::optional<LayerInputSpec> layer_input;  // in every block, if the model has layer_embeddings
  std::string
      output_scale;  // if not empty, the whole name of an untrained tensor, [1], that multiplies `output`

  std::optional<ExpertsSpec> experts;                   // take the place of `mlp`, or join it
  std::optional<LatentAttentionSpec> latent_attention;  // takes the place of `attention`
};

// An embedding, blocks, a last norm, and a head called lm_head.
struct Architecture {
  std::string class_name;       // in transformers
  std::string optional_prefix;  // of names, such as "model.", which weight files may leave out
  int64_t width = 0;
  int64_t vocabulary_size = 0;
  int64_t max_positions = 0;  // a hard limit, unless positions come from RoPE alone
  double deviation = 0.02;    // of the embeddings' and the head's random weights

  std::string token_embedding;        // the module's name
  std::string position_embedding;     // empty unless positions are learned
  std::optional<int64_t> padding_id;  // looking this token up does not train its row
  std::vector<BlockSpec> blocks;
  NormSpec last_norm;
  bool tied = false;  // the head's matrix is the token embedding's

  // RoPE follows the config's rope_theta, rope_scaling or rope_parameters. This is its base if they give
  // none.
  double rope_theta = 10000;

  double embedding_scale = 1;  // it is rounded to the dtype that the job computes in
  double logit_scale = 1;
  double logit_cap = 0;  // if positive, a scaled logit z becomes cap * tanh(z / cap)
  std::optional<LayerEmbeddingsSpec> layer_embeddings;

  // Shell patterns for tensors, or modules around them, that weight files may hold beside the model's own.
  // They are not trained, and are copied to the export.
  std::vector<std::string> carried;

  double router_loss = 0;  // the weight of the experts' balancing loss, unless the job gives one
};

struct Family {
  std::string model_type;  // as in config.json. It takes the place of a built-in family of that name

  // It may be called several times, and must always give the same for a config. A checkpoint does not resume
  // once it gives something else. It may throw std::invalid_argument, which counts as bad input.
  std::function<Architecture(const Config&)> describe;
};

}  // namespace strata
