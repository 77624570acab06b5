"""Schemas for the types that travel as strings with a syntax of their own.

With `distinct`, different strings are different values once parsed, as a set's size needs.
"""

import re
import string
import zoneinfo
from functools import cache
from typing import Any

from structgen.schema import formats
from structgen.schema.pydantic.constraints import ASCII, Core
from structgen.schema.pydantic.numbers import NEVER, Schema, string_matching, whole_number

_INLINE_FLAGS = {re.I: "i", re.M: "m", re.S: "s", re.X: "x", re.A: "a"}
# Far more than anything that a model writes, and the limit of `HttpUrl`.
_LONG_URL = 2083

_DECIMAL = rf"{whole_number(15)}(?:\.[0-9]{{1,15}})?"
COMPLEX = rf"-?{_DECIMAL}(?:j|[+-]{_DECIMAL}j)?"
FRACTION = rf"-?(?:{_DECIMAL}|{whole_number(15)}/[1-9][0-9]{{0,14}})"
BYTE_SIZE = rf"{_DECIMAL}(?: ?(?:[Bb]|[KMGTPEkmgtpe][Ii]?[Bb]))?"


def also_matching(schema: Schema, pattern: str) -> None:
    if "pattern" in schema:
        schema["allOf"] = [*schema.get("allOf", []), {"pattern": pattern}]
    else:
        schema["pattern"] = pattern


def text_schema(schema: Core, config: Any, distinct: bool) -> Schema:
    def setting(name: str) -> Any:
        return schema.get(name, getattr(config, f"str_{name}", None))

    result = {"type": "string"} | _lengths(setting("min_length"), setting("max_length"))
    if isinstance(pattern := schema.get("pattern"), re.Pattern):
        flags = "".join(letter for flag, letter in _INLINE_FLAGS.items() if pattern.flags & flag)
        pattern = f"(?{flags}){pattern.pattern}" if flags else pattern.pattern
    if pattern is not None:
        result["pattern"] = pattern
    # Pydantic strips first and checks afterwards.
    if setting("strip_whitespace") and (distinct or pattern or result.get("minLength")):
        also_matching(result, r"^(?:\S(?:[\s\S]*\S)?)?$")
    if schema.get("ascii_only"):
        also_matching(result, ASCII)
    if distinct and setting("to_lower"):
        also_matching(result, r"^[\x00-@\[-\x7f]*$")
    elif distinct and setting("to_upper"):
        also_matching(result, r"^[\x00-`{-\x7f]*$")
    return result


def bytes_schema(schema: Core, encoding: str) -> Schema:
    low, high = schema.get("min_length") or 0, schema.get("max_length")
    if encoding == "base64":
        return base64_schema(low, high, "-_", text=False)
    if encoding == "hex":
        return string_matching(f"(?:[0-9a-f]{{2}}){_times(low, high)}")
    result = {"type": "string"} | _lengths(low, high)
    # The bound is on bytes, and only ASCII has one a character.
    return result if high is None else result | {"pattern": ASCII}


def base64_schema(low: int, high: int | None, last_two: str, *, text: bool) -> Schema:
    """Padded base64 of `low` to `high` bytes. For `text`, they are ASCII, and so valid UTF-8."""
    alphabet = string.ascii_uppercase + string.ascii_lowercase + string.digits + last_two

    def without(bits: int) -> str:
        digits = "".join(each for value, each in enumerate(alphabet) if not value & bits)
        return f"[{digits}]".replace("-", r"\-")

    first, second, third = (32, 8, 2) if text else (0, 0, 0)  # where the bytes' top bits fall
    group = without(first) + without(second) + without(third) + without(0)
    endings = (
        "",
        f"{without(first)}{without(15)}==",
        f"{without(first)}{without(second)}{without(3)}=",
    )
    options = []
    for rest, ending in enumerate(endings):
        fewest, most = max(-(-(low - rest) // 3), 0), None if high is None else (high - rest) // 3
        if most is None or fewest <= most:
            options.append(f"(?:{group}){_times(fewest, most)}{ending}")
    return string_matching("|".join(options) or NEVER)


def uuid_schema(schema: Core, distinct: bool) -> Schema:
    result = {"type": "string", "format": "uuid"}
    if version := schema.get("version"):
        also_matching(result, f"^.{{14}}{version}.{{4}}[89ABab]")
    if distinct:
        also_matching(result, "^[^A-F]*$")
    return result


def url_schema(schema: Core, strict: bool, distinct: bool) -> Schema:
    low, high = schema.get("min_length"), schema.get("max_length")
    result = {"type": "string", "format": "uri"} | _lengths(low, high)
    allowed = schema.get("allowed_schemes") or ()
    names = [re.escape(name) for name in allowed if name != "file"]
    scheme = f"(?:{'|'.join(names) or NEVER})" if allowed else "[a-z][a-z0-9]*"
    if distinct or low or (high or _LONG_URL) < _LONG_URL:
        # Lengths and equality are those of the normalised URL, so it is written in that form.
        authority = r"[a-z][a-z0-9.-]*"
        rest = r"(?:/(?:[A-Za-z0-9_~-][A-Za-z0-9._~-]*)?)+(?:\?[A-Za-z0-9._~=&-]+)?$"
    elif allowed or strict or schema.get("host_required") or schema["type"] == "multi-host-url":
        # A comma would start another host, and strict mode refuses a user's name.
        authority = r"[A-Za-z0-9\[][^,/?#@]*" if strict else r"[A-Za-z0-9\[][^,/?#]*"
        rest = "(?:[/?#]|$)"
    else:
        return result
    start = f"{scheme}://{authority}"
    if "file" in allowed and not schema.get("host_required"):
        start = f"(?:{start}|file://(?=/[^/]))"
    return result | {"pattern": f"^{start}{rest}"}


def tighten_format(schema: Schema, is_text: bool, distinct: bool) -> None:
    """Replace a `format` that only Pydantic knows by what it stands for."""
    name = schema.get("format")
    if not isinstance(name, str):
        return
    if re.fullmatch("uuid[1-8]", name):
        schema["format"] = "uuid"
    elif name in ("base64", "base64url"):
        low, high = schema.pop("minLength", 0), schema.pop("maxLength", None)
        del schema["format"]
        schema.update(base64_schema(low, high, "+/" if name == "base64" else "-_", text=is_text))
    elif name == "zoneinfo":
        del schema["format"]
        schema["enum"] = sorted(zoneinfo.available_timezones())
    elif pattern := _patterns(distinct).get(name):
        if name not in formats.FORMATS:
            del schema["format"]
        also_matching(schema, f"^(?:{pattern})$")
        if name == "name-email":
            schema["maxLength"] = min(schema.get("maxLength", 254), 254)


@cache
def _patterns(distinct: bool) -> dict[str, str]:
    group = "(?:0|[1-9a-f][0-9a-f]{0,3})" if distinct else "[0-9A-Fa-f]{1,4}"
    v4, v6 = formats.IPV4, f"{group}(?::{group}){{7}}" if distinct else formats.IPV6
    optional = "" if distinct else "?"
    interfaces = (
        f"{v4}(?:/(?:3[0-2]|[12]?[0-9])){optional}",
        f"{v6}(?:/(?:12[0-8]|1[01][0-9]|[1-9]?[0-9])){optional}",
    )
    networks = ("|".join(map(_ipv4_network, range(33))), _ipv6_networks())
    email = formats.FORMATS["email"].narrow
    lower_case = "(?=[^A-Z]*$)" if distinct else ""
    patterns = {
        "ipvanyaddress": f"{v4}|{v6}",
        "ipv4interface": interfaces[0],
        "ipv6interface": interfaces[1],
        "ipvanyinterface": "|".join(interfaces),
        "ipv4network": networks[0],
        "ipv6network": networks[1],
        "ipvanynetwork": "|".join(networks),
        "name-email": f"[A-Za-z]+(?: [A-Za-z]+)* <{lower_case}{email}>"
        + ("" if distinct else f"|{email}"),
    }
    if distinct:
        segment = "[A-Za-z0-9_-][A-Za-z0-9._-]*"
        patterns |= {"ipv6": v6, "email": "[^A-Z]*", "path": f"/?{segment}(?:/{segment})*"}
    return patterns


def _ipv4_network(prefix: int) -> str:
    """The bits after the prefix are zero."""
    octets = []
    for start in range(0, 32, 8):
        step = 1 << min(max(start + 8 - prefix, 0), 8)
        values = "|".join(map(str, range(0, 256, step)))
        octets.append(formats.OCTET if step == 1 else f"(?:{values})")
    return r"\.".join(octets) + f"/{prefix}"


def _ipv6_networks() -> str:
    """Some groups, and a prefix that covers them."""
    last = "[1-9a-f][0-9a-f]{0,3}"
    options = []
    for count in range(8):
        groups = f"(?:(?:0|{last}):){{{count - 1}}}{last}" if count else ""
        options.append(f"{groups}::/(?:{'|'.join(map(str, range(16 * count, 129)))})")
    return "|".join(options)


def _lengths(low: int | None, high: int | None) -> Schema:
    return ({"minLength": low} if low else {}) | ({} if high is None else {"maxLength": high})


def _times(low: int, high: int | None) -> str:
    return f"{{{low},{'' if high is None else high}}}"
