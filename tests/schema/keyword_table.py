"""The table of keywords in docs/json-schema.md.

Rewrite it with `python -m tests.schema.keyword_table`.
"""

import re
import warnings
from functools import cache
from pathlib import Path

from benchmarks.judge import judge_of
from structgen import ConstraintError, ConstraintWarning
from structgen.grammar import check_constraint
from tests import toy
from tests.schema.keyword_cases import CASES, DRAFTS

PAGE = Path(__file__).parents[2] / "docs" / "json-schema.md"
_TABLE = re.compile(r"^\| Keyword \| Drafts \|.*\n(?:\|.*\n)*", re.MULTILINE)
_DRAFT_NAMES = {2019: "2019-09", 2020: "2020-12"}


@cache
def verdicts(index, draft):
    """The schema under this draft, and the validators' verdict on each document."""
    schema = {"$schema": DRAFTS[draft], **CASES[index].schema}
    judge = judge_of(schema)
    return schema, {data: judge(data)[0] for data in map(toy.data_of, CASES[index].documents)}


@cache
def result(index, backend):
    """A cell of the table for one case, and what was judged wrongly."""
    wrong, guarded = [], False
    for draft in CASES[index].drafts:
        schema, expected = verdicts(index, draft)
        try:
            with warnings.catch_warnings(action="ignore", category=ConstraintWarning):
                grammar = toy.compiled(schema, backend=backend, extra_keys=True, key_order="any")
        except ConstraintError as error:
            return "refused", [(draft, str(error))]
        assert grammar.backend == backend
        guarded |= bool(check_constraint(grammar.constraint).guards)
        wrong += [
            (draft, data, verdict)
            for data, verdict in expected.items()
            if toy.under_masks(grammar, data) != (verdict == "valid")
        ]
    return "wrong" if wrong else "guard" if guarded else "yes", wrong


def table():
    lines = [["Keyword", "Drafts", "Enforced"], ["---"] * 3]
    for row in dict.fromkeys(case.keywords for case in CASES):
        indices = [index for index, case in enumerate(CASES) if case.keywords == row]
        drafts = sorted({draft for index in indices for draft in CASES[index].drafts})
        ends = dict.fromkeys(_DRAFT_NAMES.get(d, str(d)) for d in (drafts[0], drafts[-1]))
        worst = max(
            (result(index, backend)[0] for index in indices for backend in toy.BACKENDS),
            key=["yes", "guard", "refused", "wrong"].index,
        )
        span = "all" if drafts == list(DRAFTS) else " to ".join(ends)
        lines.append([", ".join(f"`{keyword}`" for keyword in row.split()), span, worst])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def fresh_page():
    page, count = _TABLE.subn(lambda _: table(), PAGE.read_text(encoding="utf-8"))
    assert count == 1, f"{PAGE} has lost its table"
    return page


if __name__ == "__main__":
    PAGE.write_text(fresh_page(), encoding="utf-8")
