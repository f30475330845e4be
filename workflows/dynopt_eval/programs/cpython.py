"""Debian's CPython, which is already built with PGO, on a mix of the standard library's work."""

import socket
import sys
from pathlib import Path

from dynopt_eval.paths import ASSETS
from dynopt_eval.processes import Process
from dynopt_eval.programs.base import TIMEOUT, Service

SCRIPT = ASSETS / "mixed.py"
JOBS = 6


class CPython(Service):
    binary = Path("/usr/bin/python3.11")

    def start(self) -> None:
        # The order of sets, and with it the work, would otherwise differ between processes.
        self.env |= {"PYTHONHASHSEED": "1", "PYTHONHOME": "", "PYTHONPATH": ""}
        self.launch([self.binary, "-S", "-P", SCRIPT, "serve"], "listening")

    def training(self, seed: int) -> Process:
        return self.client([sys.executable, "-P", SCRIPT, "ask", str(seed)])

    def work(self, seed: int) -> int:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(TIMEOUT)
            connection.connect(str(self.directory / "socket"))
            connection.sendall(f"{seed} {JOBS}\n".encode())
            with connection.makefile() as replies:
                answer = replies.read()
        if not answer:
            raise self.process.failure("gave no answer")
        self.answers.append(answer)
        return JOBS
