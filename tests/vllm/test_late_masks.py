"""Masks that are late by a seeded draw, with a sliding window and no prefix cache to lean on."""

import json
import random
import shutil

import pytest

from structgen.vocabulary.mask import token_ids_of
from tests.vllm.engines import RECORD, generate, request, sampling_params, slow, start_engine
from tests.vllm.processes import environment


def with_late_masks(llm, requests, share, can_repeat=True):
    """The outputs, and the numbers of late masks, of tokens computed and of preemptions."""
    scheduler = llm.llm_engine.engine_core.engine_core.scheduler
    manager, draw = scheduler.structured_output_manager._structgen.manager, random.Random(0)
    run, schedule, preempt, counts = (
        manager.run,
        scheduler.schedule,
        scheduler._preempt_request,
        [0] * 3,
    )

    def often_late(records, work, batch=0, grace=0):
        in_a_step = batch and work.__name__ == "find_masks"
        late = [each for each in records if in_a_step and draw.random() < share]
        for each in late:
            each.rows.clear()
        counts[0] += len(late)
        # No other mask is late, however busy the machine is.
        return late + run([each for each in records if each not in late], work, batch, 60)

    def noted(*arguments, **named):
        counts[2] += 1
        preempt(*arguments, **named)

    def counted(*arguments):
        step = schedule(*arguments)
        counts[1] += step.total_num_scheduled_tokens
        return step

    manager.run, scheduler.schedule = often_late, counted
    scheduler.structured_output_manager._structgen._pacer.can_repeat = can_repeat
    scheduler._preempt_request = noted
    try:
        return generate(llm, requests), *counts
    finally:
        manager.run, scheduler.schedule, scheduler._preempt_request = run, schedule, preempt


def with_late_verdicts(llm, one, is_late):
    """The tokens with their logprobs, and how many tokens the masks allowed in each second try."""
    scheduler = llm.llm_engine.engine_core.engine_core.scheduler
    manager, tried, allowed = scheduler.structured_output_manager._structgen.manager, set(), []
    run = manager.run

    def late_once(records, work, batch=0, grace=0):
        if is_late and work.__name__ == "accept":
            if (place := len(records[0].guide.token_ids)) not in tried:
                tried.add(place)
                return list(records)
            allowed.append(len(token_ids_of(records[0].rows[0].words)))
        return run(records, work, batch, 60)

    manager.run = late_once
    try:
        (result,) = llm.generate(one[0], sampling_params(*one[1:]), use_tqdm=False)
    finally:
        manager.run = run
    return [
        {i: round(it.logprob, 3) for i, it in row.items()} for row in result.outputs[0].logprobs
    ], allowed


def with_parking(llm, requests, parks):
    """The outputs, and the number of tokens that no guide saw in their step."""
    scheduler = llm.llm_engine.engine_core.engine_core.scheduler
    host, attended = scheduler.structured_output_manager._structgen, []
    confirm = host.confirm
    host.confirm = lambda *arguments: attended.append(1) or confirm(*arguments)
    if not parks:
        host.parking.park = lambda request: None
    try:
        outputs = generate(llm, requests)
        assert not (host.parking.nodes or host.parking.tracks or host.parking.attended)
        return outputs, sum(len(each.token_ids) for each in outputs) - len(attended)
    finally:
        del host.confirm
        vars(host.parking).pop("park", None)


@pytest.mark.parametrize(
    ("runner", "length"),
    [pytest.param("torch", 80, id="sync"), pytest.param("triton", 36, id="async", marks=slow)],
)
def test_a_late_mask_costs_one_token_and_changes_nothing(tiny_model, tmp_path, runner, length):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    config |= {"architectures": ["MistralForCausalLM"], "model_type": "mistral"}
    (folder / "config.json").write_text(json.dumps(config | {"sliding_window": 8}))
    # A stop string keeps its steps from being lookups.
    common = {"regex": "[a-z ]{999}", "max_tokens": length, "stop": ["#"]}
    requests = [
        request(**common),
        request(seed=1, frequency_penalty=0.5, prompt_logprobs=1, **common),
    ]
    env = environment(runner, VLLM_ENABLE_V1_MULTIPROCESSING="0")
    settings = {"enable_prefix_caching": False, "max_num_seqs": 2, "max_model_len": 200}
    with start_engine(str(folder), tmp_path / "log", env, **settings) as engine:
        expected, _, own, _ = engine.run(with_late_masks, requests, 0)
        outputs, late, computed, preempted = engine.run(with_late_masks, requests, 0.2)
        # As for a model with recurrent layers.
        fallback, *_, preempted_then = engine.run(with_late_masks, requests, 0.4, False)
        weighed = request(seed=4, logprobs=2, **common | {"max_tokens": 4})
        logprobs, _ = engine.run(with_late_verdicts, weighed, False)
        assert engine.run(with_late_verdicts, weighed, True) == (logprobs, [1] * 4)
        known = [
            request(json=RECORD, seed=2, max_tokens=length),
            request(regex="[a-z ]*0", seed=3, max_tokens=170, options={"close_on_limit": True}),
        ][: 2 if runner == "torch" else 1]
        *_, (unparked, none) = (engine.run(with_parking, known, False) for _ in range(4))
        parked, many = engine.run(with_parking, known, True)
    assert parked == unparked and none == 0 and many > 10
    assert fallback == expected and preempted_then
    assert outputs == expected and len(expected[0].token_ids) == length
    assert late > 5 and not preempted and computed == own + late
