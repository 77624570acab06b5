"""A refusal as vLLM and its clients should meet it."""

import re

from vllm.exceptions import VLLMValidationError

from structgen.errors import ConstraintError
from structgen.params import OPTIONS
from structgen.vllm.seams import NAME

_FLAG = re.compile(r" \(--[\w-]+\)")
_KEYWORD = re.compile(rf"(?:(?:pass|use|set) )?\b({'|'.join(OPTIONS)})=(True|False|'[\w-]*')")
_VARIABLE = re.compile(r"raise (STRUCTGEN_\w+)")


class RefusalError(ConstraintError, VLLMValidationError):  # type: ignore[misc]
    """A `ConstraintError` that vLLM knows for the client's fault, and answers with a 400."""

    def __init__(self, reason: str, *, pointer: str = "", hint: str = "") -> None:
        error = ConstraintError(reason, pointer=pointer, hint=hint)
        VLLMValidationError.__init__(self, str(error))
        self.__dict__.update(error.__dict__)

    @classmethod
    def of(cls, error: ConstraintError) -> "RefusalError":
        return cls(error.reason, pointer=error.pointer, hint=error.hint)


def for_extra_args(hint: str) -> str:
    """The hint for a caller of `StructuredOutputsParams`, which drops our keywords in silence."""
    return _KEYWORD.sub(rf"pass extra_args={{'{NAME}_\1': \2}}", _FLAG.sub("", hint))


def for_a_client(hint: str) -> str:
    """The hint in a request's fields, and not in Python's keywords or the command line's flags."""

    def as_field(match: re.Match[str]) -> str:
        value = match[2].replace("'", '"') if "'" in match[2] else match[2].lower()
        return f"set vllm_xargs.{NAME}_{match[1]} to {value}"

    hint = _KEYWORD.sub(as_field, _FLAG.sub("", hint))
    return _VARIABLE.sub(r"have the server's \1 raised", hint)
