"""What defines a batch job, so that one job never resumes from another's results.

Each record carries it, so a file of results may be sorted, filtered or joined with another.
"""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

# These change only the rows that ran into the token limit.
LIMITS = ("max_tokens", "close_on_limit")
_MAX_SHOWN = 60
_SAMPLES_OF_A_FILE = 32


def job_of(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that are given, as JSON data. A long value is replaced by its digest."""
    job = {}
    for name, value in settings.items():
        text = json.dumps(value, sort_keys=True)
        is_short = len(text) <= _MAX_SHOWN or name == "model"
        if value not in (None, [], {}):
            job[name] = json.loads(text) if is_short else digest_of(text)
    return job


def differences(earlier: Mapping[str, Any], job: Mapping[str, Any]) -> dict[str, str]:
    """By setting, how the jobs differ, in words."""

    def shown(value: Any) -> str:
        return "not set" if value is None else json.dumps(value, ensure_ascii=False)

    return {
        name: f"{name} was {shown(earlier.get(name))} and is now {shown(job.get(name))}"
        for name in {**earlier, **job}
        if earlier.get(name) != job.get(name)
    }


def digest_of(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:12]


def model_name(model: str) -> str:
    """A folder is known by its name and its weights: it may be moved, but not trained again."""
    folder = Path(model).expanduser()
    if not folder.is_dir():
        return model
    files = [
        *folder.glob("config.json"),
        *folder.glob("*.safetensors"),
        *folder.glob("*model*.bin"),
    ]
    return f"{folder.resolve().name} {digest_of([sampled(file) for file in sorted(files)])}"


def sampled(path: Path) -> str:
    """A hash of blocks from all over the file, which may be too large to read whole."""
    size, digest = path.stat().st_size, hashlib.sha256()
    with path.open("rb") as file:
        for index in range(_SAMPLES_OF_A_FILE):
            file.seek(index * size // _SAMPLES_OF_A_FILE)
            digest.update(file.read(4096))
    return f"{size} {digest.hexdigest()}"
