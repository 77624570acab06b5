"""Forward passes for a record with long keys and fixed whitespace, with and without jumps.

A random model spells keys in odd, short tokens, which flatters jumping. So the saving is also
given against one pass for each token of the jumped output.
"""

import argparse

from pydantic import BaseModel, Field

from benchmarks import engine_models
from benchmarks.report import percent, print_table
from structgen import LLM, GuidedDecodingParams, SamplingParams


class Shipment(BaseModel):
    customer_identification_number: int = Field(ge=0, le=999_999)
    recipient_full_legal_name: str = Field(max_length=24)
    destination_city_or_municipality: str = Field(max_length=24)
    total_declared_weight_in_kilograms: int = Field(ge=0, le=999)
    requires_signature_on_delivery: bool


PROMPTS = [
    f"Customer {number} sends {weight} kg to {name} in {city}. The shipment as JSON:"
    for number, weight, name, city in [
        (48213, 12, "Ada Lovelace", "London"),
        (907, 3, "Alan Turing", "Manchester"),
        (550120, 240, "Grace Hopper", "New York"),
        (31, 75, "Emmy Noether", "Erlangen"),
    ]
]


def count_passes(llm, jump_forward):
    """One request at a time, so that no two share a pass."""
    guided = GuidedDecodingParams(json=Shipment, disable_any_whitespace=True)
    params = SamplingParams(temperature=0, guided_decoding=guided, jump_forward=jump_forward)
    before = llm.stats()
    for prompt in PROMPTS:
        (result,) = llm.generate(prompt, params, use_tqdm=False)
        Shipment.model_validate_json(result.outputs[0].text)
    after = llm.stats()
    passes = after.forward_passes - before.forward_passes
    return passes, after.generated_tokens - before.generated_tokens


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    engine_models.add_arguments(parser)
    arguments = parser.parse_args()
    with (
        engine_models.model_folder(arguments) as folder,
        LLM(folder, device=arguments.device, dtype=engine_models.dtype(arguments)) as llm,
    ):
        plain, plain_tokens = count_passes(llm, False)
        passes, tokens = count_passes(llm, True)
    print_table(
        f"{len(PROMPTS)} records; {engine_models.describe(arguments)}",
        ["Jump-forward", "Tokens", "Forward passes", "Fewer than without", "Fewer than its tokens"],
        [
            ["off", plain_tokens, plain, "-", "-"],
            [
                "on",
                tokens,
                passes,
                percent(plain - passes, plain),
                percent(tokens - passes, tokens),
            ],
        ],
    )


if __name__ == "__main__":
    main()
