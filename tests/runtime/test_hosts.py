"""One table of cases on the engine, the vLLM plugin and `LogitsProcessor`."""

import re

import pytest
import torch
import transformers

from structgen import LLM, ConstraintError, GuidedDecodingParams, LogitsProcessor, SamplingParams
from structgen.engine.messages import Penalties
from structgen.engine.sequence import Sequence
from tests.runtime.cases import CASES, END
from tests.vllm.conftest import launcher, needs_vllm  # noqa: F401
from tests.vllm.scripted import RefusedError, write_model


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_model(path := tmp_path_factory.mktemp("scripted"))
    config = transformers.AutoConfig.from_pretrained(path)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(path)
    return str(path)


@pytest.fixture(scope="module")
def tokenizer(folder):
    return transformers.AutoTokenizer.from_pretrained(folder)


def wishes(tokenizer, script, token_ids):
    """What to add to the logits. The longest token that follows the script comes first."""
    written = tokenizer.decode(token_ids)
    rest = script[len(written) :] if script.startswith(written) else ""
    texts = [*(rest[:n] for n in range(min(len(rest), 16), 0, -1)), tokenizer.eos_token, *'"}']
    ranked = dict.fromkeys(tokenizer.encode(text, add_special_tokens=False)[0] for text in texts)
    return {token_id: 1000.0 - 10 * rank for rank, token_id in enumerate(ranked)}


@pytest.fixture(scope="module")
def llm(folder):
    with LLM(folder, device="cpu", in_process=True) as started:
        yield started


@pytest.fixture
def on_engine(llm, tokenizer, monkeypatch):
    sampling = Sequence.sampling

    def ask(case):
        def scripted(sequence):
            bias = wishes(tokenizer, case.writes, sequence.guide.token_ids)
            return sampling(sequence)._replace(penalties=Penalties(bias, (), 1.0, {}))

        monkeypatch.setattr(Sequence, "sampling", scripted)
        guided = GuidedDecodingParams(**case.constraint)
        thinking = None if case.reasoning is None else END
        params = SamplingParams(
            guided_decoding=guided, temperature=0, reasoning_end=thinking, **case.settings
        )
        # With logprobs no token is jumped over, so the script has its say in each.
        params.logprobs = 0
        output = llm.generate("Go on.", params, use_tqdm=False)[0].outputs[0]
        assert output.complete and len(output.token_ids) == len(output.logprobs)
        assert ("/note" in output.steered) == case.steered
        return output.reasoning, output.text, output.finish_reason == "length"

    return ask


@pytest.fixture(scope="module")
def on_processor(folder, tokenizer):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    inputs = tokenizer(["Go on."], return_tensors="pt")
    start = inputs.input_ids.shape[1]

    def ask(case):
        def scripted(input_ids, scores):
            bias = wishes(tokenizer, case.writes, input_ids[0, start:].tolist())
            return scores.index_add(1, torch.tensor([*bias]), torch.tensor([[*bias.values()]]))

        if "stop" in case.settings:
            pytest.skip("generate cuts the text at a stop string itself")
        limit = case.settings.get("max_tokens", 100)
        processor = LogitsProcessor(
            GuidedDecodingParams(**case.constraint),
            tokenizer,
            max_new_tokens=limit,
            reasoning_end=None if case.reasoning is None else END,
        )
        (row,) = model.generate(
            **inputs,
            logits_processor=[scripted, processor],
            max_new_tokens=limit,
            min_new_tokens=case.settings.get("min_tokens"),
        )
        assert processor.errors == [None] and row[-1] == tokenizer.eos_token_id
        written, (answer,) = tokenizer.decode(row[start:-1]), processor.answer_starts
        reasoning = None if case.reasoning is None else written.partition(END)[0]
        return reasoning, tokenizer.decode(row[start + answer : -1]), case.steered

    return ask


@pytest.fixture(scope="module")
def on_vllm(launcher):  # noqa: F811
    with launcher.serve("--reasoning-parser=deepseek_v3") as server:

        def ask(case):
            constraint = dict(case.constraint)
            options = {"structgen_close_on_limit": constraint.pop("close_on_limit", False)}
            try:
                reply = server.ask_both_ways(
                    case.writes,
                    structured_outputs=constraint,
                    vllm_xargs=options,
                    chat_template_kwargs={"thinking": case.reasoning is not None},
                    **case.settings,
                )
            except RefusedError as error:
                raise ConstraintError(str(error)) from None
            return None if case.reasoning is None else reply.reasoning, reply.text, reply.cut

        yield ask


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("host", ["engine", "processor", "vllm"])
def test_a_case(request, host, name):
    case, ask = CASES[name], request.getfixturevalue(f"on_{host}")
    if case.refused:
        with pytest.raises(ConstraintError, match=case.refused):
            ask(case)
    elif case.steered:
        reasoning, text, steered = ask(case)
        assert steered and re.fullmatch(case.text, text, re.DOTALL)
        assert (reasoning or "").startswith(case.reasoning or "")
    else:
        assert ask(case) == (case.reasoning, case.text, False)


def test_a_model_that_may_skip_its_reasoning_is_held_from_its_first_token(launcher):  # noqa: F811
    def write(folder):
        write_model(folder, ["<mm:think>", "</mm:think>"])

    with launcher.serve("--reasoning-parser=minimax_m3", write=write) as server:
        for writes, reasoning, text in [
            ("no", "", "no"),
            ("Well, no", "", "yes|no"),
            ("</mm:think>no", "", "no"),
            ("<mm:think>Hm.</mm:think>\n\nno", "Hm.", "no"),
        ]:
            reply = server.ask_both_ways(writes, structured_outputs={"choice": ["yes", "no"]})
            assert reply.reasoning == reasoning and re.fullmatch(text, reply.text), writes
