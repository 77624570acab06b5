"""The rows of the table: how a server is set up, and what it is sent."""

from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.workloads import NEWCOMERS, SERVED

MAIN = ("32-schemas", "20-tools-json", "new-tools-json", "new-schemas")
THOUGHT = "Let me think about what the user wants and which values I should give here.</think>"


@dataclass(frozen=True)
class Setting:
    title: str
    workloads: tuple[str, ...] = MAIN
    shape: str = "1B"
    host: str = "offline"
    reasoning: bool = False
    drafter: dict | None = None
    options: dict = field(default_factory=dict)  # structgen's, for each request
    sampled: bool = False  # with no trace, so that random weights choose the text
    cores: int | None = None  # for all of the engine's processes
    # The setting whose engine serves stock vLLM here. structgen counts its cores at its start,
    # and there are too few new schemas for two settings' rounds, so it has an engine for each.
    stock: str | None = "own"
    kv_cache: float = 2  # GiB
    memory: float = 7  # GiB of the GPU in all, with some to spare
    seats: float = 1  # scales `--seats`
    length: float = 1  # scales a run's tokens
    slowness: float = 1  # scales the time that it may take

    @property
    def quotes_answer(self) -> bool:
        """A drafter that looks text up finds the answer in the prompt, and is mostly right."""
        return self.drafter is not None and self.drafter["method"] != "eagle"

    def keywords(self, folder: Path) -> dict:
        """For `vllm.LLM`."""
        keywords = {"kv_cache_memory_bytes": int(self.kv_cache * 2**30)}
        if self.reasoning:
            keywords["reasoning_parser"] = "deepseek_r1"
        if self.drafter:
            model = {} if self.quotes_answer else {"model": str(folder / "eagle")}
            keywords["speculative_config"] = self.drafter | model
        return keywords


def _drafter(method: str, **more) -> dict:
    return {"method": method, "num_speculative_tokens": 3} | more


SETTINGS = {
    "plain": Setting("Plain", (*MAIN, "20-tools-xml", *NEWCOMERS)),
    "reasoning": Setting("A reasoning parser", reasoning=True),
    "closing": Setting("close_on_limit", options={"close_on_limit": True}, stock=None),
    "four-cores": Setting("Four cores", cores=4, stock="plain"),
    "three-cores": Setting("Three cores", cores=3, stock=None),
    # One API server cannot stream for 256 sequences: its backlog grows, and comes out in bursts.
    "http": Setting(
        "vllm serve, streamed, with parsers",
        (SERVED,),
        host="served",
        reasoning=True,
        seats=0.25,
        length=3,
        slowness=2.5,
    ),
    "sampled": Setting("vLLM, sampling", MAIN[:1], sampled=True, stock=None),
    "bundled": Setting(
        "The bundled engine",
        MAIN[:1],
        host="bundled",
        sampled=True,
        stock=None,
        memory=8,
        slowness=2,
    ),
    "ngram": Setting(
        "N-gram drafts",
        drafter=_drafter("ngram", prompt_lookup_min=2, prompt_lookup_max=4),
        kv_cache=3.5,
        memory=11,
        length=1.5,
    ),
    # With its corpus of past outputs, a round's second run would get its drafts from the first.
    "suffix": Setting(
        "Suffix drafts",
        drafter=_drafter("suffix", suffix_decoding_max_cached_requests=0),
        kv_cache=3.5,
        memory=11,
        length=1.5,
    ),
    "eagle": Setting(
        "EAGLE and reasoning",
        reasoning=True,
        drafter=_drafter("eagle"),
        kv_cache=2.5,
        memory=11,
        slowness=2,
    ),
    "8B": Setting("The 8B shape", shape="8B", kv_cache=7, memory=26, slowness=2),
}


def is_new(workload: str) -> bool:
    return workload.startswith("new-") or workload in NEWCOMERS


def stock_backends(workload: str) -> tuple[str, ...]:
    """The likelier winner first. `guidance` refuses vLLM's tool formats."""
    return ("auto",) if "tools" in workload else ("guidance", "auto")
