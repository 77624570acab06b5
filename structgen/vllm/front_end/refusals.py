"""A refusal as vLLM and its clients should meet it."""

from vllm.exceptions import VLLMValidationError

from structgen.errors import ConstraintError
from structgen.runtime.hints import for_http, reworded
from structgen.vllm.seams import NAME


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
    return reworded(hint, lambda name, value: f"pass extra_args={{'{NAME}_{name}': {value}}}")


def for_a_client(hint: str) -> str:
    """The hint in a request's fields, and not in Python's keywords or the command line's flags."""
    return for_http(hint, f"vllm_xargs.{NAME}_")
