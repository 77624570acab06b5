"""A host as small as can be, on the toy vocabulary."""

import os
import signal
import time
from pathlib import Path

from structgen import GuidedDecodingParams
from structgen.runtime.guide import Policy
from structgen.runtime.remote_track import RemoteTrack
from structgen.vocabulary.mask import token_ids_of
from tests import toy

ENDS = frozenset([toy.END])


def constraint(schema=None, **options):
    return GuidedDecodingParams(json=schema, **options).constraint()


def moody(mood="CALM"):
    """Letters, in a grammar that runs wholly on a backend which is not bounded."""
    return constraint(grammar=f'root ::= [a-z]+ | "({mood}" root ")"', backend="moody")


def encode(text):
    return toy.tokenize(text.encode())


def allowed(mask):
    return set(token_ids_of(mask.words).tolist())


def running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def eventually(condition, pause=time.sleep):
    end = time.monotonic() + 120
    while not (result := condition()):
        assert time.monotonic() < end
        pause(0.02)
    return result


def kill(worker, how=signal.SIGKILL):
    """Its pid is 0 until it has started and -1 after its end, and those name other processes."""
    if (pid := eventually(lambda: worker.pid)) > 0:
        os.kill(pid, how)


class Request:
    """Its methods wait for as long as it takes, but for `attempt`."""

    def __init__(self, manager, wanted, **policy):
        self.manager = manager
        self.guide = manager.guide(wanted, Policy(**{"end_ids": ENDS} | policy))
        manager.admit(self.guide)

    @property
    def is_remote(self):
        return isinstance(self.guide.track, RemoteTrack)

    def attempt(self, work, batch=0):
        """One step's try. A list with the result, which is empty if the request is late."""
        results = []
        self.manager.begin_step(busy=False)
        self.manager.run([self], lambda _: results.append(work()), batch)
        self.manager.flush()
        return results

    def do(self, work):
        return eventually(lambda: self.attempt(work), self.manager.wait)[0]

    def open(self):
        self.do(self.guide.open)
        return self

    def masks(self, drafts=()):
        rows = []
        self.do(lambda: self.guide.masks(rows, drafts))
        return rows

    def write(self, token_ids):
        """Each token under its mask. False if one is banned, or the request fails."""
        guide = self.guide
        return all(
            token_id in (guide.lookups.mask or self.masks()[0])
            and (guide.follow(token_id) or self.do(lambda i=token_id: guide.accept(i)))
            for token_id in token_ids
        )


def at_home(manager, wanted, **policy):
    """A request that runs in the host."""
    manager.preload(wanted)
    request = Request(manager, wanted, **policy)
    assert not request.is_remote
    return request
