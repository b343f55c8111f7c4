"""Writes jinja_cases.json: small templates, and what Jinja makes of them as `transformers` sets it up."""

# ruff: noqa: E501 - a template reads best on one line

import json
from pathlib import Path

from transformers.utils.chat_template_utils import _compile_jinja_template

VARIABLES = {
    "word": " Größe 大 <b>\t",
    "numbers": [3, 1, 2],
    "people": [{"name": "bo", "age": 7}, {"name": "Al", "age": 41, "pet": "cat"}, {"name": "Cy", "age": 7}],
    "tool": {"b": [1, 2.5, 1e20, 1e-7, None, True], "a": {}, "é": '"it\'s"\n\x01\x7f\u00a0😀', "items": []},
}
TEMPLATES = [
    # White space
    "a\n  {% if true %}\n  b\n  {% endif %}\n  {# note #}\nc\n",
    "a \n {%- if true -%} \n b \n {{- 'c' -}} \n d {%+ endif +%}\n e\n  {%+ if 1 %}f{% endif %}\r\ng\n\n",
    "  {% set x = 1 %}\n  {% set x = 2 %} {{ x }}\n  {{ x }}\n{#- gone -#}  { } }} %}",
    # Literals and printing
    r"""{{ 'a\n\t\'\\\q' "\u00e9\x41" }}{{ '}}' }}{{ {'a': {'b': 1}} }}{{ (1,) }}{{ (1, 'x') }}{{ () }}""",
    '{{ none }} {{ true }} {{ 1.0 }} {{ 1e3 }} {{ missing }} {{ tool }} {{ [word, "it\'s"] }}',
    # Operators
    "{{ 7 // 2 }} {{ -7 // 2 }} {{ -7 % 3 }} {{ 7 % -3 }} {{ 7 / 2 }} {{ 2 ** 10 }} {{ 1 + 2 * 3 - -1 }}",
    "{{ 1 ~ 'a' ~ none ~ missing }} {{ 'ab' * 2 }} {{ [1] * 2 + [3] }} {{ 1.5 * 2 }} {{ true + 1 }}",
    "{{ 0 or '' or 'x' }} {{ 1 and [] }} {{ not 1 == 2 }} {{ 1 < 2 < 2 }} {{ 1 <= 1 < 2 }} {{ 'a' >= 'b' }}",
    "{{ 'ö' in word }} {{ 4 not in numbers }} {{ 'a' in tool }} {{ 'a' in missing }} {{ 1 == 1.0 }}",
    "{{ {'a': 1, 'b': 2} == {'b': 2, 'a': 1} }} {{ [1] == (1,) }} {{ [1, 2] < [1, 3] }} {{ none == missing }}",
    "{{ 'a' if 0 }}|{{ 'a' if 0 else 'b' if 1 else 'c' }}|{{ 'x' + word | trim + 'y' }}|{{ -1 | abs }}",
    # Look-ups
    "{{ numbers[-1] }}{{ numbers[5] }}{{ people.0.name }}{{ people[1]['pet'] }}{{ word[3] }}{{ word[-6] }}",
    "{{ numbers[::-1] }}{{ numbers[1:] }}{{ numbers[:-1] }}{{ numbers[-9:9:2] }}{{ word[2:5] }}{{ word[::-2] }}",
    "{{ tool['items'] }} {{ tool.items is callable }} {{ people[0]['items'] is defined }} {{ none.x is defined }}",
    # Loops and scopes
    "{% for n in numbers %}{{ loop.index }}{{ loop.revindex0 }}{{ loop.first }}{{ loop.last }}{{ loop.length }}"
    "{{ loop.previtem }}{{ loop.nextitem }}{{ loop.cycle('a', 'b') }};{% endfor %}",
    "{% for k, v in tool.items() if k != 'b' %}{{ k }}{{ loop.last }}{% endfor %}{% for x in [] %}{% else %}e{% endfor %}",
    "{% for i in range(9) %}{% if i == 1 %}{% continue %}{% elif i > 3 %}{% break %}{% endif %}{{ i }}{% endfor %}",
    "{% for i in range(5, 0, -2) %}{% for c in 'é大' %}{{ c }}{{ loop.index0 }}{% endfor %}{{ loop.index0 }}{% endfor %}",
    "{% set x = 0 %}{% for n in numbers %}{{ x }}{% set x = n %}{{ x }}{% endfor %}{{ x }}{{ n is defined }}",
    "{% set ns = namespace(x=0) %}{% for n in numbers %}{% set ns.x = ns.x + n %}{% endfor %}{{ ns.x }}",
    "{% set a, b = 1, 2 %}{% if a %}{% set c %} x{{ b }} {% endset %}{% endif %}[{{ c }}]{% filter upper %}a{% endfilter %}",
    # Macros
    "{% macro f(n, end='.') %}{% if n %}{{ n }}{{ f(n - 1, end=end) }}{% else %}{{ end }}{% endif %}{% endmacro %}"
    "{{ f(3) }}{{ f(1, '!') | length }}",
    "{% macro f(p) %}{{ g }}{{ n }}{{ p is defined }}{% set g = 2 %}{% endmacro %}{% set g = 1 %}"
    "{% for n in [5] %}{{ f() }}{{ n }}{% endfor %}{{ g }}",
    "{% generation %}a{% endgeneration %}{{ dict(a=1).get('a') }}{{ tool.get('z') }}{{ tool.get('z', 3) }}",
    # Methods
    "{{ word.strip() }}|{{ word.lstrip(' Gr') }}|{{ word.rstrip() }}|{{ word.upper() }}|{{ word.title() }}",
    "{{ ' a  b c '.split() }}{{ 'a,b,,'.split(',') }}{{ 'a b c'.split(' ', 1) }}{{ 'a.b.c'.rsplit('.', 1) }}",
    "{{ word.startswith((' G', 'x')) }}{{ word.endswith('x') }}{{ word.find('大') }}{{ 'aaa'.replace('a', 'bb', 2) }}",
    "{{ '-'.join(['a', 'b']) }}{{ 'aXa'.count('a') }}{{ tool.keys() | list }}{{ people[0].values() | list }}",
    # Filters
    "{{ tool | tojson }}",
    "{{ tool | tojson(indent=2) }}{{ tool | tojson(ensure_ascii=true, sort_keys=true, separators=(',', ':')) }}",
    "{{ word | length }}{{ tool | length }}{{ missing | length }}{{ numbers | first }}{{ numbers | last }}",
    "{{ missing | default('d') }}{{ '' | default('d') }}{{ '' | default('d', true) }}{{ none | default('d') }}",
    "{{ people | selectattr('age', 'equalto', 7) | map(attribute='name') | map('upper') | join(', ') }}",
    "{{ people | rejectattr('pet') | list | length }}{{ numbers | reject('odd') | list }}{{ [0, 1] | select | list }}",
    "{{ 'yes' if [] | select else 'no' }}{{ people | map(attribute='pet', default='-') | join }}",
    "{{ people | sort(attribute='name') | join(' ', attribute='name') }}{{ numbers | sort(reverse=true) }}",
    "{{ people[1] | dictsort }}{{ people[0] | items | list }}{{ ['a', 'A', 'b'] | unique | list }}",
    "{{ numbers | min }}{{ numbers | max }}{{ numbers | sum }}{{ numbers | reverse | list }}{{ 'ab' | list }}",
    "{{ ' 12 ' | int }}{{ 'x' | int(4) }}{{ 2.9 | int }}{{ '1.5' | float }}{{ 3 | string + 'a' }}{{ word | safe }}",
    "{{ 'a\n\nb' | indent(2) }}{{ 'a\nb' | indent(first=true) }}{{ 'aB c-d' | title }}{{ 'aB c' | capitalize }}",
    "{{ '<\"' + word | safe + '&' + word }}{{ word | safe ~ word }}",
    "{{ word | replace('ö', 'o') | lower }}{{ 'xax' | trim('x') }}{{ none | trim }}",
    # Tests
    "{% for v in [none, true, 0, 1.5, 'a', [], {}, missing] %}{{ v is none }}{{ v is string }}{{ v is mapping }}"
    "{{ v is iterable }}{{ v is sequence }}{{ v is number }}{{ v is integer }}{{ v is float }}{{ v is boolean }}"
    "{{ v is true }}{{ v is false }}{{ v is not undefined }};{% endfor %}",
    "{{ 6 is divisibleby 3 }}{{ 0 is sameas false }}{{ none is sameas none }}{{ 1 is in numbers }}"
    "{{ not missing is defined and 2 is gt(1) }}",
    "{{ 'ab' is lower }}{{ 'aB' is upper }}{{ 'trim' is filter }}{{ 'x' is test }}{{ word is escaped }}{{ word | e is escaped }}",
    # Formatting
    "{{ '<eos{}>'.format(':x') }}{{ '{1}{0}{{{k}}}'.format(none, [1], k=true) }}{{ '{0.name} {0[age]} {1[0]!r}'.format(people[0], ['a']) }}",
    "{{ '{:>5}|{:é^6}|{:.2}|{:{}}|{!s:5}|{name}'.format('大', 'abc', 'xyz', 'a', 3, none, name=1.0) }}{{ '{name}'.format_map(people[1]) }}",
    "{{ '{:03d} {:+} {:,} {:#x} {:b} {:08,} {:c} {:_X} {:5} {:=+6}'.format(7, 3, -1234567, 255, 5, 1234, 233, 1048575, true, 4) }}",
    "{{ '{:.2f} {:.0f} {:e} {:g} {:.1%} {:,.1f} {:.3} {:.3} {:.3} {:.3} {:07.2f} {:6}'.format(2.675, 2.5, 1234.5, 1e-5, 0.256, 1234, 1.0, 120.0, 3.14159, 1e9, -1.5, 0.1) }}",
    "{{ '%s, %5s|%-5s|%r %d %03d %+.1f %x %e %c%c %.2s %.3d 100%%' % (none, 'é', 'b', 'c', 2.9, -4, 1, 255, 10, 65, 'b', word, 5) }}",
    "{{ '%s' % [1, 2] }}{{ '%(name)s is %(age)d' % people[0] }}{{ '%s-%s' | format(1, 'a') }}{{ '%(a)s' | format(a=2) }}",
    # More methods
    r"{{ 'a\nb\r\n\nc\u2028d\x0b'.splitlines() }}{{ 'a\r\nb'.splitlines(true) }}{{ ''.splitlines() }}{{ 'é\tbc\t\nd\te'.expandtabs(4) }}",
    "{{ 'aab'.removeprefix('a') }}{{ 'aab'.removeprefix('b') }}{{ 'abb'.removesuffix('b') }}{{ 'ab'.removesuffix('') }}",
    "{{ 'a=b=c'.partition('=') }}{{ 'a=b=c'.rpartition('=') }}{{ 'a'.partition('=') }}{{ 'a'.rpartition('=') }}",
    "{{ word.index('大') }}{{ 'éaéa'.rindex('é') }}{{ 'éaéa'.find('é', 1) }}{{ 'éaéa'.rfind('a', -4, -1) }}{{ 'a'.rfind('b') }}{{ 'a'.find('', 2) }}",
    "{{ 'abab'.count('a', 1) }}{{ 'ab'.count('') }}{{ 'abc'.startswith('b', 1) }}{{ 'abc'.endswith('b', 0, 2) }}{{ 'aé'.replace('', '-') }}{{ 'abc'.replace('', '-', 2) }}",
    "{% for s in ['', '12', '²', '½', '三', 'aé', 'A1', 'Ab Cd', 'a_1', ' \t', '-1'] %}{{ [s.isdigit(), s.isdecimal(), s.isnumeric(), s.isalpha(), s.isalnum(),"
    " s.isspace(), s.islower(), s.isupper(), s.istitle(), s.isascii(), s.isidentifier(), s.isprintable()] | map('int') | join }};{% endfor %}",
    "{{ word.swapcase() }}{{ word.casefold() }}{{ 'ΟΔΟΣ İ'.lower() }}{{ 'a大b'.title() }}{{ 'abc'.translate({97: 'xy', 98: none}) }}",
    "{{ 'a'.center(4, 'é') }}{{ 'ab'.center(5) }}{{ 'a'.ljust(3, '.') }}{{ 'a'.rjust(3) }}{{ '-1'.zfill(4) }}{{ 'abc'.zfill(2) }}",
    "{{ numbers.index(2) }}{{ [1, 2, 1].index(1, 1) }}{{ (1, 1).count(1) }}{{ numbers.copy() }}{{ people[0].copy() }}{{ word.strip is defined }}{{ word.items is defined }}",
    # More filters
    "{{ 2.5 | round }} {{ 2.675 | round(2) }} {{ 7 | round }} {{ 1250 | round(-2) }} {{ 2.11 | round(1, 'ceil') }} {{ 7 | round(method='floor') }} {{ 3.7 | round | int }}",
    "{{ 'ff' | int(base=16) }} {{ '0b11' | int(0, 2) }} {{ '+1_000' | int }} {{ '9007199254740993' | int }} {{ '2.5' | int }} {{ 'x' | float(none) }}",
    "{{ range(5) | batch(2) | list }}{{ numbers | batch(2, 0) | list }}{{ range(5) | slice(3) | list }}{{ range(4) | slice(3, 'x') | list }}",
    "{% for age, group in people | groupby('age') %}{{ age }}{{ group | length }}{% endfor %}{{ people | groupby('pet', 'Cat') }}"
    "{% for g in people | groupby('name') %}{{ g.grouper }}{{ g.list[0].age }}{% endfor %}{{ people | sort(attribute='age,name') | join(attribute='name') }}",
    "{{ word | e }}{{ word | e | e }}{{ word | e | forceescape }}{{ word | e + '<' }}{{ 'a' | center(4) }}{{ word | wordcount }}{{ 121 | replace(1, 3) }}",
    "{{ 'one two three four' | truncate(12) }}{{ 'one two three four' | truncate(9, true, '…', 0) }}{{ 'one two' | truncate(4) }}",
    r"{{ 'A well-known  phrase--long ago--has supercalifragilistic x-ray words.\n\n  Next 1-2 a-b-cd' | wordwrap(9) }}|{{ 'ab cdefgh-ij k' | wordwrap(4, false, '/', false) }}",
    r"{{ '<p>a  <!-- <b> -->b</p> &lt; c & d' | striptags }}{{ 'a b/é?' | urlencode }}{{ {'a b': 'c/d', 'e': 1} | urlencode }}{{ {'a': '<', 'b': none} | xmlattr }}",
    r"{{ 1 | filesizeformat }}{{ 999 | filesizeformat }}{{ 1500000 | filesizeformat }}{{ 2048 | filesizeformat(true) }}{{ 'a\r\nb\n' | indent(1) }}",
    "{{ tool | attr('b') is defined }}{{ namespace(a=1) | attr('a') }}",
    # More functions and syntax
    "{{ dict((people[0] | items | list) + [('age', 8), ['x', 1]], y=2) }}{{ dict(people[0], **{'z': 1}) }}{{ '{}{}'.format(*numbers) }}",
    "{% set j = joiner('|') %}{% set c = cycler('a', 'b') %}{% for n in numbers %}{{ j() }}{{ c.next() }}{{ c.current }}{% endfor %}{{ c.reset() }}{{ c.next() }}",
    "a\n  {% raw %}\n{{ b }} {% if %}\n  {% endraw %}\nc {%- raw -%} d {%- endraw -%} e",
    "{% set a = 1 %}{% with a = 2, b = a %}{{ a }}{{ b }}{% set c = 3 %}{% endwith %}{{ a }}{{ c }}{% with %}{% endwith %}",
    "{% set x | trim | upper %} a {% endset %}[{{ x }}]{% filter trim | replace('a', 'b') %} a {% endfilter %}",
    "{% for i, (a, b) in [(1, 'xy')] %}{{ i }}{{ b }}{% endfor %}{% for n in 1, 1, 2 %}{{ loop.changed(n) }}{% endfor %}",
    "{% for x in [1, [2, [3]], 4] recursive %}{% if x is iterable %}({{ loop(x) }}){% else %}{{ x }}@{{ loop.depth }}{% endif %}{{ loop.index }}{% endfor %}",
    "{% macro f(a, b=2) %}{{ a }}{{ b }}{{ varargs }}{{ kwargs }}{% endmacro %}{{ f(1) }}{{ f(1, 3, 4, c=5) }}{{ f(*[1], **{'b': 6}) }}",
    "{% macro each(list) %}{% for n in list %}<{{ caller(n * 2) }}>{% endfor %}{% endmacro %}"
    "{% for n in [7] %}{% call(twice) each(numbers) %}{{ twice }}{{ n }}{% endcall %}{% endfor %}",
    "{% macro outer(a) %}{% macro inner(n) %}{{ a }}{{ inner(n - 1) if n }}{% endmacro %}{{ inner(2) }}{% endmacro %}{{ outer('x') }}"
    "{% set ns = namespace(f=outer) %}{{ ns.f('y') }}{% for n in numbers %}{% macro g() %}{{ n }}{% endmacro %}{{ g() }}{% endfor %}",
    r"{{ 1_000 }} {{ 0x1f }} {{ 0o17 }} {{ 0b11 }} {{ 1_0.5 }} {{ '\101\0' | length }} {{ 2.0.is_integer() }}",
]

cases = [[text, _compile_jinja_template(text).render(**VARIABLES)] for text in TEMPLATES]
lines = ",\n".join(json.dumps(case, ensure_ascii=False) for case in cases)
Path(__file__).with_name("jinja_cases.json").write_text(
    f'{{"variables": {json.dumps(VARIABLES)}, "cases": [\n{lines}\n]}}\n', encoding="utf-8"
)
