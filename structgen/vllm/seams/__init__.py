"""Every name of vLLM's that the plugin patches or relies on, and the releases that have them.

All that depends on vLLM's version is here. docs/vllm.md says how to add a release.
"""

from structgen.vllm.seams import engine, front_end, tools
from structgen.vllm.seams.engine import JUMP_FORWARD
from structgen.vllm.seams.front_end import OLD_INTERFACE, UNSERVED
from structgen.vllm.seams.seam import NAME, RELEASES, Seam

__all__ = ["JUMP_FORWARD", "NAME", "OLD_INTERFACE", "RELEASES", "SERVING", "UNSERVED", "Seam"]

# A backend registry upstream would retire the patches of the configuration, of the input
# processor, of `grammar_init` and of beam search.
SERVING = (*front_end.SEAMS, *tools.SEAMS, *engine.SEAMS)
