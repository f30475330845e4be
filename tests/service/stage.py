"""Private services, and servers that only they can match: each is a copy under a new name."""

import ctypes
import json
import mmap
import os
import re
import shutil
import subprocess
import uuid
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import psutil
import pytest

from dynopt_eval.paths import tool
from dynopt_eval.processes import Command, Process, wait_until

TIMEOUT = 120
NOBODY = 65534
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="acts as other users, which takes root")


def as_user(user: int) -> Command:
    ids = [f"--reuid={user}", f"--regid={user}", "--clear-groups"]
    return ["setpriv", *ids, "--pdeathsig", "KILL"]


def run(command: Command, env: dict[str, str] | None = None) -> subprocess.CompletedProcess[str]:
    env = {**os.environ, **(env or {})}
    return subprocess.run(
        command, env=env, capture_output=True, text=True, timeout=TIMEOUT, check=False
    )


def dynopt(*arguments: object) -> str:
    done = run([tool("dynopt"), *map(str, arguments)])
    assert done.returncode == 0, done.stderr
    return done.stdout


def status(pid: int) -> dict[str, Any]:
    return dict(json.loads(dynopt("status", pid, "--json")))


class Panel(ctypes.Structure):
    """See server.c."""

    _fields_ = tuple(
        (name, ctypes.c_uint64)
        for name in ("workload", "probing", "original", "elsewhere", "answered", "wrong", "started")
    )


class Server:
    def __init__(self, program: Path, arguments: Command, prefix: Command, workload: int) -> None:
        file = program.with_name(f"panel-{uuid.uuid4().hex}")
        file.write_bytes(bytes(4096))
        file.chmod(0o666)
        with file.open("r+b") as opened:
            self.panel = Panel.from_buffer(mmap.mmap(opened.fileno(), 0))
        self.panel.workload = workload
        self.name = program.name
        command = [*prefix, program, file, *arguments]
        self.process = Process(self.name, command, file.with_suffix(".log"))

        def serves() -> bool:
            self.process.check()
            return self.panel.started >= (max(1, int(str(arguments[0]))) if arguments else 1)

        wait_until(serves, "its start", TIMEOUT)
        top = psutil.Process(self.process.pid)
        # A server's own children may end at any moment, and only a wrapper's are of interest.
        (server,) = [top] if top.name() == self.name else top.children()
        self.pid = server.pid

    def check(self) -> None:
        """It still answers, and has never answered wrongly."""
        answered = self.panel.answered
        wait_until(lambda: self.panel.answered > answered + 20, "more answers", TIMEOUT)
        assert self.panel.wrong == 0

    def share_in_copy(self) -> float:
        """Of its requests' time, by its own account."""
        panel = self.panel
        panel.original = panel.elsewhere = 0
        panel.probing = 1
        wait_until(lambda: panel.original + panel.elsewhere >= 100, "samples", TIMEOUT)
        panel.probing = 0
        self.check()
        return float(panel.elsewhere / (panel.original + panel.elsewhere))


class Service:
    def __init__(self, config: Path, dyni: Command) -> None:
        self.config, self.dyni = config, dyni
        self.state = Path(f"{config}.state")

    def attempt(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        return run([*self.dyni, *arguments], {"DYNI_CONF": str(self.config)})

    def __call__(self, *arguments: str) -> str:
        done = self.attempt(*arguments)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout

    @property
    def pid(self) -> int:
        return int((self.state / "pid").read_text())

    def log(self) -> str:
        return (self.state / "dyni.log").read_text()

    def states(self) -> dict[int, str]:
        return {int(p): s for p, s in re.findall(r"(?m), pid: (\d+), (\w+)$", self("-status"))}

    def wait_for_log(self, text: str, times: int = 1) -> None:
        try:
            wait_until(lambda: self.log().count(text) >= times, repr(text), TIMEOUT)
        except Exception as error:
            error.add_note(self.log())
            raise


class Stage:
    """A directory that every user can read, and all that a test starts in it."""

    def __init__(self, directory: Path, template: Path, stack: ExitStack) -> None:
        directory.chmod(0o755)
        self.directory, self.stack = directory, stack
        self.program = Path(shutil.copy(template, directory / f"db-{uuid.uuid4().hex[:10]}"))

    def server(self, *arguments: int, prefix: Command = (), workload: int = 1) -> Server:
        server = Server(self.program, list(map(str, arguments)), prefix, workload)
        self.stack.enter_context(server.process)
        return server

    def home(self, user: int) -> Path:
        """With the commands, since the checkout may be closed to other users."""
        home = self.directory / f"home-{user}"
        if not home.exists():
            home.mkdir()
            for name in ("dyni", "dynopt"):
                shutil.copy(tool(name), home)
            os.chown(home, user, user)
        return home

    def service(self, more: str = "", entry: object = None, user: int | None = None) -> Service:
        """Not yet started. `more` comes after `[options]`."""
        directory = self.directory if user is None else self.home(user)
        config = directory / f"{uuid.uuid4().hex[:8]}.conf"
        # On a crowded machine a server may not get the default share of a core.
        options = f"[options]\nminCpu:1\n{more}\n"
        config.write_text(f'[exeList]\n"{entry or self.program.name}"\n{options}')
        config.chmod(0o644)
        dyni = [tool("dyni")] if user is None else [*as_user(user), directory / "dyni"]
        service = Service(config, dyni)
        self.stack.callback(service.attempt, "-stop")
        return service
