#pragma once

#include "tests/data/fixtures.h"

namespace strata {

inline std::string template_fixture(const std::string& name) {
  return contents_of("tests/data/templates/" + name + ".jinja");
}

// A tiny tokenizer of one family's style, with a chat template.
struct ChatFolder : DataFolder {
  explicit ChatFolder(const std::string& source = template_fixture("thinking"),
                      const std::string& family = "qwen2") {
    model.write("tokenizer.json", contents_of(tokenizer_fixture(family)));
    const Json config = Json::Object{
        {"bos_token", "<s>"}, {"eos_token", Json::Object{{"content", "</s>"}}}, {"chat_template", source}};
    model.write("tokenizer_config.json", config.dump());
    tokenizer = load_tokenizer(model.path());
    vocabulary_size = tokenizer->vocabulary_size();
    chat->date = std::chrono::year(2031) / 2 / 3;
  }

  // Each document's text, with what is trained between « and ».
  std::vector<std::string> marked(const Dataset& dataset) const {
    std::vector<std::string> texts;
    for (int64_t i = 0; i < dataset.document_count(); ++i) {
      const Document document = document_of(dataset, i);
      std::string& text = texts.emplace_back();
      bool is_open = false;
      for (size_t at = 0; at < document.labels.size(); ++at) {
        const bool is_trained = document.labels[at] == document.input_ids[at];
        if (std::exchange(is_open, is_trained) != is_trained) text += is_trained ? "«" : "»";
        text += tokenizer->decode({&document.input_ids[at], 1});
      }
      if (is_open) text += "»";
    }
    return texts;
  }

  std::string marked_row(const std::string& row) { return marked(open("a.jsonl", row)).at(0); }

  TemporaryFolder model;
};

}  // namespace strata
