import random

from structgen.schema.taken import NONE


def test_it_is_a_set_that_adding_leaves_as_it_was():
    rng, versions = random.Random(0), [(NONE, frozenset())]
    for _ in range(300):
        taken, model = rng.choice([versions[-1]] * 9 + [rng.choice(versions)])
        text = bytes(rng.choices(b"abc", k=rng.randrange(5)))
        versions.append((taken.add(text), model | {text}))
    assert max(taken.size for taken, _ in versions) > 24
    for taken, model in versions:
        assert sorted(taken) == sorted(model) and taken.size == len(model)
        for start in (b"", b"a", b"cb", b"abca"):
            assert (start in taken) == (start in model)
            rests = {text[len(start) :] for text in model if text.startswith(start)}
            assert set(taken.after(start)) == rests
