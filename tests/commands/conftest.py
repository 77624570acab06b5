import pytest

from structgen.cli import main
from tests.engine.models import save_tiny


@pytest.fixture(scope="package")
def tiny_model(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def structgen(capsys, tmp_path, monkeypatch):
    """Runs the command in `tmp_path`. Gives its status, standard output and standard error."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("HF_HUB_DISABLE_PROGRESS_BARS", "1")

    def run(*arguments):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def generate(structgen, tiny_model):
    common = ("generate", "--model", tiny_model, "--device", "cpu", "--in-process")
    return lambda *arguments: structgen(*common, *arguments)
