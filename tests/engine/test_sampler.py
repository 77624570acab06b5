import random

import pytest
import torch
from transformers import (
    MinPLogitsWarper,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from structgen.engine.messages import Sampling
from structgen.engine.sampler import NO_TOKEN, sample

DRAWS = 2000


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"),
    [(1.0, 0, 1.0), (0.5, 7, 1.0), (1.0, 0, 0.6), (2.0, 40, 0.8), (9.0, 0, 0.9), (1.0, 5000, 0.5)],
)
def test_the_distribution_is_that_of_transformers(temperature, top_k, top_p):
    logits = 3 * torch.randn(1, 1000, generator=torch.Generator().manual_seed(0))
    logits[0, ::3] = -torch.inf
    warped = TemperatureLogitsWarper(temperature)(None, logits)
    warped = TopKLogitsWarper(top_k or 1000)(None, warped)
    expected = TopPLogitsWarper(top_p)(None, warped).softmax(-1)[0]

    samplings = [Sampling(temperature, top_k, top_p, (i + 0.5) / DRAWS) for i in range(DRAWS)]
    tokens = torch.tensor(sample(logits.repeat(DRAWS, 1), samplings))
    assert expected[tokens].min() > 0
    assert (torch.bincount(tokens, minlength=1000) / DRAWS - expected).abs().max() <= 1.01 / DRAWS


def test_min_p_is_that_of_transformers():
    logits = 3 * torch.randn(1, 1000, generator=torch.Generator().manual_seed(0))
    expected = MinPLogitsWarper(0.1)(None, logits / 2).softmax(-1)[0]
    samplings = [Sampling(2.0, uniform=(i + 0.5) / DRAWS, min_p=0.1) for i in range(DRAWS)]
    tokens = torch.tensor(sample(logits.repeat(DRAWS, 1), samplings))
    assert expected[tokens].min() > 0
    assert (torch.bincount(tokens, minlength=1000) / DRAWS - expected).abs().max() <= 1.01 / DRAWS


def test_a_row_does_not_depend_on_its_neighbours():
    draw = random.Random(0)
    logits = 3 * torch.randn(60, 2000, generator=torch.Generator().manual_seed(1))
    samplings = [
        Sampling(
            draw.choice([0, 0.7, 5]), draw.choice([0, 1, 900]), draw.choice([1, 0.9]), draw.random()
        )
        for _ in logits
    ]
    alone = [
        sample(row[None].clone(), [each])[0] for row, each in zip(logits, samplings, strict=True)
    ]
    assert sample(logits, samplings) == alone


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_extreme_settings_never_pick_a_masked_token(dtype):
    logits = torch.tensor([-torch.inf, 1.0, 60000.0, 2.0, -torch.inf], dtype=dtype)
    samplings = [
        Sampling(temperature, 0, top_p, uniform, banned=(2,))
        for temperature in (1e-9, 1e-4, 1e300)
        for top_p in (1e-300, 1.0)
        for uniform in (0.0, 1 - 2**-53)
    ]
    assert set(sample(logits.repeat(len(samplings), 1), samplings)) <= {1, 3}


def test_a_row_without_numbers_has_no_token():
    logits = torch.tensor([[torch.nan, 0.0], [-torch.inf, -torch.inf], [0.0, 1.0]])
    samplings = [Sampling(1.0, 0, 0.5, 0.5)] * 3
    assert sample(logits, samplings) == [NO_TOKEN, NO_TOKEN, 1]
