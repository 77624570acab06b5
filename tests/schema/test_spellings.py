"""What a model means, it can write: the mask bans no ordinary spelling of a valid value."""

import enum
import ipaddress
import json
import re
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from pathlib import PurePosixPath
from typing import Annotated, Literal
from uuid import UUID

import jsonschema
import pydantic as p
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import Field

from structgen import ConstraintWarning, GuidedDecodingParams, compile_grammar
from structgen.describe import description_of
from structgen.schema.pydantic import adapter_of, addresses, schema_of
from tests import toy
from tests.cursor.support import of_schema, tag, whole
from tests.laws import law

NOON = datetime(2020, 1, 1, 12, tzinfo=timezone(timedelta(hours=5, minutes=30)))
ID = "9f1c2d3e-0000-4000-8000-00000000000a"
DRAFT_7 = "http://json-schema.org/draft-07/schema#"


def bounded(annotation, **constraints):
    return Annotated[annotation, Field(**constraints)]


def validates(annotation, text):
    try:
        adapter_of(annotation).validate_json(text)
    except p.ValidationError:
        return False
    return True


def in_a_call(schema):
    arguments = {"type": "object", "properties": {"v": schema}, "required": ["v"]}
    root = whole(tag("<call>", of_schema(arguments), "</call>"))
    return compile_grammar(GuidedDecodingParams(structural_tag=json.dumps(root)), toy.vocabulary())


def escaped(text):
    """As `json.dumps` escapes, with numbers left as they are written."""
    return re.sub("[^ -~]", lambda found: json.dumps(found[0])[1:-1], text)


# The law


class Town(enum.Enum):
    MALMO = "Malmö"
    MALM = "Malm"


LETTERS = st.characters(categories=["L"], max_codepoint=0x2FFFF)
WORDS = st.text(LETTERS, min_size=1, max_size=6)
ZONES = st.integers(-1439, 1439).map(lambda minutes: timezone(timedelta(minutes=minutes)))
REAL_ZONES = st.sampled_from([-420, -210, 0, 60, 345, 840]).map(
    lambda minutes: timezone(timedelta(minutes=minutes))
)
HOSTS = st.sampled_from(["example.com", "münchen.de", "пример.рф", "例え.jp", "a-1.B2.INFO"])
FLOATS = st.floats(allow_nan=False, allow_infinity=False)
DECIMALS = st.decimals(allow_nan=False, allow_infinity=False)
SMALL_DECIMALS = st.builds(
    lambda digits, shift: Decimal(digits).scaleb(shift), st.integers(-999, 999), st.integers(-12, 9)
)
NEAR_NOON = st.timedeltas(timedelta(days=-2), timedelta(days=2)).map(NOON.__add__)
DURATIONS = st.timedeltas() | st.timedeltas(timedelta(days=-3), timedelta(days=3))


def unbounded(annotation, values):
    return st.just((annotation, values))


@st.composite
def within_bounds(draw, annotation, values, ends=None):
    """A type whose bounds are some of its values. Others of them are just within."""
    ends = st.lists(values if ends is None else ends, min_size=2, max_size=2, unique=True)
    low, high = sorted(draw(ends))
    bounds = draw(
        st.sampled_from([{"ge": low}, {"le": high}, {"ge": low, "le": high}, {"gt": low}])
    )
    return bounded(annotation, **bounds), st.sampled_from([low, high]) | values


KEYS = st.one_of(
    unbounded(str, st.text(max_size=8)),
    unbounded(int, st.integers() | st.integers(-(10**90), 10**90)),
    unbounded(float, FLOATS),
    unbounded(Decimal, DECIMALS | SMALL_DECIMALS),
    unbounded(UUID, st.uuids()),
    unbounded(date, st.dates()),
    unbounded(Town, st.sampled_from(Town)),
    unbounded(bounded(str, pattern=r"^[\w ]+$"), WORDS | st.just("नमस्ते जी")),
    unbounded(bounded(str, pattern=r"^\S.*$", max_length=9), st.text(max_size=9)),
    unbounded(datetime, st.datetimes(timezones=st.none() | ZONES)),
    unbounded(time, st.times(timezones=st.none() | ZONES)),
    unbounded(timedelta, DURATIONS),
    within_bounds(int, st.integers()),
    within_bounds(Decimal, SMALL_DECIMALS),
    within_bounds(date, st.dates()),
)
SCALARS = st.one_of(
    KEYS,
    unbounded(bool, st.booleans()),
    unbounded(Literal["é", "🦉", 1.5], st.sampled_from(["é", "🦉", 1.5])),
    unbounded(
        bounded(float, multiple_of=0.01), st.integers(-(10**13), 10**13).map(lambda n: n / 100)
    ),
    unbounded(bounded(float, multiple_of=0.5), st.integers(-(10**16), 10**16).map(lambda n: n / 2)),
    unbounded(bounded(int, multiple_of=7), st.integers(-(10**60), 10**60).map(lambda n: 7 * n)),
    unbounded(bounded(Decimal, max_digits=6, decimal_places=2), SMALL_DECIMALS),
    unbounded(bounded(Decimal, max_digits=12), SMALL_DECIMALS),
    unbounded(
        bounded(Decimal, multiple_of=Decimal("0.05")),
        st.integers(-(10**9), 10**9).map(lambda n: n * Decimal("0.05")),
    ),
    unbounded(Fraction, st.fractions()),
    unbounded(complex, st.complex_numbers(allow_nan=False, allow_infinity=False)),
    unbounded(bounded(bytes, max_length=12), st.text(max_size=4).map(str.encode)),
    unbounded(PurePosixPath, WORDS.map(PurePosixPath)),
    unbounded(p.AwareDatetime, st.datetimes(timezones=ZONES)),
    unbounded(p.PastDatetime, st.datetimes(max_value=NOON.replace(tzinfo=None), timezones=ZONES)),
    unbounded(bounded(datetime, ge=NOON), st.builds(datetime.astimezone, NEAR_NOON, REAL_ZONES)),
    unbounded(p.HttpUrl, st.builds("https://{}/{}?{}".format, HOSTS, st.text(), st.text())),
    unbounded(p.AnyUrl, st.builds("{}{}".format, st.sampled_from(["urn:a", "file:///a"]), WORDS)),
    unbounded(p.EmailStr, st.builds("{}@{}".format, WORDS, HOSTS)),
    unbounded(p.IPvAnyAddress, st.ip_addresses()),
    unbounded(
        ipaddress.IPv6Network,
        st.builds(
            lambda high, bits: ipaddress.IPv6Network((high << 64, bits), strict=False),
            st.integers(2**48, 2**64 - 1),
            st.integers(0, 128),
        ),
    ),
    within_bounds(float, FLOATS),
    within_bounds(datetime, st.datetimes()),
    within_bounds(time, st.times()),
    within_bounds(
        timedelta, DURATIONS, st.integers(-900, 900).map(lambda n: n * timedelta(0, 450))
    ),
)


def model_of(members):
    names = ["größe", "b", "c"][: len(members)]
    fields = {name: (member[0], ...) for name, member in zip(names, members, strict=True)}
    values = {name: member[1] for name, member in zip(names, members, strict=True)}
    return p.create_model("Model", **fields), st.fixed_dictionaries(values)


def containers(inner):
    return st.one_of(
        inner.map(lambda each: (list[each[0]], st.lists(each[1], max_size=2))),
        inner.map(lambda each: (each[0] | None, each[1] | st.none())),
        KEYS.map(lambda each: (set[each[0]], st.lists(each[1], max_size=3))),
        st.builds(
            lambda key, each: (dict[key[0], each[0]], st.dictionaries(key[1], each[1], max_size=2)),
            KEYS,
            inner,
        ),
        st.lists(inner, min_size=1, max_size=3).map(model_of),
    )


def check_law(typed, data):
    annotation, values = typed
    adapter = adapter_of(annotation)
    for value in data.draw(st.lists(values, min_size=4, max_size=4)):
        try:
            text = adapter.dump_json(adapter.validate_python(value)).decode()
        except p.ValidationError:
            continue
        if validates(annotation, text):
            grammar = toy.compiled(annotation)
            assert grammar.accepts(text.encode()), (annotation, text)
            assert grammar.accepts(escaped(text).encode()), (annotation, text)


TYPES = SCALARS | st.recursive(SCALARS, containers, max_leaves=3)


@law(120)
@given(TYPES, st.data())
def test_what_pydantic_dumps_can_be_generated(typed, data):
    check_law(typed, data)


# Spellings that a model may choose, though Pydantic does not

MEANT = [
    (bounded(float, multiple_of=0.01), ["2500000.00", "2.5e6"]),
    (int, [str(2**256)]),
    (bounded(Decimal, decimal_places=10), ["123456.5", '"123456.50000000000000"']),
    (bounded(Decimal, max_digits=7), ["0.12345", '"1E+3"']),
    (datetime, ["2024-05-01T15:30", "2024-05-01 15:30:00", "2024-05-01", "2024-05-01T15:30+0530"]),
    (time, ["10:30", "15:30:00", "10:30:00.5Z"]),
    (p.PastDatetime, ["2020-05-01T10:00-07:00", "2020-05-01T10:00:00"]),
    (p.FutureDatetime, [(datetime.now(UTC) + timedelta(hours=1)).isoformat()]),
    (bounded(set[datetime], min_length=2), ['["2020-05-01T10:00-07:00", "2020-05-01T10:00"]']),
    (timedelta, ["PT1.5S", "PT1H30S", "-PT5M", "P1W2D", "PT1.5H", "1:30:00", "2 days, 01:30:00"]),
    (bounded(str, pattern=r"^[\w ]+$"), ["José Müller", "Nguyễn", "नमस्ते"]),
    (bounded(str, pattern=re.compile(r"\b\w{4}\b")), ["a José b"]),
    (p.HttpUrl, ["https://münchen.de/München?ids[]=1", "https://example.com/a b|c"]),
    (bounded(p.HttpUrl, max_length=60), ["https://example.com:8080/München", "http://A.de"]),
    (p.AnyUrl, ["mailto:josé@example.com", "sqlite:///a.db", "firebase://a/b"]),
    (p.PostgresDsn, ["postgresql://u:p^w@one:5432,two:5433/app"]),
    (p.EmailStr, ["josé@example.com", "a@MÜNCHEN.INFO", "b" * 50 + "@example.com"]),
    (p.NameEmail, ["José O'Brien <a@example.com>"]),
    (p.EmailStr, ["Bob <bob@x.com>", "J. O'Neil<j@x.com>", "<bob@x.com>"]),
    (UUID, ["9f1c2d3e00004000800000000000000a", f"urn:uuid:{ID}", f'"{{{ID}}}"']),
    (bounded(float, multiple_of=5), ["1e+16", "3e+20"]),
    (bounded(float, multiple_of=3), ["6e+18"]),
    (Decimal, [".5", "+1.5", '"0012.5"', "-.5", '"12e3"', ".5E-3"]),
    (dict[int, int], ['{"007": 1, "+8": 1}']),
    (complex, ["(1+2j)", "+.5J", "1-j"]),
    (Fraction, ["+1/3", "01/03", ".5"]),
    (p.ByteSize, ["5k", ".5 G"]),
    (timedelta, ["+PT5M", "PT1,5S", "2 Days"]),
    (datetime, ["2024-05-01T15:30:00,5"]),
    (bounded(date, ge=date(2021, 1, 1)), ["2021-01-01T00:00:00", "2021-01-01 00:00:00.000Z"]),
    (p.IPvAnyInterface, ["10.0.0.5/255.255.255.0", "10.0.0.5/0.0.0.255", "fe80::1%eth0/64"]),
    (ipaddress.IPv6Address, ["fe80::1%eth0"]),
    (p.IPvAnyNetwork, ["fe80::/10", "::1/128", "10.0.0.1", "10.0.0.0/255.0.0.0"]),
    (dict[bounded(int, multiple_of=25), int], ['{"250000": 1}']),
]


@pytest.mark.parametrize(
    ("annotation", "texts"),
    MEANT,
    ids=lambda each: "" if isinstance(each, list) else str(each)[:40],
)
def test_ordinary_spellings_are_in_the_mask_alone_and_in_a_call(annotation, texts):
    grammar, call = toy.compiled(annotation), in_a_call(schema_of(annotation))
    for text in texts:
        is_json = re.fullmatch(r'[0-9]+\.?[0-9]*(e\+?[0-9]+)?|["{\[].*', text)
        data = text if is_json else json.dumps(text, ensure_ascii=False)
        assert validates(annotation, data), text
        assert toy.under_masks(grammar, escaped(data).encode()), text
        assert call.accepts(f'<call>{{"v": {data}}}</call>'.encode()), text


def check_exact(annotation, texts):
    grammar = toy.compiled(annotation)
    verdicts = {text: validates(annotation, json.dumps(text)) for text in texts}
    assert {text: toy.generable(grammar, text) for text in texts} == verdicts
    assert len(set(verdicts.values())) == 2


@pytest.mark.parametrize("name", ["gt", "le"])
@pytest.mark.parametrize("kind", [datetime, time])
def test_a_bound_with_an_offset_is_exact_for_other_offsets(kind, name):
    zones = [timezone(timedelta(minutes=minutes)) for minutes in (-720, -420, 0, 345, 840)]
    near = [NOON + timedelta(minutes=n) for n in (-1500, -1, 0, 0.5, 1, 700, 1500)]
    moments = [each.astimezone(zone) for each in near for zone in zones]
    moments += [each.replace(tzinfo=None) for each in near]
    values = moments if kind is datetime else [each.timetz() for each in moments]
    texts = [each.isoformat(timespec=spec) for each in values for spec in ("minutes", "auto")]
    check_exact(bounded(kind, **{name: NOON if kind is datetime else NOON.timetz()}), texts)


@pytest.mark.parametrize("seconds", [1.5, 5400, 36 * 3600, 400 * 86400, -300])
@pytest.mark.parametrize("name", ["ge", "lt"])
def test_bounds_on_durations_are_exact(name, seconds):
    iso = "PT0S PT1.4S PT1.5S PT2S PT1H29M59.9S PT1.5H PT01H30M PT90M PT1H30S PT35H PT36H P1DT12H"
    iso += " P1.5D P1DT11H59M P1W P13M P1Y1M P1Y1M5D P1Y34D P1Y35D P400D -PT5M -PT5M1S -PT4M"
    iso += " +PT1.4S +PT2H PT1,4S PT1,5S PT1,5H"
    clocks = ["00:00:01.5", "1:29:59", "01:30", "36:00:00", "1 day, 12:00:00", "1d", "400 days"]
    check_exact(bounded(timedelta, **{name: timedelta(seconds=seconds)}), [*iso.split(), *clocks])


@pytest.mark.parametrize(
    "limits",
    [
        {"gt": Decimal("1.5E-7"), "le": Decimal("2500")},
        {"lt": Decimal("-0.5")},
        {"max_digits": 4},
        {"max_digits": 5, "decimal_places": 2},
        {"multiple_of": Decimal("2.5")},
    ],
    ids=str,
)
def test_limits_on_decimal_strings_are_exact(limits):
    texts = "0 0.50 0.51 7.5 10 12.50 12.345 100.000 999.99 1000 2500 2500.01 99999 0.0000001"
    texts += " .5 .51 .0 .0000001 .0000002 .12345 007.5 0012.50 02500 02501 00 00.5"
    texts += "" if "multiple_of" in limits else " 1.5E-7 1.6E-7 1E-4 1E+2 2.5E+3 2.6e3 1E+4 0E-8"
    signed = [sign + text for text in texts.split() for sign in ("", "-", "+")]
    check_exact(bounded(Decimal, **limits), signed)


def test_a_bound_is_exact_with_a_comma_before_the_fraction():
    texts = [f"09:00:00{mark}{digits}" for mark in ".," for digits in ("4", "5", "51")]
    check_exact(bounded(time, le=time(9, 0, 0, 500000)), texts)


def test_a_network_has_no_host_bits_under_any_mask():
    networks = [ipaddress.IPv4Network((0, length)) for length in range(33)]
    masks = [mask for each in networks for mask in (each.netmask, each.hostmask)]
    hosts = ("0.0.0.0", "10.0.0.0", "10.1.2.128", "10.1.2.3")
    texts = [f"{host}/{mask}" for host in hosts for mask in (*masks, "255.0.255.0")]
    check_exact(ipaddress.IPv4Network, texts)


@pytest.mark.parametrize("constraint", [{"min_length": 12}, {"pattern": "^admin"}])
def test_a_display_name_meets_no_constraint_on_the_address(constraint):
    texts = ["admin@example.com", "b@x.com", "admin <b@x.com>"]
    check_exact(bounded(p.EmailStr, **constraint), texts)


def test_every_letter_of_a_host_is_one_that_pydantic_takes():
    taken = re.compile(addresses.email()).fullmatch
    hosts = [f"a@क{chr(code)}.de" for code in range(0x80, 0x2000)]
    labels = [host[3] for host in hosts if taken(host)]
    assert len(labels) > 1500
    for start in range(0, len(labels), 8):
        host = f"क{''.join(labels[start : start + 8])}.de"
        assert validates(tuple[p.EmailStr, p.HttpUrl], json.dumps([f"a@{host}", f"http://{host}"]))


def test_a_description_names_the_type_and_not_its_pattern():
    params = GuidedDecodingParams(json=tuple[p.HttpUrl, bounded(time, ge=time(9))])
    assert "[string (uri; at most 2083 characters), string (time; at least 09:00:00)]" in (
        description_of(params.constraint())
    )


# Regexes and plain JSON Schema


@pytest.mark.parametrize(
    ("regex", "good", "bad"),
    [
        (r"[\w ]+", "José Müller", "José!"),
        (r"答案：\w+", "答案：北京", "答案：a b"),
        (r".*\bé.*", "a é", "aé"),
        (r"[\w\p{M}]+", "हिन्दी", "हिन्दी।"),
        (r"(?a)\w+", "Jose", "José"),
        (r"\d+", "42", "٤٢"),
    ],
)
def test_words_in_a_regex_are_of_any_script(regex, good, bad):
    grammar = toy.compiled(regex=regex)
    assert toy.under_masks(grammar, good.encode()) and not toy.under_masks(grammar, bad.encode())


def test_a_schemas_pattern_keeps_to_its_standard_unless_it_names_a_dialect():
    schema = {"type": "string", "pattern": r"^\w+$"}
    assert not toy.generable(toy.compiled(schema), "José")
    assert toy.generable(toy.compiled(schema | {"x-regex-dialect": "python"}), "José")


@pytest.mark.parametrize("backend", toy.BACKENDS)
@pytest.mark.parametrize(
    ("keywords", "good", "bad"),
    [
        ({"pattern": r"\S"}, r"caf\u00e9 \u0041", r"\u0020"),
        ({"pattern": "^Malm[ö-ü]?$"}, r"Malm\u00F6", r"Malm\u00f5"),
        ({"pattern": "^[😀-🦉]{2}$"}, r"\ud83d\ude00\uD83E\uDD89", r"\ud83d\ude00\ud83e\udd8a"),
        ({"pattern": "^[a-z/&]+$"}, r"a\/b\u0026", r"a\u002e"),
        ({"format": "uri"}, r"https:\/\/a.de\/?a=1\u0026b", r"https:\/\/a.de\/\u003c"),
    ],
)
def test_escapes_under_a_pattern(keywords, good, bad, backend):
    schema = {"type": "string", **keywords}
    grammar = toy.compiled(schema, backend=backend)
    assert toy.under_masks(grammar, f'"{good}"'.encode())
    assert not toy.under_masks(grammar, f'"{bad}"'.encode())
    assert in_a_call(schema).accepts(f'<call>{{"v": "{good}"}}</call>'.encode())


def beside_ref(wrap, **keywords):
    definitions = {"n": {"type": "integer", "minimum": 0, "maximum": 9}}
    use = {"$ref": "#/definitions/n", **keywords}
    return {"$schema": DRAFT_7, "definitions": definitions, **wrap(use)}


def generable_digits(schema, **options):
    grammar = toy.compiled(schema, **options)
    found = [number for number in range(-1, 11) if toy.generable(grammar, number)]
    assert all(map(jsonschema.Draft7Validator(schema).is_valid, found))
    return found


def test_a_keyword_beside_a_reference_is_enforced_under_draft_7():
    schema = beside_ref(dict, maximum=2)
    assert generable_digits(schema) == [0, 1, 2]
    with pytest.warns(ConstraintWarning, match="/maximum: not enforced"):
        assert generable_digits(schema, extra_keys=True) == [*range(10)]


def test_a_keyword_beside_a_reference_widens_nothing():
    assert generable_digits(beside_ref(lambda use: {"not": use}, maximum=2)) == [-1, 10]
    either = beside_ref(lambda use: {"oneOf": [use, {"minimum": 5}]}, maximum=2)
    assert generable_digits(either) == [0, 1, 2, 10]


@pytest.mark.parametrize("keywords", [{"type": "string"}, {"maximum": "x"}, {"not": {"$ref": "?"}}])
def test_a_keyword_beside_a_reference_gets_no_schema_refused(keywords):
    with pytest.warns(ConstraintWarning, match="not enforced: .* beside"):
        assert generable_digits(beside_ref(dict, **keywords)) == [*range(10)]
