#include "data/tokenizer/companions.h"

#include "core/error.h"
#include "core/file.h"
#include "data/text.h"
#include "data/tokenizer/tokenizer_file.h"
#include "data/tokenizer/unicode.h"

namespace strata::data {
namespace {

namespace fs = std::filesystem;

bool is_lfs_pointer(std::string_view contents) {
  return contents.starts_with("version https://git-lfs");
}

Json read_companion(const fs::path& path) {
  if (!is_present(path)) return Json::Object{};
  Json json = Json::parse(read_tokenizer_file(path), path.string());
  if (json.object() == nullptr) Section(json, path).refuse("must be an object");
  return json;
}

}  // namespace

std::string read_tokenizer_file(const fs::path& path) {
  std::string contents = read_file(path, TokenizerFile::kMaxBytes);
  if (is_lfs_pointer(contents)) {
    throw InputError("{}: this is a Git LFS pointer, not the file itself. Run `git lfs pull`.",
                     path.string());
  }
  return contents;
}

Companions::Companions(fs::path folder, bool is_byte_level)
    : folder_(std::move(folder)), is_byte_level_(is_byte_level) {
  for (const char* name : {kConfig, kSpecialTokens, kAddedTokens, kModelConfig})
    json_[name] = read_companion(folder_ / name);
  for (const char* name : {kAddedTokens, "vocab.json", "merges.txt", "tokenizer.model"}) {
    if (!is_present(folder_ / name)) continue;
    std::string contents = read_file(folder_ / name, TokenizerFile::kMaxBytes);
    if (!is_lfs_pointer(contents)) older_files_[name] = std::move(contents);  // never downloaded: no loss
  }
  read_chat_templates();
}

// Files of their own come before the config, and that before a processor's file.
void Companions::read_chat_templates() {
  const auto read = [&](const std::string& name, const fs::path& file) {
    std::string text = read_tokenizer_file(folder_ / file);
    if (text.starts_with(kByteOrderMark)) text.erase(0, kByteOrderMark.size());
    chat_templates_[name] = {std::move(text), file};
  };
  const fs::path usual = "chat_template.jinja", others = "additional_chat_templates";
  if (is_present(folder_ / usual)) read("default", usual);
  std::error_code ignored;
  for (const fs::path& path : fs::directory_iterator(folder_ / others, ignored)) {
    if (path.extension() == ".jinja") read(path.stem(), others / path.filename());
  }
  if (chat_templates_.contains("default")) return;
  add_chat_templates((*this)[kConfig]["chat_template"], kConfig);
  for (const char* file : {"chat_template.json", "processor_config.json"}) {
    if (chat_templates_.contains("default")) return;
    const Json processor = read_companion(folder_ / file);
    add_chat_templates(Section(processor, folder_ / file)["chat_template"], file);
  }
}

void Companions::add_chat_templates(const Section& entry, const char* file) {
  const auto add = [&](const std::string& name, const Section& text) {
    chat_templates_.emplace(name, TemplateSource{text.text(), fmt::format("the chat_template of {}", file)});
  };
  if (entry.is_text()) {
    add("default", entry);
  } else if (entry.is_list()) {
    for (const Section& named : entry.items()) add(named["name"].text(), named["template"]);
  } else {
    for (const auto& [name, text] : entry.members()) add(name, text);
  }
}

std::string Companions::class_name() const {
  const std::string type = model_type();
  // For some types, version 5 passes over the class that the files name, unless there is an auto_map.
  const bool may_pass_over = (*this)[kConfig]["auto_map"].is_null();
  if (may_pass_over) {
    if (is_among("qwen3_5 qwen3_5_moe qwen3_5_moe_text", type)) return "Qwen3_5Tokenizer";
    if (is_among("glm4_moe glm4_moe_lite granite ministral3 mistral3 mixtral olmo2 olmo3 phi3", type))
      return "PreTrainedTokenizer";
  }
  for (const char* file : {kConfig, kModelConfig}) {
    const Section entry = (*this)[file]["tokenizer_class"];
    if (entry.is_null()) continue;
    std::string name = entry.text();
    if (name.ends_with("Fast")) name.resize(name.size() - 4);
    // DeepSeek-V3's files name Llama's class, which is not byte-level. Dense models keep the class's default
    // tokens, as in version 4, since the fingerprints in their checkpoints depend on those.
    const bool is_misnamed = may_pass_over && is_byte_level_ && name == "LlamaTokenizer" &&
                             is_among("deepseek_v3 gpt_oss olmoe qwen2_moe qwen3_moe qwen3_next", type);
    return is_misnamed ? "PreTrainedTokenizer" : name;
  }
  if (is_among("gemma2 gemma3 gemma3_text", type)) return "GemmaTokenizer";
  if (is_among("qwen2 qwen2_moe qwen3 qwen3_moe qwen3_next", type)) return "Qwen2Tokenizer";
  if (is_among("qwen3_5 qwen3_5_text qwen3_5_moe qwen3_5_moe_text", type)) return "Qwen3_5Tokenizer";
  if (type == "gpt2") return "GPT2Tokenizer";
  if (type == "olmoe") return "GPTNeoXTokenizer";
  return type == "llama" || type == "mistral" ? "LlamaTokenizer" : "";
}

std::string Companions::model_type() const {
  const Section type = (*this)[kModelConfig]["model_type"];
  return type.is_text() ? type.text() : "";
}

}  // namespace strata::data
