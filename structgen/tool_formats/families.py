"""One row for each family, under the names that servers give their tool parsers."""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

from structgen.tool_formats import styles
from structgen.tool_formats.family import Family, Group, Opens, Patterns, Thought
from structgen.tool_formats.styles import Style

_COMMA = ("~,~",)
_BLANKS = ("~",)


def _json(*groups: Group, keys: Patterns = ("arguments",), **more: Any) -> Family:
    """`{"name": ..., "arguments": ...}`.

    After a marker it is spaced, compact or indented, and the rest of each is forced text.
    """
    forms: Patterns = ('{~"name"~:~"NAME"~,~"%s"~:~',)
    if all(group.opens is Opens.MARKER for group in groups):
        spaced, indented = '{"name": "NAME", "%s": ', '{\n~"name": "NAME",~"%s": '
        forms = spaced, spaced.replace(" ", ""), indented
    return Family(groups, tuple(form % key for key in keys for form in forms), "~}", **more)


def _between(begin: str, end: str, separator: Patterns = ()) -> Group:
    return Group(f"{begin}~", (f"~{end}",), separator)


def _list(begin: str, end: str = "", opens: Opens = Opens.MARKER) -> Group:
    """A list in brackets."""
    return Group(f"{begin}~[~" if begin else "[~", (f"~]~{end}" if end else "~]",), _COMMA, opens)


def _section(begin: str, end: str, *others: str) -> tuple[Group, ...]:
    """Calls between two markers, or with the first left out. `others` are slips for that one."""
    groups = (_between(text, end, _BLANKS) for text in (begin, *others))
    return *groups, Group("", (f"~{end}", ""))


def _qwen(name: str = "tool_call", style: Style = styles.QWEN) -> Family:
    return Family(_section(f"<{name}>", f"</{name}>"), ("<function=NAME>",), "</function>", style)


def _invoke(groups: tuple[Group, ...], name: str, style: Style, **more: Any) -> Family:
    return Family(groups, (f'<{name} name="NAME">',), f"</{name}>", style, **more)


def _dsml(section: str, *others: str, gap: str = "", style: Style = styles.DEEPSEEK) -> Family:
    begins = (f"<｜DSML｜{name}>" for name in (section, *others))
    groups = _section(next(begins), f"</｜DSML｜{section}>", *begins)
    return _invoke(groups, f"｜DSML｜{gap}invoke", style, trims=False)


def _deepseek(head: str, tail: str) -> Family:
    """R1's template leaves the section open after a single call."""
    section = Group("<｜tool▁calls▁begin｜>~", ("~<｜tool▁calls▁end｜>", ""), _BLANKS)
    heads, tail = (f"<｜tool▁call▁begin｜>{head}",), f"{tail}<｜tool▁call▁end｜>"
    return Family((section,), heads, tail, trims=False)


def _python(*groups: Group, style: Style = styles.PYTHON) -> Family:
    return Family(groups, ("NAME(",), ")", style)


def _hunyuan(suffix: str, separated: bool) -> Family:
    """Each marker ends in a suffix of the checkpoint's own."""
    calls, call = f"tool_calls{suffix}>", f"tool_call{suffix}>"
    head = f"<{call}NAME" + f"<tool_sep{suffix}>" * separated
    groups = _section(f"<{calls}", f"</{calls}")
    return Family(groups, (head,), f"</{call}", styles.key_and_value("", suffix), trims=False)


def _cohere(*framing: str) -> Family:
    return Family(
        (_list("<|START_ACTION|>", "<|END_ACTION|>"),),
        ('{~"tool_call_id":~"NUMBER",~"tool_name":~"NAME",~"parameters":~',),
        "~}",
        id="NUMBER",
        framing=tuple(f"<|{side}_{name}|>" for name in framing for side in ("START", "END")),
        thought=Thought(("<|START_THINKING|>",), ("<|END_THINKING|>", "")),
        whole_turn=True,
    )


_HERMES = _json(_between("<tool_call>", "</tool_call>"), trims=False)
_GLM = Family((Group("<tool_call>~"),), ("NAME",), "</tool_call>", styles.key_and_value())
_LLAMA_SEPARATOR = ("~;~", "~")
_LLAMA = _json(
    Group("", separator=_LLAMA_SEPARATOR, opens=Opens.FIRST),
    # Its built-in tools take code after the same marker.
    Group("<|python_tag|>~", separator=_LLAMA_SEPARATOR, opens=Opens.HEAD),
    keys=("parameters", "arguments"),
)
_LLAMA = replace(
    _LLAMA, heads=(*_LLAMA.heads, *('{~"type"~:~"function"~,' + h[1:] for h in _LLAMA.heads))
)
_K2_CALLS = (_between("<ifm|tool_calls>", "</ifm|tool_calls>", _BLANKS),)
_K2 = Family(
    _K2_CALLS,
    ("<ifm|tool_call>NAME",),
    "</ifm|tool_call>",
    styles.key_and_value("ifm|"),
    trims=False,
)
_PLAMO = "<|plamo:%s:plamo|>"
_M3 = "]<]minimax[>["
_MUSE = _invoke(
    (_between("<atem:function_calls>", "</atem:function_calls>", _BLANKS), Group("")),
    "atem:invoke",
    styles.element("atem:parameter"),
    framing=(
        " to=WORD<|message|>",
        "to=WORD<|message|>",
        "<|start|>assistant",
        "<|eom|>",
        "<|eot|>",
    ),
    thought=Thought((" to=self<|message|>", "to=self<|message|>"), ("<|eom|>", "<|message|>")),
    whole_turn=True,
)
_MISTRAL_TAILS = ("~}", '~,~"id"~:~"RANDOM"~}')
_INKLING_CALL = "<|content_invoke_tool_json|>"

FAMILIES: dict[str, Family] = {
    # Arguments in JSON.
    **dict.fromkeys(("hermes", "qwen3_json", "granite4"), _HERMES),
    "ripple": replace(_HERMES, trims=True, thought=Thought(("<think>",), ("</think>", ""))),
    "ernie45": replace(_HERMES, trims=True, framing=("<response>", "</response>")),
    "longcat": _json(_between("<longcat_tool_call>", "</longcat_tool_call>"), trims=False),
    "ergo": _json(Group("<ctrl3>", ("<ctrl4>",)), trims=False),
    "llama3_json": _LLAMA,
    "llama4_json": replace(
        _LLAMA,
        groups=(
            *_LLAMA.groups,
            Group("<|python_start|>~", ("~<|python_end|>",), _LLAMA_SEPARATOR, Opens.HEAD),
            Group("<|python_start|><|python_end|>", separator=_LLAMA_SEPARATOR, opens=Opens.HEAD),
        ),
    ),
    "internlm": _json(
        *(_between(f"<|action_start|>{gap}<|plugin|>", "<|action_end|>") for gap in ("", " ")),
        keys=("parameters", "arguments"),
        trims=False,
    ),
    "gigachat3": _json(
        Group("<|function_call|>~"),
        Group("function call<|role_sep|>~"),
        trims=False,
        framing=("<|message_sep|>",),
    ),
    "granite-20b-fc": _json(Group("<function_call>~"), trims=False),
    "inkling": _json(
        Group(_INKLING_CALL, ("<|end_message|>",)),
        Group(f"WORD{_INKLING_CALL}", ("<|end_message|>",), opens=Opens.FIRST),
        keys=("args",),
        trims=False,
        framing=(
            *("<|message_model|>", "<|message_model|>WORD", "<|content_text|>"),
            *("<|end_message|>", "<|content_model_end_sampling|>"),
        ),
        thought=Thought(("<|content_thinking|>",), ("<|end_message|>", "")),
        whole_turn=True,
    ),
    "deepseek_v3": _deepseek("function<｜tool▁sep｜>NAME\n```json\n", "\n```"),
    "deepseek_v31": _deepseek("NAME<｜tool▁sep｜>", ""),
    "kimi_k2": Family(
        (_between("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>", _BLANKS),),
        ("<|tool_call_begin|>~functions.NAME:NUMBER~<|tool_call_argument_begin|>~",),
        "~<|tool_call_end|>",
        id="functions.NAME:NUMBER",
        trims=False,
    ),
    "plamo3": Family(
        (Group(_PLAMO % "begin_tool_requests", (_PLAMO % "end_tool_requests",), ("",)),),
        (
            f"{_PLAMO % 'begin_tool_request'}{_PLAMO % 'begin_tool_name'}NAME"
            f"{_PLAMO % 'end_tool_name'}{_PLAMO % 'begin_tool_arguments'}"
            "<|plamo:constrain|>json<|plamo:msg|>",
        ),
        _PLAMO % "end_tool_arguments" + _PLAMO % "end_tool_request",
        trims=False,
        framing=("<|plamo:tag|>",),
    ),
    "mistral": Family(
        (Group("[TOOL_CALLS]~"),),
        ("NAME[ARGS]~", "NAME", "NAME[CALL_ID]RANDOM[ARGS]~"),
        id="RANDOM",
        thought=Thought(("[THINK]", "<think>"), ("[/THINK]", "</think>", "")),
        whole_turn=True,
    ),
    "k2_horizon_json": replace(
        _K2,
        heads=tuple(f"<ifm|tool_call>~{head}" for head in _HERMES.heads),
        tail="~}~</ifm|tool_call>",
        style=None,
    ),
    # A list of calls in JSON.
    "json": _json(_list("", opens=Opens.FIRST), keys=("parameters", "arguments")),
    "granite": _json(_list("<|tool_call|>"), _list("<tool_call>")),
    "hunyuan_a13b": _json(_list("<tool_calls>", "</tool_calls>"), trims=False, greeting="助手："),
    "jamba": _json(_list("<tool_calls>", "</tool_calls>"), trims=False),
    "phi4_mini_json": _json(
        Group("functools[~", ("~]",), _COMMA), keys=("arguments", "parameters")
    ),
    "xlam": _json(
        _list("", opens=Opens.FIRST),
        *(_list(*around, opens=Opens.HEAD) for around in (("```json", "```"), ("```", "```"))),
        _list("[TOOL_CALLS]"),
        _list("<tool_call>", "</tool_call>"),
    ),
    "apertus": Family((_list("<|tools_prefix|>", "<|tools_suffix|>"),), ('{~"NAME":~',), "~}"),
    "mistral_v3": Family(
        (
            Group(
                "[TOOL_CALLS]~[~",
                tuple(f"{tail}~]" for tail in _MISTRAL_TAILS),
                tuple(f"{tail}~,~" for tail in _MISTRAL_TAILS),
            ),
        ),
        _HERMES.heads,
        id="RANDOM",
        trims=False,
    ),
    "cohere_command3": _cohere("RESPONSE", "TEXT"),
    "cohere_command4": _cohere("TEXT", "RESPONSE"),
    # Python.
    "pythonic": _python(_list("", opens=Opens.FIRST)),
    "llama4_pythonic": _python(
        _list("", opens=Opens.FIRST),
        _list("<|python_start|>", "<|python_end|>", Opens.HEAD),
        style=styles.PYTHON_LINES,
    ),
    "lfm2": _python(_list("<|tool_call_start|>", "<|tool_call_end|>"), style=styles.PYTHON_LINES),
    "olmo3": _python(
        _between("<function_calls>", "</function_calls>", ("\n~", *_COMMA)),
        Group("", separator=("\n",), opens=Opens.FIRST),
    ),
    # Qwen's markup.
    **dict.fromkeys(("qwen3_coder", "qwen3_xml", "step3p5", "granite_toolcall_parser"), _qwen()),
    "step5": replace(_qwen(), trims=False),
    "qwen4": replace(_qwen(), groups=_qwen().groups[:1]),
    "mimo": _qwen(style=styles.MIMO),
    "seed_oss": _qwen("seed:tool_call", styles.SEED),
    **dict.fromkeys(("zaya", "zaya_xml"), _qwen("zyphra_tool_call")),
    # GLM's.
    **dict.fromkeys(("glm45", "glm47", "ling3"), _GLM),
    "poolside_v1": replace(_GLM, trims=False),
    "hy_v3": _hunyuan("", separated=True),
    "hy_v4": _hunyuan("", separated=False),
    "k2_horizon": _K2,
    "k2_horizon_xml_typed": replace(_K2, style=styles.key_and_value("ifm|", typed=True)),
    # Gemma's.
    "gemma4": Family(
        (Group("<|tool_call>", ("<tool_call|>",)),),
        ("call:NAME",),
        style=styles.GEMMA,
        framing=("<|tool_response>",),
        thought=Thought(("<|channel>thought\n",), ("<channel|>", "")),
    ),
    "functiongemma": Family(
        (Group("<start_function_call>", ("<end_function_call>",)),),
        ("call:NAME",),
        style=styles.FUNCTION_GEMMA,
        framing=("<start_function_response>",),
    ),
    # Elements of their own.
    "deepseek_v32": _dsml("function_calls"),
    "deepseek_v4": _dsml("tool_calls", "toolcalls", "tool"),
    "deepseek_v41": _dsml(" calls", " tool_calls", gap=" ", style=styles.DEEPSEEK_SPACED),
    "minimax_m2": _invoke(
        _section("<minimax:tool_call>", "</minimax:tool_call>"),
        "invoke",
        styles.element("parameter"),
    ),
    "minimax_m3": Family(
        (_between(f"{_M3}<tool_call>", f"{_M3}</tool_call>", _BLANKS),),
        (f'{_M3}<invoke name="NAME">',),
        f"{_M3}</invoke>",
        styles.MINIMAX_M3,
        trims=False,
    ),
    "minicpm5": _invoke((Group(""),), "function", styles.MINICPM),
    "dots": _invoke(
        (_between("<dots_function_call>", "</dots_function_call>", _BLANKS),),
        "invoke",
        styles.element("parameter", trims_newlines=True),
    ),
    "step3": Family(
        (_between("<｜tool_calls_begin｜>", "<｜tool_calls_end｜>", _BLANKS),),
        ('<｜tool_call_begin｜>function<｜tool_sep｜>~<steptml:invoke name="NAME">',),
        "</steptml:invoke>~<｜tool_call_end｜>",
        styles.element("steptml:parameter", trims_newlines=True),
    ),
    "kimi_k3": Family(
        (_between("<|open|>tools<|sep|>", "<|close|>tools<|sep|>", _BLANKS),),
        ('<|open|>call tool="NAME" index="NUMBER"<|sep|>',),
        "<|close|>call<|sep|>",
        styles.KIMI,
        trims=False,
        framing=("<|open|>response<|sep|>", "<|close|>response<|sep|>", "<|close|>message<|sep|>"),
    ),
    **dict.fromkeys(("muse", "musespark"), _MUSE),
    "muse_glimmer": replace(_MUSE, trims=False),
}

_SUFFIXED = ("hy_v3", "hy_v4")
_SUFFIX = re.compile(r"<tool_calls(:[\w.:\-]+)>")


def family_for(parser: str, tokens: Collection[str], template_options: Mapping[str, Any]) -> str:
    """The name of a model's row, where its tokens or its template's options tell which it is."""
    if parser == "mistral" and "[ARGS]" not in tokens:
        return "mistral_v3"
    if parser in _SUFFIXED:
        return parser + next((m[1] for m in map(_SUFFIX.fullmatch, tokens) if m), "")
    variant = f"{parser}_{template_options.get('tool_call_format')}"
    return variant if parser == "k2_horizon" and variant in FAMILIES else parser


def family_of(name: str) -> Family:
    """Raises `KeyError` for a name that has no row."""
    base, colon, suffix = name.partition(":")
    if colon and base in _SUFFIXED and _SUFFIX.fullmatch(f"<tool_calls:{suffix}>"):
        return _suffixed(base, colon + suffix)
    return FAMILIES[name]


@lru_cache(maxsize=8)
def _suffixed(base: str, suffix: str) -> Family:
    return _hunyuan(suffix, separated=base == "hy_v3")
