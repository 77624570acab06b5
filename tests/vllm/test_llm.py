"""`vllm.LLM` with no flag and no import of structgen, on a tiny random model."""

import ast
import json
import re

import jsonschema
import pytest

from tests.vllm.engines import (
    PERMUTATION,
    RECORD,
    generate,
    metric,
    request,
    sampling_params,
    start_engine,
)
from tests.vllm.processes import environment

LETTERS = "root ::= [a-z]+"
BACKEND_ONLY = "root[max_tokens=5] ::= [a-z]*"
NOTE = {
    "type": "object",
    "properties": {
        "title": {"type": "string", "minLength": 3},
        "tags": {"type": "array", "items": {"type": "string"}, "minItems": 2},
    },
    "required": ["title", "tags"],
}
COMPACT = {"disable_any_whitespace": True}


@pytest.fixture(scope="module")
def engine(tiny_model, log_path):
    env = environment(STRUCTGEN_COMPILE_SECONDS="15")
    # A small cache, so that a batch of long outputs is preempted.
    with start_engine(tiny_model, log_path, env, block_size=128, num_gpu_blocks_override=9) as llm:
        yield llm


def assert_valid(output, schema, finish_reason="stop"):
    assert output.finish_reason == finish_reason, output
    jsonschema.validate(json.loads(output.text), schema)


def refusal(engine, *requests):
    def attempt(llm):
        from vllm.exceptions import VLLMValidationError

        import structgen

        try:
            generate(llm, requests)
        except structgen.ConstraintError as error:
            assert isinstance(error, VLLMValidationError)
            return error.pointer, str(error)
        raise AssertionError("not refused")

    return engine.run(attempt)


def test_serves_auto_and_says_so_once(engine):
    for output in engine.generate(*(request(json=PERMUTATION, seed=i) for i in range(8))):
        assert_valid(output, PERMUTATION)
    assert engine.log().count("structgen serves structured outputs") == 1


def test_every_kind_in_one_batch_equals_each_alone(engine):
    tag = {
        "type": "structural_tag",
        "format": {
            "type": "tag",
            "begin": "<call>",
            "content": {"type": "json_schema", "json_schema": {"enum": ["a", "b"]}},
            "end": "</call>",
        },
    }
    patterns = {
        r"[0-9]{3}-é[a-c]{2}": request(regex=r"[0-9]{3}-é[a-c]{2}"),
        r"a\.b|\(c\)": request(choice=["a.b", "(c)"]),
        "x[01]{4}": request(grammar='root ::= "x" [01] [01] [01] [01]'),
        "y[01]{3}": request(grammar='start: "y" /[01]{3}/'),
        r'<call>\s*"[ab]"\s*</call>': request(structural_tag=json.dumps(tag)),
    }
    requests = [
        request(max_tokens=20),
        request(json=RECORD, **COMPACT),
        request(json=json.dumps(RECORD), whitespace_pattern=" "),
        request(json_object=True, max_tokens=30, options={"close_on_limit": True}),
        *patterns.values(),
    ]
    _, compact, spaced, anything, *others = together = engine.generate(*requests)
    assert_valid(compact, RECORD)
    assert compact.text.startswith('{"name":"')
    assert_valid(spaced, RECORD)
    assert spaced.text.startswith('{ "name"')
    assert isinstance(json.loads(anything.text), dict)
    for pattern, output in zip(patterns, others, strict=True):
        assert re.fullmatch(pattern, output.text) and output.finish_reason == "stop", output
    assert together == [engine.generate(one)[0] for one in requests]


@pytest.mark.parametrize("backend", ["guidance", "xgrammar", "outlines", "lm-format-enforcer"])
def test_a_request_chooses_its_backend(engine, backend):
    (output,) = engine.generate(request(json=RECORD, options={"backend": backend}, **COMPACT))
    assert_valid(output, RECORD)


def test_a_backend_from_outside_is_chosen_by_name(engine):
    (output,) = engine.generate(
        request(grammar=LETTERS, max_tokens=8, options={"backend": "fifth"})
    )
    assert re.fullmatch("[a-z]+", output.text)


@pytest.mark.parametrize(
    "extra_args",
    [{"structgen_key_order": "any"}, {"key_order": "any"}, {"structgen": {"key_order": "any"}}],
)
def test_options_come_through_extra_args(engine, extra_args):
    requests = [request(json=RECORD, seed=i, extra_args=extra_args, **COMPACT) for i in range(8)]
    outputs = engine.generate(*requests)
    for output in outputs:
        assert_valid(output, RECORD)
    assert len({tuple(json.loads(output.text)) for output in outputs}) > 1


def test_n_gives_each_sample_its_own_matcher(engine):
    outputs = engine.generate(request(json=RECORD, n=4, seed=1, **COMPACT))
    assert len({output.text for output in outputs}) == 4
    for output in outputs:
        assert_valid(output, RECORD)


def test_preempted_requests_go_on_where_they_were(engine):
    pattern = "(a[0-9]b[x-z]){45}"
    requests = [request(f"Item {i}:", regex=pattern) for i in range(6)]
    before = engine.run(metric, "vllm:num_preemptions")
    outputs = engine.generate(*requests)
    assert engine.run(metric, "vllm:num_preemptions") > before
    assert all(re.fullmatch(pattern, output.text) for output in outputs)
    assert outputs[-1] == engine.generate(requests[-1])[0]


def test_the_callers_params_are_unchanged_and_can_be_used_again(engine):
    def twice(llm):
        params = sampling_params(*request(choice=["a", "b"], ignore_eos=True)[1:])
        before = repr(params)
        texts = [llm.generate("Pick:", params)[0].outputs[0].text for _ in range(2)]
        return texts, repr(params) == before

    (first, second), unchanged = engine.run(twice)
    assert first == second and first in ("a", "b") and unchanged


@pytest.mark.parametrize(
    ("bad", "pointer", "words"),
    [
        (request(json={"properties": {"a": {"$ref": "other.json"}}}), "/properties/a/$ref", ""),
        (request(json="{"), "", "JSON"),
        (request(regex="(a"), "", ""),
        (request(choice=[]), "", "choice"),
        (request(grammar=" "), "", ""),
        (request(regex="a", options={"backend": "nobody"}), "", "nobody"),
        (request(regex="a", options={"colour": 1}), "", "colour"),
        (request(regex="a", options={"strict": "perhaps"}), "", "perhaps"),
        (request(grammar=BACKEND_ONLY, options={"close_on_limit": True}), "", "close_on_limit"),
    ],
)
def test_a_refusal_is_raised_up_front(engine, bad, pointer, words):
    found, message = refusal(engine, request(regex="a"), bad)
    assert found == pointer and words in message


def test_a_refusal_names_its_request_and_gives_advice_that_works(engine):
    schema = {"type": "array", "items": {"$ref": "other.json"}}

    def follow_the_advice(llm):
        import structgen

        with pytest.raises(structgen.ConstraintError) as plain:
            generate(llm, [request(regex="a"), request(json=schema), request(regex="b")])
        advice = ast.literal_eval(re.search(r"extra_args=(\{.*?\})", str(plain.value))[1])
        with pytest.warns(structgen.ConstraintWarning):
            generate(llm, [request(json=schema, max_tokens=2, extra_args=advice)])
        return plain.value.__notes__

    [note] = engine.run(follow_the_advice)
    assert re.fullmatch(rf"In request \d+: json={re.escape(repr(schema))}", note)


def test_the_cores_lines_go_to_vllms_log(engine):
    assert re.search(r"INFO .* Workers will be forks of process \d+", engine.log())


def test_min_tokens_holds_the_end_back_only_while_there_is_a_choice(engine):
    eager = {"logit_bias": {1: 100}}
    free, held, forced = engine.generate(
        request(regex="[0-9]+", **eager),
        request(regex="[0-9]+", min_tokens=9, **eager),
        request(regex="[0-9]", min_tokens=9, **eager),
    )
    assert [len(output.token_ids) for output in (free, held, forced)] == [2, 10, 2]
    assert {free.finish_reason, held.finish_reason, forced.finish_reason} == {"stop"}


def test_ignore_eos_ends_with_the_constraint(engine):
    (output,) = engine.generate(request(json=RECORD, ignore_eos=True, **COMPACT))
    assert_valid(output, RECORD)


def test_a_stop_id_is_allowed_only_where_the_constraint_is_complete(engine):
    seven = engine.token_id("7")
    (output,) = engine.generate(
        request(regex="[0-9]{4}", stop_token_ids=[seven], logit_bias={seven: 100})
    )
    assert re.fullmatch("[0-68-9]{4}", output.text)
    assert (output.finish_reason, output.stop_reason) == ("stop", seven)


def test_a_stop_string_inside_a_value_is_ordinary_text(engine):
    (output,) = engine.generate(request(json=RECORD, stop=['"', "name", "}"], **COMPACT))
    assert_valid(output, RECORD)
    assert output.stop_reason is None


@pytest.mark.parametrize(
    ("pattern", "settings", "text", "stop_reason"),
    [
        ("a;é(;b;c)?!?", {"stop": ";"}, "a;é", ";"),
        ("a;é(;b;c)?!?", {"stop": [";b;c", ";b"]}, "a;é", ";b"),
        ("a;(é;)?b;c|a;é;", {"stop": ";", "include_stop_str_in_output": True}, "a;é;", ";"),
        ("(é;){50}x(;y)?", {"stop": ";"}, "é;" * 50 + "x", ";"),
        ("a(;b){0,9}", {"stop": ";", "min_tokens": 4}, "a;b;b", ";"),
    ],
)
def test_a_stop_string_ends_a_valid_text(engine, pattern, settings, text, stop_reason):
    bias = {engine.token_id(";"): 100, engine.token_id("b"): -50}
    (output,) = engine.generate(request(regex=pattern, logit_bias=bias, **settings))
    assert (output.text, output.finish_reason, output.stop_reason) == (text, "stop", stop_reason)


def tagged(begin, schema):
    content = {"type": "json_schema", "json_schema": schema}
    return {"type": "tag", "begin": begin, "content": content, "end": "!"}


def test_a_stop_string_is_text_inside_a_tag_that_a_special_token_opens(engine):
    tags = {"type": "triggered_tags", "triggers": ["<s>"], "tags": [tagged("<s>", {"const": ";"})]}
    tag = {"type": "structural_tag", "format": tags | {"stop_after_first": True}}
    (output,) = engine.generate(
        request(structural_tag=json.dumps(tag), stop=";", logit_bias={0: 100}, **COMPACT)
    )
    assert output.token_ids[0] == 0
    assert (output.text, output.finish_reason) == ('<s>";"!', "stop")


def test_a_special_token_that_the_constraint_names_is_in_the_text(engine):
    parts = [{"type": "token", "token": 0}, {"type": "const_string", "value": "b"}]
    tag = {"type": "structural_tag", "format": {"type": "sequence", "elements": parts}}
    by_id, by_name = engine.generate(
        request(structural_tag=json.dumps(tag), include_stop_str_in_output=True),
        request(grammar='root ::= "a<s>b"', logit_bias={0: 100}),
    )
    assert (by_id.text, by_name.text) == ("<s>b", "a<s>b") and 0 in by_name.token_ids


def test_what_is_not_enforced_is_warned_of(engine):
    schema = {"type": "array", "items": {"$ref": "other.json"}}
    tag = json.dumps({"type": "structural_tag", "format": tagged("x", schema)})

    def warned(llm):
        import structgen

        with pytest.warns(structgen.ConstraintWarning, match="other.json"):
            generate(llm, [request(structural_tag=tag, max_tokens=2, options={"strict": False})])

    engine.run(warned)
    assert "other.json" in engine.log()


def test_a_request_on_a_backend_of_vllms_shares_the_batch(engine):
    def mixed(llm):
        processor = llm.llm_engine.input_processor
        front_end = vars(processor).pop("_structgen")
        try:
            submit(llm, "theirs", request(regex="[0-9]{150}"))
        finally:
            processor._structgen = front_end
        texts = {}
        while "theirs" not in texts:
            submit(llm, "ours", request(regex="[a-f]{40}"))
            texts.pop("ours", None)
            while "ours" not in texts:
                ended = [result for result in llm.llm_engine.step() if result.finished]
                texts |= {result.request_id: result.outputs[0].text for result in ended}
        return texts

    texts = engine.run(mixed)
    assert re.fullmatch("[0-9]{150}", texts["theirs"]) and re.fullmatch("[a-f]{40}", texts["ours"])


def test_close_on_limit_from_the_least_budget_up(engine):
    def closing(max_tokens):
        return request(
            json=NOTE,
            max_tokens=max_tokens,
            seed=max_tokens,
            skip_special_tokens=False,
            options={"close_on_limit": True},
        )

    _, message = refusal(engine, closing(2))
    least = max(map(int, re.findall(r"\d+", message)))
    refusal(engine, closing(least - 1))
    budgets = range(least, least + 40, 3)
    for budget, output in zip(budgets, engine.generate(*map(closing, budgets)), strict=True):
        assert_valid(output, NOTE, "length")
        assert output.stop_reason == "close_on_limit" and len(output.token_ids) <= budget


def test_close_on_limit_keeps_within_the_context(engine):
    prompt = {"prompt_token_ids": [5] * 470}
    closing = {"json": NOTE, "max_tokens": 5000, "options": {"close_on_limit": True}}
    (output,) = engine.generate(request(prompt, **closing))
    assert_valid(output, NOTE, "length")
    refusal(engine, request({"prompt_token_ids": [5] * 508}, **closing))


def test_an_output_that_needed_no_steering_is_a_stop(engine):
    plain, closing = engine.generate(
        request(json=RECORD, **COMPACT),
        request(json=RECORD, options={"close_on_limit": True}, **COMPACT),
    )
    assert closing == plain and closing.finish_reason == "stop"


def test_parsed(engine):
    def parse(llm):
        import structgen

        requests = [
            request(json=RECORD, **COMPACT),
            request(json=NOTE, max_tokens=40, options={"close_on_limit": True}),
            request(json=NOTE, max_tokens=4),
            request(max_tokens=1),
        ]
        params = [sampling_params(*rest) for _, *rest in requests]
        whole, steered, cut, free = (r.outputs[0] for r in llm.generate(["Go:"] * 4, params))
        with pytest.raises(structgen.IncompleteOutputError, match="close_on_limit"):
            _ = cut.parsed
        assert not hasattr(free, "parsed")
        return whole.parsed, steered.parsed

    whole, steered = engine.run(parse)
    jsonschema.validate(whole, RECORD)
    jsonschema.validate(steered, NOTE)


NEIGHBOURS = [request(json=RECORD, **COMPACT), request(max_tokens=30), request(regex="[a-f]{30}")]


def faulty(backend):
    return request(grammar=LETTERS, min_tokens=40, options={"backend": backend})


def submit(llm, name, one):
    llm.llm_engine.add_request(name, one[0], sampling_params(*one[1:]))


@pytest.mark.parametrize("backend", ["raises", "empty", "crashes"])
def test_a_fault_ends_its_own_request_alone(engine, backend):
    alone = engine.generate(*NEIGHBOURS)
    first, failed, *rest = engine.generate(NEIGHBOURS[0], faulty(backend), *NEIGHBOURS[1:])
    assert failed.finish_reason == "error"
    assert failed.stop_reason and not failed.stop_reason.startswith("structgen:")
    assert [first, *rest] == alone


def test_a_compile_that_hangs_holds_up_no_one(engine):
    def race(llm):
        submit(llm, "hangs", faulty("hangs"))
        for index, one in enumerate(NEIGHBOURS):
            submit(llm, str(index), one)
        ended = []
        while llm.llm_engine.has_unfinished_requests():
            ended += [result for result in llm.llm_engine.step() if result.finished]
        return {result.request_id: result.outputs[0] for result in ended}

    def summary(llm):
        return [(k, o.text, o.finish_reason, o.stop_reason) for k, o in race(llm).items()]

    alone = engine.generate(*NEIGHBOURS)
    *others, (name, _, finish_reason, message) = engine.run(summary)
    assert (name, finish_reason) == ("hangs", "error") and "15 s" in message
    assert [text for _, text, *_ in sorted(others)] == [output.text for output in alone]


def test_an_abort_in_mid_compile_stops_the_compile(engine):
    def abort(llm):
        import time

        import psutil

        def wait_for(spinning, seconds):
            """Only a compile that hangs keeps a grandchild of this process on a core."""
            end = time.monotonic() + seconds
            while time.monotonic() < end:
                cores = psutil.Process().children()
                helpers = [helper for core in cores for helper in core.children(recursive=True)]
                try:
                    before = sum(helper.cpu_times().user for helper in helpers)
                    time.sleep(0.5)
                    used = sum(helper.cpu_times().user for helper in helpers) - before
                except psutil.NoSuchProcess:
                    continue
                if (used > 0.03) == spinning:
                    return True
            return False

        submit(llm, "hangs", faulty("hangs"))
        submit(llm, "neighbour", NEIGHBOURS[0])
        while not (ended := [result for result in llm.llm_engine.step() if result.finished]):
            pass
        started = wait_for(True, 5)
        llm.llm_engine.abort_request(["hangs"])
        return started, wait_for(False, 6), ended[0].outputs[0].text

    alone = engine.generate(*NEIGHBOURS)
    assert engine.run(abort) == (True, True, alone[0].text)
    assert engine.generate(*NEIGHBOURS) == alone


def test_a_sampler_setting_that_bans_every_allowed_token_is_an_error(engine):
    (output,) = engine.generate(request(regex="a+", allowed_token_ids=[engine.token_id("b")]))
    assert output.finish_reason == "error" and "allowed_token_ids" in output.stop_reason


def test_beam_search(engine):
    def search(llm):
        from vllm.sampling_params import BeamSearchParams, StructuredOutputsParams

        structured = StructuredOutputsParams(json=PERMUTATION, disable_any_whitespace=True)
        params = BeamSearchParams(beam_width=2, max_tokens=24, structured_outputs=structured)
        prompt = {"prompt_token_ids": [0]}
        return [beam.text for beam in llm.beam_search([prompt], params)[0].sequences]

    texts = engine.run(search)
    assert texts
    for text in texts:
        jsonschema.validate(json.loads(text), PERMUTATION)


def test_the_old_interface(engine):
    def old_script(llm):
        import copy
        import pickle

        from pydantic import BaseModel, Field

        import structgen.vllm

        structgen.vllm.install()
        from vllm import SamplingParams
        from vllm.sampling_params import GuidedDecodingParams

        class Item(BaseModel):
            name: str = Field(max_length=4)
            size: int = Field(ge=1, le=9)

        guided = GuidedDecodingParams(json=Item, disable_any_whitespace=True, disable_fallback=True)
        by_keyword = SamplingParams(max_tokens=60, temperature=0, guided_decoding=guided)
        assigned = SamplingParams(max_tokens=60)
        assigned.guided_decoding = GuidedDecodingParams.from_optional(choice=["yes", "no"])
        optional = SamplingParams.from_optional(
            guided_decoding=structgen.GuidedDecodingParams(regex="[0-9]{2}", backend="xgrammar")
        )
        assert isinstance(by_keyword, SamplingParams) and by_keyword.guided_decoding is guided
        params = [copy.deepcopy(by_keyword), pickle.loads(pickle.dumps(assigned)), optional]
        item, choice, digits = (r.outputs[0] for r in llm.generate(["Go:"] * 3, params))
        assert item.parsed == Item.model_validate_json(item.text)
        assert pickle.loads(pickle.dumps(item)).text == item.text
        outside = GuidedDecodingParams(json={"items": {"$ref": "other.json"}})
        with pytest.raises(structgen.ConstraintError, match="pass strict=False"):
            llm.generate("Go:", SamplingParams(guided_decoding=outside))
        return choice.text, digits.text

    choice, digits = engine.run(old_script)
    assert choice in ("yes", "no") and re.fullmatch("[0-9]{2}", digits)
