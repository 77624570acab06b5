"""How well `confidence` tells right fields from wrong ones, what it costs, and what `retries` gain.

Intervals are 95%, from resampling the items.
"""

import argparse
import itertools
import random
import time
import warnings
from dataclasses import replace
from typing import Literal

import numpy as np
from pydantic import BaseModel, Field, ValidationError, field_validator, model_validator

from benchmarks.accuracy.items import HALVES, Item, load_items
from benchmarks.report import print_table
from structgen import LLM, ConstraintWarning, GuidedDecodingParams, SamplingParams
from structgen.fields.leaves import Leaf, document_at

RESAMPLES = 2000
SCORES = ("probability", "Logprobs, summed", "Logprobs, mean")


def params_of(item, **sampling):
    kind = {"choice": item.labels} if item.labels else {"json": item.schema}
    guided = GuidedDecodingParams(**kind, close_on_limit=True)
    return SamplingParams(temperature=0, max_tokens=96, guided_decoding=guided, **sampling)


def pointers(expected, pointer=""):
    """In the order of `Item.marks`."""
    if not isinstance(expected, dict):
        return [pointer]
    return [each for key in expected for each in pointers(expected[key], f"{pointer}/{key}")]


def scored_fields(item, output, tokenizer):
    """For each field that was written, whether it is right, and then its `SCORES`."""
    data = output.text.encode()
    leaves = [Leaf("", 0, 0, len(data))] if item.labels else document_at(data, 0, True)[0]
    spans = {leaf.pointer: leaf for leaf in leaves}
    ids = output.token_ids
    ends = [len(tokenizer.decode(ids[: count + 1]).encode()) for count in range(len(ids))]
    logprobs = [step[each].logprob for step, each in zip(output.logprobs, ids, strict=True)]
    for pointer, (_, right) in zip(pointers(item.expected), item.marks(output.text), strict=True):
        if leaf := spans.get(pointer):
            tokens = zip([0, *ends], ends, logprobs, strict=False)
            own = [each for start, end, each in tokens if start < leaf.end and end > leaf.start]
            yield right, output.fields[pointer].probability, sum(own), np.mean(own)


def auroc(right, scores):
    """The chance that a right field scores above a wrong one."""
    return (np.sign(scores[right][:, None] - scores[~right]).mean() + 1) / 2


def confident_half(right, scores):
    return right[np.argsort(-scores, kind="stable")[: len(scores) // 2]].mean()


def interval(groups, measure):
    """In percent, with half the width of its interval. Each group is one item's rows."""
    draws = np.random.default_rng(0).integers(len(groups), size=(RESAMPLES, len(groups)))
    found = [measure(np.concatenate([groups[each] for each in draw])) for draw in draws]
    low, high = np.quantile(found, [0.025, 0.975])
    return f"{100 * measure(np.concatenate(groups)):.1f} ± {50 * (high - low):.1f}"


def confidence(llm, items):
    params = [params_of(item, confidence=True, logprobs=0) for item in items]
    results = llm.chat([item.messages() for item in items], params, use_tqdm=False)
    groups = [
        np.array(rows)
        for item, result in zip(items, results, strict=True)
        if (rows := list(scored_fields(item, result.outputs[0], llm.get_tokenizer())))
    ]

    def of(measure, column):
        return lambda rows: measure(rows[:, 0] > 0, rows[:, column])

    def row(column, name):
        def lead(rows):
            return of(auroc, 1)(rows) - of(auroc, column)(rows)

        measures = [interval(groups, of(each, column)) for each in (auroc, confident_half)]
        return [name, *measures, interval(groups, lead) if column > 1 else ""]

    every = np.concatenate(groups)
    print_table(
        f"Confidence: {len(every)} fields of {len(groups)} items, {every[:, 0].mean():.1%} right",
        ["Score", "AUROC", "Right in the most confident half", "AUROC that probability gains"],
        itertools.starmap(row, enumerate(SCORES, 1)),
    )


def cost(llm, items):
    """Processor time with and without, in turns, reading `.fields` too. The prompts are cached."""
    seconds = {False: [], True: []}
    for weighed in (False, *[False, True, True, False] * 2):
        params = [params_of(item, confidence=weighed) for item in items]
        start = time.process_time()
        for result in llm.chat([item.messages() for item in items], params, use_tqdm=False):
            _ = weighed and result.outputs[0].fields
        seconds[weighed].append(time.process_time() - start)
    ratio = np.median(seconds[True]) / np.median(seconds[False][1:])
    print_table(
        "Cost of confidence", ["Batch", "Time, against none"], [[len(items), f"{ratio:.3f}"]]
    )


class Customer(BaseModel):
    name: str = Field(max_length=30)
    city: str = Field(max_length=20)

    @field_validator("name")
    def has_two_parts(cls, name):
        assert len(name.split()) == 2, "give the first name and the last name"
        return name


class Order(BaseModel):
    number: str = Field(max_length=16)
    customer: Customer
    quantity: int
    unit_price: int
    total: int
    currency: Literal["EUR", "USD", "GBP"]

    @field_validator("number")
    def has_its_prefix(cls, number):
        assert number[:3] == "PO-" and number[3:].isdigit(), "the number is PO- and then digits"
        return number

    @model_validator(mode="after")
    def adds_up(self):
        assert self.quantity * self.unit_price == self.total, "quantity * unit_price must be total"
        return self


ORDERS = (
    "Order {number}: {name} of {city} bought {quantity} {goods} at {unit_price} {money} each, "
    "{total} in all.",
    "We billed {name} {total} {money} for {goods}. They cost {unit_price} apiece, and {quantity} "
    "went to {city} under {number}.",
    "{city}, re {number}. Dear {name}, your {total} {money} have arrived. At {unit_price} each, "
    "that pays for {quantity} {goods}.",
    "Ship {quantity} {goods} to {city} by the 14th (ref. {number}, box 7). {name} paid {total} "
    "{money}, or {unit_price} a piece.",
)


def orders(count):
    """Made from model-written templates. Each text states every value."""
    draw = random.Random(0)
    for template in itertools.islice(itertools.cycle(ORDERS), count):
        first = draw.choice(["Mira", "Tomas", "Aiko", "Femi", "Lena", "Ravi"])
        name = f"{first} {draw.choice(['Holt', 'Okafor', 'Brandt', 'Silva', 'Novak'])}"
        customer = {"name": name, "city": draw.choice(["Leeds", "Porto", "Graz", "Tulsa"])}
        currency, money = draw.choice([("EUR", "euros"), ("USD", "dollars"), ("GBP", "pounds")])
        quantity, price = draw.randint(2, 12), draw.randint(3, 60)
        order = {"number": f"PO-{draw.randint(1000, 9999)}", "customer": customer}
        order |= {"quantity": quantity, "unit_price": price, "total": quantity * price}
        goods = draw.choice(["lamps", "chairs", "kettles"])
        text = template.format(**order, **customer, money=money, goods=goods)
        form = "Use the keys number, customer (name, city), quantity, unit_price, total, currency."
        expected = order | {"currency": currency}
        yield Item(
            "extraction", "report", "Extract the order as JSON.", form, text, expected, Order
        )


def passes(output):
    try:
        return output.parsed is not None
    except ValidationError:
        return False


def retries(llm, items, most):
    def run(some, retries):
        params = [replace(params_of(item, retries=retries), max_tokens=160) for item in some]
        results = llm.chat([item.messages() for item in some], params, use_tqdm=False)
        return [result.outputs[0] for result in results]

    def marks(item, output):
        right = [right for _, right in item.marks(output.text)]
        return [passes(output), all(right), np.mean(right)]

    first = run(items, 0)
    refused = [item for item, output in zip(items, first, strict=True) if not passes(output)]
    mended = iter(run(refused, most))
    last = [output if passes(output) else next(mended) for output in first]
    groups = [
        np.array([marks(item, before) + marks(item, after)], dtype=float)
        for item, before, after in zip(items, first, last, strict=True)
    ]

    def row(name, weights):
        columns = [np.kron(weights, unit) for unit in np.eye(3)]
        return [name, *(interval(groups, lambda rows, w=w: (rows @ w).mean()) for w in columns)]

    print_table(
        f"Retries: {len(items)} orders, {np.mean([each.tries for each in last]):.2f} tries each",
        ["retries", "Pass the validators", "Wholly right", "Right fields"],
        [row(0, [1, 0]), row(most, [0, 1]), row("Gain", [-1, 1])],
    )


def main():
    parts = ["confidence", "retries", "cost"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--half", choices=HALVES, default="report")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--orders", type=int, default=40)
    parser.add_argument("--batch", type=int, default=16, help="for the cost")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", ConstraintWarning)  # that validators may refuse an output
    items = [item for item in load_items() if item.half == arguments.half]
    with LLM(arguments.model, dtype=arguments.dtype, in_process=True) as llm:
        if "confidence" in arguments.only:
            confidence(llm, items)
        if "retries" in arguments.only:
            retries(llm, list(orders(arguments.orders)), 2)
        if "cost" in arguments.only:
            cost(llm, items[: arguments.batch])


if __name__ == "__main__":
    main()
