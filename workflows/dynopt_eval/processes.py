"""Child processes that are pinned, logged and never left behind.

Each child leads its own session, so Ctrl-C reaches only us and we stop it in order. If we are
killed outright, the kernel signals the child. That signal follows the death of the parent
*thread*, so processes must be started from the main one.
"""

import os
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

import psutil

from dynopt_eval.errors import Failure

Command = Sequence[str | Path]


class CpuTime(NamedTuple):
    """Nanoseconds. `total` is exact; the other two are sampled by ticks, and only split it."""

    total: int = 0
    user_ticks: int = 0
    all_ticks: int = 0

    def plus(self, other: CpuTime) -> CpuTime:
        return CpuTime(*(a + b for a, b in zip(self, other, strict=True)))

    def since(self, other: CpuTime) -> CpuTime:
        return CpuTime(*(a - b for a, b in zip(self, other, strict=True)))


def cpu_time(pid: int) -> CpuTime:
    """Reads a process's three CPU clocks, whose ids Linux derives from the pid."""
    scheduler, virtual, profiling = 2, 1, 0
    kinds = (scheduler, virtual, profiling)
    return CpuTime(*(time.clock_gettime_ns((~pid << 3) | kind) for kind in kinds))


def wait_until(done: Callable[[], object], what: str, timeout: float, step: float = 0.02) -> None:
    deadline = time.monotonic() + timeout
    while not done():
        if time.monotonic() > deadline:
            raise Failure(f"gave up after {timeout:g} s waiting for {what}")
        time.sleep(step)


def has_ended(process: psutil.Process) -> bool:
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def sleep_until(moment: float) -> None:
    time.sleep(max(0.0, moment - time.monotonic()))


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


class Process:
    """A running command. Leaving its `with` block kills its process group."""

    def __init__(
        self,
        name: str,
        command: Command,
        log: Path,
        *,
        cpus: Sequence[int] = (),
        env: Mapping[str, str] | None = None,
        forks: bool = False,
        stdin: Path = Path(os.devnull),
    ) -> None:
        self.name = name
        self.log = log
        self.forks = forks
        # A master that is killed leaves its workers running.
        wrapper = ["setpriv", "--pdeathsig", "TERM" if forks else "KILL"]
        if cpus:
            wrapper += ["taskset", "--cpu-list", ",".join(map(str, cpus))]
        with stdin.open() as source, log.open("w") as output:
            self._child = subprocess.Popen(
                [*wrapper, *command],
                stdin=source,
                stdout=output,
                stderr=subprocess.STDOUT,
                env={**os.environ, **(env or {})},
                cwd=log.parent,
                start_new_session=True,
            )
        self.pid = self._child.pid

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    @property
    def running(self) -> bool:
        return self._child.poll() is None

    def output(self) -> str:
        return self.log.read_text(errors="replace")

    def failure(self, problem: str) -> Failure:
        tail = "\n".join(self.output().splitlines()[-60:])
        return Failure(f"{self.name} (pid {self.pid}) {problem}. Its log ends:\n{tail}")

    def _ending(self) -> str:
        code = self._child.returncode
        return f"died of {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"

    def check(self) -> None:
        if not self.running:
            raise self.failure(self._ending())

    def finish(self, timeout: float) -> str:
        """Waits for a successful exit, and returns the output."""
        try:
            self._child.wait(timeout)
        except subprocess.TimeoutExpired:
            raise self.failure(f"did not exit within {timeout:g} s") from None
        if self._child.returncode != 0:
            raise self.failure(self._ending())
        return self.output()

    def move(self, cpus: Sequence[int]) -> None:
        """Pins every thread, including those that are started meanwhile."""
        moved: set[int] = set()
        while threads := {thread.id for thread in psutil.Process(self.pid).threads()} - moved:
            for thread in threads:
                with suppress(ProcessLookupError):
                    os.sched_setaffinity(thread, cpus)
            moved |= threads

    def terminate(self) -> None:
        self._child.terminate()

    def kill(self) -> None:
        # Once reaped, the pid may be another process's.
        if self.running:
            with suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
            self._child.wait()

    def cpu_time(self) -> CpuTime:
        """The CPU time of all threads, and of a forking server's workers."""
        self.check()
        total = cpu_time(self.pid)
        for worker in psutil.Process(self.pid).children() if self.forks else ():
            total = total.plus(cpu_time(worker.pid))
        return total

    def final_cpu_time(self) -> CpuTime | None:
        """None while it runs. Any other method reaps an ended process, and its clocks with it."""
        ended = os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        return cpu_time(self.pid) if ended else None

    def anonymous_memory(self) -> int:
        """Resident bytes that no file backs."""
        memory = psutil.Process(self.pid).memory_info()
        return int(memory.rss - memory.shared)


def run(name: str, command: Command, directory: Path, timeout: float) -> str:
    """Runs a command to its successful end, with its log in `directory`."""
    with Process(name, command, directory / f"{name}.log") as process:
        return process.finish(timeout)
