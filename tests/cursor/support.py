"""Short ways to write structural tags, and walks that check each mask on their way."""

import random

from tests.backends.support import grammar_of, mask_ids, small_vocabulary

TEXT = {"type": "any_text"}


def whole(root):
    return {"type": "structural_tag", "format": root}


def const(value):
    return {"type": "const_string", "value": value}


def tag(begin, content, end):
    return {"type": "tag", "begin": begin, "content": content, "end": end}


def of_schema(schema, **more):
    return {"type": "json_schema", "json_schema": schema, **more}


def triggered(*tags, triggers=("<",), **more):
    return {"type": "triggered_tags", "triggers": list(triggers), "tags": list(tags), **more}


def in_tag(schema, **options):
    return grammar_of(structural_tag=whole(tag("<", of_schema(schema), ">")), **options)


def taken(grammar, texts, around="{}"):
    return [text for text in texts if grammar.accepts(around.format(text).encode())]


def checked_walk(grammar, matcher, rng, steps):
    """The text, or None if it does not end. Each mask must hold just what the matcher takes."""
    vocabulary, data = small_vocabulary(), b""
    for _ in range(steps):
        ids = sorted(mask_ids(matcher))
        accepted = [i for i in range(vocabulary.logits_width) if matcher.validate_tokens([i])]
        assert ids == accepted != [], data
        texts = {i: vocabulary.tokens[i] or grammar.special_tokens.get(i, b"") for i in ids}
        marks = [i for i in ids if not texts[i].strip(b'<>/"]}ab1')] or ids
        token_id = rng.choice(rng.choice([ids, marks, marks]))
        assert matcher.accept_token(token_id)
        if matcher.is_terminated():
            return data.decode(errors="surrogateescape")
        data += texts[token_id]
    return None


def closed_outputs(grammar, count, spare=12):
    """Walks that end: within their budget, if the grammar closes."""
    rng = random.Random(0)
    budget = grammar.min_tokens() + spare if grammar.closes else 400
    outputs = [checked_walk(grammar, grammar.matcher(budget), rng, budget) for _ in range(count)]
    assert None not in outputs
    return outputs
