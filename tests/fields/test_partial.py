import datetime
import json
from typing import Literal

import pytest
from pydantic import BaseModel, Field

from structgen import GuidedDecodingParams
from structgen.fields.partial import GrowingText


def partials(text, kind):
    growing = GrowingText(GuidedDecodingParams(json=kind).constraint())
    growing.pieces += text
    # Backwards too, since a caller may read the deltas in any order.
    found = [growing.parse(count, count == len(text)) for count in range(len(text) + 1)]
    assert [growing.parse(count, False) for count in range(len(text))[::-1]] == found[-2::-1]
    return found


@pytest.mark.parametrize(
    "value", [{"a": ['é"\n😀', -1.5e-30, True, None], "b": {"c": 10**30}}, 'x"😀', [[], {}]]
)
def test_every_start_of_a_document_parses(value):
    found = partials(json.dumps(value), {})
    assert found[0] is None and found[-1] == value
    assert {type(partial) for partial in found[1:]} == {type(value)}


def test_only_free_text_is_shown_before_it_is_whole():
    class Order(BaseModel):
        count: int
        size: Literal["large", "larger"]
        day: datetime.date
        code: str = Field(pattern="^[A-Z]+$")
        prices: list[float]
        paid: bool
        note: str = Field(max_length=9)

    order = {"count": 99, "size": "larger", "day": "2024-12-31", "code": "AB"}
    order |= {"prices": [1.25, -3e-7], "paid": False, "note": "Hi"}
    seen = {}
    for partial in partials(json.dumps(order), Order)[1:]:
        for key, value in partial.items():
            seen.setdefault(key, {})[repr(value)] = value
    assert {key: list(values.values()) for key, values in seen.items()} == {
        **{key: [value] for key, value in order.items()},
        "prices": [[], [1.25], [1.25, -3e-7]],
        "note": ["", "H", "Hi"],
    }
    assert partials("120", int) == [None, None, None, 120]
