#include "data/tokenizer.h"

#include "core/file.h"
#include "core/json.h"
#include "data/text.h"

namespace strata::data {
namespace {

// One template is a file of its own. Several are a list in the config, which needs no subfolder.
void add_chat_templates(const ChatTemplates& templates, Json& config, FolderContents& files) {
  if (templates.size() == 1 && templates.contains("default")) {
    files["chat_template.jinja"] = templates.at("default").text;
  } else if (!templates.empty()) {
    Json::Array list;
    for (const auto& [name, source] : templates)
      list.emplace_back(Json::Object{{"name", name}, {"template", source.text}});
    config.set("chat_template", std::move(list));
  }
}

// For these models, version 5 of `transformers` overrules tokenizer_class, and builds Qwen's own tokenizer
// around the vocabulary.
std::string_view imposed_class(std::string_view model_type) {
  if (model_type == "qwen2") return "Qwen2Tokenizer";
  return is_among("qwen3_5 qwen3_5_text qwen3_5_moe qwen3_5_moe_text", model_type) ? "Qwen3_5Tokenizer" : "";
}

// An auto_map keeps any class from being imposed. The module that this names is run only by a caller who
// passes trust_remote_code, and gives the class of the config.
void insist_on_class(Json& config, FolderContents& files) {
  config.set("auto_map",
             Json::Object{{"AutoTokenizer", Json::Array{Json(), "tokenization_plain.PlainTokenizerFast"}}});
  files["tokenization_plain.py"] =
      "from transformers import PreTrainedTokenizerFast\n\n\n"
      "class PlainTokenizerFast(PreTrainedTokenizerFast):\n"
      "    \"\"\"Takes tokenizer.json as it is.\"\"\"\n";
}

}  // namespace

TemplateSource Tokenizer::chat_template(const std::string& name) const {
  const auto found = chat_templates_.find(name);
  return found != chat_templates_.end() ? found->second : TemplateSource();
}

void Tokenizer::set_chat_template(std::string source) {
  chat_templates_ = {{"default", {std::move(source), "chat_template.jinja"}}};
}

FolderContents Tokenizer::files() const {
  FolderContents files = files_;
  std::string& text = files.at("tokenizer_config.json");
  Json config = Json::parse(text, "tokenizer_config.json");
  add_chat_templates(chat_templates_, config, files);
  const std::string_view imposed = imposed_class(model_type_);
  if (!imposed.empty() && imposed != qwen_class_) insist_on_class(config, files);
  text = config.dump(2) + "\n";
  return files;
}

void Tokenizer::save(const std::filesystem::path& folder) const {
  std::error_code ignored;  // the writes report it
  std::filesystem::create_directories(folder, ignored);
  for (const auto& [name, contents] : files()) write_file_atomically(folder / name, contents);
}

}  // namespace strata::data
