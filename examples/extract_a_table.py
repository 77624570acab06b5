"""A whole job: a table of reviews in, a table of records out.

python examples/extract_a_table.py [reviews.csv] > records.csv
"""

import csv
import sys
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field

from structgen import LLM, GuidedDecodingParams, IncompleteOutputError, SamplingParams


class Record(BaseModel):
    product: str = Field(max_length=30, description="What was bought, in one word")
    sentiment: Literal["positive", "negative"]


# All rows begin with the instructions and the description of Record, which are read only once.
INSTRUCTIONS = "You read a customer's review, and say what was bought and how it was liked."
PARAMS = SamplingParams(
    guided_decoding=GuidedDecodingParams(json=Record, close_on_limit=True),
    temperature=0,
    max_tokens=48,
    frequency_penalty=0.2,  # A small model may otherwise loop inside a string.
)


def conversation(row: dict[str, str]) -> list[dict[str, str]]:
    return [{"role": "system", "content": INSTRUCTIONS}, {"role": "user", "content": row["review"]}]


source = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).with_name("reviews.csv")
with source.open(encoding="utf-8-sig", newline="") as file:
    rows = list(csv.DictReader(file))

with LLM("HuggingFaceTB/SmolLM2-135M-Instruct") as llm:
    results = llm.chat([conversation(row) for row in rows], PARAMS, describe=True)

writer = csv.DictWriter(sys.stdout, ["id", *Record.model_fields, "error"])
writer.writeheader()
for row, result in zip(rows, results, strict=True):
    try:
        writer.writerow({"id": row["id"], **result.outputs[0].parsed.model_dump()})
    except IncompleteOutputError as error:
        writer.writerow({"id": row["id"], "error": str(error)})

cached = sum(result.num_cached_tokens for result in results)
total = sum(len(result.prompt_token_ids) for result in results)
print(f"{cached} of {total} prompt tokens came from the cache", file=sys.stderr)
