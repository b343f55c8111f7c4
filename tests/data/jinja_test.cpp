#include "data/jinja/template.h"
#include "tests/data/fixtures.h"

namespace strata::data::jinja {
namespace {

std::string render(const std::string& source, const Members& variables = {}) {
  return Template(source, "t.jinja").render(variables, std::chrono::year(2031) / 2 / 3).text;
}

TEST(Jinja, RendersAsTheOriginalDoes) {
  const Json file = Json::read("tests/data/jinja_cases.json");
  const Value variables = Value::from_json(*file.find("variables"));
  ASSERT_GT(file.find("cases")->array()->size(), 40);
  for (const Json& test : *file.find("cases")->array()) {
    const std::string& source = *test.array()->at(0).string();
    EXPECT_EQ(render(source, variables.dict()->members), *test.array()->at(1).string()) << source;
  }
  EXPECT_EQ(render("{{ strftime_now('%d %b %Y, %A') }}"), "03 Feb 2031, Monday");
}

TEST(Jinja, RefusesByNameAndLine) {
  const std::string cases[][2] = {
      {"{% include 'other' %}", "the tag 'include' is not supported"},
      {"{% raw %}", "never closed"},
      {"{% break %}", "'break' is not expected"},
      {"{% if x %}", "'endif' is expected"},
      {"{{ 'a }}", "never closed"},
      {"{{ 'a' | random }}", "the filter 'random' is not supported"},
      {"{{ 'a' | tojson(html=true) }}", "the argument 'html' of 'tojson'"},
      {"{{ 'a' is prime }}", "the test 'prime'"},
      {"{{ [].append(1) }}", "the method 'append' of a list"},
      {"{{ '%s %s' % 1 }}", "%"},
      {"{{ '{} {name}'.format(1) }}", "'name'"},
      {"{{ '{:d}'.format('a') }}", "'d'"},
      {"{{ 'a'.index('b') }}", "'b'"},
      {"{{ '&euro;' | striptags }}", "'&euro;'"},
      {"{{ lipsum() }}", "the undefined 'lipsum' is called"},
      {"{{ 'a' + {}.content }}", "text and the undefined 'content'"},
      {"{{ nothing.role }}", "the undefined 'nothing'"},
      {"{{ 1 // 0 }}", "divided by zero"},
      {"{{ 2 ** 64 }}", "more than 64 bits"},
      {"{{ raise_exception('Roles must alternate') }}", "Roles must alternate"},
  };
  for (const auto& test : cases)
    EXPECT_TRUE(refused([&] { render("\n" + test[0]); }, {"t.jinja:2: ", test[1]}));
}

TEST(Jinja, BoundsTimeMemoryAndDepth) {
  const auto grow = [](const std::string& start, const std::string& step) {
    return "{% set n = namespace(x=" + start + ") %}{% for i in range(100000) %}{% set n.x = " + step +
           " %}{% endfor %}";
  };
  const std::string cases[][2] = {
      {"{% set r = range(9999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}", "steps"},
      {"{{ range(10 ** 15) }}", "steps"},
      {"{{ 'a' * 10 ** 15 }}", "steps"},
      {"{{ [[1]] | tojson(indent=10 ** 12) }}", "steps"},
      {"{{ 'a'.center(10 ** 15) }}", "steps"},
      {"{{ [1] | slice(10 ** 15) }}", "steps"},
      {"{{ '{:99999999999}'.format(1) }}", "a million"},
      {"{% for x in [1] recursive %}{{ loop([1]) }}{% endfor %}", "nested more than 512"},
      {grow("'a'", "'{0}{0}'.format(n.x)"), "steps"},
      {grow("'a'", "n.x + n.x"), "steps"},
      {grow("'a'", "n.x.replace('a', 'a' * 9999)"), "steps"},
      {grow("1", "[n.x]"), "128 levels"},
      {grow("1", "[n.x, n.x]"), "too large"},
      {"{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "nested more than 512"},
      {"{{ " + repeat("(", 100'000) + " }}", "nested more than 64"},
      {repeat("{% if 1 %}", 10'000), "nested more than 64"},
      {"{{ 1" + repeat(" + 1", 100'000) + " }}", "256 operations"},
      {repeat("a", Template::kMaxBytes + 1), "the limit is 1.00 MiB"},
  };
  for (const auto& test : cases)
    EXPECT_TRUE(refused([&] { render(test[0]); }, {test[1]})) << test[0].substr(0, 80);
}

}  // namespace
}  // namespace strata::data::jinja
