"""The markup in which models write a tool's arguments. In its texts, `~` is optional whitespace."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any, NamedTuple


class Type(Enum):
    STRING = "string"
    NUMBER = "number"
    BOOLEAN = "boolean"
    NULL = "null"
    ARRAY = "array"
    OBJECT = "object"


_TYPES = {str: Type.STRING, bool: Type.BOOLEAN, list: Type.ARRAY, dict: Type.OBJECT}


def type_of(value: Any) -> Type:
    return Type.NULL if value is None else _TYPES.get(type(value), Type.NUMBER)


class Member(NamedTuple):
    """`opener`, the key, `key_end`, the value, `closer`.

    In `key_end`, TYPE stands for the value's entry in `Style.types`. In `closer`, KEY stands for
    the key. No key starts with one of `marks`.
    """

    opener: str
    key_end: str
    closer: str = ""
    marks: str = ""

    @property
    def quoted(self) -> bool:
        """Whether the key is a string with backslash escapes."""
        return self.opener in ("'", '"')


class Quotes(NamedTuple):
    """Around a string. With `escapes` it has JSON's backslash escapes, and else none.

    With `raw_lines`, line ends and tabs need no escape.
    """

    opener: str = ""
    closer: str = ""
    escapes: bool = False
    raw_lines: bool = False


@dataclass(frozen=True, eq=False)
class Style:
    """Without `item`, arrays and objects inside a member are JSON, or else in `literals`.

    A style with quotes and `literals` may have any argument in its first quotes, not just a string.
    """

    member: Member
    types: Mapping[Type, tuple[str, ...]] = field(default_factory=dict)
    item: tuple[str, str] | None = None  # around an item of an array
    nested: tuple[Member, ...] = ()  # the members of inner objects, where they differ
    separator: str = ""
    brackets: bool = False  # inner arrays and objects stand in [] and {}
    enclosed: bool = False  # so do the arguments as a whole
    quotes: tuple[Quotes, ...] = (Quotes(),)
    like_source: bool = False  # an array may be a tuple, and a comma may follow the last part
    trims_newlines: bool = False  # one at each end of a value is padding
    literals: "Style | None" = None
    # Further spellings of true, false and null.
    words: Mapping[str, str] = field(default_factory=lambda: {"True": "true", "False": "false"})

    @property
    def banned(self) -> str:
        """The text that would end a value, and so stands in none. Empty where escapes serve."""
        if "KEY" in self.member.closer:
            return self.member.opener
        quotes = self.quotes[0]
        return self.member.closer or ("" if quotes.escapes else quotes.closer)

    @property
    def spaces_keys(self) -> bool:
        """Whether nothing but a space stands between a comma and the next argument's key."""
        return not (self.member.opener or self.enclosed)

    @property
    def nests_elements(self) -> bool:
        """Whether a value without quotes may be members or items in the same markup."""
        return bool(self.item) and not self.brackets

    @property
    def markers(self) -> str:
        """Its fixed text, in which some vocabularies have special tokens."""
        return "\0".join((*self.member[:3], *(text for each in self.quotes for text in each[:2])))


def element(name: str, trims_newlines: bool = False) -> Style:
    """`<NAME name="KEY">VALUE</NAME>`."""
    member = Member(f'<{name} name="', '">', f"</{name}>")
    return Style(member, trims_newlines=trims_newlines)


def key_and_value(prefix: str = "", suffix: str = "", typed: bool = False) -> Style:
    """GLM's `<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>`, and its relatives."""
    key, kind, value = (f"{prefix}arg_{part}{suffix}>" for part in ("key", "type", "value"))
    if not typed:
        return Style(Member(f"<{key}", f"</{key}~<{value}", f"</{value}"))
    member = Member(f"<{key}", f"</{key}~<{kind}TYPE</{kind}~<{value}", f"</{value}")
    return Style(member, _TYPE_NAMES | {Type.NUMBER: ("number", "integer")})


def _dsml(gap: str) -> Style:
    name = f"｜DSML｜{gap}parameter"
    types = {kind: (str(kind is Type.STRING).lower(),) for kind in Type}
    return Style(Member(f'<{name} name="', '" string="TYPE">', f"</{name}>"), types)


_TYPE_NAMES: dict[Type, tuple[str, ...]] = {kind: (kind.value,) for kind in Type}
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_BARE_KEY = Member("", ":~", marks=",{}[]")
_JSON_KEY = Member('"', '"~:~')
JSON_QUOTES = Quotes('"', '"', escapes=True)

# As `repr` writes values.
REPR = Style(
    Member("", "=~", marks=",(){}[]' "),
    item=("", ""),
    nested=(_JSON_KEY, Member("'", "'~:~")),
    separator=",",
    brackets=True,
    quotes=(JSON_QUOTES, Quotes("'", "'", escapes=True)),
    words=_PYTHON_WORDS,
)
PYTHON = replace(
    REPR,
    quotes=(
        *REPR.quotes,
        *(Quotes(3 * quote, 3 * quote, escapes=True, raw_lines=True) for quote in "\"'"),
        *(Quotes(f"r{quote}", quote) for quote in ('"', "'", '"""', "'''")),
    ),
    like_source=True,
)
PYTHON_LINES = replace(
    PYTHON, quotes=tuple(quotes._replace(raw_lines=True) for quotes in PYTHON.quotes)
)

# Qwen's template puts each value on lines of its own. MiMo shares the markup and not the lines.
MIMO = Style(Member("<parameter=", ">", "</parameter>"), words=_PYTHON_WORDS)
QWEN = replace(MIMO, trims_newlines=True)
SEED = replace(QWEN, literals=REPR)
DEEPSEEK, DEEPSEEK_SPACED = _dsml(""), _dsml(" ")
KIMI = Style(
    Member('<|open|>argument key="', '" type="TYPE"<|sep|>', "<|close|>argument<|sep|>"),
    _TYPE_NAMES,
)
MINIMAX_M3 = Style(
    Member("]<]minimax[>[<", ">", "]<]minimax[>[</KEY>", marks="/"),
    item=("]<]minimax[>[<item>", "]<]minimax[>[</item>"),
)
MINICPM = replace(
    element("param"),
    quotes=(Quotes("<![CDATA[", "]]>"), Quotes()),
    literals=REPR,
    words=_PYTHON_WORDS,
)
GEMMA = Style(
    _BARE_KEY,
    item=("", ""),
    separator=",",
    brackets=True,
    enclosed=True,
    quotes=(Quotes('<|"|>', '<|"|>'),),
    words={"None": "null"},
)
FUNCTION_GEMMA = replace(
    GEMMA,
    nested=(_JSON_KEY, _BARE_KEY._replace(marks=f"{_BARE_KEY.marks}<")),
    quotes=(Quotes("<escape>", "<escape>"), JSON_QUOTES),
    literals=REPR,
)

# By XGrammar's names, for the `style` of a structural tag.
STYLES = {
    "qwen_xml": MIMO,
    "minimax_xml": element("parameter"),
    "glm_xml": key_and_value(),
    "deepseek_xml": DEEPSEEK,
    "deepseek_v4_1_xml": DEEPSEEK_SPACED,
    "kimi_k3_xml": KIMI,
    "cohere_xml": Style(
        Member('<cofl:value name="', '" type="TYPE">', "</cofl:value>"),
        dict.fromkeys(Type, ("json",))
        | {Type.STRING: ("raw",), Type.ARRAY: ("list",), Type.OBJECT: ("dict",)},
        item=('<cofl:value type="TYPE">', "</cofl:value>"),
    ),
    "minimax_m3_xml": MINIMAX_M3,
    "gemma": GEMMA,
    "python": PYTHON,
}
