// Recursive descent, with Jinja's precedence.

#include <algorithm>

#include "core/error.h"
#include "core/text.h"
#include "data/jinja/syntax.h"
#include "data/text.h"

namespace strata::data::jinja {
namespace {

using Kind = Node::Kind;
using Words = std::initializer_list<std::string_view>;

constexpr int kMaxNesting = 64;
constexpr int kMaxTreeDepth = 256;  // a + b + c is as deep as it is long

class Parser {
 public:
  Parser(std::string_view source, std::string_view origin)
      : tokens_(split_into_tokens(source, origin)), origin_(origin) {}

  Syntax run() {
    Node root = body({});
    return {std::move(root), std::move(slots_)};
  }

 private:
  [[noreturn]] void refuse(std::string_view cause) const {
    throw InputError("{}:{}: {}.", origin_, token().line, cause);
  }

  [[noreturn]] void expected(std::string_view what) const {
    refuse(
        fmt::format("{} is expected, not {}", what, at(Token::Kind::end) ? "the end" : quote(token().text)));
  }

  const Token& token(size_t ahead = 0) const { return tokens_[std::min(next_ + ahead, tokens_.size() - 1)]; }
  bool at(Token::Kind kind) const { return token().kind == kind; }

  bool at(Words words, size_t ahead = 0) const {
    const Token& found = token(ahead);
    return (found.kind == Token::Kind::name || found.kind == Token::Kind::symbol) &&
           std::ranges::find(words, found.text) != words.end();
  }

  bool accept(std::string_view word) {
    if (!at({word})) return false;
    ++next_;
    return true;
  }

  void expect(std::string_view word) {
    if (!accept(word)) expected(quote(word));
  }

  const std::string& take(Token::Kind kind) {
    if (!at(kind)) expected(kind == Token::Kind::name ? "a name" : "the end of the tag");
    return tokens_[next_++].text;
  }

  void adopt(Node& parent, Node child) const {
    parent.depth = std::max(parent.depth, child.depth + 1);
    if (parent.depth > kMaxTreeDepth)
      refuse(fmt::format("more than {} operations are chained", kMaxTreeDepth));
    parent.children.push_back(std::move(child));
  }

  void replace_child(Node& parent, size_t index, Node child) const {
    adopt(parent, std::move(child));
    parent.children[index] = std::move(parent.children.back());
    parent.children.pop_back();
  }

  template <typename... Children>
  Node make(Kind kind, std::string name = {}, Children... children) const {
    Node node{kind, token().line, std::move(name)};
    (adopt(node, std::move(children)), ...);
    return node;
  }

  Node constant(Value value) const {
    Node node = make(Kind::constant);
    node.constant = std::move(value);
    return node;
  }

  Node variable() {
    Node node = make(Kind::variable, take(Token::Kind::name));
    node.slot = slots_.emplace(node.name, slots_.size()).first->second;
    return node;
  }

  Node attribute(Node object) {
    Node node = make(Kind::attribute, take(Token::Kind::name), std::move(object));
    node.constant = node.name;
    return node;
  }

  // Every cycle of calls passes through here.
  Node nested(Node (Parser::*part)()) {
    if (++nesting_ > kMaxNesting) refuse(fmt::format("this is nested more than {} levels deep", kMaxNesting));
    Node node = (this->*part)();
    --nesting_;
    return node;
  }

  // Stops at the name of the first tag that is among `ends`.
  Node body(Words ends) {
    Node node = make(Kind::body);
    while (!at(Token::Kind::end)) {
      const Token& opening = tokens_[next_++];
      if (opening.kind == Token::Kind::text) {
        adopt(node, make(Kind::output, "", constant(opening.text)));
        continue;
      }
      if (opening.kind == Token::Kind::open_tag && at(ends)) return node;
      adopt(node, opening.kind == Token::Kind::open_tag ? nested(&Parser::statement)
                                                        : make(Kind::output, "", tuple()));
      take(Token::Kind::close);
    }
    if (ends.size() > 0) expected(quote(*ends.begin()));
    return node;
  }

  Node block(Words ends) {
    take(Token::Kind::close);
    return body(ends);
  }

  // A body with variables of its own, from which `break` cannot lead out.
  Node closed_block(std::string_view end) {
    const int loops = std::exchange(loops_, 0);
    Node node = block({end});
    loops_ = loops;
    ++next_;
    return node;
  }

  Node statement() {
    const std::string& tag = take(Token::Kind::name);
    if (tag == "if") return branches();
    if (tag == "for") return loop();
    if (tag == "set") return assignment();
    if (tag == "macro") {
      Node name = variable();
      Node function = macro(signature(name.name, true), "endmacro");
      return make(Kind::assignment, "", std::move(name), std::move(function));
    }
    if (tag == "call") return call_block();
    if (tag == "with") return scope();
    if (tag == "generation") return make(Kind::generation, "", closed_block("endgeneration"));
    if (tag == "filter") return make(Kind::output, "", captured_block(true, "endfilter"));
    const bool is_jump = tag == "break" || tag == "continue";
    if (is_jump && loops_ > 0) return make(tag == "break" ? Kind::stop : Kind::skip);
    const bool is_misplaced = is_jump || tag.starts_with("end") || tag == "else" || tag == "elif";
    refuse(fmt::format("the tag {} is not {}", quote(tag), is_misplaced ? "expected here" : "supported"));
  }

  Node branches() {
    Node node = make(Kind::branches);
    do {
      adopt(node, tuple());
      adopt(node, block({"endif", "elif", "else"}));
    } while (accept("elif"));
    if (accept("else")) {
      adopt(node, constant(true));
      adopt(node, block({"endif"}));
    }
    ++next_;
    return node;
  }

  Node target() {
    const auto one = [&] {
      if (!accept("(")) return variable();
      Node inner = nested(&Parser::target);
      expect(")");
      return inner;
    };
    Node first = one();
    if (!at({","})) return first;
    Node names = make(Kind::tuple, "", std::move(first));
    while (accept(",") && !at({")"})) adopt(names, one());
    return names;
  }

  Node loop() {
    Node node = make(Kind::loop, "", target());
    node.slot = slots_.emplace("loop", slots_.size()).first->second;
    expect("in");
    adopt(node, tuple(&Parser::disjunction));
    adopt(node, accept("if") ? expression() : Node());
    if (accept("recursive")) node.name = "recursive";
    ++loops_;
    adopt(node, block({"endfor", "else"}));
    --loops_;
    adopt(node, accept("else") ? block({"endfor"}) : Node());
    ++next_;
    return node;
  }

  Node assignment() {
    Node left = target();
    if (left.kind == Kind::variable && accept(".")) left = attribute(std::move(left));
    return make(Kind::assignment, "", std::move(left),
                accept("=") ? tuple() : captured_block(accept("|"), "endset"));
  }

  // A body's output, after the filters that the tag lists.
  Node captured_block(bool has_filters, std::string_view end) {
    std::vector<Node> filters;
    for (; has_filters; has_filters = accept("|")) filters.push_back(application(Kind::filter, {}));
    Node node = make(Kind::capture, "", closed_block(end));
    for (Node& filter : filters) {
      replace_child(filter, 0, std::move(node));
      node = std::move(filter);
    }
    return node;
  }

  // All the values are computed before any is named.
  Node scope() {
    Node names = make(Kind::tuple), values = make(Kind::tuple);
    for (bool has_more = !at(Token::Kind::close); has_more; has_more = accept(",")) {
      adopt(names, target());
      expect("=");
      adopt(values, expression());
    }
    Node node = make(Kind::scope, "", make(Kind::assignment, "", std::move(names), std::move(values)),
                     block({"endwith"}));
    ++next_;
    return node;
  }

  Node signature(std::string name, bool has_parameters) {
    Node node = make(Kind::macro, std::move(name), Node());
    if (!has_parameters) return node;
    expect("(");
    separated(")", [&] {
      Node parameter = variable();
      adopt(node, make(Kind::assignment, "", std::move(parameter), accept("=") ? expression() : Node()));
    });
    return node;
  }

  Node macro(Node node, std::string_view end) {
    const auto first = tokens_.begin() + static_cast<ptrdiff_t>(next_);
    replace_child(node, 0, closed_block(end));
    for (const char* name : {"caller", "kwargs", "varargs"}) {
      const auto is_use = [&](const Token& token) {
        return token.kind == Token::Kind::name && token.text == name;
      };
      const auto is_declared = [&](const Node& child) {
        return child.kind == Kind::assignment && child.children[0].name == name;
      };
      if (slots_.contains(name) &&
          std::any_of(first, tokens_.begin() + static_cast<ptrdiff_t>(next_), is_use) &&
          std::ranges::none_of(node.children, is_declared))
        node.keywords.emplace_back(name);
    }
    return node;
  }

  // Its body is a macro, which the call gets as `caller`.
  Node call_block() {
    Node caller = signature("caller", at({"("}));
    Node call = expression();
    if (call.kind != Kind::call) refuse("the tag 'call' needs a call of a macro");
    call.keywords.emplace_back("caller");
    adopt(call, macro(std::move(caller), "endcall"));
    return make(Kind::output, "", std::move(call));
  }

  template <typename ReadOne>
  void separated(std::string_view end, const ReadOne& read_one) {
    while (!accept(end)) {
      read_one();
      if (!at({end})) expect(",");
    }
  }

  Node tuple(Node (Parser::*item)() = &Parser::expression) {
    Node first = (this->*item)();
    if (!at({","})) return first;
    Node node = make(Kind::tuple, "", std::move(first));
    while (accept(",") && !at(Token::Kind::close) && !at({")"})) adopt(node, (this->*item)());
    return node;
  }

  Node expression() { return nested(&Parser::choice); }

  Node choice() {
    Node node = disjunction();
    while (accept("if")) {
      Node condition = disjunction();
      node = make(Kind::choice, "", std::move(condition), std::move(node),
                  accept("else") ? expression() : Node());
    }
    return node;
  }

  Node chain(Kind kind, Words operators, Node (Parser::*operand)()) {
    Node node = (this->*operand)();
    while (at(operators)) {
      const std::string& name = tokens_[next_++].text;
      node = make(kind, name, std::move(node), (this->*operand)());
    }
    return node;
  }

  Node disjunction() { return chain(Kind::disjunction, {"or"}, &Parser::conjunction); }
  Node conjunction() { return chain(Kind::conjunction, {"and"}, &Parser::negation); }
  Node negation() {
    return accept("not") ? make(Kind::negation, "", nested(&Parser::negation)) : comparison();
  }
  Node sum() { return chain(Kind::operation, {"+", "-"}, &Parser::concatenation); }
  Node concatenation() { return chain(Kind::operation, {"~"}, &Parser::product); }
  Node product() { return chain(Kind::operation, {"*", "/", "//", "%"}, &Parser::power); }
  Node power() { return chain(Kind::operation, {"**"}, &Parser::filtered); }

  // a < b < c means a < b and b < c. Copying b would let nested chains grow exponentially, so it is simple.
  Node comparison() {
    Node left = sum(), all;
    while (at({"==", "!=", "<", "<=", ">", ">=", "in"}) || (at({"not"}) && at({"in"}, 1))) {
      if (all.kind != Kind::absent) left = previous_operand(all);
      if (all.kind != Kind::absent && left.depth > 2)
        refuse("chained comparisons around a long expression are not supported");
      const bool is_negated = accept("not");
      const std::string& name = tokens_[next_++].text;
      Node one = make(Kind::operation, name, std::exchange(left, {}), sum());
      if (is_negated) one = make(Kind::negation, "", std::move(one));
      all = all.kind == Kind::absent ? std::move(one)
                                     : make(Kind::conjunction, "", std::move(all), std::move(one));
    }
    return all.kind == Kind::absent ? std::move(left) : std::move(all);
  }

  static const Node& previous_operand(const Node& node) {
    return node.kind == Kind::operation ? node.children.back() : previous_operand(node.children.back());
  }

  Node filtered() {
    for (Node node = signed_value();;) {
      if (accept("|")) {
        node = application(Kind::filter, std::move(node));
      } else if (accept("is")) {
        const bool is_negated = accept("not");
        node = application(Kind::test, std::move(node));
        if (is_negated) node = make(Kind::negation, "", std::move(node));
      } else {
        return node;
      }
    }
  }

  Node application(Kind kind, Node input) {
    Node node = make(kind, take(Token::Kind::name), std::move(input));
    if (accept("(")) return with_arguments(std::move(node));
    const bool starts_value = at(Token::Kind::string) || at(Token::Kind::number) || at({"[", "{"}) ||
                              (at(Token::Kind::name) && !at({"else", "or", "and", "is", "recursive"}));
    if (kind == Kind::test && starts_value) adopt(node, postfixed());
    return node;
  }

  Node with_arguments(Node node) {
    separated(")", [&] {
      if (at({"**"}) || (at({"*"}) && node.keywords.empty())) {
        const std::string& stars = tokens_[next_++].text;
        if (stars == "**") node.keywords.push_back(stars);
        return adopt(node, make(Kind::spread, stars, expression()));
      }
      if (at(Token::Kind::name) && at({"="}, 1)) {
        node.keywords.push_back(token().text);
        next_ += 2;
      } else if (!node.keywords.empty()) {
        expected("a named argument");
      }
      adopt(node, expression());
    });
    return node;
  }

  Node signed_value() {
    if (!at({"-", "+"})) return postfixed();
    const std::string& sign = tokens_[next_++].text;
    return make(Kind::operation, sign, constant(int64_t{0}), nested(&Parser::signed_value));
  }

  Node postfixed() {
    for (Node node = primary();;) {
      if (accept(".")) {
        node = at(Token::Kind::number) ? make(Kind::item, "", std::move(node), primary())
                                       : attribute(std::move(node));
        if (node.kind != Kind::attribute || !accept("(")) continue;
        node.kind = Kind::method;
        node = with_arguments(std::move(node));
      } else if (accept("[")) {
        node = subscript(std::move(node));
      } else if (accept("(")) {
        node = with_arguments(make(Kind::call, "", std::move(node)));
      } else {
        return node;
      }
    }
  }

  Node subscript(Node object) {
    Node node = make(Kind::item, "", std::move(object), at({":"}) ? Node() : expression());
    if (at({":"})) {
      node.kind = Kind::slice;
      for (int part = 0; part < 2; ++part)
        adopt(node, accept(":") && !at({":", "]"}) ? expression() : Node());
    }
    expect("]");
    return node;
  }

  Node number() {
    std::string text = tokens_[next_++].text;
    std::erase(text, '_');
    const size_t prefix = std::string_view("bBoOxX").find(text[1]);
    if (prefix != std::string::npos) {
      const int base = prefix < 2 ? 2 : prefix < 4 ? 8 : 16;
      if (const auto whole = parse_integer(text.substr(2), base)) return constant(*whole);
    } else if (text.find_first_of(".eE") != std::string::npos) {
      if (const auto real = parse_real(text)) return constant(*real);
    } else if (const auto whole = parse_integer(text)) {
      return constant(*whole);
    }
    refuse("the number is too large, or has a wrong digit");
  }

  Node primary() {
    if (accept("true") || accept("True")) return constant(true);
    if (accept("false") || accept("False")) return constant(false);
    if (accept("none") || accept("None")) return constant(None{});
    if (at(Token::Kind::name)) return variable();
    if (at(Token::Kind::number)) return number();
    if (at(Token::Kind::string)) {
      std::string text;
      while (at(Token::Kind::string)) text += tokens_[next_++].text;
      return constant(std::move(text));
    }
    if (accept("(")) {
      Node node = at({")"}) ? make(Kind::tuple) : tuple();
      expect(")");
      return node;
    }
    Node node = make(at({"["}) ? Kind::list : Kind::dict);
    if (!accept("[") && !accept("{")) expected("a value");
    separated(node.kind == Kind::list ? "]" : "}", [&] {
      adopt(node, expression());
      if (node.kind == Kind::list) return;
      expect(":");
      adopt(node, expression());
    });
    return node;
  }

  std::vector<Token> tokens_;
  std::string_view origin_;
  std::map<std::string, int, std::less<>> slots_;
  size_t next_ = 0;
  int nesting_ = 0;
  int loops_ = 0;
};

}  // namespace

Syntax parse(std::string_view source, std::string_view origin) {
  return Parser(source, origin).run();
}

}  // namespace strata::data::jinja
