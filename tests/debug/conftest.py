"""A small program with known hot functions, its saved profile, and a way to run it optimized."""

import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

from dynopt_eval import dynopt
from dynopt_eval.paths import tool

TIMEOUT = 120
Process = subprocess.Popen[str]


def wait_until_optimized(pid: int) -> dynopt.Status:
    deadline = time.monotonic() + TIMEOUT
    while (status := dynopt.status(pid))["state"] != "dynimized":
        assert status["reason"] is None and time.monotonic() < deadline, status
        time.sleep(0.05)
    return status


@contextmanager
def spinning(command: Sequence[object]) -> Iterator[Process]:
    words = list(map(str, command))
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as child:
        try:
            assert child.stdout and child.stdout.readline() == "spinning\n"
            yield child
            child.communicate(timeout=TIMEOUT)
            assert child.returncode == 0
        finally:
            child.kill()


@dataclass
class Subject:
    binary: Path
    profile: Path

    def command(self, mode: str, *options: object) -> list[str]:
        launch = [tool("drrun"), "-c", "libdynopt.so", "-profile", self.profile, *options]
        return list(map(str, [*launch, "--", self.binary, mode]))


@pytest.fixture(scope="session")
def subject(build: Path, tmp_path_factory: pytest.TempPathFactory) -> Subject:
    binary = tmp_path_factory.mktemp("debug") / "subject"
    source = Path(__file__).with_name("subject.cc")
    subprocess.run(
        ["g++", "-std=gnu++23", "-O2", "-g", source, "-o", binary], check=True, timeout=TIMEOUT
    )
    profile = binary.with_suffix(".prof")
    with spinning([binary, "wait"]) as child:
        dynopt.call("attach", child.pid, "--save-profile", profile)
    return Subject(binary, profile)


@pytest.fixture
def spin() -> Iterator[Callable[[Sequence[object]], Process]]:
    """Starts a command that runs the subject in its `wait` mode, and checks how it ends."""
    with ExitStack() as stack:
        yield lambda command: stack.enter_context(spinning(command))


@pytest.fixture
def optimized() -> Callable[[int], dynopt.Status]:
    return wait_until_optimized
