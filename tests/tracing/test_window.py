"""The window holds what was asked for, and the program outlives it."""

import os
import select
import signal
import socket
import subprocess
import time
from pathlib import Path

from .tracer import TIMEOUT, Tracer, own


def ask(server: subprocess.Popen[str], rounds: int) -> None:
    assert server.stdin and server.stdout
    print(rounds, file=server.stdin, flush=True)
    assert select.select([server.stdout], [], [], TIMEOUT)[0]
    assert server.stdout.readline() == "done\n"


def recorder_of(server: subprocess.Popen[str]) -> int:
    """The process at the other end of the server's control socket."""
    with socket.socket(socket.AF_UNIX) as control:
        namespace = Path("/proc/self/ns/pid").stat().st_ino
        control.connect(f"\0dyntrace-{namespace}-{server.pid}")
        return control.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED)


def test_start_and_stop(tracer: Tracer) -> None:
    with tracer.server("-wait") as server:
        ask(server, 1_000_000)
        assert "not been opened" in tracer.dynopt("stop", server.pid).stderr
        assert tracer.dynopt("start", server.pid).returncode == 0
        ask(server, 50_000)
        assert not tracer.file.exists()
        assert tracer.dynopt("stop", server.pid).returncode == 0
        summary = tracer.show()
        assert summary["end"] == "window closed" and 100_000 < own(summary) < 100_100
        ask(server, 5_000_000)
        assert "not being traced" in tracer.dynopt("stop", server.pid).stderr
        server.terminate()
        assert server.wait(TIMEOUT) == 42


def test_a_limit_ends_with_the_block_that_reaches_it(tracer: Tracer) -> None:
    result = tracer.run("spin", 5_000_000, options=["-limit", "1m"])
    assert (result.returncode, result.stdout) == (7, "spun\n")
    assert tracer.show()["instructions"] in (1_000_000, 1_000_001)


def test_a_timed_window(tracer: Tracer) -> None:
    started = time.monotonic()
    with tracer.server("-delay", "0.2", "-duration", "1.5") as server:
        ask(server, 1)
        while not tracer.file.exists():
            assert time.monotonic() < started + TIMEOUT
            ask(server, 1000)
            time.sleep(0.01)
        assert time.monotonic() > started + 1.7
        assert tracer.show()["end"] == "window closed"


def test_a_window_that_never_opens_writes_nothing(tracer: Tracer) -> None:
    result = tracer.run("spin", options=["-wait"])
    assert result.returncode == 7 and "before the window opened" in result.stderr
    assert not list(tracer.folder.iterdir())


def test_a_killed_program_leaves_a_whole_trace(tracer: Tracer) -> None:
    with tracer.server() as server:
        ask(server, 1_000_000)
        server.kill()
        server.communicate(timeout=TIMEOUT)
    summary = tracer.show()
    assert summary["end"] == "killed" and summary["instructions"] > 2_000_000


def test_the_program_survives_its_recorder(tracer: Tracer) -> None:
    with tracer.server() as server:
        ask(server, 1)
        os.kill(recorder_of(server), signal.SIGKILL)
        ask(server, 5_000_000)
        server.terminate()
        assert server.wait(TIMEOUT) == 42
    assert not tracer.file.exists()
