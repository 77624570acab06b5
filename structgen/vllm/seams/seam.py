"""The description of one name of vLLM's that the plugin patches or relies on."""

from dataclasses import dataclass

from structgen import seams

NAME = "structgen"
# Oldest first. The plugin's tests pass on each.
RELEASES = ((0, 34), (0, 35), (0, 36))


@dataclass(frozen=True)
class Seam(seams.Seam):
    """It is there from release `since` to release `until`, and only if the package that it `needs`
    is installed.
    """

    needs: str = ""
    since: tuple[int, int] = RELEASES[0]
    until: tuple[int, int] = RELEASES[-1]
