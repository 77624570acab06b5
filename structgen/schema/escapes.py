"""The spellings of a character in a JSON string.

The canonical one is that of `json.dumps(text, ensure_ascii=False)`. Texts are compared in it,
those with Python's further escapes too.
"""

import json
import re

from structgen.regex.spellings import BACKSLASH, COMMONLY_ESCAPED, NO_ESCAPES, spell

_HEX = rb"[0-9a-fA-F]"
_HIGH = rb"u[dD][89abAB]%s{2}" % _HEX
_ESCAPE = rb'\\(?:%s\\u[dD][c-fC-F]%s{2}|u%s{4}|["\\/bfnrt])' % (_HIGH, _HEX, _HEX)
_UNFINISHED = rb"(?:\\%s)?(?:\\(?:u%s{0,3}|[x0]%s?|U%s{0,7})?)?\Z" % (_HIGH, _HEX, _HEX, _HEX)
_PYTHON = rb"\\(?:['av]|0[0-7]{2}|x%s{2}|U00(?:0[1-9a-fA-F]|10)%s{4})" % (_HEX, _HEX)
_KEPT = rb"\\[%s]" % re.escape(bytes(sorted(NO_ESCAPES)))
_NEXT_ESCAPE = re.compile(rb"(?=\\)(?:(%s)|%s|(%s)|(%s))" % (_UNFINISHED, _ESCAPE, _PYTHON, _KEPT))
_MARKS = bytes(c for low, high in COMMONLY_ESCAPED for c in range(low, min(high + 1, 0x80)))
# In a JSON text, a bare quote is no character of a string.
_ESCAPABLE = rb"[%s]|[\xc0-\xff][\x80-\xbf]+" % re.escape(_MARKS.replace(b'"', b""))
_CHARACTER = re.compile(_ESCAPE + b"|" + _ESCAPABLE).match

has_escapable = re.compile(_ESCAPABLE).search


def decoded(text: bytes) -> str:
    value: str = json.loads(b'"%s"' % text)
    return value


def split_unfinished(text: bytes) -> tuple[bytes, bytes]:
    """The text in its canonical spelling, and apart from it an escape that it ends within."""
    if BACKSLASH not in text:
        return text, b""
    parts, start = [], 0
    for match in _NEXT_ESCAPE.finditer(text):
        parts.append(text[start : match.start()])
        if match[1]:
            return b"".join(parts), match[1]
        if match[3]:
            parts.append(b"\\" + match[3])
        else:
            parts.append(
                spell(match[2].decode("unicode_escape") if match[2] else decoded(match[0]))
            )
        start = match.end()
    return b"".join(parts) + text[start:], b""


def respelled(text: bytes) -> bytes:
    """JSON text, or a part of it that starts at a character, with canonical strings."""
    return b"".join(split_unfinished(text)) if BACKSLASH in text else text


def escapable_at(text: bytes, index: int) -> bytes | None:
    """The character that starts there, as it is spelled, if it is one that writers escape."""
    match = _CHARACTER(text, index)
    return match and match[0]


def escapes_of(character: bytes) -> list[bytes]:
    """Each escape for a character that `escapable_at` gave, with hex digits in lower case."""
    value = decoded(character)
    digits = value.encode("utf-16-be", "surrogatepass").hex().encode()
    found = [b"".join(b"\\u" + digits[i : i + 4] for i in range(0, len(digits), 4))]
    short = b"\\/" if value == "/" else spell(value)
    return [short, *found] if short[0] == BACKSLASH and len(short) == 2 else found


def first_bytes(unfinished: bytes) -> range:
    """The UTF-8 lead bytes of the characters that an unfinished escape can stand for."""
    if unfinished[1:2] != b"u":
        return range(0xF5)
    digits = unfinished[2:6]
    low, high = (int(digits.ljust(4, filler), 16) for filler in (b"0", b"f"))
    if low < 0xDC00 and high >= 0xD800:  # the first half of a surrogate pair
        return range(0xED, 0xF5)
    first, last = (chr(code).encode(errors="surrogatepass")[0] for code in (low, high))
    return range(first, last + 1)
