from structgen import memo
from structgen.memo import Allocations, memoized


def test_entries_are_dropped_by_their_bytes_and_not_their_number(monkeypatch):
    monkeypatch.setattr(memo, "_limit", lambda: 100_000)
    monkeypatch.setattr(Allocations, "_memoized_until", 0)
    by_argument, by_result = memoized(1000)(len), memoized(1000)(lambda n: ((n, n),) * 100)
    for number in range(200):
        assert by_argument("x" * (10_000 + number)) == 10_000 + number
        assert by_argument.cache_info().currsize <= 11
    for number in range(200):
        assert by_result(number) is by_result(number)
        assert by_result.cache_info().currsize <= 11
    assert by_argument.cache_info().currsize == 0


def test_an_entry_is_dropped_when_what_it_holds_may_have_grown():
    function = memoized(8)(lambda key: object())
    first = function(1)
    Allocations.add(memo._limit() + 1)
    Allocations.add(0)
    assert function(1) is not first
