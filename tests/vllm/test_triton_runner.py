"""vLLM's GPU runner, with its kernels in Triton's interpreter. Slow, so outputs are short."""

import importlib.metadata
import json
import re

import pytest

from tests.vllm.engines import PERMUTATION, metric, request, sampling_params, start_engine
from tests.vllm.processes import environment

ANSWER = "</think>"
COMPACT = {"disable_any_whitespace": True}
SMALL = {"max_num_seqs": 4, "max_model_len": 128}

needs_a_bias_beside_drafts = pytest.mark.skipif(
    any(
        found.version.startswith("0.34.") for found in importlib.metadata.distributions(name="vllm")
    ),
    reason="vLLM 0.34 refuses logit_bias with speculative decoding",
)


class TestAsyncSchedulingWithDraftsAndReasoning:
    @pytest.fixture(scope="class")
    @staticmethod
    def engine(tiny_model, log_path):
        drafts = {"method": "ngram", "num_speculative_tokens": 2}
        drafts |= {"prompt_lookup_min": 1, "prompt_lookup_max": 2}
        with start_engine(
            tiny_model,
            log_path,
            environment("triton"),
            speculative_config=drafts,
            reasoning_parser="deepseek_r1",
            **SMALL,
        ) as llm:
            assert llm.run(lambda llm: llm.llm_engine.vllm_config.scheduler_config.async_scheduling)
            yield llm

    def test_drafts_are_accepted_and_rolled_back(self, engine):
        unique, repeating, stopped, free = engine.generate(
            request(f'["a","a","b"]{ANSWER}', json=PERMUTATION, **COMPACT),
            request(f"7;7;7;7;{ANSWER}", regex="(7;){4}8"),
            request(f"7;7;7;7;{ANSWER}", regex="7;7;7(;7){0,4}", stop=";", bad_words=["</s>"]),
            request(max_tokens=3),
        )
        assert sorted(json.loads(unique.text)) == list("abcd")
        assert (repeating.text, stopped.text, free.finish_reason) == (
            "7;7;7;7;8",
            "7;7;7",
            "length",
        )
        accepted = engine.run(metric, "vllm:spec_decode_num_accepted_tokens")
        assert 0 < accepted < engine.run(metric, "vllm:spec_decode_num_draft_tokens")

    def test_the_constraint_starts_where_reasoning_ends(self, engine):
        thinking = {"prompt": "<think>", "thinking_token_budget": 3}
        digits, closed = engine.generate(
            request(regex="[0-9]{2}", min_tokens=4, **thinking),
            request(
                regex=r"\([a-z]+\)",
                max_tokens=10,
                options={"close_on_limit": True},
                **thinking,
            ),
        )
        reasoning, _, answer = digits.text.partition(ANSWER)
        assert reasoning and re.fullmatch("[0-9]{2}", answer) and digits.finish_reason == "stop"
        assert re.fullmatch(r"\([a-z]+\)", closed.text.partition(ANSWER)[2])
        assert closed.stop_reason == "close_on_limit"

    def test_parsed_reads_the_answer_alone(self, engine):
        def parsed(llm):
            note = {"const": f"a{ANSWER}"}
            settings = {"thinking_token_budget": 3, "n": 2, "seed": 0, **COMPACT}
            prompt, *rest = request("<think>", json=note, **settings)
            (result,) = llm.generate([prompt], [sampling_params(*rest)], use_tqdm=False)
            return [(each.parsed, each.steered) for each in result.outputs]

        assert engine.run(parsed) == [(f"a{ANSWER}", ())] * 2

    @needs_a_bias_beside_drafts
    def test_a_model_that_wants_to_end_while_reasoning_is_moved_on(self, engine):
        (output,) = engine.generate(request("<think>", regex="[0-9]{2}", logit_bias={1: 100}))
        assert re.fullmatch(f"{ANSWER}[0-9]{{2}}", output.text) and output.finish_reason == "stop"

    @needs_a_bias_beside_drafts
    def test_a_dead_end_behind_a_draft_counts_only_if_the_model_takes_it(self, engine):
        x, y, c = map(engine.token_id, "xyc")
        # The prompt has "x" drafted after "a", and no token is left to follow that.
        settings = {"regex": "a(xy|c)", "stop_token_ids": [y]}
        before = engine.run(metric, "vllm:spec_decode_num_draft_tokens")
        sound, stuck = engine.generate(
            request(f"ax{ANSWER}", logit_bias={c: 100, y: -100}, **settings),
            request(f"ax{ANSWER}", logit_bias={x: 100}, **settings),
        )
        assert engine.run(metric, "vllm:spec_decode_num_draft_tokens") > before
        assert (sound.text, sound.finish_reason) == ("ac", "stop")
        assert stuck.finish_reason == "error" and "no token leads" in stuck.stop_reason

    def test_a_fault_ends_its_own_request_alone(self, engine):
        failed, neighbour = engine.generate(
            request(
                ANSWER, grammar="root ::= [a-z]+", min_tokens=20, options={"backend": "raises"}
            ),
            request(ANSWER, regex="[0-9]{6}"),
        )
        assert failed.finish_reason == "error" and re.fullmatch("[0-9]{6}", neighbour.text)
