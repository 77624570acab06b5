"""A constraint in words, for the model to read. A mask alone tells it nothing in advance."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from structgen.constraint import Constraint
from structgen.errors import ConstraintError
from structgen.schema.document import SUMMARY, Document, Place, escape

_LINE = 100  # an object that is longer gets a line for each member
_LIMITS = {
    SUMMARY: "{}",
    "format": "{}",
    "pattern": "matches {}",
    "minimum": "at least {}",
    "exclusiveMinimum": "above {}",
    "maximum": "at most {}",
    "exclusiveMaximum": "below {}",
    "multipleOf": "a multiple of {}",
    "minLength": "at least {} characters",
    "maxLength": "at most {} characters",
    "minItems": "at least {} items",
    "maxItems": "at most {} items",
}
_FLAGS = {"uniqueItems": "no item twice", "x-quote": "an exact quote from the text"}
_SET = (True, "anywhere")
_ANY = "any value"


def with_description(
    messages: Sequence[Mapping[str, Any]], constraint: Constraint
) -> list[dict[str, Any]]:
    """New messages that also describe the constraint. The given ones are not changed.

    The description follows the system prompt, or else opens the first user message, since some
    chat templates refuse a system message and others have a default one. Either way it comes
    before all that differs between requests or turns, so a prefix cache keeps it.
    """
    text = description_of(constraint)
    described = [dict(message) for message in messages]
    roles = [message.get("role") for message in described]
    num_system = next(
        (n for n, role in enumerate(roles) if role not in ("system", "developer")), len(roles)
    )
    if num_system:
        message = described[num_system - 1]
        message["content"] = _joined(message.get("content"), text)
    elif "user" in roles:
        message = described[roles.index("user")]
        message["content"] = _joined(text, message.get("content"))
    else:
        described.insert(0, {"role": "user", "content": text})
    return described


def _joined(*contents: Any) -> str | list[Any]:
    """Each content is text or a list of parts."""
    given = [content for content in contents if content]
    if all(isinstance(content, str) for content in given):
        return "\n\n".join(given)
    parts: list[Any] = []
    for content in given:
        if isinstance(content, str):
            content = {"type": "text", "text": content}
        parts += content if isinstance(content, list | tuple) else [content]
    return parts


def description_of(constraint: Constraint) -> str:
    """It judges nothing: what is malformed is passed over, and left for the compiler to refuse."""
    if constraint.kind == "regex":
        return f"Answer only with text that matches this regular expression:\n{constraint.text}"
    if constraint.kind == "grammar":
        return f"Answer only with text that follows this grammar:\n{constraint.text.strip()}"
    try:
        value = json.loads(constraint.text)
        if constraint.kind == "choice":
            return "Answer with exactly one of these:\n" + "\n".join(map(str, value))
        if constraint.kind == "structural_tag":
            return f"Answer in this form:\n{_format(value)}"
        return f"Answer with JSON in this form:\n{_Outline(value)}"
    except json.JSONDecodeError as error:
        raise ConstraintError(f"{constraint.kind} is not valid JSON: {error}") from None
    except RecursionError:
        raise ConstraintError(f"{constraint.kind} nests too deeply to describe") from None


class _Outline:
    """A schema in the shape of its values. What several references share is written once."""

    def __init__(self, schema: Any) -> None:
        self._document = Document(schema)
        self._root = self._document.root
        self._targets = [self._root]
        self._uses = Counter([self._root.pointer])
        self._names: dict[str, str] = {}
        self._counting = True
        for place in self._targets:  # grows as references are met
            self._value(place)
        self._counting = False
        taken = Counter[str]()
        for place in self._targets:
            if self._uses[place.pointer] > 1:
                name = place.pointer.rpartition("/")[2] or "Answer"
                taken[name] += 1
                self._names[place.pointer] = name + (f"_{taken[name]}" if taken[name] > 1 else "")

    def __str__(self) -> str:
        lines = [self._names.get(self._root.pointer) or self._value(self._root)]
        for place in self._targets:
            if name := self._names.get(place.pointer):
                lines.append(f"where {name} is {self._value(place)}")
        return "\n".join(lines)

    def _value(self, place: Place, *notes: str) -> str:
        schema = place.value
        if not isinstance(schema, dict):
            return _ANY
        parts = [self._own(place), self._reference(place)]
        parts += [self._value(branch) for branch in self._each(place, "allOf")]
        for keyword in ("anyOf", "oneOf"):
            parts.append(" or ".join(dict.fromkeys(map(self._value, self._each(place, keyword)))))
        text = " and ".join(part for part in parts if part and part != _ANY) or _ANY
        if schema.get("nullable") is True and "$schema" not in self._root.value:
            text += " or null"
        return _noted(text, [*notes, *_notes(schema)])

    def _own(self, place: Place) -> str:
        schema = place.value
        if "const" in schema:
            return _literal(schema["const"])
        if isinstance(schema.get("enum"), list):
            choices = " or ".join(map(_literal, schema["enum"]))
            wants_list = schema.get("type") == "array" and not choices.startswith("[")
            return f"[{choices}, ...]" if wants_list else choices
        implied = "object" if "properties" in schema else "array" if "items" in schema else []
        types = schema.get("type") or implied
        names = [str(name).lower() for name in (types if isinstance(types, list) else [types])]
        return " or ".join(self._of_type(place, name) for name in names)

    def _of_type(self, place: Place, name: str) -> str:
        if name in ("object", "dict"):
            return self._object(place)
        return self._array(place) if name in ("array", "list") else name

    def _object(self, place: Place) -> str:
        required = place.value.get("required")
        needed = set(map(str, required)) if isinstance(required, list) else set()
        members = []
        for key, member in self._named(place, "properties"):
            marked = isinstance(member.value, dict) and member.value.get("required") is True
            notes = () if key in needed or marked else ("optional",)
            members.append(f"{_literal(key)}: {self._value(member, *notes)}")
        for pattern, member in self._named(place, "patternProperties"):
            members.append(f"any key that matches {pattern}: {self._value(member)}")
        for member in self._each(place, "additionalProperties"):
            if isinstance(member.value, dict):
                members.append(f"any key: {self._value(member)}")
        line = ", ".join(members)
        if len(line) <= _LINE and "\n" not in line:
            return f"{{{line}}}" if members else "object"
        return "{\n  " + ",\n".join(members).replace("\n", "\n  ") + "\n}"

    def _array(self, place: Place) -> str:
        items = [*self._each(place, "prefixItems"), *self._each(place, "items")]
        texts = [self._value(item) for item in items]
        if isinstance(place.value.get("items"), dict):
            texts.append("...")
        return f"[{', '.join(texts)}]" if texts else "array"

    def _reference(self, place: Place) -> str:
        reference = place.value.get("$ref", place.value.get("$dynamicRef"))
        try:
            target = isinstance(reference, str) and self._document.resolve(place, reference)
        except LookupError:
            return ""
        if not target:
            return ""
        if not self._counting:
            return self._names.get(target.pointer) or self._value(target)
        if not self._uses[target.pointer]:
            self._targets.append(target)
        self._uses[target.pointer] += 1
        return ""

    def _each(self, place: Place, keyword: str) -> Iterator[Place]:
        """The keyword's subschema, or each of its list. `false` allows nothing to speak of."""
        value, pointer = place.value.get(keyword, False), f"{place.pointer}/{keyword}"
        listed = isinstance(value, list)
        for index, schema in enumerate(value if listed else [value]):
            if schema is not False and schema is not None:
                yield self._document.enter(
                    place, f"{pointer}/{index}" if listed else pointer, schema
                )

    def _named(self, place: Place, keyword: str) -> Iterator[tuple[str, Place]]:
        value = place.value.get(keyword)
        for key, schema in value.items() if isinstance(value, dict) else ():
            if schema is not False:
                pointer = f"{place.pointer}/{keyword}/{escape(key)}"
                yield key, self._document.enter(place, pointer, schema)


def _notes(schema: Mapping[str, Any]) -> Iterator[str]:
    if isinstance(description := schema.get("description"), str):
        yield " ".join(description.split()).removesuffix(".")
    summed_up = ("format", "pattern") if isinstance(schema.get(SUMMARY), str) else ()
    for keyword, wording in _LIMITS.items():
        if type(schema.get(keyword)) in (str, int, float) and keyword not in summed_up:
            yield wording.format(schema[keyword])
    yield from (wording for keyword, wording in _FLAGS.items() if schema.get(keyword) in _SET)


def _noted(text: str, notes: Sequence[str]) -> str:
    said = "; ".join(filter(None, notes))
    first, newline, rest = text.partition("\n")
    return f"{first} ({said}){newline}{rest}" if said else text


def _literal(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _format(part: Any) -> str:
    """A structural tag, or one of its formats."""
    match part:
        case str():
            return part
        case {"format": inner}:
            return _format(inner)
        case {"begin": begin, "end": end}:
            body = _Outline(part["schema"]) if "schema" in part else _format(part.get("content"))
            return f"{_format(begin)}{body}{_format(end)}"
        case [first, *_]:  # the ends of a tag
            return _format(first)
        case {"json_schema": schema}:
            return str(_Outline(schema))
        case {"type": "sequence", "elements": list(elements)}:
            return "".join(map(_format, elements))
        case {"elements": list(choices)} | {"tags": list(choices)} | {"structures": list(choices)}:
            return "\nor\n".join(map(_format, choices))
        case {"rules": list(rules)}:
            pairs = (rule for rule in rules if isinstance(rule, list))
            return "\nor\n".join("".join(map(_format, pair)) for pair in pairs)
        case {"content": content}:
            return f"{_format(content)} ({part.get('type')})"
        case {"pattern": pattern} | {"grammar": pattern}:
            return f"(text that matches {pattern})"
        case {"value": str(text)} | {"token": str(text)}:
            return text
    return "..."
