import http.server
import re
import threading

import pytest

from structgen import ConstraintError, GuidedDecodingParams
from structgen.grammar import check_constraint
from tests import toy
from tests.schema import keyword_table

MALFORMED = [
    ({"type": "text"}, "/type"),
    ({"type": ["string", 1]}, "/type"),
    ({"enum": "a"}, "/enum"),
    ({"const": [float("nan")]}, "/const"),
    ({"minimum": "one"}, "/minimum"),
    ({"maximum": True}, "/maximum"),
    ({"multipleOf": 0}, "/multipleOf"),
    ({"minLength": -1}, "/minLength"),
    ({"maxItems": 1.5}, "/maxItems"),
    ({"pattern": "("}, "/pattern"),
    ({"pattern": 1}, "/pattern"),
    ({"uniqueItems": "yes"}, "/uniqueItems"),
    ({"items": 1}, "/items"),
    ({"prefixItems": [{}, None]}, "/prefixItems/1"),
    ({"required": "a"}, "/required"),
    ({"properties": ["a"]}, "/properties"),
    ({"properties": {"a/b~": "string"}}, "/properties/a~1b~0"),
    ({"patternProperties": {"[": {}}}, "/patternProperties/["),
    ({"dependentRequired": {"a": "b"}}, "/dependentRequired"),
    ({"anyOf": {}}, "/anyOf"),
    ({"not": []}, "/not"),
    ({"$ref": 1}, "/$ref"),
    ({"$ref": "#/$defs/missing"}, "/$ref"),
    ({"$ref": "#missing"}, "/$ref"),
]
UNSATISFIABLE = [
    False,
    {"not": {}},
    {"enum": []},
    {"type": "string", "const": 1},
    {"type": "integer", "minimum": 0.2, "maximum": 0.8},
    {"type": "integer", "minimum": 1, "maximum": 6, "multipleOf": 7},
    {"type": "string", "pattern": "^(ab)+$", "minLength": 3, "maxLength": 3},
    {"type": "string", "format": "date", "maxLength": 9},
    {"type": "string", "allOf": [{"pattern": "^a"}, {"pattern": "^b"}]},
    {"type": "array", "items": {"type": "boolean"}, "uniqueItems": True, "minItems": 3},
    {"type": "array", "items": {"type": "null"}, "contains": {"type": "string"}},
    {"type": "object", "required": ["a"], "maxProperties": 0},
    {"type": "object", "required": ["ab"], "propertyNames": {"maxLength": 1}},
    {"type": "object", "minProperties": 3, "propertyNames": {"enum": ["a", "b"]}},
    {"type": "object", "minProperties": 3, "propertyNames": {"pattern": "^[ab]$"}},
    {"oneOf": [{"type": "string"}, {"type": "string"}]},
]


def refusal(schema=None, **options):
    """The error, which a check without a vocabulary must give as well."""
    with pytest.raises(ConstraintError) as compiling:
        toy.compiled(schema, **options)
    with pytest.raises(ConstraintError) as checking:
        check_constraint(GuidedDecodingParams(json=schema, **options).constraint())
    assert str(checking.value) == str(compiling.value)
    assert compiling.value.pointer in str(compiling.value)
    return compiling.value


@pytest.mark.parametrize(("schema", "pointer"), MALFORMED)
def test_malformed(schema, pointer):
    assert refusal(schema).pointer == pointer
    assert refusal({"properties": {"x": schema}}).pointer == f"/properties/x{pointer}"


@pytest.mark.parametrize("schema", UNSATISFIABLE)
def test_unsatisfiable(schema):
    assert "no value satisfies" in str(refusal(schema))
    optional = {"type": "object", "properties": {"x": schema}}
    assert refusal({**optional, "required": ["x"]}).pointer == "/properties/x"
    assert refusal({**optional, "required": ["x"]}, strict=False).pointer == "/properties/x"
    assert toy.compiled(optional).matcher().validate_tokens(b'{"x"') == 1


@pytest.mark.parametrize(
    "schema",
    [
        {"$ref": "#"},
        {"anyOf": [{"type": "null"}, {"$ref": "#"}]},
        {"not": {"$ref": "#"}},
        {"$ref": "#/$defs/a", "$defs": {"a": {"$ref": "#/$defs/b"}, "b": {"$ref": "#/$defs/a"}}},
    ],
)
def test_a_loop_of_references(schema):
    error = refusal(schema)
    assert "loop" in str(error)
    assert error.pointer.endswith("/$ref")


def test_a_value_that_must_contain_itself():
    error = refusal({"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]})
    assert error.pointer == "/properties/a"
    assert "itself" in str(error)


def test_nothing_is_fetched(tmp_path):
    requests = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)

    (tmp_path / "a.json").write_text("{}")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/a.json"
        try:
            for reference in (url, (tmp_path / "a.json").as_uri(), "a.json#/b"):
                error = refusal({"$schema": url, "items": {"$ref": reference}})
                assert error.pointer == "/items/$ref"
                assert "nothing is ever fetched" in str(error)
        finally:
            server.shutdown()
    assert requests == []


@pytest.mark.parametrize("uri", ["http://json-schema.org/draft-03/schema#", 7])
def test_an_unusable_draft(uri):
    assert refusal({"$schema": uri}).pointer == "/$schema"


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (r"(a)\1", "back-references"),
        ("(?>a)b", "atomic"),
        ("a*+", "possessive"),
        ("(?<=a(?=b))b", "look-behind"),
        ("[b-a]", "not a valid"),
    ],
)
def test_regexes_that_are_refused(source, cause):
    assert cause in str(refusal(regex=source))
    error = refusal({"propertyNames": {"pattern": source}})
    assert error.pointer == "/propertyNames/pattern"
    assert cause in str(error)


def test_constraints_that_no_text_satisfies():
    assert "no text satisfies" in str(refusal(regex="a(?=b)c"))
    assert refusal(choice=["a", "\ud800"]).pointer == "/1"


def test_an_unknown_backend_names_the_known_ones():
    assert "xgrammar" in str(refusal({}, backend="nope"))


def test_the_report_names_backend_rewrites_guards_and_gaps():
    properties = {
        "set": {"uniqueItems": True},
        "either": {"oneOf": [{"minimum": 1}, {"maximum": 2}]},
        "far": {"$ref": "other.json"},
    }
    params = GuidedDecodingParams(json={"properties": properties}, strict=False)
    report = check_constraint(params.constraint())

    def pointers(lines):
        return [line.partition(": ")[0] for line in lines]

    assert report.backend == "guidance"
    assert pointers(report.rewrites) == ["/properties/either/oneOf"]
    assert pointers(report.guards) == ["/properties/set/uniqueItems"]
    assert pointers(report.warnings) == ["/properties/far/$ref"]
    assert check_constraint(params.constraint()) is report


def test_the_examples_in_the_docs():
    page = keyword_table.PAGE.read_text(encoding="utf-8")
    rows = re.findall(r"^\| [^|]+ \| `(\{.*\})` \| `(/.*)` \|$", page, re.MULTILINE)
    assert rows
    assert [(schema, refusal(schema).pointer) for schema, _ in rows] == rows
