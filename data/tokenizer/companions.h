#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "core/json.h"
#include "data/tokenizer.h"
#include "data/tokenizer/section.h"

namespace strata::data {

// A file that belongs to a tokenizer. A Git LFS pointer is refused.
std::string read_tokenizer_file(const std::filesystem::path& path);

// The files beside a tokenizer.json. They are held in memory, so they can be saved after the source has gone.
class Companions {
 public:
  static constexpr const char* kConfig = "tokenizer_config.json";
  static constexpr const char* kSpecialTokens = "special_tokens_map.json";
  static constexpr const char* kAddedTokens = "added_tokens.json";
  static constexpr const char* kModelConfig = "config.json";

  // `is_byte_level`: whether the tokenizer.json mentions ByteLevel.
  Companions(std::filesystem::path folder, bool is_byte_level);

  // One of the four files above. A missing one is an empty object.
  const Json& json(const std::string& name) const { return json_.at(name); }
  Section operator[](const std::string& name) const { return {json(name), folder_ / name}; }

  // The class that `AutoTokenizer` would take, without "Fast"; empty if no file says or implies one.
  std::string class_name() const;
  std::string model_type() const;

  const ChatTemplates& chat_templates() const { return chat_templates_; }

  // The files that repeat tokenizer.json for older loaders.
  const FolderContents& older_files() const { return older_files_; }

 private:
  void read_chat_templates();
  void add_chat_templates(const Section& entry, const char* file);

  std::filesystem::path folder_;
  bool is_byte_level_;
  std::map<std::string, Json> json_;
  ChatTemplates chat_templates_;
  FolderContents older_files_;
};

}  // namespace strata::data
