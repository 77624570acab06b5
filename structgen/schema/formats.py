"""The standard values of `format`, as regular expressions.

Validators disagree at the edges of every format, so each has two expressions. Both are in
Python's syntax and are matched against the whole string.
"""

import difflib
from functools import cache
from math import inf
from typing import NamedTuple

from structgen.memo import memoized
from structgen.regex.patterns import Pattern


class Format(NamedTuple):
    narrow: str
    """What may be generated: valid for the RFC, python-jsonschema, jsonschema-rs and Pydantic.

    Pydantic alone refuses a few more: bad Punycode, and mail to a reserved domain such as `.test`.
    """

    wide: str
    """What to avoid under a negation: all that the RFC or either JSON Schema validator takes."""

    max_length: int | None = None
    """A further bound on `narrow` alone, in characters."""


def _either(*options: str) -> str:
    return f"(?:{'|'.join(options)})"


_ANY = "[\x00-\U0010ffff]"
_NON_ASCII = "\x80-\U0010ffff"
_HEX = "[0-9A-Fa-f]"
_ESCAPE = f"%{_HEX}{_HEX}"
# Several of python-jsonschema's checks end in `$`, which lets a last newline through.
_NEWLINE = "\n?"

# Dates and times: RFC 3339. Its runs of digits are bounded here to what parsers can hold.

_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_BY_FOUR = "(?:0[48]|[2468][048]|[13579][26])"
_MONTH_AND_DAY = _either(
    "(?:0[13578]|1[02])-(?:0[1-9]|[12][0-9]|3[01])",
    "(?:0[469]|11)-(?:0[1-9]|[12][0-9]|30)",
    "02-(?:0[1-9]|1[0-9]|2[0-8])",
)
DATE = _either(f"{_YEAR}-{_MONTH_AND_DAY}", f"(?:[0-9]{{2}}{_BY_FOUR}|{_BY_FOUR}00)-02-29")
_WIDE_DATE = _either(DATE, f"0000-(?:{_MONTH_AND_DAY}|02-29)")
MINUTE = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_LOCAL_TIME = rf"{MINUTE}:[0-5][0-9](?:\.[0-9]{{1,9}})?"
_OFFSET = f"(?:[Zz]|[+-]{MINUTE})"
_WIDE_TIME = rf"{MINUTE}:(?:[0-5][0-9]|60)(?:\.[0-9]+)?{_OFFSET}{_NEWLINE}"

_COUNT = "[0-9]{1,6}"
_SECONDS = "[0-9]{1,8}S"
_MINUTES = f"{_COUNT}M(?:{_SECONDS})?"
_CLOCK = f"T(?:{_COUNT}H(?:{_MINUTES})?|{_MINUTES}|{_SECONDS})"
_MONTHS = f"{_COUNT}M(?:{_COUNT}D)?"
_CALENDAR = f"(?:{_COUNT}Y(?:{_MONTHS})?|{_MONTHS}|{_COUNT}D)"
_DURATION = f"P(?:{_CALENDAR}(?:{_CLOCK})?|{_CLOCK}|{_COUNT}W)"

# Addresses: RFC 2673 and RFC 4291.

OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
IPV4 = rf"{OCTET}(?:\.{OCTET}){{3}}"
_GROUP = f"{_HEX}{{1,4}}"


def _ipv6(count: int, end: str = "") -> str:
    """`count` groups and then `end`, where one `::` may stand for a run of groups."""

    def up_to(groups: int) -> str:
        return f"(?:{_GROUP}(?::{_GROUP}){{0,{groups - 1}}})?" if groups else ""

    options = [f"(?:{_GROUP}:){{{count}}}" if end else f"(?:{_GROUP}:){{{count - 1}}}{_GROUP}"]
    for before in range(count):
        after = count - 1 - before
        head = f"(?:{_GROUP}:){{{before}}}:" if before else "::"
        options.append(head + (f"(?:{_GROUP}:){{0,{after}}}" if end else up_to(after)))
    return _either(*options) + end


_HEX_IPV6 = _ipv6(8)
IPV6 = _either(_HEX_IPV6, _ipv6(6, IPV4))

# Host names: RFC 1123 and RFC 5890. Mail addresses: RFC 5321 and RFC 6531.

# Letters that IDNA takes unchanged in any mix: Latin-1, Greek, Cyrillic, kana, Han and Hangul.
_IDN_LETTERS = "ß-öø-ÿά-ώа-џぁ-ゖァ-ヺー一-龥가-힣"


def _label(characters: str, max_length: int) -> str:
    """Hyphens stay inside, and never at both the third and fourth place, which IDNA reserves."""
    edge, inner = f"[{characters}]", f"[{characters}-]"
    long = f"{inner}(?:{edge}{inner}|-{edge}){inner}{{0,{max_length - 5}}}"
    return f"{edge}(?:(?:{inner}{{0,2}}|{long}){edge})?"


_LABEL = _label("A-Za-z0-9", 63)
_HOSTNAME = rf"{_LABEL}(?:\.{_LABEL})*"
# Few and short, so that their Punycode fits 63 bytes a label and 253 in all.
_IDN_LABEL = _label(f"a-z0-9{_IDN_LETTERS}", 12)
_IDN_HOSTNAME = rf"{_IDN_LABEL}(?:\.{_IDN_LABEL}){{0,3}}"
# python-jsonschema takes any Unicode digit, and letters that fold to ASCII.
_WIDE_EDGE = f"[A-Za-z0-9{_NON_ASCII}]"
_WIDE_LABEL = f"{_WIDE_EDGE}(?:[A-Za-z0-9{_NON_ASCII}-]{{0,61}}{_WIDE_EDGE})?"
_WIDE_HOSTNAME = rf"{_WIDE_LABEL}(?:\.{_WIDE_LABEL})*\.?{_NEWLINE}"

ATEXT = "A-Za-z0-9!#$%&'*+/=?^_`{|}~"
_TOP_LABEL = "[A-Za-z]{2,24}"
_EMAIL = rf"(?=[^@]{{1,64}}@)[{ATEXT}-](?:\.?[{ATEXT}-])*@(?:{_LABEL}\.)+{_TOP_LABEL}"
# Sixteen characters and the dots between them fit the RFC's 64 bytes.
_IDN_ATEXT = f"[{ATEXT}{_IDN_LETTERS}-]"
_IDN_EMAIL = (
    rf"{_IDN_ATEXT}(?:\.?{_IDN_ATEXT}){{0,15}}@(?:{_IDN_LABEL}\.){{1,2}}"
    f"(?:{_TOP_LABEL}|[{_IDN_LETTERS}]{{2,8}})"
)
_WIDE_EMAIL = f"{_ANY}*@{_ANY}*"

# Identifiers: RFC 3986, RFC 3987 and RFC 6570.

_PLAIN = "A-Za-z0-9._~!$&'()*+,;="
_SCHEME_REST = "[A-Za-z0-9+.-]*"
UCS = "\xa0-\ud7ff\uf900-\ufdcf\ufdf0-\uffef"


def _character(extra: str) -> str:
    return f"(?:[{_PLAIN}{extra}-]|{_ESCAPE})"


def path(extra: str = "") -> str:
    return f"(?:/{_character(':@/' + extra)}*)?"


def ending(extra: str = "") -> str:
    """The query and the fragment."""
    run = f"{_character(':@/?' + extra)}*"
    return rf"(?:\?{run})?(?:#{run})?"


def _generic(extra: str, literal: str | None) -> tuple[str, str]:
    """An absolute identifier and any reference. `literal` is what a host's brackets may hold."""
    name = f"{_character(extra)}*"
    host = name if literal is None else rf"(?:\[{literal}\]|{name})"
    network = f"//(?:{_character(':' + extra)}*@)?{host}(?::[0-9]*)?{path(extra)}"
    rootless = f"{_character(':@' + extra)}{_character(':@/' + extra)}*"
    scheme, end = f"[A-Za-z]{_SCHEME_REST}:", ending(extra)
    absolute = f"{scheme}(?:{network}|/?(?:{rootless})?){end}"
    relative = f"/(?:{rootless})?|{_character('@' + extra)}+{path(extra)}"
    reference = f"(?:(?:{scheme})?{network}|{scheme}/?(?:{rootless})?|{relative})?{end}"
    return absolute, reference


# Pydantic follows the WHATWG standard, which asks more of the web's schemes than the RFC does:
# a host that ends in a number is an IPv4 address, and a label after `xn--` is Punycode.
# No regex can tell whether that decodes, so only its outline is held.
_WEB = "[A-Za-z0-9_~-]"
_WEB_REST = _either(
    f"[A-WYZa-wyz_~-]{_WEB}*",
    f"[Xx](?:[A-MO-Za-mo-z0-9_~-]{_WEB}*|[Nn](?:-|-?[A-Za-z0-9_~]{_WEB}*)?)?",
    "[Xx][Nn]--[A-Za-z0-9][A-Za-z0-9-]*[A-Za-z0-9]",
)
_WEB_NAME = rf"(?:(?:{_WEB_REST}|[0-9]{_WEB}*)\.)*(?:{_WEB_REST}|[0-9]+[A-WYZa-wyz_~-]{_WEB}*)\.?"
_WEB_HOST = rf"(?:{_WEB_NAME}|{IPV4}|\[{_HEX_IPV6}\])"
PORT = "(?::(?:[0-9]{1,4}|[1-5][0-9]{4}|6[0-4][0-9]{3}|65[0-4][0-9]{2}|655[0-2][0-9]|6553[0-5]))?"
_USER = f"(?:{_character(':')}*@)?"
_PATH = path()
_ENDING = ending()
# Schemes that cannot be one of ftp, file, http, https, ws and wss.
_OTHER_SCHEME = f"(?:[A-EGI-VX-Za-egi-vx-z]|[FHWfhw][A-HJ-RU-Za-hj-ru-z0-9+.-]){_SCHEME_REST}"
ROOTLESS = f"{_character(':@')}{_character(':@/')}*"
_URI = (
    _either(
        f"(?:{_OTHER_SCHEME}|[FHWfhw][STst]{_SCHEME_REST})://{_USER}{_WEB_HOST}{PORT}{_PATH}",
        f"{_OTHER_SCHEME}:(?://(?:{_USER}{_character('')}+{PORT})?{_PATH}|/?(?:{ROOTLESS})?)",
        f"file:(?://(?:{_WEB_NAME})?{_PATH}|/(?:{ROOTLESS})?)",
    )
    + _ENDING
)
_URI_REFERENCE = _generic("", _HEX_IPV6)[1]
_IRI, _IRI_REFERENCE = _generic(UCS, None)
_WIDE_LITERAL = f"[{_PLAIN}:-]+"
_WIDE_URI, _WIDE_URI_REFERENCE = _generic("", _WIDE_LITERAL)
_WIDE_IRI, _WIDE_IRI_REFERENCE = _generic(_NON_ASCII, _WIDE_LITERAL)

_VARIABLE = r"[A-Za-z0-9_](?:\.?[A-Za-z0-9_])*(?::[1-9][0-9]{0,2}|\*)?"
_EXPRESSION = rf"\{{[+#./;?&]?{_VARIABLE}(?:,{_VARIABLE})*\}}"
_URI_TEMPLATE = rf"(?:[!#$&(-;=?-\[\]_a-z~{UCS}]|{_ESCAPE}|{_EXPRESSION})*"

_UUID = f"{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}"
# python-jsonschema looks for the hyphens, and leaves the rest to `uuid.UUID` and so to `int`.
_LAX_HEX = f"[0-9A-Fa-fXxinru:{{}}_+\t-\r\x1c- {_NON_ASCII}-]"
_WIDE_UUID = f"{_LAX_HEX}{{8}}(?:-{_LAX_HEX}{{4}}){{3}}-{_LAX_HEX}{{12,}}"

# Pointers: RFC 6901. python-jsonschema refuses a zero anywhere but at the end of a level.

_POINTER = "(?:/(?:[^~]|~[01])*)?"
_RELATIVE_POINTER = f"(?:0|[1-9]{{1,4}}0?)(?:#|{_POINTER})"
_WIDE_RELATIVE_POINTER = f"[0-9{_NON_ASCII}]+(?:[+-][0-9]+)?(?:#|{_POINTER})"

# Regular expressions: what ECMA 262 and Python both compile, with groups three deep.

_ESCAPED = r"\\[$()*+./?\[\\\]^{|}fnrtv]"
_SHORTHAND = r"\\[DSWdsw]"
_RANGE = _either(
    "a-[a-z]|[a-z]-z|A-[A-Z]|[A-Z]-Z", *(f"{low}-[{low}-9]" for low in range(9)), "9-9"
)
_MEMBER = rf"(?:[ -,.-Z_-~]|{_ESCAPED}|\\-|{_SHORTHAND}|{_RANGE})"
_SET = rf"\[\^?(?:-{_MEMBER}*|{_MEMBER}+-?)\]"
_BOUNDS = _either(
    "[0-9]{1,3},?", "[0-9],[1-9][0-9]{1,2}", *(f"{low},[{low}-9]" for low in range(9))
)
_REPEAT = rf"(?:(?:[*+?]|\{{{_BOUNDS}\}})\??)?"
_ATOM = rf"[ -#%-',-/0->@-Z_-z~\xa0-\ud7ff]|{_ESCAPED}|{_SHORTHAND}|{_SET}"


def _regex(depth: int, more: str = "") -> str:
    group = rf"|\((?:\?:)?{_regex(depth - 1)}\)" if depth else ""
    return rf"(?:(?:{_ATOM}{group}){_REPEAT}|[$^|]|\\[Bb]{more})*"


_REGEX = _regex(3, rf"|\(\?[!=]{_regex(0)}\)")

FORMATS: dict[str, Format] = {
    "date-time": Format(f"{DATE}[Tt]{_LOCAL_TIME}{_OFFSET}", f"{_WIDE_DATE}[Tt]{_WIDE_TIME}"),
    "date": Format(DATE, _WIDE_DATE),
    "time": Format(f"{_LOCAL_TIME}{_OFFSET}", _WIDE_TIME),
    "duration": Format(_DURATION, f"[+-]?P{_ANY}*[DHMSWY]"),
    "email": Format(_EMAIL, _WIDE_EMAIL, 254),
    "idn-email": Format(_either(_EMAIL, _IDN_EMAIL), _WIDE_EMAIL, 254),
    "hostname": Format(_HOSTNAME, _WIDE_HOSTNAME, 253),
    "idn-hostname": Format(_either(_HOSTNAME, _IDN_HOSTNAME), f"[A-Za-z0-9.{_NON_ASCII}-]+", 253),
    "ipv4": Format(IPV4, IPV4),
    "ipv6": Format(IPV6, IPV6),
    "uri": Format(_URI, _WIDE_URI + _NEWLINE),
    "uri-reference": Format(_URI_REFERENCE, _WIDE_URI_REFERENCE + _NEWLINE),
    "iri": Format(_IRI, _WIDE_IRI),
    "iri-reference": Format(_IRI_REFERENCE, _WIDE_IRI_REFERENCE),
    "uri-template": Format(_URI_TEMPLATE, r"(?:[^{}]|\{[^}]+\})*"),
    "uuid": Format(_UUID, _WIDE_UUID),
    "json-pointer": Format(_POINTER, _POINTER),
    "relative-json-pointer": Format(_RELATIVE_POINTER, _WIDE_RELATIVE_POINTER),
    "regex": Format(_REGEX, f"(?:[^)*+?]{_ANY}*)?"),
}


@cache
def format_pattern(name: str) -> Pattern:
    narrow, wide, max_length = FORMATS[name]
    pattern = Pattern(narrow, search=False, wide_source=wide, is_format=True)
    pattern.max_length = max_length or inf
    return pattern


@memoized(256)
def misspelt_format(name: str) -> str | None:
    """The standard format that an unknown one is close to."""
    spelling = name.lower().replace("_", "-").replace("url", "uri")
    return next(iter(difflib.get_close_matches(spelling, FORMATS, 1, 0.85)), None)
