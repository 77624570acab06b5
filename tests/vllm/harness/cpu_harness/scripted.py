"""Workers whose model wants to write a given text."""

import random
import re
from functools import partial
from pathlib import Path

from vllm.tokenizers import cached_tokenizer_from_config

from cpu_harness.worker import HarnessWorker

CONTROL = re.compile(r"\[/?[A-Z_]{3,}\]")
ENDINGS = [*'"}]>)', "</", "\n"]


class Script:
    """A logits processor. It only raises logits, so what a mask bans stays banned.

    The longest token that follows the script comes first. Off the script, the model tries to end.
    """

    def __init__(self, model_config, states):
        self.path, self.states = Path(model_config.model, "script"), states
        tokenizer = cached_tokenizer_from_config(model_config)
        self.end = tokenizer.eos_token_id
        self.decode = lambda token_ids: tokenizer.decode(token_ids, skip_special_tokens=False)
        self.encode = lambda text: tokenizer.encode(text, add_special_tokens=False)
        # Mistral's tokenizers never encode a control token's name as that token.
        vocabulary = tokenizer.get_vocab()
        self.controls = {name: vocabulary[name] for name in vocabulary if CONTROL.fullmatch(name)}

    def add_request(self, index, params):
        return True

    def first_token(self, text):
        found = next((each for each in CONTROL.finditer(text) if each[0] in self.controls), None)
        if found is None:
            return self.encode(text)[0]
        return self.encode(text[: found.start()])[0] if found.start() else self.controls[found[0]]

    def apply(self, logits, context):
        script, states = self.path.read_text(encoding="utf-8"), self.states
        for row, index in zip(logits, context.idx_mapping_np, strict=False):
            output = states.all_token_ids[index, states.prompt_len[index] : states.total_len[index]]
            self.favour(row, script, output.tolist())
        return logits

    def wishes(self, script, output):
        written = self.decode(output).rstrip("\ufffd")
        rest = script[len(written) :] if script.startswith(written) else ""
        wishes = [self.first_token(rest[:n]) for n in range(min(len(rest), 32), 0, -1)]
        return [*dict.fromkeys([*wishes, self.end, *map(self.first_token, ENDINGS)])]

    def favour(self, row, script, output):
        for rank, token_id in enumerate(self.wishes(script, output)):
            row[token_id] += 1000 - 10 * rank


class ScriptedWorker(HarnessWorker):
    """On the standalone CPU runner. The text is in the model's folder, in the file `script`."""

    def compile_or_warm_up_model(self):
        result, runner = super().compile_or_warm_up_model(), self.model_runner
        runner.sampler.logits_processors.append(Script(self.model_config, runner.req_states))
        return result


class CopyingWorker(HarnessWorker):
    """On the GPU runner, with drafts. After `<think>TEXT<think>`, the model wants to write TEXT.

    A drafter that looks text up finds it there. One with random weights never would, so its first
    proposals are replaced by the model's wishes, for a number of them that changes at each step.
    """

    def compile_or_warm_up_model(self):
        result, runner = super().compile_or_warm_up_model(), self.model_runner
        self.script, self.draw = Script(self.model_config, None), random.Random(0)
        state, speculator = runner.model_state, runner.speculator
        runner.sample = partial(self.sample, runner.sample)
        state.compute_sample_logits = partial(self.logits, state.compute_sample_logits)
        if runner.get_draft_model() is not None:
            speculator.propose = partial(self.propose, speculator.propose)
        return result

    def scripts(self, batch):
        """Each row that has one, with its text and its output so far."""
        states = self.model_runner.req_states
        for row, index in enumerate(batch.idx_mapping_np):
            token_ids = states.all_token_ids.gpu[index, : states.total_len.gpu[index]].tolist()
            split = states.prompt_len.np[index]
            if found := re.fullmatch(
                "(?s)<think>(.+)<think>", self.script.decode(token_ids[:split])
            ):
                yield row, found[1], token_ids[split:]

    def sample(self, original, hidden_states, batch, masks):
        self.batch = batch
        return original(hidden_states, batch, masks)

    def logits(self, original, hidden_states):
        logits, batch = original(hidden_states), self.batch
        inputs = batch.input_ids[batch.logits_indices].tolist()
        for row, text, output in self.scripts(batch):
            start, end = batch.cu_num_logits_np[row : row + 2]
            for place in range(start, end):
                self.script.favour(logits[place], text, output + inputs[start + 1 : place + 1])
        return logits

    def propose(self, original, batch, *args, **kwargs):
        drafts = original(batch, *args, **kwargs).clone()
        for row, text, output in self.scripts(batch):
            for place in range(self.draw.choice([0, 1, *[drafts.shape[1]] * 3])):
                output.append(self.script.wishes(text, output)[0])
                drafts[row, place] = output[-1]
        return drafts
