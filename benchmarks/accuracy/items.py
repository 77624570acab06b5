"""The items, and how an answer to one is judged."""

import json
import random
import re
from dataclasses import dataclass, replace
from datetime import datetime, time, timedelta
from pathlib import Path
from typing import Annotated, Any

import pydantic
import yaml
from pydantic import Field

KINDS = ("extraction", "classification", "tools")
HALVES = ("tune", "report")
# Of the second set, where a mask can keep the model from what it means.
MEANING_KINDS = ("other order", "no names", "values")
TYPES = {
    "text": str,
    "name": Annotated[str, Field(pattern=r"^[\w ]+$")],
    "integer": int,
    "money": Annotated[float, Field(multiple_of=0.01)],
    "datetime": datetime,
    "past": pydantic.PastDatetime,
    "time": time,
    "duration": timedelta,
    "email": pydantic.EmailStr,
    "url": pydantic.HttpUrl,
}
_ABSENT = object()


@dataclass(frozen=True)
class Item:
    """`ask` says what to do, and `form` what a careful user would add about the answer's form.

    It has a `schema` or `labels`. `expected` is the right JSON value, or the right label.
    If the schema is that of a Pydantic `model`, values are compared as the model parses them.
    """

    kind: str
    half: str
    ask: str
    form: str
    text: str
    expected: Any
    schema: dict[str, Any] | None = None
    labels: tuple[str, ...] = ()
    model: type[pydantic.BaseModel] | None = None

    def messages(self, bare=False):
        instruction = self.ask if bare or not self.form else f"{self.ask} {self.form}"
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
        answer = self.answer_in(output)
        if self.model is None:
            return list(_marks(self.expected, answer))
        return [
            (value, self._parsed(key, value) == self._parsed(key, (answer or {}).get(key)))
            for key, value in self.expected.items()
        ]

    def _parsed(self, key, value):
        annotation = self.model.model_fields[key].rebuild_annotation()
        try:
            parsed = pydantic.TypeAdapter(annotation).validate_json(json.dumps(value))
        except pydantic.ValidationError:
            return _ABSENT
        return parsed.lower() if isinstance(parsed, str) else parsed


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
        for task in _tasks(kind)
        for index, fields in enumerate(read(task))
    ]


def load_meaning_items():
    """The extractions with every field optional, under two other prompts; and `values.yaml`.

    No choice was made on the values, so all are in the half to report.
    """
    rng = random.Random(0)
    extractions = [item for item in load_items() if item.kind == "extraction"]
    return [
        *(_in_other_order(item, rng) for item in extractions),
        *map(_without_names, extractions),
        *(Item("values", "report", **each) for task in _tasks("values") for each in _values(task)),
    ]


def _tasks(name):
    return yaml.safe_load((Path(__file__).parent / f"{name}.yaml").read_text(encoding="utf-8"))


def _in_other_order(item, rng):
    fields = item.schema["properties"]
    names = list(fields)
    while names == list(fields):
        rng.shuffle(names)
    choices = {
        name: f" ({' or '.join(filter(None, field['enum']))})" if "enum" in field else ""
        for name, field in fields.items()
    }
    listed = ", ".join(name + choices[name] for name in names)
    form = f"Use the keys {listed}. Use null for a value that is not given."
    return replace(item, kind="other order", form=form, schema=item.schema | {"required": []})


def _without_names(item):
    """The keys are sorted, as a schema's are after a trip through Go or `sort_keys=True`."""
    schema = _object(dict(sorted(item.schema["properties"].items()))) | {"required": []}
    return replace(item, kind="no names", form="", schema=schema)


def _values(task):
    fields = {name: (TYPES[kind], ...) for name, kind in task["fields"].items()}
    model = pydantic.create_model(task["name"], __config__={"extra": "forbid"}, **fields)
    for item in _extraction(task):
        yield item | {"schema": model.model_json_schema(), "model": model}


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
