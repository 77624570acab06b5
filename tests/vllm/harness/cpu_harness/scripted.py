"""A worker whose model wants to write the text in its folder's file `script`."""

import re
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
            written = self.decode(output.tolist()).rstrip("\ufffd")
            rest = script[len(written) :] if script.startswith(written) else ""
            wishes = [self.first_token(rest[:n]) for n in range(min(len(rest), 32), 0, -1)]
            wishes += [self.end, *map(self.first_token, ENDINGS)]
            for rank, token_id in enumerate(dict.fromkeys(wishes)):
                row[token_id] += 1000 - 10 * rank
        return logits


class ScriptedWorker(HarnessWorker):
    def compile_or_warm_up_model(self):
        result, runner = super().compile_or_warm_up_model(), self.model_runner
        runner.sampler.logits_processors.append(Script(self.model_config, runner.req_states))
        return result
