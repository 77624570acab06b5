import signal
import threading

import pytest

from structgen.errors import ConstraintError
from structgen.sampling_params import SamplingParams
from tests.engine.support import Person, greedy, guided, is_idle, output, wait_until

ENDLESS = SamplingParams(max_tokens=500, ignore_eos=True, n=200)


def test_deltas_add_up_to_the_output(llm):
    stream = llm.stream("Ada", guided(json=Person))
    deltas = list(stream)
    whole = output(llm, "Ada", guided(json=Person))
    assert len(deltas) > 3
    assert "".join(delta.text for delta in deltas) == whole.text
    assert [token for delta in deltas for token in delta.token_ids] == whole.token_ids
    assert [delta.output for delta in deltas] == [None] * (len(deltas) - 1) + [whole]
    assert stream.result.outputs[0].parsed == whole.parsed


def test_no_character_is_split_and_no_stop_string_leaks(llm):
    params = guided(regex="日本<語>(<end>more)?", sampling={"stop": "<end>", "jump_forward": False})
    params.min_tokens = 12
    texts = [delta.text for delta in llm.stream("Ada", params) if delta.text]
    assert texts == ["日", "本", "<", "語", ">"]


def test_several_outputs_of_a_conversation(llm):
    params = SamplingParams(n=2, seed=3, max_tokens=8)
    texts = ["", ""]
    for delta in llm.stream([{"role": "user", "content": "Hi"}], params):
        texts[delta.index] += delta.text
    (result,) = llm.chat([{"role": "user", "content": "Hi"}], params, use_tqdm=False)
    assert texts == [each.text for each in result.outputs]


def test_leaving_the_loop_frees_the_slots(llm):
    for _ in llm.stream("Ada", ENDLESS):
        assert not is_idle(llm)
        break
    assert is_idle(llm)


def test_abort_keeps_what_was_written(llm):
    stream = llm.stream("Ada", ENDLESS)
    first = next(stream)
    stream.abort()
    list(stream)
    assert stream.result.outputs[-1].finish_reason == "abort"
    assert stream.result.outputs[first.index].token_ids[0] == first.token_ids[0]


@pytest.mark.parametrize("streaming", [True, False])
def test_ctrl_c_aborts_and_the_engine_goes_on(llm, streaming):
    def press():
        wait_until(lambda: llm.stats().num_running)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Thread(target=press).start()
            if streaming:
                list(llm.stream("Ada", ENDLESS))
            else:
                llm.generate("Ada", ENDLESS, use_tqdm=False)
    finally:
        signal.signal(signal.SIGINT, previous)
    wait_until(lambda: is_idle(llm), seconds=5)
    assert len(output(llm, "Ada", greedy(3, ignore_eos=True)).token_ids) == 3


def test_a_refusal_is_raised(llm):
    with pytest.raises(ConstraintError):
        list(llm.stream("Ada", guided(regex="(")))
