"""Constraints after reasoning, beside real drafters and with jump-forward, on vLLM's GPU runner."""

import json
import re
import shutil
from itertools import chain
from pathlib import Path

import pytest

from structgen.tool_formats import Tool, ToolUse
from tests.vllm.engines import (
    PERMUTATION,
    RECORD,
    generate,
    input_processor,
    metric,
    request,
    slow,
    start_engine,
)
from tests.vllm.processes import environment
from tests.vllm.test_late_masks import with_late_masks

END = "</think>"
DOCUMENT = '{"name": "fox", "count": 20, "state": "paid"}'
SENTENCE = "the quick brown fox jumps over the lazy dog; customer reference number: "
ALONE = {"speculative_config": {"method": "structgen", "num_speculative_tokens": 6}}
BESIDE = {"additional_config": {"structgen": {"jump_forward": True}}}
COMMON = {
    "reasoning_parser": "deepseek_r1",
    "worker_cls": "cpu_harness.scripted.CopyingWorker",
    "max_num_seqs": 20,
    "max_model_len": 200,
}


def wants(text, **settings):
    return request(f"<think>{text}<think>", **settings)


def write_eagle(model, folder):
    """One layer with random weights."""
    import torch
    from safetensors.torch import load_file, save_file

    shutil.copytree(model, folder)
    config = json.loads(Path(model, "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 1}))
    weights = {
        name.removeprefix("model."): tensor
        for name, tensor in load_file(folder / "model.safetensors").items()
        if name.startswith("model.layers.0.") and "input_layernorm" not in name
    }
    shape = config["hidden_size"], 2 * config["hidden_size"]
    weights["fc.weight"] = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    save_file(weights, folder / "model.safetensors")
    return str(folder)


@pytest.fixture(
    scope="module",
    params=["structgen", *(pytest.param(name, marks=slow) for name in ("suffix", "eagle"))],
)
def engine(request, tiny_model, tmp_path_factory):
    folder, method = tmp_path_factory.mktemp(request.param), request.param
    drafter = {"method": method, "num_speculative_tokens": 4}
    if method == "eagle":
        drafter["model"] = write_eagle(tiny_model, folder / "eagle")
    settings = ALONE if method == "structgen" else {"speculative_config": drafter, **BESIDE}
    env = environment("triton", VLLM_ENABLE_V1_MULTIPROCESSING="0")
    with start_engine(tiny_model, folder / "log", env, **settings, **COMMON) as engine:
        assert engine.run(lambda llm: llm.llm_engine.vllm_config.scheduler_config.async_scheduling)
        engine.method = method
        yield engine


def in_steps(llm, requests, drafts=True, jumps=True, late=0.0):
    """The outputs, and the tokens that each step gave each request."""
    scheduler = llm.llm_engine.engine_core.engine_core.scheduler
    admission = scheduler.structured_output_manager._structgen.admission
    schedule, update, steps = scheduler.schedule, scheduler.update_from_output, {}

    def without_drafts(*arguments):
        for each in scheduler.running:
            each.spec_token_ids = []
        return schedule(*arguments)

    def noted(*arguments):
        outputs = update(*arguments)
        for output in (each for client in outputs.values() for each in client.outputs):
            if output.new_token_ids:
                number = int(output.request_id.partition("-")[0])
                steps.setdefault(number, []).append(
                    llm.get_tokenizer().decode(output.new_token_ids)
                )
        return outputs

    scheduler.schedule = schedule if drafts else without_drafts
    scheduler.update_from_output, admission._jumps = noted, jumps
    try:
        outputs, num_late, *_ = with_late_masks(llm, requests, late)
        assert num_late or not late
        return outputs, [steps[number] for number in sorted(steps)]
    finally:
        scheduler.schedule, scheduler.update_from_output, admission._jumps = schedule, update, True


def ways(engine):
    """With jump-forward and, where there is another drafter, without."""
    return (True,) if engine.method == "structgen" else (True, False)


@slow
def test_drafts_change_no_output(engine):
    closing = {"options": {"close_on_limit": True}, "max_tokens": 14}
    cases = [
        (wants(f"fox{END}\n\n{DOCUMENT}", json=RECORD), re.escape(f"fox{END}\n\n{DOCUMENT}")),
        # The drafts go on past the end of reasoning, into what the constraint bans.
        (wants(f"the dog{END}the dog", regex="[0-9]{2}"), f"the dog{END}\n*[0-9]{{2}}"),
        (wants(f'{END}["a", "b", "a", "c"]', json=PERMUTATION), rf'{END}\["a", "b", "[cd]".*\]'),
        (wants(f"a;{END}7;7;7;7;7", regex="7;7;7(;7){0,4}", stop=";"), f"a;{END}7;7;7"),
        (wants(f"{END}({SENTENCE})", regex=r"\([^()]+\)", **closing), rf"{END}\(the quick.*\)"),
        (wants(f"dog{END}1234", regex="[0-9]{3}"), f"dog{END}123"),
        (wants("the fox", regex="[0-9]{2}"), f"the fox{END}\n*[0-9]{{2}}"),
        (wants(f"the{END} fox"), f"the{END} fox"),
    ]
    requests = [each for each, _ in cases]
    expected, _ = engine.run(in_steps, requests, False)
    for output, (_, pattern) in zip(expected, cases, strict=True):
        assert re.fullmatch(f"(?s){pattern}", output.text), output
    assert [each.stop_reason for each in expected[3:5]] == [";", "close_on_limit"]
    for jumps in ways(engine):
        outputs, steps = engine.run(in_steps, requests, True, jumps)
        assert outputs == expected and len(steps[0]) < len(expected[0].token_ids)
        if engine.method != "structgen":
            assert any(END in text[:-1] for each in steps for text in each), steps
        assert engine.run(in_steps, requests, True, jumps, 0.5)[0] == expected


def test_a_call_takes_fewer_passes(engine):
    use = ToolUse("hermes", [Tool("number", RECORD), Tool("customer", {})])
    call = f'{END}<tool_call>\n{{"name": "number", "arguments": {DOCUMENT}}}\n</tool_call>'
    requests = [wants(call, structural_tag=use.structural_tag())]
    engine.run(in_steps, requests)  # On a busy machine, a cold cache may cost a jump.
    (output,), (steps,) = engine.run(in_steps, requests)
    assert output.text == call and len(steps) < 0.6 * len(output.token_ids), steps


def test_forced_text_is_in_the_tokenizers_own_tokens_unless_another_drafter_runs(engine):
    forced = request(END, regex=f"{SENTENCE}[0-9]")
    (output,), (steps,) = engine.run(in_steps, [forced])
    assert re.fullmatch(f"{SENTENCE}[0-9]", output.text)
    if engine.method == "structgen":
        *usual, _ = engine.run(lambda llm: llm.get_tokenizer().encode(SENTENCE))
        assert output.token_ids[: len(usual)] == usual and len(steps) <= len(usual) / 2
    else:
        assert [output] == engine.run(in_steps, [forced], False, False)[0]


def slots_by_step(llm, requests):
    """The outputs, and for each step after the prefill, every request's number of draft slots."""
    scheduler = llm.llm_engine.engine_core.engine_core.scheduler
    schedule, slots = scheduler.schedule, []

    def noted(*arguments):
        step = schedule(*arguments)
        if step.num_scheduled_tokens and not step.scheduled_new_reqs:
            slots.append([count - 1 for count in step.num_scheduled_tokens.values()])
        return step

    scheduler.schedule = noted
    try:
        return with_late_masks(llm, requests, 0)[0], slots
    finally:
        scheduler.schedule = schedule


@slow
def test_slots_are_for_all_or_none_and_only_in_small_batches_that_can_use_them(engine):
    if engine.method != "structgen":
        pytest.skip("another drafter keeps its slots")
    record = wants(END + DOCUMENT, json=RECORD, seed=0)
    _, slots = engine.run(slots_by_step, [wants(SENTENCE, max_tokens=4)])
    assert {*chain(*slots)} == {0}
    engine.run(generate, [record] * 3)  # Its steps are lookups from now on, so none is late.
    # The batch shrinks past the limit while the record is being written.
    others = [wants(SENTENCE, max_tokens=count) for count in (8, *[3] * 15)]
    (output, *_), slots = engine.run(slots_by_step, [record, *others])
    assert output.text == END + DOCUMENT
    assert [0] * 17 in slots and [6, 6] in slots
    assert all(len({*each}) == 1 and (len(each) <= 16 or not any(each)) for each in slots)


@slow
def test_jump_forward_without_async_scheduling_in_a_worker_process(tiny_model, tmp_path):
    settings = {"async_scheduling": False, "distributed_executor_backend": "mp", **ALONE, **COMMON}
    with start_engine(tiny_model, tmp_path / "log", environment("triton"), **settings) as engine:
        requests = [wants(END + DOCUMENT, json=RECORD), wants(SENTENCE, max_tokens=3)]
        engine.run(generate, requests)
        record, free = engine.run(generate, requests)
        accepted = engine.run(metric, "vllm:spec_decode_num_accepted_tokens")
    assert record.text == END + DOCUMENT and len(free.token_ids) == 3
    assert accepted > len(record.token_ids) / 2


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (BESIDE, "give it a speculative method"),
        ({"additional_config": {"structgen": {"jump_forward": 8}}}, "must be true or false"),
        (ALONE | {"structured_outputs_config": {"backend": "xgrammar"}}, "leave the backend"),
        (BESIDE | {"speculative_config": {"draft_sample_method": "probabilistic"}}, "'greedy'"),
    ],
)
def test_jump_forward_is_refused_where_it_cannot_work(fresh, tiny_model, settings, cause):
    def case():
        import cpu_harness.platform

        cpu_harness.platform.MODE = "triton"
        if "draft_sample_method" in settings.get("speculative_config", ()):
            drafter = {"method": "draft_model", "model": tiny_model, "num_speculative_tokens": 2}
            settings["speculative_config"] |= drafter
        with pytest.raises(ValueError, match=cause):
            input_processor(tiny_model, **settings)

    fresh(case)
