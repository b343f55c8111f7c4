#include "data/jinja/output.h"

#include <algorithm>

#include "data/jinja/strings.h"
#include "data/text.h"

namespace strata::data::jinja {

void Output::append(std::string_view text, const Value& subject, bool is_generated) {
  if (text.empty()) return;
  auto& runs = result_.runs;
  if (runs.empty() || runs.back().subject.dict() != subject.dict() ||
      runs.back().is_generated != is_generated)
    runs.push_back({result_.text.size(), result_.text.size(), subject, is_generated});
  result_.text += text;
  runs.back().end = result_.text.size();
}

void Output::write(std::string_view text, const Value& subject, bool is_generated, Budget& budget) {
  if (!subject.is_undefined() || is_generated) return append(text, subject, is_generated);
  for (const auto& [place, draft] : drafts_) {
    budget.spend(1);
    if (!draft.has_several_tags) continue;
    const std::string_view whole = *draft.text.string(), visible = strip(whole);
    budget.spend_bytes(static_cast<double>(text.size() + whole.size() - visible.size()));
    const size_t found = visible.empty() ? std::string::npos : find_text(text, visible);
    if (found == std::string::npos) continue;
    // Where the draft would start in the text, had it not been trimmed.
    const int64_t start = static_cast<int64_t>(found) - (visible.data() - whole.data());
    size_t done = 0;
    const auto append_until = [&](size_t offset, const Value& about) {
      const auto end =
          static_cast<size_t>(std::clamp<int64_t>(start + static_cast<int64_t>(offset), 0, std::ssize(text)));
      append(text.substr(done, end - done), about, false);
      done = end;
    };
    for (const Rendering::Run& run : draft.runs) {
      append_until(run.begin, subject);
      append_until(run.end, run.subject);
    }
    return append(text.substr(done), subject, false);
  }
  append(text, subject, false);
}

void Output::follow_draft(const Members* owner, std::string_view name, const Value& value,
                          const Value& subject, Budget& budget) {
  const int64_t tag = subject.dict() != nullptr ? subject.dict()->tag : -1;
  if (value.string() == nullptr || (tag < 0 && !drafts_.contains({owner, name}))) return;
  Draft& draft = drafts_[{owner, name}];
  const std::string& text = *value.string();
  budget.spend(16 + std::ssize(text) / 128);
  if (!text.starts_with(*draft.text.string())) draft = {};
  size_t begin = draft.text.string()->size();
  if (draft.runs.empty()) {  // what it held before the first message is not about that
    const Value* before = find_member(*owner, name, budget);
    if (before != nullptr && before->string() != nullptr && text.starts_with(*before->string()))
      begin = before->string()->size();
  }
  draft.text = value;
  if (tag < 0 || begin == text.size()) return;
  if (draft.runs.empty()) draft.first_tag = tag;
  draft.has_several_tags = draft.has_several_tags || tag != draft.first_tag;
  draft.runs.push_back({begin, text.size(), subject, false});
}

}  // namespace strata::data::jinja
