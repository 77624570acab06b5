"""A structural tag as llguidance's Lark, for the formats that its greedy lexer can follow."""

import json
from typing import Any

from structgen.errors import ConstraintError

Format = dict[str, Any]

_TEXT = "/(?s:.*)/"
_COUNTS = {"optional": "?", "star": "*", "plus": "+"}


def quote(text: str) -> str:
    """As a Lark literal."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def tag_as_lark(root: Format) -> str:
    """`root` is the format of a tag that `tags.prepare` has checked."""
    writer = _Writer()
    start = writer.format(root, "/format", alone=True, last=True)
    return "\n".join([f"start: {start}", *writer.lines])


def _refuse(what: str, pointer: str) -> ConstraintError:
    return ConstraintError(
        f"backend 'guidance' cannot enforce {what}",
        pointer=pointer,
        hint="use backend='xgrammar' or 'auto'",
    )


def _literal(text: str) -> str:
    """A lexeme a character, so that no literal hides another that is a prefix of it."""
    return " ".join(map(quote, text)) or '""'


def _any_of(texts: list[str]) -> str:
    return f"({' | '.join(map(quote, texts))})"


class _Writer:
    def __init__(self) -> None:
        self.lines: list[str] = []

    def format(self, source: Format, pointer: str, alone: bool = False, last: bool = False) -> str:
        """Free text would swallow its rivals and what follows it. It needs to be `alone`, with
        no other way on at its start, and either `last` or ended by its tag."""
        match kind := source["type"]:
            case "const_string":
                return _literal(source["value"])
            case "token":
                return f"<[{source['token']}]>"
            case "grammar" if source.get("syntax") == "lark":
                return self._define("inner", f"%lark {{\n{source['grammar']}\n}}")
            case "sequence" | "or" if source["elements"]:
                parts = []
                for index, element in enumerate(source["elements"]):
                    alone = alone and kind == "sequence"
                    ends = last and element is source["elements"][-1]
                    parts.append(self.format(element, f"{pointer}/elements/{index}", alone, ends))
                    alone = alone and element["type"] in ("const_string", "tag", "token")
                return f"({(' ' if kind == 'sequence' else ' | ').join(parts)})"
            case "optional" | "star" | "plus" | "repeat":
                most = "" if source.get("max") == -1 else source.get("max")
                count = _COUNTS.get(kind) or f"{{{source['min']},{most}}}"
                content = self.format(source["content"], f"{pointer}/content")
                return '""' if most == 0 and not source["min"] else f"({content}){count}"
            case "tag":
                return self._tag(source, pointer, alone)
            case "tags_with_separator" if source["tags"]:
                one = self._tags(source, pointer, "")
                more = f"({_literal(source['separator'])} {one})*"
                body = one if source.get("stop_after_first") else f"{one} {more}"
                return f"({body})" + ("" if source.get("at_least_one") else "?")
            case "any_text" if alone and last:
                return self._text([], self._excludes(source, pointer))
            case "triggered_tags" if alone and last and source["tags"]:
                return self._triggered(source, pointer)
        where = " in this place" if kind in ("any_text", "triggered_tags") else ""
        style = f" of style {source['style']!r}" if "style" in source else ""
        raise _refuse(f"the format {kind!r}{style}{where}", pointer)

    def _tag(self, source: Format, pointer: str, alone: bool = False, trigger: str = "") -> str:
        begin, content, end = source["begin"], source["content"], source["end"]
        head = _literal(begin[len(trigger) :]) if isinstance(begin, str) else self.format(begin, "")
        ends = [end] if isinstance(end, str) else end
        if content["type"] == "any_text" and (begin or alone) and ends and all(ends):
            excludes = self._excludes(content, f"{pointer}/content")
            if isinstance(ends, list):
                return f"{head} {self._text(ends, [*ends, *excludes])}"
            return f"{head} {self._text([], excludes)} {self.format(ends, '')}"
        tail = " | ".join(map(_literal, ends)) if isinstance(ends, list) else self.format(ends, "")
        return f"{head} {self.format(content, f'{pointer}/content')} ({tail})"

    def _tags(self, source: Format, pointer: str, trigger: str) -> str:
        options = [
            self._tag(tag, f"{pointer}/tags/{index}", trigger=trigger)
            for index, tag in enumerate(source["tags"])
            if not trigger or tag["begin"].startswith(trigger)
        ]
        return self._define("tags", " | ".join(options)) if options else ""

    def _triggered(self, source: Format, pointer: str) -> str:
        stops = [*source["triggers"], *source.get("excludes", [])]
        calls = " | ".join(
            f"{self._text([trigger], stops)} {tags}"
            for trigger in source["triggers"]
            if (tags := self._tags(source, pointer, trigger))
        )
        first = self._tags(source, pointer, "") if source.get("at_least_one") else ""
        if source.get("stop_after_first"):
            return first or f"({calls} | {self._text([], stops)})"
        return f"{first} ({calls})* {self._text([], stops)}"

    def _text(self, ends: list[str], stops: list[str]) -> str:
        """Text up to and including one of `ends`, with none of `stops` before that."""
        if ends:
            body = f"({_TEXT} {_any_of(ends)}) & ~({_TEXT} {_any_of(stops)} /(?s:.+)/)"
            return self._define("TEXT", body)
        without = f" & ~({_TEXT} {_any_of(stops)} {_TEXT})" if stops else ""
        return self._define("TEXT", f"/(?s:.+)/{without}") + "?"

    def _excludes(self, source: Format, pointer: str) -> list[str]:
        for key in source.keys() & {"max_tokens", "max_chars"}:
            raise _refuse(repr(key), f"{pointer}/{key}")
        return list(source.get("excludes", []))

    def _define(self, prefix: str, body: str) -> str:
        name = f"{prefix}_{len(self.lines)}"
        self.lines.append(f"{name}: {body}")
        return name
