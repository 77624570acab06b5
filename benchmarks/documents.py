"""Endless valid documents for a schema, made by varying the values of a few real ones."""

import contextlib
import copy
import random
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import jsonschema_rs

DATE = re.compile(r"\d{4}-\d\d-\d\d")
TIME = re.compile(r"\d\d:\d\d:\d\d")
HEX = re.compile(r"\b[0-9a-f]{4,}\b|\d")
WORDS = re.compile(r"[A-Za-z][A-Za-z ,.'-]*")


def places(value: Any) -> Iterator[tuple[Any, Any]]:
    """Each container in a JSON value, with each of its keys or indexes."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


class Phrases:
    """Text like that of a corpus: the values seen under each key, and a bigram model of prose."""

    def __init__(self, documents: Iterable[Any]) -> None:
        by_key, self._next = defaultdict(dict), defaultdict(list)
        for parent, key in places(list(documents)):
            if isinstance(text := parent[key], str):
                by_key[key.lower() if isinstance(key, str) else ""][text] = None
        self._by_key = {key: list(texts) for key, texts in by_key.items()}
        every = dict.fromkeys(text for texts in by_key.values() for text in texts)
        prose = (text.split() for text in every if WORDS.fullmatch(text) and text.count(" ") > 3)
        for words in prose:
            for word, following in zip([None, *words], words, strict=False):
                self._next[word].append(following)
        self._words = [word for word in self._next if word and word.isalpha()]

    def like(self, rng: random.Random, key: str, text: str) -> str:
        seen, length = self._by_key.get(key.lower(), []), len(text.split())
        if length < 4 and HEX.search(text):
            return _other_digits(rng, text)
        if length < 4 and len(seen) > 5 and rng.random() < 0.8:
            return rng.choice(seen)
        if length < 3:
            return re.sub(r"[A-Za-z]{6,}|^[A-Za-z]+$", lambda _: rng.choice(self._words), text)
        words = [None]
        for _ in range(max(1, round(length * rng.uniform(0.6, 1.5)))):
            words.append(rng.choice(self._next.get(words[-1]) or self._next[None]))
        return " ".join(words[1:])


def _other_digits(rng: random.Random, text: str) -> str:
    def digits(match: re.Match) -> str:
        alphabet = "0123456789" if match[0].isdigit() else "0123456789abcdef"
        return "".join(rng.choices(alphabet, k=len(match[0])))

    def two(*ends: int) -> list[str]:
        return [f"{rng.randrange(1, end):02}" for end in ends]

    if DATE.search(text) or TIME.search(text):
        text = DATE.sub(lambda _: "20" + "-".join(two(30, 13, 29)), text)
        return TIME.sub(lambda _: ":".join(two(24, 60, 60)), text)
    return HEX.sub(digits, text)


def _no_fetching(uri: str) -> None:
    raise LookupError(f"{uri} is outside the schema")


class Variations:
    """Changes one value at a time, and takes back each change that the validator refuses."""

    def __init__(self, schema: dict, documents: list, phrases: Phrases) -> None:
        self._schema, self._documents, self._phrases = schema, documents, phrases
        validator = jsonschema_rs.validator_for(
            schema, validate_formats=True, retriever=_no_fetching
        )
        self.is_valid = validator.is_valid

    def draw(self, rng: random.Random) -> Any:
        root = [copy.deepcopy(rng.choice(self._documents))]

        def vary(parent: Any, key: Any, name: str, schemas: list) -> None:
            old, schemas = parent[key], list(self._alternatives(schemas))
            for _ in range(0 if isinstance(old, dict) else 3):
                parent[key] = self._propose(rng, old, name, schemas)
                if self.is_valid(root[0]):
                    break
                parent[key] = old
            if isinstance(value := parent[key], dict):
                for child in value:
                    named = [each.get("properties", {}).get(child) for each in schemas]
                    vary(value, child, child, named)
            elif isinstance(value, list):
                for index in range(len(value)):
                    vary(value, index, name, [each.get("items") for each in schemas])

        vary(root, 0, "", [self._schema])
        return root[0]

    def _alternatives(self, schemas: list, depth: int = 4) -> Iterator[dict]:
        """The subschemas that may apply at a place. They only suggest values."""
        for schema in schemas:
            if isinstance(schema, dict) and depth:
                yield schema
                inner = [s for word in ("allOf", "anyOf", "oneOf") for s in schema.get(word, [])]
                with contextlib.suppress(LookupError, TypeError):
                    target = self._schema
                    for step in schema["$ref"].split("/")[1:]:
                        target = target[step]
                    inner.append(target)
                yield from self._alternatives(inner, depth - 1)

    def _propose(self, rng: random.Random, old: Any, name: str, schemas: list[dict]) -> Any:
        if choices := [choice for schema in schemas for choice in schema.get("enum", [])]:
            return copy.deepcopy(rng.choice(choices))
        match old:
            case bool():
                return rng.random() < 0.5
            case int():
                return round(old * rng.uniform(0.3, 2)) + rng.randrange(10)
            case float():
                return round(old * rng.uniform(0.3, 2) + rng.random(), rng.randint(1, 4))
            case str():
                return self._phrases.like(rng, name, old)
            case [_, *_]:
                length = max(1, len(old) + rng.randint(-2, 2))
                return [copy.deepcopy(old[index % len(old)]) for index in range(length)]
        return old
