import random

import pytest

from structgen.schema.taken import NO_CONTAINERS, NONE


def texts_of(node):
    here = {b""} if node.ends or (node.size and not node.edges) else set()
    return here | {bytes([b]) + rest for b, child in node.edges.items() for rest in texts_of(child)}


def test_it_is_a_set_that_adding_leaves_as_it_was():
    rng, versions = random.Random(0), [(NONE, frozenset())]
    for _ in range(300):
        taken, model = rng.choice([versions[-1]] * 9 + [rng.choice(versions)])
        text = bytes(rng.choices(b"abc", k=rng.randrange(5)))
        versions.append((taken.add(text), model | {text}))
    assert max(taken.size for taken, _ in versions) > 24
    for taken, model in versions:
        assert taken.size == len(model)
        for start in (b"", b"a", b"cb", b"abca"):
            assert (start in taken) == (start in model)
            rests = {text[len(start) :] for text in model if text.startswith(start)}
            assert texts_of(taken.after(start)) == rests


@pytest.mark.parametrize("others", [0, 30])
def test_it_matches_a_text_in_any_spelling_cut_anywhere(others):
    taken = NONE.add(rb'\u00E9/\n\ud83e\udd89\\u"')
    for number in range(others):
        taken = taken.add(f'é{number}"'.encode())
    for text in ('é/\\n🦉\\\\u"'.encode(), rb'\u00e9\/\u000A\uD83E\uDD89\u005c\u0075"'):
        for cut in range(len(text)):
            assert text[cut:] in taken.after(text[:cut])
            assert text[cut:-1] + b'x"' not in taken.after(text[:cut])
    assert not taken.after(rb"\u4e").size


def test_containers_match_with_their_keys_in_any_order():
    taken = NO_CONTAINERS.add(b'[1.50,{"a":{},"b":{"c":null,"d":"\\u00e9"}}]')
    inner = ['{"c":null,"d":"é"}', '{"d":"é","c":null}']
    outer = [form % each for form in ('{"a":{},"b":%s}', '{"b":%s,"a":{}}') for each in inner]
    expected = {f"[{number},{each}]".encode() for number in ("1.5", "1.50") for each in outer}
    assert texts_of(taken) == expected
    assert texts_of(taken.add(b"[1]")) == expected | {b"[1]"}
