"""Greedy decoding of an item, with each peer and each feature."""

import json
from dataclasses import dataclass, field
from typing import Any

import xgrammar

from benchmarks.accuracy.model import ROOT
from structgen import GuidedDecodingParams, Vocabulary, compile_grammar
from structgen.describe import with_description
from structgen.vocabulary import encoder_of

MAX_TOKENS = 96
MAX_LABEL_TOKENS = 32


@dataclass(frozen=True)
class Output:
    text: str
    num_tokens: int
    num_passes: int


class Bench:
    """What the decoders share."""

    def __init__(self, model, tokenizer):
        self.model = model
        self.tokenizer = tokenizer
        self.vocabulary = Vocabulary.from_tokenizer(tokenizer, model.logits_width)
        self.encode = encoder_of(tokenizer)
        info = xgrammar.TokenizerInfo.from_huggingface(tokenizer, vocab_size=model.logits_width)
        self.xgrammar = xgrammar.GrammarCompiler(info, max_threads=1)

    def run(self, jobs):
        """The output of each pair of a decoder and an item. All share the forward passes."""
        outputs = [None] * len(jobs)
        running = {index: self._decode(*job) for index, job in enumerate(jobs)}
        while running:
            waiting = []
            for index, steps in list(running.items()):
                try:
                    waiting.append(next(steps))
                except StopIteration as end:
                    outputs[index] = end.value
                    del running[index]
            if waiting:
                self.model.read(waiting)
        return outputs

    def _decode(self, decoder, item):
        """Yields each node that the model has yet to read."""
        model, decode = self.model, self.tokenizer.decode
        messages, rule = decoder.start(self, item)
        prompt = self.tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=False
        )
        node, token_ids, num_passes = model.after(ROOT, prompt), [], 0
        while len(token_ids) < (MAX_LABEL_TOKENS if item.labels else MAX_TOKENS):
            if not (new := rule.forced()):
                if not model.knows(node):
                    yield node
                new = [model.likeliest(node, rule.words())]
                num_passes += 1
            if new[0] in self.vocabulary.eos_token_ids:
                break
            for token_id in new:
                rule.accept(token_id)
            token_ids += new
            if item.schema and "}" in decode(new) and item.answer_in(decode(token_ids)) is not None:
                break
            node = model.after(node, new)
        return Output(decode(token_ids), len(token_ids), num_passes)


class Free:
    """No constraint. It is also the base of the rules that follow one output."""

    def start(self, bench, item):
        return item.messages(), self

    def forced(self):
        return []

    def words(self):
        return None

    def accept(self, token_id):
        pass


class XGrammar:
    """The library by itself, with the defaults that vLLM gives it."""

    def start(self, bench, item):
        if item.labels:
            choices = " | ".join(map(json.dumps, item.labels))
            grammar = bench.xgrammar.compile_grammar(f"root ::= {choices}")
        else:
            grammar = bench.xgrammar.compile_json_schema(json.dumps(item.schema))
        return item.messages(), _XGrammarRule(grammar, bench.model.logits_width)


class _XGrammarRule(Free):
    def __init__(self, grammar, width):
        self._matcher = xgrammar.GrammarMatcher(grammar)
        self._bitmask = xgrammar.allocate_token_bitmask(1, width)

    def words(self):
        self._matcher.fill_next_token_bitmask(self._bitmask)
        return self._bitmask[0].numpy()

    def accept(self, token_id):
        assert self._matcher.accept_token(token_id)


@dataclass(frozen=True)
class Structgen:
    """A `bare` prompt says nothing of the answer's form. `options` go to the constraint.

    With `plain_schema` it gets a Pydantic model's own JSON Schema, as a server would.
    """

    jump_forward: bool = True
    describe: bool = False
    bare: bool = False
    quotes: bool = False
    plain_schema: bool = False
    options: dict[str, Any] = field(default_factory=dict)

    def params(self, item):
        if item.labels:
            return GuidedDecodingParams(choice=item.labels)
        if self.quotes:
            return GuidedDecodingParams(json=_quoted(item.schema), source=item.text, **self.options)
        wanted = item.model if item.model and not self.plain_schema else item.schema
        return GuidedDecodingParams(json=wanted, **self.options)

    def start(self, bench, item):
        constraint, messages = self.params(item).constraint(), item.messages(self.bare)
        if self.describe:
            messages = with_description(messages, constraint)
        matcher = compile_grammar(constraint, bench.vocabulary).matcher()
        return messages, _StructgenRule(matcher, bench.encode if self.jump_forward else None)


class _StructgenRule(Free):
    def __init__(self, matcher, encode):
        self._matcher = matcher
        self._encode = encode

    def forced(self):
        return self._matcher.forced_tokens(self._encode) if self._encode else []

    def words(self):
        return self._matcher.mask().words

    def accept(self, token_id):
        assert self._matcher.accept_token(token_id)


def _quoted(schema):
    """With every free string a quote."""
    if isinstance(schema, list):
        return [_quoted(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    marked = {"x-quote": True} if "string" in schema.get("type", ()) else {}
    return {key: _quoted(value) for key, value in schema.items()} | marked
