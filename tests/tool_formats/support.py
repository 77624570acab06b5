"""Calls as a row spells them, random replies under its masks, and what a client gets of them."""

import json
import re

import numpy as np
from jsonschema import Draft202012Validator

from structgen import GuidedDecodingParams, Vocabulary, compile_grammar
from structgen.tool_formats import ReplyReader, Tool, family_of
from structgen.tool_formats.styles import Type

BYTES = Vocabulary([*(bytes([byte]) for byte in range(256)), None], [256])
KINDS = {str: "string", int: "number", float: "number", bool: "boolean", type(None): "null"}
KINDS |= {list: "array", dict: "object"}
TEMPTING = ["\n", " ", "\n\n", "null", "None", "True", "007", "7", "é", "\\n", "[1]", *"\"',}])"]


def record(optional=(), **members):
    required = [name for name in members if name not in optional]
    return {"type": "object", "properties": members, "required": required}


SCHEMAS = {
    "note": record(["body"], title={"type": "string", "maxLength": 6}, body={"type": "string"}),
    "stock": record(
        code={"type": "string", "pattern": "^[A-C]{2}-[0-9]$"},
        size={"enum": ["s", "x l", "7", None]},
        boxes={"type": "integer", "minimum": 4, "maximum": 40, "multipleOf": 4},
    ),
    "tag": record(
        names={"type": "array", "items": {"enum": ["a", "b"]}, "uniqueItems": True, "minItems": 1},
        owner={"type": ["string", "null"], "minLength": 5},
    ),
    "move": record(to={"$ref": "#/$defs/Spot"}, fast={"type": "boolean"})
    | {"$defs": {"Spot": record(name={"type": "string"})}},
    "find": {
        "oneOf": [
            record(v={"type": "string"}, by={"const": "code"}),
            record(v={"type": "integer"}, by={"const": "row"}),
        ]
    },
    "count": {"type": "object", "additionalProperties": {"type": "integer"}, "maxProperties": 2},
    "now": record(),
}
TOOLS = [Tool(name, schema, strict=True) for name, schema in SCHEMAS.items()]


def grammar_for(use, vocabulary=BYTES, **options):
    params = GuidedDecodingParams(structural_tag=use.structural_tag(), **options)
    return compile_grammar(params, vocabulary)


def filled(pattern, name="", number=0):
    pattern = pattern.replace("RANDOM", "abcdefgh0")
    return pattern.replace("~", "").replace("NUMBER", str(number)).replace("NAME", name)


def in_style(style, value, members=None):
    if isinstance(value, str):
        quotes = style.quotes[-1 if not style.brackets else 0]
        return json.dumps(value) if quotes.escapes else quotes.opener + value + quotes.closer
    if not isinstance(value, dict | list) or not (style.item or members):
        return json.dumps(value)
    pad, parts = "\n" * style.trims_newlines, []
    member = (members or style.nested or [style.member])[-1]
    for key, each in value.items() if isinstance(value, dict) else enumerate(value):
        head, closer = style.item or ("", "")
        if isinstance(value, dict):
            head, closer = member.opener + key + filled(member.key_end), member.closer
        kind = style.types.get(Type(KINDS[type(each)]), [""])[0]
        inside = pad + in_style(style, each) + pad
        parts.append(head.replace("TYPE", kind) + inside + closer.replace("KEY", str(key)))
    brackets = "{%s}" if isinstance(value, dict) else "[%s]"
    bracketed = style.enclosed if members else style.brackets
    return (brackets if bracketed else "%s") % style.separator.join(parts)


def written(family_name, calls, group=0, head=0):
    """In the row's first spelling, with no optional whitespace."""
    family = family_of(family_name)
    group, style, texts = family.groups[group], family.style, []
    for number, (name, arguments) in enumerate(calls):
        inside = in_style(style, arguments, [style.member]) if style else json.dumps(arguments)
        head_text = filled(family.heads[head], family.spell(name), number)
        texts.append(head_text + inside + filled(family.tail))
    if group.separator:
        texts = [filled(group.separator[0]).join(texts)]
    begin = filled(group.begin).replace("WORD", "word")
    return "".join(begin + text + filled(group.end[0]) for text in texts)


def whole(use, text):
    reply = ReplyReader(use).read(text)
    return reply.reasoning, reply.content, [(c.name, json.loads(c.arguments)) for c in reply.calls]


def streamed(use, text, size=1):
    reader, reasoning, content, calls = ReplyReader(use), "", "", {}
    for start in range(0, len(text) + 1, size):
        piece = reader.feed(text[start : start + size], final=start + size > len(text))
        reasoning, content = reasoning + piece.reasoning, content + piece.content
        for part in piece.calls:
            assert (part.name is None) == (part.index in calls)
            calls.setdefault(part.index, [part.name, ""])[1] += part.arguments
    assert not reader.in_call
    return reasoning, content, [(name, json.loads(text)) for name, text in calls.values()]


def are_valid(calls):
    return all(Draft202012Validator(SCHEMAS[name]).is_valid(value) for name, value in calls)


def phrases_of(family_name):
    """What a model may try: each way to open a call, whole or in part, and each closer."""
    family = family_of(family_name)
    begins = ["", *(filled(group.begin) for group in family.groups)]
    heads = [filled(head, name) for head in family.heads for name in (*SCHEMAS, "other")]
    closers = [
        family.tail,
        *(end for group in family.groups for end in group.end + group.separator),
    ]
    closers += [*family.framing, *(text for each in family.thought or () for text in each)]
    if style := family.style:
        closers += 3 * [style.member.closer, *(quotes.closer for quotes in style.quotes)]
    closers = [filled(text).replace("WORD", "a") for text in closers]
    return [begin + head for begin in begins for head in heads], list(filter(None, closers)) or [
        "}"
    ]


def random_reply(grammar, family_name, rng):
    """It follows phrases for as long as the masks let it, and ends within a budget."""
    openers, closers = phrases_of(family_name)
    budget = grammar.min_tokens() + max(map(len, openers)) + rng.choice([120, 250, 400])
    matcher, bitmask = grammar.matcher(budget), np.zeros((1, 9), dtype=np.int32)
    text, phrase = bytearray(), (rng.choice(["", "", "So. "]) + rng.choice(openers)).encode()
    for _ in range(budget):
        if not (phrase and matcher.validate_tokens([phrase[0]])):
            matcher.fill_bitmask(bitmask, 0)
            bits = np.unpackbits(bitmask.view(np.uint8), bitorder="little")
            allowed = np.flatnonzero(bits).tolist()
            assert allowed, f"a dead end after {text}"
            if 256 in allowed and (len(allowed) == 1 or rng.random() < 0.3):
                return text.decode()
            phrase = rng.choice(
                rng.choice([TEMPTING, closers, closers, openers, "abAB-1"])
            ).encode()
            if phrase[0] not in allowed:
                visible = [byte for byte in allowed if 32 < byte < 127]
                phrase = bytes([rng.choice(visible or allowed[:1])])
        assert matcher.accept_token(phrase[0]), text
        text.append(phrase[0])
        phrase = phrase[1:]
    raise AssertionError(f"not closed within {budget} tokens: {text}")


def walk_faults(use, walks, rng):
    """The number of calls in so many random replies, and the replies that came back wrong."""
    grammar, family = grammar_for(use, close_on_limit=True), family_of(use.family)
    num_calls, faults = 0, []
    trigger = re.compile("|".join(map(re.escape, family.triggers)) or "(?!)")
    for _ in range(walks):
        text = random_reply(grammar, use.family, rng)
        try:
            got = _, content, calls = whole(use, text)
            right = got == streamed(use, text, rng.choice([1, 3])) and are_valid(calls)
        except (AssertionError, ValueError):
            right, content, calls = False, "", []
        num_calls += len(calls)
        if not right or trigger.search(content) or (use.required and (content or not calls)):
            faults.append(text)
    return num_calls, faults
