"""A request whose backend is slow, hangs or crashes sits out steps or ends, and no other does."""

import pytest

from structgen.engine import LLM
from tests.bad_requests import endless_schema, moody_grammar
from tests.engine.support import (
    FAULT_BACKENDS,
    Person,
    greedy,
    guided,
    is_idle,
    outputs,
    wait_until,
)


def moody(mood):
    return guided(grammar=moody_grammar(mood), backend="moody", max_tokens=12)


PROMPTS = ["Ada is", "The quick brown fox", "total amount", "Ada"]
PARAMS = [greedy(30), guided(json=Person), guided(regex="[a-z]{30}"), moody("CALM")]


@pytest.fixture(scope="module")
def llm(tiny_model):
    """No limit ends a hang, so whatever finishes beside one has passed it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(FAULT_BACKENDS)
        patch.setenv("STRUCTGEN_MASK_SECONDS", "600")
        patch.setenv("STRUCTGEN_COMPILE_SECONDS", "600")
        with LLM(tiny_model, device="cpu", in_process=True) as engine:
            yield engine


@pytest.fixture(scope="module")
def expected(llm):
    return outputs(llm, PROMPTS, PARAMS)


def test_late_masks_change_no_text(llm, expected):
    late, *others = outputs(llm, ["Ada", *PROMPTS], [moody("DOZE"), *PARAMS])
    assert others == expected and late == expected[-1]


def test_a_crash_in_a_mask_ends_its_request_alone(llm, expected):
    bad, *others = outputs(llm, ["Ada", *PROMPTS], [moody("ABORT"), *PARAMS])
    assert bad.finish_reason == "error" and "crashed" in bad.error
    assert bad.token_ids == expected[-1].token_ids[:3]
    assert others == expected


@pytest.mark.parametrize("mood", ["HANG", "STUMBLE"])
def test_others_finish_beside_a_backend_that_hangs(llm, expected, mood):
    hanging = llm.stream("Ada", moody(mood))
    num_tokens = 0
    while num_tokens < 3:
        num_tokens += len(next(hanging).token_ids)
    assert outputs(llm, PROMPTS, PARAMS) == expected
    assert not is_idle(llm)
    hanging.abort()
    assert list(hanging)[-1].output.finish_reason == "abort"
    wait_until(lambda: is_idle(llm))


def test_a_new_choice_passes_slow_compiles(llm, expected):
    slow = [llm.stream("Ada", guided(json=endless_schema(n))) for n in range(18)]
    new, *others = outputs(llm, ["Ada", *PROMPTS], [guided(choice=["up", "down"]), *PARAMS])
    assert new.text in ("up", "down") and others == expected
    assert llm.stats().num_compiling == 18
    for stream in slow:
        stream.abort()
    wait_until(lambda: is_idle(llm))
