"""Whatever one request does, the others' greedy outputs stay the same."""

import pytest

from structgen.engine import LLM
from tests.engine.support import (
    FAULT_BACKENDS,
    Person,
    greedy,
    guided,
    is_idle,
    output,
    outputs,
)

PROMPTS = ["Ada is", "The quick brown fox", "total amount"]
PARAMS = [greedy(30), guided(json=Person), guided(regex="[a-z]{30}")]


def faulty(backend, **sampling):
    return guided(grammar="root ::= [a-z]+", backend=backend, sampling=sampling)


@pytest.fixture(scope="module")
def expected(llm):
    return outputs(llm, PROMPTS, PARAMS)


@pytest.mark.parametrize(
    ("backend", "cause"),
    [("raises", "broke on purpose"), ("empty", "token"), ("crashes", "crash")],
)
@pytest.mark.parametrize("jump_forward", [True, False])
def test_a_faulty_backend_ends_its_request_alone(llm, expected, backend, cause, jump_forward):
    bad, *others = outputs(
        llm, ["Ada", *PROMPTS], [faulty(backend, jump_forward=jump_forward), *PARAMS]
    )
    assert bad.finish_reason == "error" and cause in bad.error
    assert bool(bad.text) == (backend != "crashes")
    assert others == expected


def test_a_compile_that_hangs_runs_out_of_time(tiny_model, expected, monkeypatch):
    monkeypatch.syspath_prepend(FAULT_BACKENDS)
    monkeypatch.setenv("STRUCTGEN_COMPILE_SECONDS", "2")
    with LLM(tiny_model, device="cpu", in_process=True) as llm:
        bad, good = outputs(llm, ["Ada", PROMPTS[0]], [faulty("hangs"), PARAMS[0]])
    assert bad.finish_reason == "error" and "limit of 2 s" in bad.error
    assert good == expected[0]


def test_others_keep_stepping_beside_a_compile_until_it_is_aborted(llm, expected):
    hanging = llm.stream("Ada", faulty("hangs"))
    assert outputs(llm, PROMPTS, PARAMS) == expected
    assert llm.stats().num_compiling == 1
    hanging.abort()
    assert [delta.output.finish_reason for delta in hanging] == ["abort"]
    assert is_idle(llm)
    assert outputs(llm, PROMPTS, PARAMS) == expected


def test_a_backend_from_outside(llm):
    assert output(llm, "Ada", faulty("fifth")).text.isalpha()


@pytest.mark.parametrize("fault", ["raises", "overflows"])
def test_a_prompt_that_breaks_the_model_fails_alone(tiny_model, expected, fault):
    poison = 3

    def hook(module, args, embeddings):
        if fault == "raises" and (args[0] == poison).any():
            raise MemoryError("no room")
        return embeddings.masked_fill((args[0] == poison)[..., None], float("nan"))

    with LLM(tiny_model, device="cpu", in_process=True) as llm:
        llm.apply_model(lambda model: model.get_input_embeddings().register_forward_hook(hook))
        *others, bad = outputs(llm, [*PROMPTS, [poison] * 40], [*PARAMS, greedy()])
        assert bad.finish_reason == "error"
        assert ("no room" if fault == "raises" else "finite logit") in bad.error
        assert others == expected
        assert outputs(llm, PROMPTS, PARAMS) == expected
