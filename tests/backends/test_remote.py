"""A compile that hangs, crashes or eats memory takes nothing else with it."""

import os
import random
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from structgen.backend.pool import BackendPool
from structgen.errors import ConstraintError
from structgen.limits import Deadline, Limits
from tests.backends.support import FAULT_BACKENDS, pool_of, small_vocabulary
from tests.runtime.support import eventually, kill, running

pytestmark = [
    pytest.mark.usefixtures("outside_backends"),
    pytest.mark.skipif(sys.platform != "linux", reason="reads /proc"),
]

GRAMMAR = "root ::= [a-z]+"


def compile_on(pool, backend, kind, text):
    return pool.compile(backend, kind, text, Deadline(60))


@pytest.fixture
def hung_pid(tmp_path, monkeypatch):
    """Waits for a compile on "hangs" to be under way, and gives its process."""
    path = tmp_path / "pid"
    monkeypatch.setenv("HANGS_PID_FILE", str(path))
    return lambda: int(eventually(lambda: path.exists() and path.read_text()))


def test_a_compile_past_its_time_is_stopped(hung_pid):
    with pytest.raises(ConstraintError, match=r"longer than the limit of 0\.3 s"):
        BackendPool(small_vocabulary(), Limits()).compile("hangs", "gbnf", GRAMMAR, Deadline(0.3))
    assert eventually(lambda: not running(hung_pid()))


def test_others_compile_beside_a_hung_one_until_it_is_stopped(hung_pid):
    pool, deadline = BackendPool(small_vocabulary(), Limits()), Deadline(600)
    with ThreadPoolExecutor() as threads:
        hung = threads.submit(pool.compile, "hangs", "gbnf", GRAMMAR, deadline)
        try:
            pid = hung_pid()
            assert not compile_on(pool, "fifth", "gbnf", GRAMMAR).matcher().is_complete()
            assert running(pid)
        finally:
            deadline.cancel()
        with pytest.raises(ConstraintError, match="cancelled"):
            hung.result(60)
    assert eventually(lambda: not running(pid))


def test_a_crash_takes_only_that_compile():
    pool = pool_of(small_vocabulary())
    with pytest.raises(ConstraintError, match=r"'crashes' crashed: .*Segm.* while compiling"):
        compile_on(pool, "crashes", "gbnf", GRAMMAR)
    assert compile_on(pool, "fifth", "gbnf", GRAMMAR).matcher().accept_token(pool.byte_tokens[97])


@pytest.mark.parametrize(
    ("backend", "pattern"), [("hogs", "a"), ("outlines", "[ab]*a[ab]{40}")], ids=["python", "rust"]
)
def test_memory_is_capped(backend, pattern):
    pool = BackendPool(small_vocabulary(), Limits(compile_memory_bytes=16 << 20))
    with pytest.raises(ConstraintError, match="limit of 16 MiB"):
        compile_on(pool, backend, "regex", pattern)
    assert compile_on(pool, "outlines", "regex", "a*").matcher().is_complete()


def test_a_regex_that_llguidance_cannot_limit_is_refused_in_time():
    pattern = "".join(f"{letter}?" for letter in random.Random(0).choices("abcdefgh", k=50_000))
    with pytest.raises(ConstraintError, match=r"longer than the limit|gave up"):
        pool_of(small_vocabulary()).compile("guidance", "regex", pattern, Deadline(0.5))


def test_starting_a_worker_is_not_charged_to_the_compile():
    grammar = BackendPool(small_vocabulary(), Limits()).compile(
        "fifth", "regex", "a*", Deadline(0.25)
    )
    assert grammar.matcher().is_complete()


def test_a_worker_is_kept_and_replaced_if_it_dies():
    pool = BackendPool(small_vocabulary(), Limits())
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda n: compile_on(pool, "fifth", "regex", f"a{{{n}}}"), range(1, 9)))
    matcher = compile_on(pool, "fifth", "regex", "ab").matcher()
    assert matcher.accept_token(pool.byte_tokens[97])
    (worker,) = pool._workers._pool.workers
    kill(worker)
    assert matcher.accept_token(pool.byte_tokens[98]) and matcher.is_complete()


def test_a_hung_worker_dies_with_a_host_that_is_killed(hung_pid, tmp_path):
    script = tmp_path / "no_main_guard.py"
    script.write_text(
        "import os, sys, time\n"
        f"sys.path.append({FAULT_BACKENDS!r})\n"
        "from structgen.backend.pool import BackendPool\n"
        "from structgen.limits import Deadline, Limits\n"
        "from structgen.vocabulary import Vocabulary\n"
        "pool = BackendPool(Vocabulary([b'a', None], [1]), Limits())\n"
        "pool.compile('fifth', 'regex', 'a', Deadline(600))\n"
        "if not os.fork():\n"
        "    os._exit(len(sys.stdin.read()))\n"
        "pool.compile('hangs', 'regex', 'a', Deadline(600))\n"
    )
    # Its forked child lives on until stdin closes, and must not keep the worker alive.
    with subprocess.Popen([sys.executable, script], stdin=subprocess.PIPE) as host:
        try:
            pid = hung_pid()
        finally:
            os.kill(host.pid, signal.SIGKILL)
        assert eventually(lambda: not running(pid))
