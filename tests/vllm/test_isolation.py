"""Under real vLLM, a request whose backend is slow, hangs or crashes holds up no other."""

import json

import jsonschema
import pytest

from tests.bad_requests import moody_grammar
from tests.vllm.engines import (
    PERMUTATION,
    Output,
    metric,
    request,
    sampling_params,
    slow,
    start_engine,
)
from tests.vllm.processes import environment


def moody(mood):
    return request(grammar=moody_grammar(mood), max_tokens=7, options={"backend": "moody"})


NEIGHBOURS = [
    request("Free", max_tokens=7),
    request(json=PERMUTATION, disable_any_whitespace=True, max_tokens=7),
    moody("CALM"),
]
# Under async scheduling a request is in the next step before its last token is known.
SCHEDULING = [pytest.param("triton", id="async"), pytest.param("torch", id="sync", marks=slow)]


@pytest.fixture(scope="module", params=SCHEDULING)
def engine(request, tiny_model, log_path):
    """No limit ends a hang, so whatever finishes beside one has passed it."""
    env = environment(request.param, STRUCTGEN_MASK_SECONDS="600")
    small = {"max_model_len": 64, "max_num_seqs": 4, "max_num_batched_tokens": 64}
    small |= {"enable_prefix_caching": False}
    with start_engine(tiny_model, log_path, env, **small) as llm:
        is_async = llm.run(lambda llm: llm.llm_engine.vllm_config.scheduler_config.async_scheduling)
        assert is_async == (request.param == "triton")
        yield llm


@pytest.fixture(scope="module")
def alone(engine):
    return engine.generate(*NEIGHBOURS)


def test_late_masks_change_no_text_and_cost_no_preemption(engine, alone):
    late, *others = engine.generate(moody("DOZE"), *NEIGHBOURS)
    assert others == alone and late == alone[-1]
    assert engine.run(metric, "vllm:num_preemptions") == 0


def test_a_pause_that_waits_lets_a_request_with_late_masks_finish(engine, alone):
    def pause(llm):
        one, core = moody("DOZE"), llm.llm_engine.engine_core
        llm.llm_engine.add_request("late", one[0], sampling_params(*one[1:]))
        while not llm.llm_engine.step():
            pass
        core.call_utility("pause_scheduler", "wait", False)
        results = []
        while not core.outputs_queue.empty():
            results += llm.llm_engine.step()
        core.call_utility("resume_scheduler")
        return results[-1].finished, results[-1].outputs[0].text

    assert engine.run(pause) == (True, alone[-1].text)


def test_a_worker_and_the_scheduler_write_the_same_text(engine):
    """A constraint's first requests go to a worker, and the last is all lookups."""
    schema = {"items": {"enum": ["ab", "cd", 12]}, "type": "array", "minItems": 2, "maxItems": 2}
    one = request(json=schema, disable_any_whitespace=True, max_tokens=12)
    first, *others = [engine.generate(one)[0] for _ in range(5)]
    assert first.finish_reason == "stop" and others == [first] * 4
    jsonschema.validate(json.loads(first.text), schema)


def test_a_crash_in_a_mask_ends_its_request_alone(engine, alone):
    bad, *others = engine.generate(moody("ABORT"), *NEIGHBOURS)
    assert bad.finish_reason == "error" and "crashed" in bad.stop_reason
    assert bad.text and alone[-1].text.startswith(bad.text)
    assert others == alone


def test_others_finish_beside_a_backend_that_hangs(engine, alone):
    def race(llm):
        def submit(name, one):
            llm.llm_engine.add_request(name, one[0], sampling_params(*one[1:]))

        submit("hangs", moody("HANG"))
        while not any(len(result.outputs[0].token_ids) >= 3 for result in llm.llm_engine.step()):
            pass
        for index, one in enumerate(NEIGHBOURS):
            submit(str(index), one)
        ended = {}
        while len(ended) < len(NEIGHBOURS):
            ended |= {r.request_id: r.outputs[0] for r in llm.llm_engine.step() if r.finished}
        llm.llm_engine.abort_request(["hangs"])
        return {
            name: Output(one.text, list(one.token_ids), one.finish_reason, one.stop_reason)
            for name, one in ended.items()
        }

    assert engine.run(race) == {str(index): output for index, output in enumerate(alone)}


def test_bad_text_is_refused_with_its_place(engine):
    def refusals(llm):
        messages = []
        for constraint in (
            {"json": '{"properties":{"\\ud800":{"minLength":-1}}}'},
            {"regex": "ab\ud800"},
            {"choice": ["a", "\ud800"]},
        ):
            try:
                (result,) = llm.generate("A", sampling_params(constraint, {}), use_tqdm=False)
                messages.append(result.outputs[0].stop_reason)
            except Exception as error:
                messages.append(str(error))
        return messages

    schema, regex, choice = (message.encode() for message in engine.run(refusals))
    assert rb"/properties/\ud800/minLength" in schema
    assert b"surrogate" in regex and b"surrogate" in choice
    assert engine.generate(request(choice=["on"]))[0].text == "on"
