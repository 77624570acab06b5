"""What reading and rewriting a schema did to it, for `structgen check` and for warnings."""

from structgen.errors import ConstraintError, printable


class Notes:
    def __init__(self, *, strict: bool = True) -> None:
        self.strict = strict
        self.rewrites: dict[str, None] = {}
        self.guards: dict[str, None] = {}
        self.warnings: dict[str, None] = {}

    def rewrote(self, pointer: str, what: str) -> None:
        self.rewrites[_line(pointer, what)] = None

    def guarded(self, pointer: str, what: str) -> None:
        self.guards[_line(pointer, what)] = None

    def warn(self, pointer: str, what: str) -> None:
        self.warnings[_line(pointer, what)] = None

    def read_as(self, pointer: str, meaning: str) -> None:
        """Warn that what is enforced is not what a validator would take the keyword for."""
        self.warn(pointer, f"read as {meaning}")

    def refuse(self, pointer: str, reason: str, hint: str = "") -> None:
        """Raise, unless the caller asked to go on without what cannot be enforced."""
        if self.strict:
            ways = filter(None, (hint, "pass strict=False to leave it unenforced"))
            raise ConstraintError(reason, pointer=pointer, hint=", or ".join(ways)) from None
        self.warn(pointer, f"not enforced: {reason}")


def _line(pointer: str, what: str) -> str:
    return printable(f"{pointer or '/'}: {what}")
