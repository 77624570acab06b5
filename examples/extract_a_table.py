"""A whole job: a table of reviews in, a table of records out, and doubtful rows put aside.

python examples/extract_a_table.py [reviews.csv] > records.csv

The rows that a person should look at go to to_review.csv, with the reason.
"""

import csv
import sys
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field, ValidationError, field_validator

from structgen import (
    LLM,
    CompletionOutput,
    GuidedDecodingParams,
    IncompleteOutputError,
    Quote,
    SamplingParams,
)

# Choose it on rows whose answers you know: models differ in how sure they are.
LEAST_PROBABILITY = 0.5


class Record(BaseModel):
    product: Quote = Field(min_length=3, max_length=30, description="What was bought, in one word")
    sentiment: Literal["positive", "negative"]

    @field_validator("product")
    @classmethod
    def is_a_name(cls, product: str) -> str:
        if len(product.split()) > 2:
            raise ValueError("name only the thing that was bought, in one word")
        return product


# All rows begin with the instructions and the description of Record, which are read only once.
INSTRUCTIONS = "You read a customer's review, and say what was bought and how it was liked."


def conversation(review: str) -> list[dict[str, str]]:
    return [{"role": "system", "content": INSTRUCTIONS}, {"role": "user", "content": review}]


def params(review: str) -> SamplingParams:
    guided = GuidedDecodingParams(json=Record, source=review, close_on_limit=True)
    return SamplingParams(
        guided_decoding=guided, temperature=0, max_tokens=48, confidence=True, retries=2
    )


def doubt(output: CompletionOutput) -> str | None:
    """Why a person should look at the row."""
    try:
        _ = output.parsed
    except IncompleteOutputError as error:
        return str(error)
    except ValidationError as error:
        return f"refused after {output.tries} tries: {error.errors()[0]['msg']}"
    if output.steered:
        return f"may be cut short at {', '.join(output.steered)}"
    for pointer, field in output.fields.items():
        if field.probability < LEAST_PROBABILITY:
            return f"{pointer} has a probability of {field.probability:.2f}"
    return None


source = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).with_name("reviews.csv")
with source.open(encoding="utf-8-sig", newline="") as file:
    rows = list(csv.DictReader(file))
reviews = [row["review"] for row in rows]

with LLM("HuggingFaceTB/SmolLM2-135M-Instruct") as llm:
    results = llm.chat([*map(conversation, reviews)], [*map(params, reviews)], describe=True)

with open("to_review.csv", "w", encoding="utf-8", newline="") as file:
    trusted, doubtful = csv.writer(sys.stdout), csv.writer(file)
    trusted.writerow(["id", *Record.model_fields, "product_start", "product_end"])
    doubtful.writerow(["id", "review", "answer", "reason"])
    for row, result in zip(rows, results, strict=True):
        output = result.outputs[0]
        if reason := doubt(output):
            doubtful.writerow([row["id"], row["review"], output.text, reason])
        else:
            values = output.parsed.model_dump().values()
            trusted.writerow([row["id"], *values, *output.fields["/product"].span])

cached = sum(result.num_cached_tokens for result in results)
total = sum(len(result.prompt_token_ids) for result in results)
print(f"{cached} of {total} prompt tokens came from the cache", file=sys.stderr)
