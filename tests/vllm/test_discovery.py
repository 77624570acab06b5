"""Loading, drift and settings. Each case runs in a fresh fork of a process that imported vLLM."""

import contextlib
import io
import logging
import os
import subprocess
import sys

import pytest

from structgen.seams import resolve
from structgen.vllm.patching import of_this_release as here
from tests.vllm.engines import input_processor, processed


def patched():
    """The targets that hold a function of structgen's."""
    from structgen.vllm import seams

    found = {s.target: resolve(f"vllm.{s.target}") for s in here(seams.SERVING) if s.wrapper}
    files = {target: function.__code__.co_filename for target, function in found.items()}
    return {
        target: found[target]
        for target, file in files.items()
        if "structgen/vllm" in file and not file.endswith("unserved.py")
    }


def load_plugins():
    """Returns what structgen logged."""
    from vllm.plugins import load_general_plugins

    logging.getLogger("vllm.structgen").addHandler(logging.StreamHandler(log := io.StringIO()))
    load_general_plugins()
    return log.getvalue()


def drift():
    from vllm.v1.worker.cpu.structured_outputs import CPUStructuredOutputsWorker

    CPUStructuredOutputsWorker.apply_grammar_bitmask = lambda self, logits, grammar_output: None


def run_doctor():
    from structgen.commands import doctor

    with contextlib.redirect_stdout(io.StringIO()) as report:
        return doctor.main(), report.getvalue()


def test_importing_the_plugin_loads_nothing_heavy():
    script = "import sys, structgen.commands.doctor; "
    script += "assert not {'vllm', 'sglang', 'torch'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_doctor_works_without_vllm():
    script = "import sys; sys.modules['vllm'] = None; from structgen.commands import doctor; "
    script += "sys.exit(doctor.main())"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "vLLM is not installed" in result.stdout and "lm-format-enforcer" in result.stdout


def test_loading_twice_patches_once_and_leaves_cuda_alone(fresh):
    def case():
        import torch

        import structgen.vllm
        from structgen.vllm import seams

        def fail():
            raise AssertionError("CUDA was initialised")

        torch.cuda._lazy_init = fail
        assert not patched()
        assert load_plugins() == ""
        first = patched()
        assert first.keys() == {seam.target for seam in here(seams.SERVING) if seam.wrapper}
        structgen.vllm.register()
        structgen.vllm.install()
        structgen.vllm.install()
        assert patched() == first

    fresh(case)


def test_doctor_reports_each_seam(fresh):
    from structgen.vllm import seams

    targets = fresh(lambda: [seam.target for seam in here(seams.SERVING + seams.JUMP_FORWARD)])
    status, report = fresh(run_doctor)
    assert status == 0 and "DRIFT" not in report
    assert all(target in report for target in targets)


def test_drift_patches_nothing_and_warns(fresh):
    def case():
        from vllm.config import StructuredOutputsConfig

        import structgen.vllm

        drift()
        warning = load_plugins()
        with pytest.raises(ValueError, match="structgen"):
            StructuredOutputsConfig(backend="structgen")
        with pytest.raises(RuntimeError, match="serves nothing"):
            structgen.vllm.install()
        assert not patched()
        return warning, *run_doctor()

    warning, status, report = fresh(case)
    assert "CPUStructuredOutputsWorker.apply_grammar_bitmask takes (self logits" in warning
    assert status == 1 and report.count("DRIFT") == 1


def test_an_older_release_stops_start_up_if_structgen_was_named(fresh):
    def case():
        import vllm

        vllm.__version__ = "0.33.0"
        os.environ["VLLM_PLUGINS"] = "cpu_harness,structgen"
        with pytest.raises(RuntimeError, match=r"vLLM is 0\.33\.0"):
            load_plugins()
        assert not patched()

    fresh(case)


def newer():
    """Make the installed release the last known one, and pass it off as a later one."""
    import vllm

    from structgen.vllm import patching

    patching.RELEASES = patching.RELEASES[: patching.RELEASES.index(patching._release()) + 1]
    vllm.__version__ = "0.99.0"


def test_a_newer_release_whose_seams_match_serves_with_a_warning(fresh, tiny_model):
    def case():
        newer()
        load_plugins()
        input_processor(tiny_model)  # This configures vLLM's logging, which drops handlers.
        logging.getLogger("vllm.structgen").addHandler(logging.StreamHandler(log := io.StringIO()))
        assert input_processor(tiny_model)._structgen
        assert "vLLM is 0.99.0" in log.getvalue()

    fresh(case)


def test_a_newer_release_serves_if_named_and_only_if_its_seams_match(fresh):
    def case(drifts):
        newer()
        os.environ["VLLM_PLUGINS"] = "cpu_harness,structgen"
        if drifts:
            drift()
        with pytest.raises(RuntimeError, match="takes") if drifts else contextlib.nullcontext():
            load_plugins()
        return bool(patched())

    assert fresh(lambda: case(False)) and not fresh(lambda: case(True))


def test_one_variable_turns_it_off(fresh):
    def case():
        os.environ["STRUCTGEN_VLLM"] = "0"
        load_plugins()
        assert not patched()

    fresh(case)


def test_an_explicit_backend_is_left_alone(fresh, tiny_model):
    def case():
        from vllm.config import StructuredOutputsConfig
        from vllm.v1.serial_utils import MsgpackEncoder

        import structgen.vllm

        structgen.vllm.install()
        from vllm.sampling_params import GuidedDecodingParams, SamplingParams

        config = StructuredOutputsConfig(backend="xgrammar")
        processor = input_processor(tiny_model, structured_outputs_config=config)
        params = SamplingParams(guided_decoding=GuidedDecodingParams(json=list[int]))
        MsgpackEncoder().encode(params := processed(processor, params))
        return params.structured_outputs._backend

    assert fresh(case) == "xgrammar"


def test_install_mends_a_name_that_the_script_imported_before_it(fresh):
    script = """
from vllm import SamplingParams
import structgen.vllm
structgen.vllm.install()
from vllm.sampling_params import GuidedDecodingParams
guided = GuidedDecodingParams(regex="a", backend="xgrammar:no-fallback")
assert SamplingParams(guided_decoding=guided).guided_decoding.backend == "xgrammar"
"""
    fresh(lambda: exec(script, {}))


def test_the_old_keywords_of_llm_become_the_engines_options(fresh, tiny_model):
    def case():
        import structgen.vllm

        structgen.vllm.install()
        from vllm import LLM
        from vllm.v1.engine.llm_engine import LLMEngine

        def stop_before_the_engine(engine_args, **_):
            raise InterruptedError(engine_args.additional_config)

        LLMEngine.from_engine_args = stop_before_the_engine
        with pytest.raises(InterruptedError) as stopped:
            LLM(
                tiny_model,
                guided_decoding_backend="xgrammar:no-additional-properties",
                guided_decoding_disable_any_whitespace=True,
                guided_decoding_disable_fallback=True,
                additional_config={"other": 1, "structgen": {"key_order": "any"}},
            )
        return stopped.value.args[0]

    options = {"backend": "xgrammar", "extra_keys": False, "disable_any_whitespace": True}
    assert fresh(case) == {"other": 1, "structgen": options | {"key_order": "any"}}


def test_a_requests_options_lie_over_the_servers(fresh, tiny_model):
    def case():
        from vllm.sampling_params import SamplingParams, StructuredOutputsParams

        server = {"close_on_limit": True, "disable_any_whitespace": True, "backend": "xgrammar"}
        processor = input_processor(tiny_model, additional_config={"structgen": server})
        from structgen.vllm import attachment

        def resolved(extra_args=None, **constraint):
            structured = StructuredOutputsParams(**constraint)
            params = SamplingParams(structured_outputs=structured, extra_args=extra_args)
            found = attachment.attached(processed(processor, params))
            assert not found.close_on_limit
            return found.close_if_possible, found.disable_any_whitespace, found.backend

        assert resolved(json={}) == (True, True, "xgrammar")
        assert resolved(json={}, whitespace_pattern=" ") == (True, False, "xgrammar")
        own = {"structgen_close_on_limit": 0, "structgen_backend": "auto"}
        assert resolved(own, json={}) == (False, True, "auto")
        assert resolved(grammar='root ::= "a"') == (True, False, "xgrammar")

    fresh(case)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"colour": 1}, "colour"),
        ({"key_order": "up"}, "key_order"),
        ({"backend": "no"}, "'no'"),
        ({"source": "a"}, "one request"),
    ],
)
def test_a_bad_server_option_stops_start_up(fresh, tiny_model, options, words):
    def case():
        with pytest.raises(ValueError, match=words):
            input_processor(tiny_model, additional_config={"structgen": options})

    fresh(case)
