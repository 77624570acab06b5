"""Whatever can be generated for a type passes Pydantic's validation of it."""

import collections
import dataclasses
import enum
import ipaddress
import json
import math
import random
import re
from collections.abc import Callable, Hashable, Sequence
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from typing import Annotated, Any, Literal, NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo

import jsonschema
import pydantic as p
import pytest
from pydantic import BaseModel, ConfigDict, Field
from typing_extensions import TypeAliasType, TypedDict

from structgen import ConstraintError, GuidedDecodingParams, Vocabulary, compile_grammar
from structgen.schema.pydantic import adapter_of, schema_of, schema_text_of
from tests.walks import walk

TOKENS = [bytes([byte]) for byte in range(256)] + [b'":', b'",', b'"}', b"00", b"99", b"://"]
VOCABULARY = Vocabulary([*TOKENS, None], [len(TOKENS)])
INDIA = timezone(timedelta(hours=5, minutes=30))
KEPT = p.AfterValidator(lambda value: value)


def bounded(annotation, **constraints):
    return Annotated[annotation, Field(**constraints)]


def configured(annotation, **config):
    return p.TypeAdapter(annotation, config=config)


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 20


class Mixed(enum.Enum):
    TEXT = "text"
    PAIR = (1, 2)
    DAY = date(2000, 1, 1)
    NOTHING = None


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: bounded(int, ge=1, le=9) = 9


class Dog(BaseModel):
    kind: Literal["dog", "puppy"] = "dog"
    friend: bounded("Cat | Dog", discriminator="kind") | None = None


class Circle(BaseModel):
    shape_type: Literal["circle"] = Field("circle", alias="type")


class Square(BaseModel):
    shape_type: Literal[Level.HIGH] = Field(Level.HIGH, alias="type")


class Tree(BaseModel):
    label: bounded(str, min_length=1, max_length=3)
    children: bounded(list["Tree"], max_length=2) = []


class Aliased(BaseModel):
    model_config = ConfigDict(validate_by_name=True)
    plain: int = Field(0, alias="Plain")
    chosen: bool = Field(validation_alias=p.AliasChoices(p.AliasPath("x", 0), "a", "b"))


class Nested(BaseModel):
    first: date = Field(validation_alias=p.AliasPath("span", "days", 1))
    last: UUID = Field(validation_alias=p.AliasPath("span", "id"))
    end: bool = Field(validation_alias=p.AliasPath("flags", -1))


class ByName(BaseModel):
    model_config = ConfigDict(validate_by_alias=False, validate_by_name=True)
    name: int = Field(alias="ignored")


class Point(BaseModel, frozen=True):
    x: Literal[0, 1] = 0
    y: Literal[0, 1] = 0


class Stripped(BaseModel, str_strip_whitespace=True, str_min_length=2, str_max_length=3):
    text: str


class Extras(BaseModel, extra="allow"):
    __pydantic_extra__: dict[bounded(str, pattern="^x-"), p.PositiveInt]
    name: bool
    limit: float = math.inf


@dataclasses.dataclass
class Box:
    width: p.PositiveFloat
    area: float = dataclasses.field(default=0, init=False)


class Row(TypedDict, total=False):
    when: p.NaiveDatetime
    tags: set[Level]


class Pair(NamedTuple):
    name: p.UUID4
    count: int = 0


Count = TypeAliasType("Count", int)
Network = TypeAliasType("Network", ipaddress.IPv4Network)

# Each type, and values that people would write for it.
CASES = {
    "optional": (int | None, [None, -3]),
    "union": (list[int | float | bool | date], [[1, 2.5, True, "2024-02-29"]]),
    "bounded union": (bounded(int | float, gt=3, le=4), [4, 3.5]),
    "bounded alias": (tuple[bounded(Count, ge=5, lt=8), Count], [[5, -1]]),
    "bounds behind a validator": (bounded(Annotated[int, KEPT], gt=3, multiple_of=4), [8]),
    "pattern behind a validator": (bounded(Annotated[str, KEPT], pattern="^a+$"), ["aa"]),
    "size behind a validator": (bounded(Annotated[set[int], KEPT], min_length=2), [[1, 2]]),
    "sequence": (bounded(Sequence[int], min_length=2, max_length=3), [[1, 2]]),
    "deque": (bounded(collections.deque[bool], max_length=2), [[True]]),
    "huge bounds": (bounded(int, gt=10**20, lt=10**20 + 3), [10**20 + 1]),
    "float step": (bounded(float, multiple_of=0.1, ge=-1e6, le=1e6), [0.3, -12345.6]),
    "strict": (
        configured(tuple[int, float, Level, Literal[2], date, UUID, Decimal], strict=True),
        [[1, 1, 20, 2, "2020-01-01", str(UUID(int=1)), "1.5"]],
    ),
    "enum": (Mixed, ["text", None]),
    "discriminator with defaults": (
        bounded(Cat | Dog, discriminator="kind"),
        [{"kind": "puppy", "friend": {"kind": "cat", "lives": 3}}],
    ),
    "aliased discriminator": (bounded(Circle | Square, discriminator="shape_type"), [{"type": 20}]),
    "recursion": (Tree, [{"label": "a", "children": [{"label": "b"}]}]),
    "aliases": (Aliased, [{"Plain": 1, "a": True}]),
    "alias paths": (
        Nested,
        [{"span": {"days": [0, "2020-01-01"], "id": str(UUID(int=1))}, "flags": [True]}],
    ),
    "by name": (ByName, [{"name": 1}]),
    "extras": (Extras, [{"name": True, "x-size": 1}]),
    "dataclass": (Box, [{"width": 1.5}]),
    "typed dict": (Row, [{"when": "2020-01-01T10:00:00", "tags": [20, 1]}]),
    "named tuple": (Pair, [["9f1c2d3e-0000-4000-8000-00000000000a"]]),
    "json value": (p.JsonValue, [{"a": [1, None]}]),
    "stripped": (Stripped, [{"text": "a b"}]),
    "flags": (bounded(str, pattern=re.compile("^ab+$", re.I)), ["aB"]),
    "ascii": (Annotated[str, p.StringConstraints(ascii_only=True)], ["a\n"]),
    "decimal": (Decimal, [1.5, "-0.25", "10"]),
    "money": (bounded(Decimal, max_digits=5, decimal_places=2), [999.99, "-12.50", 0]),
    "decimal digits": (bounded(Decimal, max_digits=3), [0.125, "12.5", 100, "0.001"]),
    "decimal places": (bounded(Decimal, decimal_places=1, gt=0), [0.1, "123456789012345678.5"]),
    "decimal below one": (bounded(Decimal, max_digits=2, decimal_places=2), [0.5, "0.00"]),
    "decimal bounds": (bounded(Decimal, gt=Decimal("-1.25"), lt=Decimal("0.5")), ["-1.2", 0.49]),
    "decimal step": (bounded(Decimal, multiple_of=Decimal("0.05"), ge=0), [0.15, 3]),
    "wide decimal": (bounded(Decimal, max_digits=38, decimal_places=18), ["1.5", "0." + "1" * 18]),
    "fraction": (Fraction, ["1/3", 0.5]),
    "bounded fraction": (bounded(Fraction, ge=Fraction(1, 3), le=1), [0.34, 1]),
    "complex": (complex, ["1+2j", "-0.5j"]),
    "byte size": (p.ByteSize, ["1.5 GiB", 10]),
    "bounded byte size": (bounded(p.ByteSize, gt=10**6), [10**7]),
    "bounded enum": (tuple[bounded(Level, gt=1), Level], [[20, 1]]),
    "date": (bounded(date, gt=date(2019, 12, 30), le="2020-01-02"), ["2019-12-31", "2020-01-02"]),
    "past and future": (
        tuple[p.PastDate, p.FutureDate, p.PastDatetime, p.FutureDatetime],
        [["2001-01-01", "2999-01-01", "2001-01-01T00:00:00Z", "2999-01-01T00:00:00Z"]],
    ),
    "aware": (p.AwareDatetime, ["2020-01-01T10:00:00.5-03:00"]),
    "naive bounds": (
        bounded(datetime, gt=datetime(2020, 1, 1, 12), lt=datetime(2020, 1, 1, 12, 0, 1, 500)),
        ["2020-01-01T12:00:00.1Z", "2020-01-01T12:00:01+09:00"],
    ),
    "aware bounds": (
        bounded(
            datetime,
            ge=datetime(2020, 1, 1, 12, tzinfo=INDIA),
            le=datetime(2020, 1, 1, 7, tzinfo=UTC),
        ),
        ["2020-01-01T12:00:00+05:30", "2020-01-01T12:30:00+05:30"],
    ),
    "naive and bounded": (
        bounded(p.NaiveDatetime, ge=datetime(2020, 1, 1), le=datetime.max),
        ["2020-01-01T00:00:00"],
    ),
    "time": (bounded(time, ge=time(9), le=time(17, 30)), ["09:00:00Z", "17:30:00+01:00"]),
    "timedelta": (timedelta, ["P1DT2H"]),
    "positive timedelta": (bounded(timedelta, gt=timedelta()), ["PT1S", "P1Y"]),
    "bounded timedelta": (
        bounded(timedelta, ge=timedelta(minutes=5), le=timedelta(days=2)),
        ["PT5M", "PT1H30M", "P1DT12H", "P2D", "PT300S"],
    ),
    "short timedelta": (
        bounded(timedelta, gt=timedelta(seconds=-2), lt=timedelta(milliseconds=500)),
        ["PT0.25S", "-PT1S"],
    ),
    "uuid versions": (tuple[p.UUID1, p.UUID7], []),
    "any url": (p.AnyUrl, ["s3://bucket/key", "mailto:a@example.com"]),
    "http url": (p.HttpUrl, ["https://user@example.com:8080/a?b=c#d", "http://127.0.0.1"]),
    "strict url": (configured(p.AnyUrl, strict=True), ["https://example.com/a"]),
    "short url": (bounded(p.HttpUrl, max_length=24), ["https://example.com/a?b"]),
    "file url": (p.FileUrl, ["file:///tmp/a.txt"]),
    "dsn": (
        tuple[p.PostgresDsn, p.RedisDsn],
        [["postgresql+asyncpg://u:p@db:5432/app", "redis://cache/0"]],
    ),
    "email": (p.EmailStr, ["ada@example.com"]),
    "name and email": (p.NameEmail, ["Ada Byron <ada@example.com>", "ada@example.com"]),
    "address": (p.IPvAnyAddress, ["10.0.0.1", "::1"]),
    "interface": (p.IPvAnyInterface, ["10.0.0.1/24", "2001:db8::1/64"]),
    "network": (p.IPvAnyNetwork, ["172.16.0.0/12", "0.0.0.0/0", "2001:db8::/32"]),
    "aliased network": (tuple[Network, Network], [["10.0.0.0/8", "10.1.0.0/16"]]),
    "bytes": (bounded(bytes, min_length=2, max_length=3), ["abc"]),
    "bytes as base64": (
        configured(bounded(bytes, min_length=4, max_length=4), val_json_bytes="base64"),
        ["YWJjZA=="],
    ),
    "bytes as hex": (configured(bytes, val_json_bytes="hex"), ["00ff"]),
    "bytes written as base64": (configured(bytes, ser_json_bytes="base64"), ["any text"]),
    "base64": (
        tuple[p.Base64Str, p.Base64UrlStr, bounded(p.Base64Bytes, min_length=2, max_length=3)],
        [["aGk=", "Pz8_", "//8="]],
    ),
    "secret": (bounded(p.SecretStr, min_length=3), ["abc"]),
    "secret bytes": (bounded(p.SecretBytes, min_length=2, max_length=3), ["abc"]),
    "regex": (re.Pattern, ["^a+$"]),
    "zone": (ZoneInfo, ["Europe/Paris"]),
    "integer keys": (dict[bounded(int, gt=-12, le=105), bool], [{"-11": True, "105": False}]),
    "stepped keys": (dict[bounded(int, multiple_of=25), None], [{"0": None, "-75": None}]),
    "number keys": (dict[bounded(float, gt=0.5, lt=2) | bool, int], [{"1.5": 1, "true": 2}]),
    "enum keys": (tuple[dict[Level, Level], Level], [[{"20": 1}, 1]]),
    "literal keys": (dict[Literal["a", 1], int], [{"a": 1}]),
    "pattern keys": (dict[bounded(str, pattern="^[a-c]+$", max_length=2), int], [{"ab": 1}]),
    "date keys": (dict[p.PastDate | UUID, int], [{"2001-01-01": 1}]),
    "tuple keys": (dict[tuple[int, int], int], [{}]),
    "counter": (collections.Counter[int], [{"1": 2}]),
    "distinct keys": (
        bounded(dict[bounded(Decimal, ge=0, le=1, decimal_places=1), None], min_length=6),
        [],
    ),
    "set of anything": (set[Any], [[1, "a", None]]),
    "hashable": (Hashable, ["a"]),
    "set of twins": (bounded(set[bool | bounded(int, ge=0, le=3)], min_length=3), [[True, 2, 3]]),
    "set of models": (
        bounded(frozenset[Point], min_length=2),
        [[{"x": 0, "y": 0}, {"x": 0, "y": 1}]],
    ),
    "set of folded text": (
        bounded(set[p.constr(to_lower=True, pattern="^[a-cA-C]$")], min_length=3),
        [["c", "a", "b"]],
    ),
    "set of decimals": (
        bounded(set[bounded(Decimal, ge=0, le=1, decimal_places=1)], min_length=5),
        [[0, 0.1, 0.2, 0.3, 1]],
    ),
}


def grammar_of(annotation, **options):
    return compile_grammar(GuidedDecodingParams(json=annotation, **options), VOCABULARY)


def check_walks(annotation, count, seed=0, **options):
    grammar = grammar_of(annotation, close_on_limit=True, **options)
    budget, rng = grammar.min_tokens() + 80, random.Random(seed)
    for _ in range(count):
        result = walk(grammar.matcher(budget), VOCABULARY, rng, budget, rng.choice([0.02, 0.2]))
        assert result.outcome == "stop", result.text
        adapter_of(annotation).validate_json(result.data)


@pytest.mark.parametrize("name", CASES)
def test_random_outputs_validate(name):
    check_walks(CASES[name][0], 6)


@pytest.mark.parametrize("name", ["aliases", "alias paths", "discriminator with defaults"])
def test_random_outputs_validate_with_extra_keys_in_any_order(name):
    check_walks(CASES[name][0], 3, extra_keys=True, key_order="any")


@pytest.mark.parametrize("name", CASES)
def test_everyday_values_can_be_generated(name):
    annotation, values = CASES[name]
    jsonschema.Draft202012Validator.check_schema(schema_of(annotation))
    for text in map(json.dumps, values):
        adapter_of(annotation).validate_json(text)
        assert grammar_of(annotation).accepts(text.encode()), text


def validates(annotation, value):
    try:
        adapter_of(annotation).validate_json(json.dumps(value))
    except p.ValidationError:
        return False
    return True


@pytest.mark.parametrize(
    ("kind", "value_of"),
    [
        (Decimal, lambda n: Decimal(n) / 100),
        (date, lambda n: date(2000, 1, 1) + timedelta(days=n)),
        (datetime, lambda n: datetime(2000, 1, 1, tzinfo=INDIA) + timedelta(milliseconds=125 * n)),
        (
            time,
            lambda n: (datetime(2000, 1, 1, 10, tzinfo=UTC) + timedelta(seconds=n / 2)).timetz(),
        ),
        (timedelta, lambda n: timedelta(seconds=abs(n))),
    ],
)
def test_bounds_on_strings_are_exact(kind, value_of):
    rng = random.Random(0)
    for _ in range(40 if kind in (Decimal, date) else 8):
        ends = sorted(rng.choice([0, 100, -1000, rng.randint(-1200, 1200)]) for _ in range(2))
        names = rng.choice(["gt", "ge"]), rng.choice(["lt", "le"])
        annotation = bounded(kind, **dict(zip(names, map(value_of, ends), strict=True)))
        validator = jsonschema.Draft202012Validator(schema_of(annotation))
        near = [end + step for end in ends for step in (-1, 0, 1)]
        for number in near + [rng.randint(-1500, 1500) for _ in range(6)]:
            value = value_of(number)
            text = f"PT{value.seconds}S" if kind is timedelta else str(value).replace(" ", "T")
            assert validator.is_valid(text) == validates(annotation, text), (annotation, text)


@pytest.mark.parametrize(
    ("kind", "one", "same"),
    [
        (UUID, str(UUID(int=10)), str(UUID(int=10)).upper()),
        (Decimal, 1, "1.0"),
        (ipaddress.IPv6Address, "0:0:0:0:0:0:0:1", "::1"),
        (Point, {"x": 0, "y": 0}, {}),
    ],
)
def test_a_sets_size_counts_parsed_values(kind, one, same):
    annotation = bounded(set[kind], min_length=2)
    assert not validates(annotation, [one, same])
    matcher = grammar_of(annotation).matcher()
    assert matcher.accept_bytes(f"[{json.dumps(one)},".encode())
    assert not matcher.accept_bytes(f"{json.dumps(same)}]".encode())


def test_an_extra_key_cannot_stand_in_for_a_field():
    text = b'{"a": true, "plain": "no number"}'
    assert not validates(Aliased, json.loads(text))
    assert not grammar_of(Aliased, extra_keys=True).accepts(text)


def test_a_custom_validator_is_left_to_parsing():
    class Even(BaseModel):
        number: Annotated[int, p.AfterValidator(lambda n: n if n % 2 == 0 else int("odd"))]

    assert grammar_of(Even).accepts(b'{"number": 1}')
    with pytest.raises(p.ValidationError):
        GuidedDecodingParams(json=Even).parse('{"number": 1}')


class Job(BaseModel):
    run: Callable[[], None]


class Plan(BaseModel):
    job: Job


class Unfinished(BaseModel):
    part: "Undefined"  # noqa: F821


@pytest.mark.parametrize(
    ("annotation", "message", "pointer"),
    [
        (Plan, "no JSON Schema for Plan", "/properties/job/properties/run"),
        (Unfinished, "Undefined", ""),
        (random.Random, "no JSON Schema for Random", ""),
        (Cat(), "pass the class Cat", ""),
    ],
)
def test_a_type_without_a_schema_is_refused(annotation, message, pointer):
    with pytest.raises(ConstraintError, match=message) as refusal:
        schema_of(annotation)
    assert refusal.value.pointer == pointer


def test_types_are_cached_apart():
    assert schema_text_of(list[Cat]) is schema_text_of(list[Cat])
    unhashable = Annotated[int, []]
    assert adapter_of(unhashable) is adapter_of(unhashable)
    assert schema_of(int | str) != schema_of(str | int)
    schema_of(Cat)["properties"].clear()
    assert list(schema_of(Cat)["properties"]) == ["kind", "lives"]
