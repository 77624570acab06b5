"""A constraint as plain data: what crosses processes and keys the compile cache."""

from dataclasses import dataclass
from typing import Literal, get_args

Kind = Literal["json", "regex", "choice", "grammar", "structural_tag"]
KeyOrder = Literal["flexible", "declared", "any"]
KEY_ORDERS: tuple[KeyOrder, ...] = get_args(KeyOrder)
QUOTE = "x-quote"


def may_quote(text: str) -> bool:
    """If not, a source is left out, so that requests share the compile."""
    return QUOTE in text or "\\u00" in text


@dataclass(frozen=True)
class Constraint:
    """Made by `GuidedDecodingParams.constraint`, which has checked the options.

    `text` is the regex or the grammar itself, and JSON text for the other kinds.
    Being text, it keeps the order of a schema's properties in the cache key.
    """

    kind: Kind
    text: str
    backend: str = "auto"
    extra_keys: bool = False
    key_order: KeyOrder = "flexible"
    whitespace_pattern: str | None = None
    disable_any_whitespace: bool = False
    close_on_limit: bool = False
    strict: bool = True
    source: str | None = None
    # Set by a server: `close_on_limit` is only its default, and must get no request refused.
    close_if_possible: bool = False
