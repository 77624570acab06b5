"""The description of one name of vLLM's that the plugin patches or relies on."""

from dataclasses import dataclass

NAME = "structgen"
# Oldest first. The plugin's tests pass on each.
RELEASES = ((0, 34), (0, 35), (0, 36))


@dataclass(frozen=True)
class Seam:
    """`target` is "module:qualified.name", under `vllm`.

    `parameters` are a function's, all of them and in order. `attributes` are those that a
    class or its instances must have. `wrapper` names a function of this package that takes
    the original and returns what replaces it; `setup` names one that is called with it.
    `record` names the type of what a class's instances hold as `_structgen`, or else None: the
    plugin hangs nothing else on them. The seam is there from release `since` to release `until`,
    and only if the package that it `needs` is installed.
    """

    target: str
    parameters: str | None = None
    attributes: str = ""
    wrapper: str = ""
    setup: str = ""
    record: str = ""
    reason: str = ""
    needs: str = ""
    since: tuple[int, int] = RELEASES[0]
    until: tuple[int, int] = RELEASES[-1]
