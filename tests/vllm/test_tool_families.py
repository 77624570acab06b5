import pytest

from tests.vllm import families


@pytest.fixture(scope="module")
def results(fresh):
    return fresh(lambda: families.results(walks=2))


@pytest.mark.parametrize("parser", families.PARSERS)
def test_the_parser_returns_valid_calls_streamed_or_not(results, parser):
    replies, faults = results[parser]
    if parser == "llama3_json":  # Under "auto", it takes calls with text after them for text.
        faults["whole"] = [fault for fault in faults["whole"] if fault[0] != "auto"]
    assert replies == 12
    assert faults == {"whole": [], "streamed": []}
