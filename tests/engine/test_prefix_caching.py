"""The judge is the same engine with no prefix caching."""

import random

import pytest

from structgen.engine import LLM
from structgen.engine.blocks import BlockPool
from structgen.sampling_params import SamplingParams
from tests.engine.support import SHARED, Person, greedy, guided, output, outputs, tokens_read

BYTES_A_TOKEN = 2 * 2 * 2 * 8 * 4


@pytest.fixture(scope="module")
def uncached(tiny_model):
    with LLM(tiny_model, device="cpu", in_process=True, enable_prefix_caching=False) as engine:
        yield engine


@pytest.fixture
def fresh(tiny_model):
    with LLM(tiny_model, device="cpu", in_process=True) as engine:
        yield engine


def cached(llm, prompts):
    return [each.num_cached_tokens for each in llm.generate(prompts, greedy(2), use_tqdm=False)]


def test_rows_of_one_call_and_of_later_ones_share_their_start(fresh, uncached):
    prompts = [[*SHARED, 200 + index, 7, 8] for index in range(4)]
    assert cached(fresh, prompts) == [0, 96, 96, 96]
    assert cached(fresh, [prompts[1], SHARED[:40], [9, *SHARED]]) == [102, 32, 0]
    assert cached(uncached, prompts * 2) == [0] * 8


def test_n_outputs_read_the_prompt_once(fresh, uncached):
    sizes = tokens_read(fresh)
    params = SamplingParams(n=8, seed=1, max_tokens=3, ignore_eos=True)
    (result,) = fresh.generate(SHARED, params, use_tqdm=False)
    assert sum(sizes) == len(SHARED) + 7 + 8 * 2
    assert result.outputs == uncached.generate(SHARED, params, use_tqdm=False)[0].outputs


@pytest.mark.parametrize(
    "limits",
    [{}, {"kv_cache_memory_bytes": 160 * BYTES_A_TOKEN, "max_num_batched_tokens": 24}],
    ids=["roomy", "tight"],
)
def test_outputs_do_not_change(tiny_model, uncached, limits):
    draw = random.Random(0)
    prompts = [
        SHARED[: draw.choice([1, 15, 16, 17, 32, 33, 47, 70])] + [draw.randrange(4, 7)] * own
        for own in draw.choices([0, 1, 2, 20], k=60)
    ]
    forced = guided(40, json=Person, disable_any_whitespace=True)
    params = draw.choices([greedy(1), greedy(25, ignore_eos=True), forced], k=60)
    expected = outputs(uncached, prompts, params)
    with LLM(tiny_model, device="cpu", in_process=True, **limits) as llm:
        assert outputs(llm, prompts, params) == expected
        assert bool(llm.stats().preemptions) == bool(limits)
        # The next turn of a conversation begins with the last one's answer.
        turns = [[*one, *each.token_ids, 5] for one, each in zip(prompts, expected, strict=True)]
        assert outputs(llm, turns, greedy(3)) == outputs(uncached, turns, greedy(3))


def test_a_change_to_the_model_leaves_no_stale_block(fresh):
    def flip(model):
        model.model.layers[0].self_attn.v_proj.weight.neg_()

    before = output(fresh, SHARED, greedy())
    with fresh.stream(SHARED, greedy(400, ignore_eos=True)) as running:
        next(running)
        fresh.collective_rpc(lambda worker: flip(worker.model))
        (flipped,) = fresh.generate(SHARED, greedy(), use_tqdm=False)
        written = [token for delta in running for token in delta.token_ids]
    assert flipped.num_cached_tokens == 0 and flipped.outputs[0] != before
    fresh.apply_model(flip)
    assert cached(fresh, [SHARED + written[:50]]) == [0]
    assert output(fresh, SHARED, greedy()) == before


@pytest.mark.parametrize("fault", ["raises", "overflows"])
def test_a_row_that_fails_spoils_none_that_shared_its_blocks(fresh, uncached, fault):
    poison = 3

    def hook(module, args, embeddings):
        if fault == "raises" and (args[0] == poison).any():
            raise MemoryError("no room")
        return embeddings.masked_fill((args[0] == poison)[..., None], float("nan"))

    fresh.apply_model(lambda model: model.get_input_embeddings().register_forward_hook(hook))
    prompts = [[*SHARED, 5], [*SHARED, 6], [*SHARED, 6]]
    params = SamplingParams(seed=4, max_tokens=6, logit_bias={poison: -100})
    expected = outputs(uncached, prompts, params)
    bad, again, *others = outputs(fresh, [[*SHARED, poison]] * 2 + prompts, params)
    assert bad.finish_reason == again.finish_reason == "error"
    assert others == expected == outputs(fresh, prompts, params)


def test_old_prompts_do_not_grow_the_cache_without_end():
    pool = BlockPool(10**6)
    highest = 0
    for number in range(5000):
        block = pool.take()
        pool.publish(b"%d" % number, block)
        pool.release([block])
        pool.hold([1])
        pool.release([1])
        highest = max(highest, block)
    assert highest == 1024
    assert pool.find(b"0") == 1 and pool.find(b"1") is None and pool.find(b"4999")
