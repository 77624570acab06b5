"""Masks that are late by a seeded draw, whatever the clock says."""

import random

import pytest

from structgen.engine import LLM
from structgen.runtime.manager import Manager
from tests.engine.models import save_tiny
from tests.engine.support import TAGS, Person, greedy, guided, is_idle, outputs

MODELS = {"llama": {}, "lfm2": {"layer_types": ["conv", "full_attention"]}, "mamba": {}}


@pytest.mark.parametrize("model_type", MODELS)
def test_sitting_out_steps_changes_no_output(model_type, tmp_path, monkeypatch):
    sampled = {"seed": 1, "frequency_penalty": 0.5}
    params = [guided(json=Person), guided(30, 1.0, sampled, json=TAGS), greedy(20)]
    params = [*params, guided(6, regex="[a-z]{3,}")] * 2
    prompts = [f"Request {index}" for index in range(len(params))]
    run, draw, num_late = Manager.run, random.Random(0), 0

    def often_late(manager, items, *more):
        nonlocal num_late
        late = [each for each in items if draw.random() < 0.3]
        num_late += len(late)
        return late + run(manager, [each for each in items if each not in late], *more)

    folder = save_tiny(tmp_path, model_type, **MODELS[model_type])
    with LLM(folder, device="cpu", in_process=True, max_num_seqs=5) as llm:
        expected = outputs(llm, prompts, params)
        monkeypatch.setattr(Manager, "run", often_late)
        assert outputs(llm, prompts, params) == expected
        assert num_late > 10 and is_idle(llm)
    assert {each.error for each in expected} == {None}
