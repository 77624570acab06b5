"""The format expressions, judged by two JSON Schema validators and by Pydantic."""

import calendar
import datetime
import ipaddress
import random
import re
import uuid
from functools import cache
from re import _parser

import jsonschema
import jsonschema_rs
import pydantic
import pytest

from structgen.schema.formats import FORMATS

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")  # of odd sets in regexes

PYDANTIC_TYPES = {
    "date-time": datetime.datetime,
    "date": datetime.date,
    "time": datetime.time,
    "duration": datetime.timedelta,
    "email": pydantic.EmailStr,
    "idn-email": pydantic.EmailStr,
    "ipv4": ipaddress.IPv4Address,
    "ipv6": ipaddress.IPv6Address,
    "uri": pydantic.AnyUrl,
    "uuid": uuid.UUID,
    "regex": re.Pattern,
}
EVERYDAY = {
    "date-time": ["2024-02-29T23:59:59Z", "1963-06-19t08:30:06.283185-05:30"],
    "date": ["2000-02-29", "0001-01-01", "9999-12-31"],
    "time": ["08:30:06Z", "23:20:50.52+02:00"],
    "duration": ["P4DT12H30M5S", "PT0S", "P2W", "P1Y2M"],
    "email": ["first.last+tag@mail.example.co.uk", "o'neil@example.travel", "A@EXAMPLE.COM"],
    "idn-email": ["실례@실례.테스트", "jörg@bücher.example", "a@example.com"],
    "hostname": ["localhost", "1host.my-site.example.com", "a" * 63 + ".com"],
    "idn-hostname": ["münchen.de", "例え.テスト", "example.com"],
    "ipv4": ["0.0.0.0", "192.168.0.255"],
    "ipv6": ["::", "::1", "1:2:3:4:5:6:7::", "2001:DB8::8:800:200C:417A", "::ffff:192.0.2.1"],
    "uri": [
        "https://user:pw@www.example.com:8080/a/%7Eb?q=1&r=/x#top",
        "http://127.0.0.1/",
        "https://xn--mnchen-3ya.de/",
        "http://www.xn--e1afmkfd.xn--p1ai",
        "ldap://[2001:db8::7]/c=GB?one",
        "mailto:a@example.com",
        "urn:isbn:0451450523",
        "file:///etc/hosts",
        "s3://bucket/key",
    ],
    "uri-reference": ["", "#top", "../a/b?c", "//example.com/a", "https://example.com"],
    "iri": ["http://ƒøø.ßår/?∂é=π#x", "urn:a:b"],
    "iri-reference": ["/âππ", "#ƒrägmênt", "https://example.com"],
    "uri-template": ["https://example.com/{user}/repos{?page,per_page}{/path*}{term:1}"],
    "uuid": ["2EB8AA08-aa98-11ea-B4AA-73b441d16380"],
    "json-pointer": ["", "/", "/a~1b/~0/0/é"],
    "relative-json-pointer": ["0", "1#", "120/a/b"],
    "regex": [r"^[a-zA-Z0-9._-]+@\w+\.(com|org)$", r"^(?=.*\d)(?:[^,]{2,10},?)*?$"],
}


def draw(nodes, rng):
    """A random string that the parsed expression matches, often at the ends of its ranges."""
    text = ""
    for operator, value in nodes:
        match str(operator):
            case "LITERAL":
                text += chr(value)
            case "RANGE":
                text += chr(rng.choice([*value, rng.randint(*value), rng.randint(*value)]))
            case "NOT_LITERAL":
                text += rng.choice([each for each in "a/ \n\0%é🦉" if each != chr(value)])
            case "IN":
                text += draw([rng.choice(value)], rng)
            case "BRANCH":
                text += draw(rng.choice(value[1]), rng)
            case "SUBPATTERN":
                text += draw(value[3], rng)
            case "ASSERT":
                pass  # `samples` drops what fails it
            case "MAX_REPEAT":
                low, high, inner = value
                high = low + 4 if high == _parser.MAXREPEAT else high
                count = rng.choice([low, high, rng.randint(low, high)])
                text += "".join(draw(inner, rng) for _ in range(count))
            case _:
                raise AssertionError(f"{operator} is more than a format should need")
    return text


def samples(name, count, rng):
    parsed = _parser.parse(FORMATS[name].narrow)
    drawn = [draw(parsed, rng) for _ in range(count)]
    return [text for text in drawn if is_narrow(name, text)]


def mutate(text, rng):
    for _ in range(rng.randint(1, 2)):
        at = rng.randint(0, len(text))
        new = rng.choice(["", "xn--", *"0169afxZT-+.:/@%[]{}()#?*~_\\\"' \né২"])
        text = text[:at] + new + text[at + rng.randint(0, 1) :]
    return text


def is_narrow(name, text):
    narrow, _, max_length = FORMATS[name]
    return len(text) <= (max_length or len(text)) and bool(re.fullmatch(narrow, text))


@cache
def judges(name):
    def python_accepts(text):
        try:
            return jsonschema.Draft202012Validator.FORMAT_CHECKER.conforms(text, name)
        except (ArithmeticError, ValueError, IndexError):
            return False

    rust = jsonschema_rs.Draft202012Validator({"format": name}, validate_formats=True)
    return python_accepts, rust.is_valid


def check_format(name, count, seed=0):
    rng = random.Random(seed)
    adapter = pydantic.TypeAdapter(PYDANTIC_TYPES.get(name, str))
    valid = samples(name, count, rng) + EVERYDAY[name]
    short = [text for text in valid if len(text) < 60]
    near_misses = [mutate(rng.choice(rng.choice([short, EVERYDAY[name]])), rng) for _ in valid * 3]
    for text in valid + near_misses:
        verdicts = [accepts(text) for accepts in judges(name)]
        if is_narrow(name, text):
            assert all(verdicts), (text, verdicts)
            if not (name == "uri" and "xn--" in text.lower()):  # Pydantic decodes Punycode
                adapter.validate_python(text)
        if any(verdicts):
            assert re.fullmatch(FORMATS[name].wide, text), (text, verdicts)


@pytest.mark.parametrize("name", FORMATS)
def test_narrow_is_valid_for_every_judge_and_wide_covers_each(name):
    # python-jsonschema parses IRIs with an Earley parser, at many milliseconds each.
    check_format(name, 5 if name.startswith("iri") else 300)


@pytest.mark.parametrize("name", FORMATS)
def test_everyday_values_can_be_generated(name):
    assert [text for text in EVERYDAY[name] if not is_narrow(name, text)] == []


def test_leap_years_are_exact():
    for year in range(1, 10000):
        assert is_narrow("date", f"{year:04}-02-29") == calendar.isleap(year)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("date", "0000-01-01"),
        ("time", "23:59:60Z"),
        ("duration", "P1Y2D"),
        ("email", "a" * 65 + "@example.com"),
        ("hostname", "xn--X"),
        ("hostname", "example.com."),
        ("uri", "http://example.com:65536"),
        ("uri", "http://1.2.3.256"),
        ("regex", "(?P<name>x)"),
    ],
)
def test_disputed_values_are_neither_generated_nor_trusted_to_be_invalid(name, text):
    assert not is_narrow(name, text)
    assert re.fullmatch(FORMATS[name].wide, text)
