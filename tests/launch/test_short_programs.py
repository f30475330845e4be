"""A program that exits early or never gets busy behaves as it does natively."""

import signal
import time
from pathlib import Path

import pytest

from .launcher import Launcher, read_line, wait_until

SCRIPTS = {
    "status": "echo out; echo err >&2; exit 3",
    "signal": "kill -TERM $$",
    "handler": "trap 'echo caught' USR1; kill -USR1 $$; echo after",
    "environment": "env | grep -v '^_='",
    "descriptors": "cd /proc/$$/fd; echo *; ls /proc/self/fd",
    "children": "read pids </proc/$$/task/$$/children; echo [$pids]; wait",
    "limits": "ulimit -n; ulimit -Hn",
    "inherited signals": "trap '' HUP; exec grep -E 'Sig(Blk|Ign)' /proc/self/status",
    "failed exec": "/dev/null; /no/such/program; echo $?",
    "executable": "readlink /proc/$$/exe; cat /proc/$$/comm",
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_same_as_native(launcher: Launcher, name: str) -> None:
    command = ["sh", "-c", SCRIPTS[name]]
    assert launcher.run([], command) == launcher.finish(command)
    wait_until(lambda: not launcher.controllers(), "the controller has exited")
    assert not list(launcher.folder.iterdir())


def test_early_injection_hides_its_variables(launcher: Launcher) -> None:
    launcher.drrun_options = ["-early"]
    status, output, _ = launcher.run([], ["sh", "-c", "env; exit 3"])
    assert status == 3 and "PATH=" in output and "DYNAMORIO" not in output


def test_idle_program(either: Launcher) -> None:
    """It waits for load without holding the program's pipes, and a signal still ends it."""
    program = either.start([], ["sh", "-c", "echo ready; exec >&- 2>&-; read line"])
    assert [read_line(program), read_line(program)] == ["ready\n", ""]
    time.sleep(1.5)
    status = either.status(program.pid)
    assert (status["state"], status["reason"]) == ("profiling", "waiting for load")
    program.terminate()
    assert program.wait(60) == -signal.SIGTERM
    wait_until(lambda: not either.controllers(), "the controller has exited")


def test_static_program_runs_natively(launcher: Launcher, programs: Path) -> None:
    command = [programs / "spin-static", 1]
    assert launcher.run([], command) == launcher.finish(command)


def test_profile_is_saved_at_exit_and_used_from_the_start(either: Launcher, programs: Path) -> None:
    command = [programs / "spin", 1]
    native = either.finish(command)
    assert either.run(["-warmup", "1000", "-save-profile", "saved"], command) == native
    assert either.run(["-profile", "saved", "-log", "log"], command) == native
    # The program takes a millisecond, so it must have been held.
    wait_until(lambda: not either.controllers(), "the controller has exited")
    assert "dynimized" in (either.folder / "log").read_text()


@pytest.mark.parametrize("fault", ["missing", "truncated", "foreign"])
def test_refused_profile(launcher: Launcher, programs: Path, fault: str) -> None:
    saved, command = launcher.folder / "bad.profile", [programs / "spin", 1]
    if fault != "missing":
        launcher.run(["-save-profile", saved], ["true"] if fault == "foreign" else command)
    if fault == "truncated":
        saved.write_bytes(saved.read_bytes()[:-9])
    status, output, errors = launcher.run(["-profile", saved.name], command)
    assert (status, output, "") == launcher.finish(command)
    assert saved.name in errors and "runs natively" in errors


@pytest.mark.parametrize("name", ["big_heap", "big_heap-fixed"])
def test_dynamorio_lies_out_of_the_heaps_way(launcher: Launcher, programs: Path, name: str) -> None:
    assert launcher.run([], [programs / name]) == (0, "24\n", "")
