"""A field that code we cannot see may refuse gets a warning that names it."""

import dataclasses
import ipaddress
from collections import deque
from decimal import Decimal
from pathlib import Path
from typing import Annotated

import annotated_types
import pydantic as p
import pytest
from pydantic_core import core_schema
from pydantic_extra_types.color import Color
from pydantic_extra_types.country import CountryAlpha2
from pydantic_extra_types.isbn import ISBN
from pydantic_extra_types.mac_address import MacAddress

from structgen import GuidedDecodingParams
from structgen.grammar import check_constraint


class Sku(str):
    @classmethod
    def __get_pydantic_core_schema__(cls, source, handler):
        return core_schema.no_info_after_validator_function(cls, core_schema.str_schema())


class Span(p.BaseModel):
    start: int
    end: int

    @p.model_validator(mode="after")
    def ordered(self):
        return self


@dataclasses.dataclass
class Point:
    x: int

    def __post_init__(self):
        pass


class Plain(p.BaseModel):
    again: "Plain | None" = None
    _private: int = 0


def warnings_of(annotation):
    return check_constraint(GuidedDecodingParams(json=annotation).constraint()).warnings


def holding(annotation):
    return p.create_model("Holder", other=(int, ...), field=(annotation, ...))


@pytest.mark.parametrize(
    ("annotation", "name"),
    [
        (Color, "Color"),
        (MacAddress, "MacAddress"),
        (list[CountryAlpha2] | None, "CountryAlpha2"),
        (dict[ISBN, int], "ISBN"),
        (Sku, "Sku"),
        (Span, "Span.ordered"),
        (tuple[Span, Span], "Span.ordered"),
        (Point, "Point.__post_init__"),
        (Annotated[int, p.AfterValidator(lambda value: value)], "<lambda>"),
        (Annotated[int, annotated_types.Predicate(bool)], "Predicate"),
        (p.FilePath, "FilePath"),
        (p.ImportString, "ImportString"),
        (p.Json[list[int]], "Json"),
    ],
)
def test_the_warning_names_the_field_and_the_validator(annotation, name):
    [warning] = warnings_of(holding(annotation))
    assert warning.startswith("/properties/field: not enforced")
    assert name in warning
    [at_the_root] = warnings_of(annotation)
    assert name in at_the_root


@pytest.mark.parametrize(
    "annotation",
    [
        *(Plain, Path, Decimal, deque[int], ipaddress.IPv4Network, p.HttpUrl, p.EmailStr),
        *(p.SecretStr, p.ByteSize, p.Base64Str, Annotated[int | float, p.Field(gt=0)]),
    ],
)
def test_a_type_that_the_schema_covers_gets_none(annotation):
    assert warnings_of(holding(annotation)) == ()
