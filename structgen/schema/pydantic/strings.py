"""Schemas for the types that travel as strings with a syntax of their own.

With `distinct`, different strings are different values once parsed, as a set's size needs.
"""

import re
import string
import zoneinfo
from typing import Any

from structgen.regex.patterns import Dialect
from structgen.schema.document import DIALECT, SUMMARY
from structgen.schema.pydantic import addresses
from structgen.schema.pydantic.constraints import Core
from structgen.schema.pydantic.patterns import NEVER, ZEROS, Schema, string_matching, utf8_up_to

_INLINE_FLAGS = {re.I: "i", re.M: "m", re.S: "s", re.X: "x", re.A: "a"}
_DEPENDS_ON_DIALECT = re.compile(r"\\[wWbBsS]|\.").search

_DECIMAL = r"(?:[0-9]*\.)?[0-9]+"
_FLOAT = rf"{_DECIMAL}(?:[Ee][+-]?[0-9]{{1,2}})?"
_IMAGINARY = f"(?:{_FLOAT})?[Jj]"
_COMPLEX = f"[+-]?(?:{_FLOAT}(?:[+-]{_IMAGINARY})?|{_IMAGINARY})"
COMPLEX = string_matching(rf"{_COMPLEX}|\({_COMPLEX}\)", "as 1+2j")
FRACTION = string_matching(f"[+-]?(?:{_FLOAT}|[0-9]+/{ZEROS}[1-9][0-9]*)", "as 1/3")
BYTE_SIZE = string_matching(
    rf"{_DECIMAL}(?: ?(?ai:(?:[kmgtpe]i?)?b(?:it)?|[kmgtpe]))?", "as 1.5 GiB"
)


def also_matching(schema: Schema, pattern: str) -> None:
    if "pattern" in schema:
        schema["allOf"] = [*schema.get("allOf", []), {"pattern": pattern}]
    else:
        schema["pattern"] = pattern


def text_schema(schema: Core, config: Any, distinct: bool) -> Schema:
    def setting(name: str) -> Any:
        return schema.get(name, getattr(config, f"str_{name}", None))

    result = {"type": "string"} | _lengths(setting("min_length"), setting("max_length"))
    engine = schema.get("regex_engine", config.regex_engine)
    if isinstance(pattern := schema.get("pattern"), re.Pattern):
        flags = "".join(letter for flag, letter in _INLINE_FLAGS.items() if pattern.flags & flag)
        pattern, engine = f"(?{flags}){pattern.pattern}" if flags else pattern.pattern, "python-re"
    if pattern is not None:
        result["pattern"] = pattern
        if _DEPENDS_ON_DIALECT(pattern):
            result[DIALECT] = (Dialect.PYTHON if engine == "python-re" else Dialect.RUST).value
    # Pydantic strips first and checks afterwards.
    if setting("strip_whitespace") and (distinct or pattern or result.get("minLength")):
        also_matching(result, r"^(?:\S(?:[\s\S]*\S)?)?$")
    if schema.get("ascii_only"):
        also_matching(result, r"^[\x00-\x7f]*$")
    if distinct and setting("to_lower"):
        also_matching(result, "^[^A-Z]*$")
    elif distinct and setting("to_upper"):
        also_matching(result, "^[^a-z]*$")
    return result


def bytes_schema(schema: Core, encoding: str, distinct: bool) -> Schema:
    low, high = schema.get("min_length") or 0, schema.get("max_length")
    if encoding == "base64":
        return base64_schema(low, high, "-_", text=False)
    if encoding == "hex":
        return string_matching(f"(?:{_hex_digit(distinct)}{{2}}){_times(low, high)}")
    return {"type": "string"} | _lengths(low, None) | ({} if high is None else utf8_up_to(high))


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
    digit = _hex_digit(distinct)
    version = schema.get("version")
    variant = digit if not version else "[89ab]" if distinct else "[89ABab]"
    groups = [f"{digit}{{{count}}}" for count in (8, 4, 3, 3, 12)]
    groups[2:4] = f"{version or digit}{groups[2]}", variant + groups[3]
    pattern = "-".join(groups)
    if not distinct:
        pattern = rf"(?:urn:uuid:)?{pattern}|\{{{pattern}\}}|{''.join(groups)}"
    return string_matching(pattern, f"uuid{version or ''}")


def url_schema(schema: Core, strict: bool) -> Schema:
    """Lengths are those of the text, though Pydantic may count the normalised URL too."""
    lengths = _lengths(schema.get("min_length"), schema.get("max_length"))
    return string_matching(addresses.url(schema, strict), "uri") | lengths


def tighten_format(schema: Schema, is_text: bool, distinct: bool) -> None:
    """Replace a `format` by what Pydantic takes it for."""
    name = schema.get("format")
    if not isinstance(name, str):
        return
    if re.fullmatch("uuid[1-8]", name) or (name in ("uri", "multi-host-uri") and SUMMARY in schema):
        del schema["format"]
    elif name in ("base64", "base64url"):
        low, high = schema.pop("minLength", 0), schema.pop("maxLength", None)
        del schema["format"]
        schema.update(base64_schema(low, high, "+/" if name == "base64" else "-_", text=is_text))
    elif name == "zoneinfo":
        del schema["format"]
        schema["enum"] = sorted(zoneinfo.available_timezones())
    elif name in ("email", "name-email"):
        del schema["format"]
        is_bare = name == "email" and (distinct or "pattern" in schema)
        pattern = addresses.email() if is_bare else addresses.name_and_email()
        address = string_matching(pattern, name) | {DIALECT: Dialect.PYTHON.value}
        schema.update(
            {"allOf": [*schema.get("allOf", []), address]} if "pattern" in schema else address
        )
        if name == "email":
            schema["maxLength"] = min(schema.get("maxLength", 254), 254)
    elif pattern := addresses.ip_patterns(distinct).get(name, ""):
        del schema["format"]
        also_matching(schema, f"^(?:{pattern})$")
        schema[SUMMARY] = name


def drop_display_name(schema: Schema) -> None:
    """For an `EmailStr` with constraints, which Pydantic checks on the address alone."""
    if schema.get(SUMMARY) == "email":
        schema.update(string_matching(addresses.email()))


def _hex_digit(distinct: bool) -> str:
    return "[0-9a-f]" if distinct else "[0-9A-Fa-f]"


def _lengths(low: int | None, high: int | None) -> Schema:
    return ({"minLength": low} if low else {}) | ({} if high is None else {"maxLength": high})


def _times(low: int, high: int | None) -> str:
    return f"{{{low},{'' if high is None else high}}}"
