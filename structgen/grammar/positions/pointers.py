"""The JSON pointers of the values that closing steered, found by reading the output again."""

import json
from collections.abc import Iterable
from typing import NamedTuple

from structgen.cursor.containers import COLON, COMMA, Value
from structgen.cursor.scalars import QUOTE
from structgen.cursor.spacing import BLANKS
from structgen.cursor.state import State
from structgen.cursor.tags import members
from structgen.cursor.tags.spans import next_parses
from structgen.grammar.positions.narrowing import Loss
from structgen.limits import tick

Path = tuple[str | int, ...]

_BACKSLASH = ord("\\")


class Step(NamedTuple):
    state: State  # before the text
    text: bytes
    loss: Loss | None  # None if the mask was whole


def steered_pointers(steps: Iterable[Step], numbered: bool) -> tuple[str, ...]:
    """If `numbered`, each begins with the index of its value among those that follow a schema."""
    reader = _Reader(numbered)
    for step in steps:
        tick()
        reader.read(step)
    paths = reader.steered or reader.first_narrowed
    return tuple("".join(f"/{_escaped(str(part))}" for part in path) for path in paths)


def _escaped(key: str) -> str:
    return key.replace("~", "~0").replace("/", "~1")


class _Reader:
    def __init__(self, numbered: bool) -> None:
        self.steered: dict[Path, None] = {}
        self.first_narrowed: list[Path] = []  # the answer if only spellings were banned
        self._numbered = numbered
        self._count = 0  # values that follow a schema
        self._json: _Json | None = None
        self._markup: Path | None = None  # the argument's path, or else the call's
        self._outside: State | None = None  # the last state seen in which no value can begin

    def read(self, step: Step) -> None:
        state: State | None = step.state
        loss = step.loss or Loss.SPELLING
        adds = Loss.ADDITION in loss
        for index, byte in enumerate(step.text or b" "):
            if state is not None and self._json is None:
                self._locate(state, byte)
            if step.loss is not None and index == 0:
                self._note(step.loss)
            if (text := self._json) is not None:
                if Loss.MEMBER_VALUE in loss and not text.at_key and byte not in BLANKS:
                    self.steered[text.path()] = None
                    loss ^= Loss.MEMBER_VALUE
                if text.closes(byte):
                    self._close(text, adds and state is not None and _can_go_on(state))
                if not text.take(byte):
                    self._json = None
            # Inside JSON, the state matters only to a narrowed step, or past the value's end.
            if adds or self._numbered:
                state = state and state.step(byte)

    def _begin(self) -> Path:
        self._count += 1
        return (self._count - 1,) if self._numbered else ()

    def _locate(self, state: State, byte: int) -> None:
        """Follow the output into a JSON value, and through a call in markup."""
        if state is self._outside:
            return
        parses = list(next_parses(state))
        if any(map(members.is_in_markup, parses)):
            call = self._markup[:1] if self._markup else self._begin()
            names = (members.argument_named(parse, byte) for parse in parses)
            if (name := next(filter(None, names), None)) is not None:
                self._markup = (*call, name)
            elif self._markup is None or any(map(members.is_before_argument, parses)):
                self._markup = call
            return
        self._markup = None
        values = [parse for parse in parses if isinstance(parse, Value)]
        if any(value.step(byte) for value in values):
            self._json = _Json(self._begin())
        elif not values:
            self._outside = state

    def _note(self, loss: Loss) -> None:
        text = self._json
        path = text.path() if text else self._markup or ()
        if not self.first_narrowed:
            self.first_narrowed.append(text.container() if text else path)
        if Loss.VALUE in loss or (Loss.ADDITION in loss and (text is None or text.at_key)):
            self.steered[path] = None

    def _close(self, text: "_Json", was_denied: bool) -> None:
        if text.is_empty and text.path() in self.steered:  # an item that never came
            del self.steered[text.path()]
            was_denied = True
        if was_denied:
            self.steered[text.container()] = None


def _can_go_on(state: State) -> bool:
    """Whether an array or object that closes here could have had more in it."""
    return bool(state.step(COMMA) or state.step(QUOTE))


class _Json:
    """The place in a JSON value whose text is known to be well formed."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._open: list[str | int | None] = []  # by container, its index or key; None at a key
        self._string: bytearray | None = None
        self._last_string = b""
        self._escaped = False
        self.is_empty = False  # nothing has followed the last opening bracket

    @property
    def at_key(self) -> bool:
        return bool(self._open) and self._open[-1] is None

    def path(self) -> Path:
        """Of the value at hand; at a key, of its object."""
        return (*self._root, *(part for part in self._open if part is not None))

    def container(self) -> Path:
        return self.path() if self.at_key or not self._open else self.path()[:-1]

    def closes(self, byte: int) -> bool:
        return self._string is None and byte in b"]}" and bool(self._open)

    def take(self, byte: int) -> bool:
        """False once the value has ended. A lone number or word ends at the byte after it."""
        if (string := self._string) is not None:
            string.append(byte)
            if byte == QUOTE and not self._escaped:
                self._last_string, self._string = bytes(string), None
                return bool(self._open)
            self._escaped = byte == _BACKSLASH and not self._escaped
            return True
        if byte not in BLANKS:
            self.is_empty = byte in b"[{"
        if byte == QUOTE:
            self._string = bytearray(b'"')
        elif byte in b"[{":
            self._open.append(0 if byte in b"[" else None)
        elif not self._open:
            return chr(byte).isalnum() or byte in b"+-."
        elif byte == COLON:
            self._open[-1] = json.loads(self._last_string)
        elif byte == COMMA:
            last = self._open[-1]
            self._open[-1] = last + 1 if isinstance(last, int) else None
        elif byte in b"]}":
            self._open.pop()
            return bool(self._open)
        return True
