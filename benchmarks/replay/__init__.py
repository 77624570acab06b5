"""Real traffic through real vLLM on a GPU: the share of its throughput that constraints leave.

The weights are random, and vLLM's trace replay overwrites each sampled token with the document's,
after the mask is applied. So the same documents are written with and without their constraints.
A round is a pair of such runs. Each keeps every seat full, and is timed over the same number of
tokens. Its first requests are cut off at staggered lengths, so that new ones come at a steady rate.

Each engine has a process of its own. As many as fit on the GPU start together, and run in turn.
Every cell of the table gets one round before any gets a second, so that a tight `--minutes` costs
rounds and not cells. Stock vLLM gets one round with each of its backends `guidance` and `auto`.
"""
