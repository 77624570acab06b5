import threading
from concurrent.futures import Future

import pytest

from structgen import ConstraintError, GuidedDecodingParams
from structgen.grammar import routing
from structgen.grammar.positions.lexemes import LexemeMasks
from structgen.grammar.warm_up import SAMPLES
from structgen.limits import tick
from structgen.vocabulary.mask import token_ids_of
from tests import toy
from tests.grammar.examples import INTEGER, SCHEMAS, record

WAIT = 60


def constraint(schema=None, **options):
    return GuidedDecodingParams(json=schema, **options).constraint()


HELD = constraint(regex="held")


class Gate:
    """Keeps the compile of `HELD` going, as a slow one would, until it is opened."""

    def __init__(self, parse_constraint):
        self.parse_constraint = parse_constraint
        self.entered, self.opened, self.stopped = threading.Event(), threading.Event(), Future()

    def __call__(self, given, *rest):
        if given == HELD:
            self.entered.set()
            try:
                while not self.opened.wait(0.002):
                    tick()
            except ConstraintError as error:
                self.stopped.set_result(error)
                raise
        return self.parse_constraint(given, *rest)


@pytest.fixture
def gate(monkeypatch, compiles):
    gate = Gate(routing.parse_constraint)
    monkeypatch.setattr(routing, "parse_constraint", gate)
    yield gate
    gate.opened.set()


def test_requests_that_arrive_together_share_one_compile(manager_with, gate, compiles):
    manager = manager_with()
    futures = [manager.compile(HELD) for _ in range(5)]
    assert manager.compile(constraint(regex="other")).result(WAIT).accepts(b"other")
    assert not any(future.done() for future in futures)
    assert futures.pop().cancel()
    gate.opened.set()
    assert len({future.result(WAIT) for future in futures}) == 1
    assert manager.compile(HELD).result(0) is futures[0].result()
    assert compiles.count(HELD) == 1


def test_the_last_cancel_stops_the_compile_and_is_not_remembered(manager_with, gate):
    manager = manager_with()
    futures = [manager.compile(HELD) for _ in range(2)]
    assert gate.entered.wait(WAIT)
    assert all(future.cancel() for future in futures)
    assert "cancelled" in str(gate.stopped.result(WAIT))
    gate.opened.set()
    assert manager.compile(HELD).result(WAIT).accepts(b"held")


def test_closing_the_manager_stops_its_compiles(manager_with, gate):
    manager = manager_with()
    future = manager.compile(HELD)
    assert gate.entered.wait(WAIT)
    manager.close()
    assert future.cancelled()
    assert "cancelled" in str(gate.stopped.result(WAIT))


def test_a_refusal_fails_its_future_and_is_remembered(manager_with, compiles):
    manager = manager_with()
    for _ in range(2):
        error = manager.compile(constraint({"type": 1})).exception(WAIT)
        assert isinstance(error, ConstraintError)
        assert error.pointer == "/type"
    assert len(compiles) == 1


def test_a_fault_in_the_compiler_is_a_refusal(manager_with, monkeypatch):
    monkeypatch.setattr(routing, "parse_constraint", lambda *_: 1 / 0)
    with pytest.raises(ConstraintError, match="ZeroDivisionError"):
        manager_with().compile(constraint({})).result(WAIT)


def test_the_cache_tells_property_order_and_options_apart(compiles):
    schema = record(first=INTEGER, second=INTEGER)
    swapped = {**schema, "properties": dict(reversed(schema["properties"].items()))}
    assert swapped == schema
    assert toy.compiled(schema) is toy.compiled(dict(schema))
    assert len(compiles) == 1
    document = {"second": 1, "first": 2}
    assert not toy.generable(toy.compiled(schema), document)
    assert toy.generable(toy.compiled(swapped), document)
    assert toy.generable(toy.compiled(schema, key_order="any"), document)


def test_accept_is_all_or_nothing(manager_with):
    manager = manager_with()
    matcher = manager.compile(constraint(regex="abc")).result(WAIT).matcher()
    assert not manager.accept(matcher, b"abx")
    assert matcher.error is None
    assert manager.accept(matcher, [*b"abc", toy.END])
    assert token_ids_of(manager.masks([matcher])[0].words).tolist() == [toy.END]


def test_masks_come_in_the_matchers_order(manager_with):
    manager = manager_with()
    sources = [f"{letter}[a-c]+{letter}" for letter in "uvwxyz"]
    matchers = [manager.compile(constraint(regex=s)).result(WAIT).matcher() for s in sources]
    for matcher, source in zip(matchers, sources, strict=True):
        assert manager.accept(matcher, f"{source[0]}a".encode())
    masks = manager.masks(matchers)
    assert [set(token_ids_of(m.words).tolist()) for m in masks] == list(map(toy.accepted, matchers))


def test_a_dead_end_is_an_error_for_that_matcher_alone(manager_with):
    manager = manager_with()
    grammar = manager.compile(constraint(regex="xy")).result(WAIT)
    stuck, healthy = grammar.matcher(stop_token_ids=[ord("y")]), grammar.matcher()
    assert manager.accept(stuck, b"x") and manager.accept(healthy, b"x")
    ends, onward = manager.masks([stuck, healthy])
    assert "no token leads to a valid end" in stuck.error and "stop_token_ids" in stuck.error
    assert toy.END in ends
    assert not manager.accept(stuck, [toy.END]) and not stuck.is_terminated()
    assert healthy.error is None
    assert token_ids_of(onward.words).tolist() == [ord("y")]


def test_the_guard_can_lead_into_a_dead_end_but_never_to_a_stop(manager_with):
    manager = manager_with()
    schema = {"prefixItems": [{"enum": [1, 2]}, {"const": 1}], "minItems": 2, "uniqueItems": True}
    matcher = manager.compile(constraint(schema, whitespace_pattern="")).result(WAIT).matcher()
    assert manager.accept(matcher, b"[1")
    manager.masks([matcher])
    assert "no token leads to a valid end" in matcher.error
    assert not manager.accept(matcher, [toy.END])


class Panic(BaseException):
    """What a panic in Rust code raises is no `Exception` either."""


@pytest.mark.parametrize("call", ["masks", "accept"])
def test_a_matcher_that_raises_fails_alone(manager_with, monkeypatch, call):
    manager = manager_with()
    grammar = manager.compile(constraint(SCHEMAS["person"], close_on_limit=True)).result(WAIT)
    broken, healthy = grammar.matcher(200), grammar.matcher(200)

    def panic(*_):
        raise Panic("on purpose")

    for method in ("mask", "ready_mask", "advance"):
        monkeypatch.setattr(broken._recognizer, method, panic)
    if call == "accept":
        assert not manager.accept(broken, b"{")
    masks = manager.masks([broken, healthy])
    assert "Panic: on purpose" in broken.error
    assert token_ids_of(masks[0].words).tolist() == [toy.END]
    assert ord("{") in masks[1] and manager.accept(healthy, b"{")


def test_after_a_warm_up_a_first_string_needs_no_backend_work(manager_with, monkeypatch):
    manager = manager_with()
    manager.warm_up()
    monkeypatch.setattr(manager.compiler.pool, "compile", None)
    monkeypatch.setattr(manager.compiler.pool, "words", None)
    matcher = manager.compile(constraint({"type": "string"})).result(WAIT).matcher()
    assert matcher.accept_bytes(b'"')
    assert not manager.masks([matcher])[0].empty and matcher.error is None


def test_the_warm_up_walks_valid_outputs(manager_with):
    compiler = manager_with().compiler
    assert all(compiler.compile(each).accepts(output) for each, output in SAMPLES.items())


def test_a_warm_up_that_fails_stops_no_host(manager_with, monkeypatch, caplog):
    manager = manager_with()
    with monkeypatch.context() as patch:
        patch.setattr(manager.compiler, "compile", lambda _: 1 / 0)
        manager.warm_up()
    assert "ZeroDivisionError" in caplog.text
    assert manager.compile(constraint(regex="a")).result(WAIT).accepts(b"a")


@pytest.mark.parametrize("alike", [True, False], ids=["one schema", "one pattern"])
def test_a_burst_works_out_a_cold_mask_once(manager_with, monkeypatch, alike):
    manager, opened, began = manager_with(), threading.Event(), []
    scan = LexemeMasks._scan

    def held(self, lex):
        began.append(lex)
        while not opened.wait(0.002):
            tick()
        return scan(self, lex)

    schema = {"type": "string", "pattern": "^(?=.*a)(?!.*bb)[a-c]+$"}
    schemas = [schema | {"title": "" if alike else str(n)} for n in range(40)]
    matchers = [manager.compile(constraint(each)).result(WAIT).matcher() for each in schemas]
    assert all(matcher.accept_token(ord('"')) for matcher in matchers)
    monkeypatch.setattr(LexemeMasks, "_scan", held)
    assert manager.step_masks(matchers) == [None] * 40
    opened.set()
    assert len(set(manager.masks(matchers))) == 1
    assert len(began) <= 2  # in the loop, and then beside it
