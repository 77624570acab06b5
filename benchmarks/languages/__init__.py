"""Model-written grammars of three languages, each in Lark and in GBNF, with two sample texts."""

import re
from pathlib import Path

_HERE = Path(__file__).parent
NAMES = ("sql", "graph", "java")


def grammar(language: str, syntax: str) -> str:
    return (_HERE / f"{language}.{syntax}").read_text(encoding="utf-8")


def samples(language: str) -> list[str]:
    return (_HERE / f"{language}.txt").read_text(encoding="utf-8").strip().split("\n====\n")


def tenfold(language: str) -> str:
    """Ten dialects of the Lark grammar in one, each with its own rules. All but the first have
    their own keywords too, so that a text soon belongs to one of them.
    """
    text = grammar(language, "lark")
    start, end = text.index("start:"), re.search(r"^[A-Z]+:", text, re.MULTILINE).start()

    def dialect(number: int) -> str:
        def renamed(match: re.Match[str]) -> str:
            if match[1]:
                return f'"{match[1]}{"x" * number}"{match[2]}'
            return f"{match[3]}_{number}" if match[3] else match[0]

        return re.sub(r'"([A-Za-z]+)"(i?)|"[^"]*"|\b([a-z_]+)\b', renamed, text[start:end])

    first = "start: " + " | ".join(f"start_{number}" for number in range(10))
    return "\n".join([first, *map(dialect, range(10)), text[end:]])
