"""Lark text: what is settled before a backend reads it, and rules written out as Lark."""

import re
from collections.abc import Callable

from structgen.cfg import greedy
from structgen.cfg import rules as ast
from structgen.cfg.rules import Chars, Expr, Ref, Rules

# Literals, regexes and comments are matched only so that nothing inside them is touched.
_TOKEN = re.compile(
    r"""(?P<single>'(?:[^'\\\n]|\\.)*+')
      | (?P<token><[^<>\s]++>)
      | "(?:[^"\\\n]|\\.)*+"? | (?://|\#)[^\n]*+ | /(?:[^/\\]|\\.)*+/? | ['<][^\s'<"/]*+""",
    re.VERBOSE,
)
_RULE = re.compile(
    r"^[ \t]*+[?!]?+([a-z_][\w-]*+)(?:\.-?\d++|\[[^\]\n]*+\])?[ \t]*+:", re.MULTILINE
)
_IDS = re.compile(r"<\[(\^?[0-9]{1,9}(?:[,-][0-9]{1,9})*|\*)\]>")


def prepare(text: str, by_name: Callable[[str], int], by_ids: Callable[[str], str]) -> str:
    """Turn each `<name>` token into `<[id]>`, pass the inside of each `<[ids]>` through
    `by_ids`, and take the liberties that vLLM takes: single quotes, and no `start` rule."""

    def replace(match: re.Match[str]) -> str:
        if match["single"]:
            return '"' + re.sub(r'\\.|"', _requote, match[0][1:-1]) + '"'
        if not match["token"]:
            return match[0]
        ids = _IDS.fullmatch(match[0])
        return f"<[{by_ids(ids[1]) if ids else by_name(match[0])}]>"

    text = _TOKEN.sub(replace, text)
    names = _RULE.findall(text)
    return text if "start" in names or not names else f"{text}\nstart: {names[0]}\n"


def _requote(match: re.Match[str]) -> str:
    return {'"': '\\"', "\\'": "'"}.get(match[0], match[0])


def write(rules: Rules) -> str:
    """The same language under a greedy lexer, which never gives back what it has read.

    Without recursion the whole grammar is one terminal. With it, each character is one,
    but for the loops that are safe to take whole: they are what makes wide masks fast.
    """
    regular = greedy.regular_rules(rules)
    loops = set() if "root" in regular else greedy.safe_loops(rules, regular)
    numbers = {name: index for index, name in enumerate(rules)}
    lines = ["start: R0" if "root" in regular else "start: r0"]

    def in_terminal(expr: Expr) -> str | None:
        if isinstance(expr, Chars):
            return f"/{ast.regex_text(expr)}/"
        return f"R{numbers[expr.name]}" if isinstance(expr, Ref) else None

    def in_rule(expr: Expr) -> str | None:
        if id(expr) in loops:
            lines.append(f"LOOP{len(lines)}: {ast.grammar_text(expr, in_terminal)}")
            return f"LOOP{len(lines) - 1}"
        return f"r{numbers[expr.name]}" if isinstance(expr, Ref) else in_terminal(expr)

    for name, body in rules.items():
        if name in regular:
            lines.append(f"R{numbers[name]}: {ast.grammar_text(body, in_terminal)}")
        if "root" not in regular:
            text = ast.grammar_text(body, in_rule)
            lines.append(f"r{numbers[name]}: {text}")
    return "\n".join(lines)
