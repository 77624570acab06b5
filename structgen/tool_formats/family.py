"""The row that describes a family's calls.

Its texts are patterns: `~` is optional whitespace, NAME the tool's name, NUMBER a few digits,
WORD an identifier and RANDOM nine letters or digits. All else is literal. A tuple of patterns gives
the spellings to choose from.
"""

import re
from dataclasses import dataclass
from enum import Enum, auto
from json.encoder import encode_basestring
from typing import NamedTuple

from structgen.lazy import lazy
from structgen.tool_formats.styles import Style

Patterns = tuple[str, ...]

RANDOM_LENGTH = 9
PLACEHOLDERS = {
    "WORD": r"[A-Za-z0-9_.\-]{1,64}",
    "NUMBER": "[0-9]{1,6}",
    "RANDOM": f"[A-Za-z0-9]{{{RANDOM_LENGTH}}}",
}
_MAX_NAME = 256
# The even parts are literal text, and the odd ones placeholders.
split = re.compile("(~|NAME|NUMBER|WORD|RANDOM|KEY|TYPE)").split


class Opens(Enum):
    """What in free text commits the model to a call."""

    MARKER = auto()  # the first literal of the group, or of its head
    HEAD = auto()  # all up to the arguments, since the group begins as ordinary text may
    FIRST = auto()  # the same, and only at the start of a reply


class Group(NamedTuple):
    """What stands around one call or, with a `separator`, around several."""

    begin: str
    end: Patterns = ("",)
    separator: Patterns = ()
    opens: Opens = Opens.MARKER


class Thought(NamedTuple):
    """Reasoning that the model may open itself. If `end` has "", a call ends it too."""

    begin: Patterns
    end: Patterns


@dataclass(eq=False)
class Family:
    """A call is one of `heads`, the arguments and `tail`, inside one of `groups`."""

    groups: tuple[Group, ...]
    heads: Patterns
    tail: str = ""
    style: Style | None = None  # of the arguments; None for JSON
    id: str = ""  # where the template needs one: from NAME and NUMBER, or RANDOM
    trims: bool = True  # the blanks between text and a call are no content
    framing: Patterns = ()  # may stand anywhere outside a call, and is no content
    greeting: str = ""  # the same, at the start alone
    thought: Thought | None = None
    whole_turn: bool = False  # it is enforced and read from the first token, reasoning and all

    @lazy
    def quotes_names(self) -> bool:
        """Whether a name stands in a JSON string."""
        return self.style is None and '"NAME"' in self.heads[0]

    @lazy
    def looks_like_code(self) -> bool:
        """Whether a head is no more than a name and a parenthesis, as in ordinary text."""
        return self.heads == ("NAME(",)

    def ends_a_call(self, text: str) -> bool:
        """Whether the text is one of the closers, as a client gives it for a stop string."""
        closers = (self.tail, *(end for group in self.groups for end in group.end))
        return bool(text := text.strip()) and any(text in closer for closer in closers)

    def spell(self, name: str) -> str:
        return encode_basestring(name)[1:-1] if self.quotes_names else name

    @lazy
    def name_chars(self) -> str:
        """A regex for one character of a name as it is spelled."""
        if self.quotes_names:
            return r'(?:[^"\\\n]|\\.)'
        if any(group.opens is not Opens.MARKER for group in self.groups):
            return r"[A-Za-z0-9_.:/\-]"
        following = {head.partition("NAME")[2].lstrip("~")[:1] or "<{" for head in self.heads}
        return rf"[^\n{re.escape(''.join(sorted(following)))}]"

    @lazy
    def name(self) -> str:
        """A regex for the names that it can carry."""
        return f"{self.name_chars}{{1,{_MAX_NAME}}}"

    def carries(self, name: str) -> bool:
        fits = self.quotes_names or name == name.strip()
        return fits and bool(re.fullmatch(self.name, self.spell(name)))

    @lazy
    def triggers(self) -> Patterns:
        """The markers at which a call begins. The quote before a name is left to the mask."""
        marked = (group for group in self.groups if group.opens is Opens.MARKER)
        texts = {split(group.begin or self.heads[0])[0].rstrip('"') for group in marked}
        shortest = (t for t in texts if not any(t != o and t.startswith(o) for o in texts))
        return tuple(sorted(shortest))

    def openings(self, opens: Opens) -> Patterns:
        """The beginnings of the groups that open so."""
        return tuple(group.begin for group in self.groups if group.opens is opens)
