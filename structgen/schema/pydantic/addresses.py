"""Patterns for URLs, mail addresses and IP networks, as Pydantic reads them.

Pydantic follows the WHATWG URL standard and email-validator, which take much that JSON Schema's
`uri` and `email` do not.
"""

import re
import unicodedata
from functools import cache
from ipaddress import IPv4Network

from structgen.regex import charsets
from structgen.schema import formats
from structgen.schema.pydantic.constraints import Core
from structgen.schema.pydantic.patterns import either

# Latin, Greek, Cyrillic, Armenian, the scripts of India, Thai, Georgian and Vietnamese.
_BLOCKS = (
    *((0xC0, 0x24F), (0x386, 0x3CE), (0x400, 0x45F), (0x490, 0x4BF), (0x4D0, 0x4FF)),
    *((0x531, 0x586), (0x901, 0xE4E), (0x10D0, 0x10F0), (0x1E00, 0x1E99), (0x1EA0, 0x1EF9)),
)
_EAST_ASIAN = "ぁ-ゖァ-ヺー一-龥가-힣"
# Where a host has a right-to-left label, no label may mix directions or start with a digit.
_ONE_WAY = "(?:[א-ת]+|[ء-غف-ي]+|[a-z]+)"
_RIGHT_TO_LEFT_HOST = rf"(?:{_ONE_WAY}\.)+{_ONE_WAY}"
_PUNYCODE = "xn--[a-z0-9][a-z0-9-]*[a-z0-9]"
_SPECIAL = ("http", "https", "ws", "wss", "ftp")  # the schemes that always have a host
_ANY_TEXT = r"[^\x00-\x1f]*"
_SCOPE = "(?:%[A-Za-z0-9._-]{1,32})?"  # of an IPv6 address, as in fe80::1%eth0
# In a URL this short, there is hardly room for what normalising would add.
_SHORT_URL = 32


@cache
def _of_category(*categories: str) -> str:
    """The body of a class: the characters of the blocks that IDNA takes."""
    characters = (chr(code) for low, high in _BLOCKS for code in range(low, high + 1))
    chosen = (c for c in characters if unicodedata.category(c) in categories and c not in "ĿŀŉǱǲǳ")
    return "".join(f"{chr(low)}-{chr(high)}" for low, high in charsets.of("".join(chosen)))


def _letters() -> str:
    return "A-Za-z" + _of_category("Ll", "Lu", "Lo")


def _marks() -> str:
    return _of_category("Mn", "Mc")


def email() -> str:
    r"""Its `\w` is Python's."""
    first, letters, marks = rf"\w{formats.ATEXT}", _letters(), _marks()
    local = rf"[{first}-](?:\.?[{first}{marks}-])*"
    # IDNA reserves hyphens at both the third and the fourth place, and has 63 bytes for Punycode.
    label = (
        "[A-Za-z0-9]{3}[A-Za-z0-9-]*[A-Za-z0-9]"
        f"|[0-9{letters}](?:-?[0-9{letters}{marks}]){{0,31}}"
        f"|[0-9A-Za-z{_EAST_ASIAN}](?:-?[0-9A-Za-z{_EAST_ASIAN}]){{0,17}}"
    )
    top = f"[{letters}][{letters}{marks}]{{1,23}}|[{_EAST_ASIAN}]{{2,8}}"
    host = rf"(?:(?:{label}|{_PUNYCODE})\.)+(?:{top}|{_PUNYCODE})"
    return f"{local}@(?:{host}|{_RIGHT_TO_LEFT_HOST})"


def name_and_email() -> str:
    """An address, alone or as in `Ada <ada@example.com>`."""
    word = r"\w[\w.'&-]*"
    name = rf'{word}(?: [&-])?(?: {word}){{0,7}}|"[^"\x00-\x1f]+"'
    address = email()
    return f"(?:(?:{name}) ?)?<{address}>|{address}"


def url(schema: Core, strict: bool) -> str:
    """Strict mode refuses a user's name, and what is not escaped as it should be."""
    path = formats.path(formats.UCS) + formats.ending(formats.UCS)
    rest = path if strict else f"(?:[/?#]{_ANY_TEXT})?"
    user = "" if strict else r"(?:[^\x00-\x20/?#\\,]+@)?"
    authority = f"{user}{_host()}{formats.PORT}"
    if schema["type"] == "multi-host-url":
        authority = f"{authority}(?:,{authority})*"
    elif (schema.get("max_length") or _SHORT_URL) < _SHORT_URL:
        authority = rf"[a-z][a-z0-9.-]*{formats.PORT}"
        rest = "/[A-Za-z0-9._~/?#=&%+,:@-]*"

    allowed = schema.get("allowed_schemes")
    names = [re.escape(name) for name in allowed or () if name != "file"]
    others = [name for name in names if name not in _SPECIAL]
    scheme, other = f"(?i:{either(names)})", f"(?i:{either(others)})"
    if not allowed:
        scheme = "(?!(?i:file):)[A-Za-z][A-Za-z0-9+.-]*"
        other = f"(?!(?i:{either(_SPECIAL)}):){scheme}"
    options = [f"{scheme}://{authority}{rest}"]
    needs_host = schema["type"] == "multi-host-url" or any(
        schema.get(name) for name in ("host_required", "default_host", "default_port")
    )
    if not needs_host and (others or not allowed):
        opaque = f"{formats.ROOTLESS}{formats.ending()}" if strict else rf"[^\x00-\x20/]{_ANY_TEXT}"
        options.append(f"{other}:(?:/?{opaque}|//(?=/){rest})")
    if not needs_host and (not allowed or "file" in allowed):
        options.append(f"file:(?://(?:{_host_name()})?)?(?=/(?!/)){rest}")
    return either(options)


def _host() -> str:
    return rf"(?:{_host_name()}|{formats.IPV4}|\[{formats.IPV6}\])"


def _host_name() -> str:
    """One that ends in a number would be read as an IPv4 address."""
    first = f"_~{_letters()}{_EAST_ASIAN}-"
    other = f"[0-9{_marks()}{first}]"
    label = f"[0-9]*[{first}]{other}*"
    return rf"(?:(?:{label}|[0-9]+)\.)*(?:{label})\.?|{_RIGHT_TO_LEFT_HOST}"


@cache
def ip_patterns(distinct: bool) -> dict[str, str]:
    """By Pydantic's name for the format. With `distinct`, each value has one spelling."""
    group = "(?:0|[1-9a-f][0-9a-f]{0,3})"
    v4, v6 = formats.IPV4, f"{group}(?::{group}){{7}}" if distinct else formats.IPV6
    optional, scope = ("", "") if distinct else ("?", _SCOPE)
    v6 = f"(?:{v6}){scope}"
    prefixes = [_ipv4_prefix(length, distinct) for length in range(33)]
    subnets = (f"{_ipv4_subnet(length)}/{prefixes[length]}" for length in range(32))
    interfaces = (
        f"{v4}(?:/{either(prefixes)}){optional}",
        f"{v6}(?:/(?:12[0-8]|1[01][0-9]|[1-9]?[0-9])){optional}",
    )
    networks = (
        either((*subnets, f"{v4}(?:/{prefixes[32]}){optional}")),
        either((*map(_ipv6_networks, range(9)), f"{v6}(?:/128){optional}")),
    )
    return {
        "ipvanyaddress": f"{v4}|{v6}",
        "ipv6": v6,
        "ipv4interface": interfaces[0],
        "ipv6interface": interfaces[1],
        "ipvanyinterface": "|".join(interfaces),
        "ipv4network": networks[0],
        "ipv6network": networks[1],
        "ipvanynetwork": "|".join(networks),
    }


def _ipv4_prefix(length: int, distinct: bool) -> str:
    """As a length, a netmask or a host mask. A mask that could be either is a netmask."""
    network = IPv4Network((0, length))
    masks = (network.netmask, network.hostmask) if 0 < length < 32 else (network.netmask,)
    return either(re.escape(str(each)) for each in (length, *(() if distinct else masks)))


def _ipv4_subnet(prefix: int) -> str:
    """The addresses whose bits after the prefix are zero."""
    octets = []
    for start in range(0, 32, 8):
        step = 1 << min(max(start + 8 - prefix, 0), 8)
        octets.append(formats.OCTET if step == 1 else either(map(str, range(0, 256, step))))
    return r"\.".join(octets)


def _ipv6_networks(count: int) -> str:
    """So many groups before `::`, and a prefix that covers every bit that is set."""
    if not count:
        return f"::/{either(map(str, range(129)))}"
    options = []
    for zeros in range(16):  # the bits at the end of the last group
        digits, bits = divmod(zeros, 4)
        lowest = "".join(f"{value:x}" for value in range(1 << bits, 16, 2 << bits))
        last = f"[0-9a-f]{{0,{3 - digits}}}[{lowest}]{'0' * digits}"
        shorter = either(map(str, range(16 * count - zeros, 16 * count + 1)))
        options.append(f"{last}{'::' * (count < 8)}/{shorter}")
    longer = either(map(str, range(16 * count, 129)))
    options.append(f"[0-9a-f]{{1,4}}{'::' * (count < 8)}/{longer}")
    return f"(?:[0-9a-f]{{1,4}}:){{{count - 1}}}{either(options)}"
