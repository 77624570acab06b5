import subprocess
import sys
from importlib import metadata, resources

import pytest

import structgen

BACKENDS = {"structgen_backends", "llguidance", "xgrammar", "outlines_core", "lmformatenforcer"}
HEAVY = {"torch", "triton", "transformers", "vllm"}


def packages_loaded_by(code):
    script = f"import sys\n{code}\nprint(*sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    return {name.partition(".")[0] for name in output.split()}


def test_importing_loads_neither_torch_nor_a_backend():
    loaded = packages_loaded_by(
        "from structgen import GuidedDecodingParams, SamplingParams, compile_grammar\n"
        "SamplingParams(guided_decoding=GuidedDecodingParams(json={}))"
    )
    assert "structgen" in loaded
    assert not loaded & (HEAVY | BACKENDS)


def test_a_compile_loads_only_the_backend_that_it_uses():
    loaded = packages_loaded_by(
        "from structgen import GuidedDecodingParams, Vocabulary, compile_grammar\n"
        "vocabulary = Vocabulary([b'a', None], [1])\n"
        "compile_grammar(GuidedDecodingParams(regex='a+'), vocabulary).matcher().mask()"
    )
    assert loaded & (HEAVY | BACKENDS) == {"structgen_backends", "llguidance"}


@pytest.mark.parametrize("name", structgen.__all__)
def test_each_public_name_is_there(name):
    assert getattr(structgen, name).__name__ == ("Annotated" if name == "Quote" else name)
    assert name in dir(structgen)


def test_an_unknown_name_is_an_attribute_error():
    assert not hasattr(structgen, "nope")


def test_version_and_type_marker():
    assert structgen.__version__ == metadata.version("structgen")
    assert (resources.files("structgen") / "py.typed").is_file()
