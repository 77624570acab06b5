"""The items, and how an answer to one is judged."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

KINDS = ("extraction", "classification", "tools")
HALVES = ("tune", "report")
_ABSENT = object()


@dataclass(frozen=True)
class Item:
    """`ask` says what to do, and `form` what a careful user would add about the answer's form.

    It has a `schema` or `labels`. `expected` is the right JSON value, or the right label.
    """

    kind: str
    half: str
    ask: str
    form: str
    text: str
    expected: Any
    schema: dict[str, Any] | None = None
    labels: tuple[str, ...] = ()

    def messages(self, bare=False):
        instruction = self.ask if bare else f"{self.ask} {self.form}"
        return [{"role": "user", "content": f"{instruction}\n\n{self.text}"}]

    def answer_in(self, output):
        """The first label or JSON object, wherever it is, since free text wraps it in prose."""
        if self.labels:
            longest_first = sorted(self.labels, key=len, reverse=True)
            found = re.search("|".join(map(re.escape, longest_first)), output.lower())
            return found and found[0]
        try:
            return json.JSONDecoder().raw_decode(output, output.index("{"))[0]
        except ValueError:
            return None

    def marks(self, output):
        """For each field, its right value and whether the output has it."""
        return list(_marks(self.expected, self.answer_in(output)))


def _marks(expected, answer):
    if isinstance(expected, dict):
        given = answer if isinstance(answer, dict) else None
        for key, value in expected.items():
            # A key left out of an object says that its value is missing.
            yield from _marks(value, _ABSENT if given is None else given.get(key))
    else:
        yield expected, _plain(expected) == _plain(answer)


def _plain(value):
    """Letter case and quotes around a number do not count. The string "null" is not null."""
    if value is None or value is _ABSENT:
        return value
    text = str(value).strip().lower()
    try:
        return float(text)
    except ValueError:
        return text


def load_items():
    readers = zip(KINDS, (_extraction, _classification, _tools), strict=True)
    return [
        Item(kind, HALVES[index % 2], **fields)
        for kind, read in readers
        for task in yaml.safe_load((Path(__file__).parent / f"{kind}.yaml").read_text())
        for index, fields in enumerate(read(task))
    ]


def _object(properties):
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


def _extraction(task):
    shared = {"ask": task["ask"], "form": task["form"], "schema": _object(task["fields"])}
    for text, *values in task["items"]:
        yield {**shared, "text": text, "expected": dict(zip(task["fields"], values, strict=True))}


def _classification(task):
    labels = tuple(task["items"])
    form = f"Answer with one of these labels and nothing else: {', '.join(labels)}."
    for label, texts in task["items"].items():
        for text in texts:
            yield {"ask": task["ask"], "form": form, "labels": labels} | {
                "text": text,
                "expected": label,
            }


def _tools(task):
    tools = task["tools"]
    calls = [
        _object({"name": {"const": name}, "arguments": _object(tool["arguments"])})
        | {"description": tool["description"]}
        for name, tool in tools.items()
    ]
    listed = "".join(
        f"\n- {name}({', '.join(tool['arguments'])}): {tool['description']}"
        for name, tool in tools.items()
    )
    shared = {
        "ask": "Choose the tool call for the request, as JSON.",
        "form": f"The tools are:{listed}\n"
        'Answer only with {"name": ..., "arguments": {...}}. '
        "Use null for a value that is not given.",
        "schema": {"anyOf": calls},
    }
    for text, name, *values in task["items"]:
        arguments = dict(zip(tools[name]["arguments"], values, strict=True))
        yield {**shared, "text": text, "expected": {"name": name, "arguments": arguments}}
