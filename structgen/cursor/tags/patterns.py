"""The patterns of `tool_formats` as formats."""

import re
from collections.abc import Callable
from functools import cache

from structgen.cursor.tags.formats import Format, literal, sequence
from structgen.cursor.tags.spans import Span
from structgen.regex.patterns import pattern_of
from structgen.regex.spellings import Spelling
from structgen.schema.forms import text_form
from structgen.tool_formats.family import PLACEHOLDERS, split


@cache
def placeholder(name: str) -> Span:
    term = pattern_of(PLACEHOLDERS[name], search=False).narrow
    return Span(text_form(term, Spelling.BARE), narrow=name == "NUMBER")


def plain(text: str) -> Format:
    return literal(text.encode(errors="replace"))


def spaced(pattern: str) -> str:
    """The pattern with `", "` and `": "` in its JSON, and no other whitespace there."""
    pattern = re.sub(r"(?<=[{\[])[~\n]+|~(?=[,:}\]])", "", pattern)
    return re.sub(r'(^,|(?<=")[,:])[~ ]?', r"\1 ", pattern)


def pattern_format(pattern: str, gap: Format, fixed: Callable[[str], Format] = plain) -> Format:
    """`gap` stands for each `~`, and `fixed` makes the literals."""
    return sequence(
        *(
            fixed(part) if index % 2 == 0 else gap if part == "~" else placeholder(part)
            for index, part in enumerate(split(pattern))
            if part
        )
    )
