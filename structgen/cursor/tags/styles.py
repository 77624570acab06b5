"""The markup in which models write a tool's arguments, by XGrammar's names for it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum


class Type(Enum):
    STRING = "string"
    NUMBER = "number"
    BOOLEAN = "boolean"
    NULL = "null"
    ARRAY = "array"
    OBJECT = "object"


@dataclass(frozen=True, eq=False)
class Style:
    """A member is `opener`, its key, each of `key_end` with blanks between, its value, `closer`.

    In the last of `key_end`, TYPE stands for the value's entry in `types`. In `closer`, KEY stands
    for the key. Without `item`, arrays and objects inside a member are JSON.
    """

    opener: str
    key_end: tuple[str, ...]
    closer: str
    cuts: str  # a regex for all at which the model's parser would cut a value short
    types: Mapping[Type, str] = field(default_factory=dict)
    item: tuple[str, str] | None = None  # around an item of an array
    separator: str = ""
    brackets: Mapping[Type, tuple[str, str]] = field(default_factory=dict)
    guesses_types: bool = True  # the parser tells a string from other values by the schema alone
    trims_newlines: bool = False  # the parser drops one from each end of a value

    @property
    def markers(self) -> str:
        """Its fixed text, in which some vocabularies have special tokens."""
        brackets = (text for pair in self.brackets.values() for text in pair)
        return "\0".join((self.opener, *self.key_end, self.closer, *brackets))


def _dsml(gap: str) -> Style:
    return Style(
        f'<｜DSML｜{gap}parameter name="',
        ('" string="TYPE">',),
        f"</｜DSML｜{gap}parameter>",
        cuts="</?｜DSML｜",
        types={kind: str(kind is Type.STRING).lower() for kind in Type},
    )


_QWEN = Style(
    "<parameter=",
    (">",),
    "</parameter>",
    cuts=r"<\s*/\s*parameter\s*>|<\s*parameter\s*=|</function>|<function=|</?tool_call>",
)
# Qwen's template puts each value on lines of its own. MiMo shares the markup and not the lines.
QWEN_ON_LINES = replace(_QWEN, trims_newlines=True)

STYLES = {
    "qwen_xml": _QWEN,
    "minimax_xml": Style(
        '<parameter name="',
        ('">',),
        "</parameter>",
        cuts=r"<\s*/\s*parameter\s*>|<\s*parameter\s+name\s*=|</invoke>|</minimax:tool_call>",
    ),
    "glm_xml": Style(
        "<arg_key>",
        ("</arg_key>", "<arg_value>"),
        "</arg_value>",
        cuts="</?(?:arg_key|arg_value|tool_call)>",
    ),
    "deepseek_xml": _dsml(""),
    "deepseek_v4_1_xml": _dsml(" "),
    "kimi_k3_xml": Style(
        '<|open|>argument key="',
        ('" type="TYPE"<|sep|>',),
        "<|close|>argument<|sep|>",
        cuts=r"<\|(?:open|close|sep)\|>",
        types={kind: kind.value for kind in Type},
        guesses_types=False,
    ),
    "cohere_xml": Style(
        '<cofl:value name="',
        ('" type="TYPE">',),
        "</cofl:value>",
        cuts="</?cofl:",
        types=dict.fromkeys(Type, "json")
        | {Type.STRING: "raw", Type.ARRAY: "list", Type.OBJECT: "dict"},
        item=('<cofl:value type="TYPE">', "</cofl:value>"),
        guesses_types=False,
    ),
    "minimax_m3_xml": Style(
        "]<]minimax[>[<",
        (">",),
        "]<]minimax[>[</KEY>",
        cuts=r"\]<\]minimax\[>\[",
        item=("]<]minimax[>[<item>", "]<]minimax[>[</item>"),
    ),
    "gemma": Style(
        "",
        (":", ""),
        "",
        cuts=r'<\|"\|>',
        item=("", ""),
        separator=",",
        brackets={Type.STRING: ('<|"|>', '<|"|>'), Type.ARRAY: ("[", "]"), Type.OBJECT: ("{", "}")},
        guesses_types=False,
    ),
}
