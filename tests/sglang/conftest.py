import importlib.metadata

import pytest


@pytest.fixture(scope="package", autouse=True)
def needs_sglang():
    if not any(importlib.metadata.distributions(name="sglang")):
        pytest.skip("SGLang is not installed")
