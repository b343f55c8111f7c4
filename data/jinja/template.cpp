#include "data/jinja/template.h"

#include <algorithm>

#include "core/error.h"
#include "core/text.h"
#include "data/jinja/builtins.h"
#include "data/jinja/printing.h"
#include "data/jinja/strings.h"
#include "data/text.h"
#include "data/tokenizer/unicode.h"

namespace strata::data::jinja {
namespace {

using Kind = Node::Kind;

constexpr int64_t kLeastSteps = 10'000'000;
constexpr int64_t kStepsPerInputByte = 32;
constexpr int kMaxDepth = 512;  // of evaluation, which bounds macros that call themselves

// One rendering.
class Interpreter {
 public:
  Interpreter(const Syntax& syntax, const Members& variables, int64_t steps,
              std::chrono::year_month_day today)
      : syntax_(syntax),
        budget_(steps),
        functions_(today),
        globals_(syntax.slots.size()),
        locals_(syntax.slots.size()) {
    const auto define = [&](std::string_view name, const Value& value) {
      if (const auto slot = syntax.slots.find(name); slot != syntax.slots.end())
        globals_[slot->second] = value;
    };
    for (const auto& [name, slot] : syntax.slots) globals_[slot] = Undefined{name};
    for (const std::string_view name : Functions::kNames) define(name, Function{name});
    for (const auto& [name, value] : variables) define(name.as_string(), value);
  }

  Rendering run(const Node& body) {
    execute(body);
    return output_.finish();
  }

  int line() const { return line_; }

 private:
  enum class Flow : uint8_t { next, stop, skip };

  struct Local {
    Value value;
    int64_t frame = -1;  // the call of a macro that it belongs to; 0 outside any
  };

  // The innermost loop that is running.
  struct ActiveLoop {
    const Node* node = nullptr;
    const Items* items = nullptr;
    Value last_compared;  // by loop.changed
  };

  // Ends the variables that are set during its life.
  class Scope {
   public:
    explicit Scope(Interpreter& owner) : owner_(owner), start_(owner.hidden_.size()) { ++owner.scopes_; }
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope() {
      for (auto& hidden = owner_.hidden_; hidden.size() > start_; hidden.pop_back())
        owner_.locals_[hidden.back().first] = std::move(hidden.back().second);
      --owner_.scopes_;
    }

   private:
    Interpreter& owner_;
    size_t start_;
  };

  void enter(const Node& node) {
    budget_.spend(1);
    if (node.line > 0) line_ = node.line;
    if (++depth_ > kMaxDepth)
      throw InputError("macros and expressions are nested more than {} deep.", kMaxDepth);
  }

  Flow execute(const Node& node) {
    enter(node);
    const Flow flow = execute_statement(node);
    --depth_;
    return flow;
  }

  Value evaluate(const Node& node) {
    enter(node);
    Value value = evaluate_expression(node);
    --depth_;
    return value;
  }

  Flow execute_statement(const Node& node) {
    const std::vector<Node>& parts = node.children;
    switch (node.kind) {
      case Kind::body:
        for (const Node& statement : parts) {
          if (const Flow flow = execute(statement); flow != Flow::next) return flow;
        }
        break;
      case Kind::output:
        write(to_text(evaluate(parts[0]), budget_));
        break;
      case Kind::branches:
        for (size_t i = 0; i < parts.size(); i += 2) {
          if (evaluate(parts[i]).is_true()) return execute(parts[i + 1]);
        }
        break;
      case Kind::loop:
        return run_loop(node, evaluate(parts[1]), 0);
      case Kind::assignment:
        assign(parts[0], evaluate(parts[1]));
        break;
      case Kind::scope: {
        const Scope scope(*this);
        execute(parts[0]);
        return execute(parts[1]);
      }
      case Kind::generation: {
        const Scope scope(*this);
        const bool outer = std::exchange(is_generated_, true);
        execute(parts[0]);
        is_generated_ = outer;
        break;
      }
      default:
        return node.kind == Kind::stop ? Flow::stop : node.kind == Kind::skip ? Flow::skip : Flow::next;
    }
    return Flow::next;
  }

  void write(const std::string& text) {
    if (captured_ == nullptr) return output_.write(text, subject_, is_generated_, budget_);
    *captured_ += text;
  }

  void assign(const Node& target, Value value) {
    if (target.kind == Kind::tuple) {
      const auto items = value.iterate(budget_);
      if (items->list.size() != target.children.size())
        throw InputError("{} items are unpacked into {} names.", items->list.size(), target.children.size());
      for (size_t i = 0; i < items->list.size(); ++i) assign(target.children[i], items->list[i]);
    } else if (target.kind == Kind::attribute) {
      const Value object = evaluate(target.children[0]);
      if (object.name_space() == nullptr) throw InputError("an attribute of {} is set.", object.describe());
      output_.follow_draft(object.name_space(), target.name, value, subject_, budget_);
      set_member(*object.name_space(), target.constant, std::move(value), budget_);
    } else if (scopes_ == 0) {
      globals_[target.slot] = std::move(value);
    } else {
      const bool may_be_subject =
          value.dict() != nullptr && (value.dict()->tag >= 0 || subject_.is_undefined());
      if (may_be_subject && std::exchange(awaits_subject_, false)) subject_ = value;
      set_local(target.slot, std::move(value));
    }
  }

  void set_local(int slot, Value value) {
    budget_.spend(4);
    hidden_.emplace_back(slot, std::exchange(locals_[slot], {std::move(value), frame_}));
  }

  // A macro sees its own variables, then those around its definition.
  const Value& look_up(int slot) {
    for (int64_t frame = frame_; frame >= 0; frame = enclosing_[frame]) {
      if (locals_[slot].frame == frame) return locals_[slot].value;
      if (frame == frame_) continue;
      budget_.spend(std::ssize(hidden_) / 4 + 1);
      for (auto hidden = hidden_.rbegin(); hidden != hidden_.rend(); ++hidden) {
        if (hidden->first == slot && hidden->second.frame == frame) return hidden->second.value;
      }
    }
    return globals_[slot];
  }

  Flow run_loop(const Node& node, const Value& list, int64_t depth) {
    const Node &target = node.children[0], &condition = node.children[2];
    auto items = list.iterate(budget_);
    const Value outer_subject = subject_;
    const bool outer_awaits = std::exchange(awaits_subject_, false);
    if (condition.kind != Kind::absent) {
      List kept;
      for (const Value& item : items->list) {
        const Scope scope(*this);
        assign(target, item);
        if (evaluate(condition).is_true()) kept.push_back(item);
      }
      items = Value(std::move(kept)).iterate(budget_);
    }
    ActiveLoop outer_loop = std::exchange(loop_, {&node, items.get()});
    for (int64_t index = 0; index < std::ssize(items->list); ++index) {
      const Scope scope(*this);
      const Value& item = items->list[index];
      subject_ = outer_subject;
      awaits_subject_ = true;
      assign(target, item);
      // A loop over indexes is about the first mapping that it names.
      awaits_subject_ = item.integer().has_value();
      set_local(node.slot, Loop{items, index, depth});
      if (execute(node.children[3]) == Flow::stop) break;
    }
    loop_ = std::move(outer_loop);
    subject_ = outer_subject;
    awaits_subject_ = outer_awaits;
    const Scope scope(*this);
    return items->list.empty() ? execute(node.children[4]) : Flow::next;
  }

  // What `action` writes.
  template <typename Action>
  Value capture(const Action& action) {
    const Scope scope(*this);
    std::string text;
    std::string* outer = std::exchange(captured_, &text);
    action();
    captured_ = outer;
    return text;
  }

  List evaluate_from(const Node& node, size_t first) {
    budget_.spend(4 * std::ssize(node.children));
    List values;
    for (size_t i = first; i < node.children.size(); ++i) values.push_back(evaluate(node.children[i]));
    return values;
  }

  Value evaluate_expression(const Node& node) {
    const std::vector<Node>& parts = node.children;
    switch (node.kind) {
      case Kind::absent:
      case Kind::constant:
        return node.constant;
      case Kind::variable:
        return look_up(node.slot);
      case Kind::capture:
        return capture([&] { execute(parts[0]); });
      case Kind::macro:
        return Function{node.name, &node, scopes_ > 0 ? frame_ : -1};
      case Kind::spread:
        return evaluate(parts[0]);
      case Kind::list:
      case Kind::tuple:
        return {evaluate_from(node, 0),
                node.kind == Kind::list ? Value::Sequence::list : Value::Sequence::tuple};
      case Kind::dict: {
        const List values = evaluate_from(node, 0);
        Members members;
        for (size_t i = 0; i < values.size(); i += 2) set_member(members, values[i], values[i + 1], budget_);
        return members;
      }
      default:
        return apply(node, evaluate(parts[0]));
    }
  }

  // `first` is the value of the node's first child.
  Value apply(const Node& node, const Value& first) {
    const std::vector<Node>& parts = node.children;
    switch (node.kind) {
      case Kind::negation:
        return !first.is_true();
      case Kind::conjunction:
      case Kind::disjunction:
        return first.is_true() == (node.kind == Kind::conjunction) ? evaluate(parts[1]) : first;
      case Kind::choice:
        return evaluate(parts[first.is_true() ? 1 : 2]);
      case Kind::operation:
        if (!is_markup(node)) return operate(node.name, first, evaluate(parts[1]), budget_);
        return operate("+", as_markup(parts[0], first), as_markup(parts[1], evaluate(parts[1])), budget_);
      case Kind::attribute:
      case Kind::item: {
        const bool is_item = node.kind == Kind::item;
        Value found = is_item ? get_item(first, evaluate(parts[1]), budget_)
                              : get_attribute(first, node.constant, budget_);
        const std::string* key = (is_item ? parts[1] : node).constant.string();
        return found.is_undefined() && key != nullptr ? Undefined{*key} : std::move(found);
      }
      default:
        break;
    }
    Call call{node.name, evaluate_from(node, 1), node.keywords, budget_};
    std::vector<std::string> keywords;
    if (std::ranges::count(parts, Kind::spread, &Node::kind) > 0) spread_arguments(node, call, keywords);
    if (node.kind == Kind::slice)
      return get_slice(first, call.values[0], call.values[1], call.values[2], budget_);
    if (node.kind == Kind::method) return call_member(first, call);
    if (node.kind == Kind::test)
      return node.name == "escaped" ? is_markup(parts[0]) : apply_test(first, call);
    if (node.kind != Kind::filter) return call_value(first, call);
    return (node.name == "e" || node.name == "escape") && is_markup(parts[0]) ? first
                                                                              : apply_filter(first, call);
  }

  // Puts the items of *list and **mapping in their place. `keywords` is storage for the call.
  void spread_arguments(const Node& node, Call& call, std::vector<std::string>& keywords) {
    const size_t positional = call.positional();
    const List given = std::exchange(call.values, {});
    for (size_t i = 0; i < given.size(); ++i) {
      if (node.children[i + 1].kind != Kind::spread) {
        call.values.push_back(given[i]);
        if (i >= positional) keywords.push_back(node.keywords[i - positional]);
        continue;
      }
      const auto items = given[i].iterate(budget_);
      for (const Value& item : items->list) {
        budget_.spend(8 + (i < positional ? 0 : item.bytes() / 8));
        call.values.push_back(i < positional ? item : get_item(given[i], item, budget_));
        if (i >= positional) keywords.push_back(item.as_string());
      }
    }
    call.keywords = keywords;
  }

  // In Jinja, what is added to `text | safe` is escaped for HTML, and the sum is safe in turn.
  bool is_markup(const Node& node) {
    budget_.spend(1);
    if (node.kind != Kind::operation)
      return node.kind == Kind::filter && is_among("safe e escape forceescape", node.name);
    return node.name == "+" && (is_markup(node.children[0]) || is_markup(node.children[1]));
  }

  Value as_markup(const Node& node, const Value& value) {
    return is_markup(node) ? value : escape_html(to_text(value, budget_));
  }

  Value call_member(const Value& object, Call& call) {
    if (object.loop() != nullptr && call.name == "changed" && object.loop()->items.get() == loop_.items) {
      const Value values = call.values;
      return !are_equal(values, std::exchange(loop_.last_compared, values), budget_);
    }
    const bool has_members = object.name_space() != nullptr || object.dict() != nullptr;
    if (has_members && !has_method(object, call.name)) {
      if (const Value member = get_item(object, call.name, budget_); member.function() != nullptr)
        return call_value(member, call);
    }
    return call_method(object, call);
  }

  Value call_value(const Value& callee, Call& call) {
    if (const Loop* loop = callee.loop();
        loop != nullptr && loop->items.get() == loop_.items && loop_.node->name == "recursive")
      return capture([&] { run_loop(*loop_.node, call.bind({"iterable"})[0], loop->depth + 1); });
    const Function* function = callee.function();
    if (function == nullptr) throw InputError("{} is called as a function.", callee.describe());
    call.name = function->name;
    return function->macro != nullptr ? call_macro(*function, call) : functions_.call(*function, call);
  }

  Value call_macro(const Function& function, const Call& call) {
    const Node& macro = *function.macro;
    const auto parameters = std::span(macro.children).subspan(1);
    std::vector<std::string_view> names;
    for (const Node& parameter : parameters) names.push_back(parameter.children[0].name);
    const List arguments = bind_macro_arguments(call, names, macro.keywords);
    const Scope scope(*this);
    const int64_t caller = std::exchange(frame_, std::ssize(enclosing_));
    enclosing_.push_back(function.closure);
    for (size_t i = 0; i < macro.keywords.size(); ++i)
      set_local(syntax_.slots.at(macro.keywords[i]), arguments[parameters.size() + i]);
    for (size_t i = 0; i < parameters.size(); ++i) {
      const bool is_given = i < call.positional() || !arguments[i].is_undefined();
      set_local(parameters[i].children[0].slot,
                is_given ? arguments[i] : evaluate(parameters[i].children[1]));
    }
    Value text = capture([&] { execute(macro.children[0]); });
    frame_ = caller;
    return text;
  }

  const Syntax& syntax_;
  Budget budget_;
  Functions functions_;
  List globals_;                               // by slot
  std::vector<Local> locals_;                  // by slot: the innermost
  std::vector<std::pair<int, Local>> hidden_;  // what those replaced
  std::vector<int64_t> enclosing_ = {-1};      // by frame: the one in which its macro was defined, or -1
  Output output_;
  std::string* captured_ = nullptr;  // takes the place of the output
  ActiveLoop loop_;
  int64_t frame_ = 0;
  Value subject_;
  int scopes_ = 0;
  int depth_ = 0;
  int line_ = 1;
  bool awaits_subject_ = false;
  bool is_generated_ = false;
};

}  // namespace

Template::Template(std::string_view source, std::string origin) : origin_(std::move(origin)) {
  if (std::ssize(source) > kMaxBytes) {
    throw InputError("{}: the template is {}, and the limit is {}.", origin_,
                     format_bytes(std::ssize(source)), format_bytes(kMaxBytes));
  }
  if (const size_t valid = valid_utf8_bytes(source); valid < source.size())
    throw InputError("{}: byte {} of the template is not valid UTF-8. Save it as UTF-8.", origin_, valid + 1);
  syntax_ = parse(source, origin_);
}

Rendering Template::render(const Members& variables, std::chrono::year_month_day today) const {
  int64_t steps = kLeastSteps;
  for (const auto& variable : variables) steps += kStepsPerInputByte * variable.second.bytes();
  Interpreter interpreter(syntax_, variables, steps, today);
  try {
    return interpreter.run(syntax_.body);
  } catch (const InputError& problem) {
    throw InputError("{}:{}: {}", origin_, interpreter.line(), problem.what());
  }
}

}  // namespace strata::data::jinja
