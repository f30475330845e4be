"""What the runner needs to know of a test suite."""

import shlex
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal
from xml.etree import ElementTree

from dynopt_eval.paths import BUILD
from dynopt_eval.processes import Command

HOME = BUILD / "suites"
# Names a script that runs its arguments, natively or under drrun.
LAUNCHER = "DYNOPT_SUITE_LAUNCHER"

Outcome = Literal["pass", "fail", "skip"]
Outcomes = dict[str, Outcome]


class Suite(ABC):
    """Tests are grouped in units, the least that can run alone. A test is named `unit:detail`."""

    subject: str
    """The name of the processes that are optimized."""
    batch_size: int
    """How many units to run at a time: about a minute's worth."""
    training: Sequence[str]
    """The units that are profiled."""
    slice: Sequence[str]
    """The units of a quick run."""
    slice_training: Sequence[str]

    @abstractmethod
    def prepare(self) -> None:
        """Fetches and builds what is missing. Only this may use the network."""

    @abstractmethod
    def units(self) -> list[str]: ...

    @abstractmethod
    def script(self, units: Sequence[str], work: Path) -> str:
        """Shell commands that run `units` in `work`, and start each subject by the launcher."""

    def training_script(self, units: Sequence[str], work: Path) -> str:
        return self.script(units, work)

    @abstractmethod
    def outcomes(self, units: Sequence[str], work: Path) -> Outcomes:
        """What became of each test. One that left no result has failed."""


def shell(command: Command) -> str:
    return shlex.join(map(str, command))


def launched(command: Command) -> str:
    return f'"${LAUNCHER}" {shell(command)}'


def write_script(path: Path, body: str) -> Path:
    # Renamed into place, since another run may be executing it.
    partial = path.with_suffix(".partial")
    partial.write_text(f"#!/bin/sh\n{body}\n")
    partial.chmod(0o755)
    return partial.rename(path)


def write_stand_in(path: Path, program: Path) -> None:
    """For a test driver that starts the subject by itself, at a path of its own choosing."""
    write_script(path, f'exec {launched([program])} "$@"')


def junit_cases(file: Path) -> Iterator[tuple[dict[str, str], Outcome]]:
    """Each test case's attributes and outcome; none if a crash left the report unfinished."""
    try:
        cases = ElementTree.parse(file).iter("testcase")
    except OSError, ElementTree.ParseError:
        return
    for case in cases:
        marks = {child.tag for child in case}
        skipped = marks & {"skipped", "disabled"}
        yield case.attrib, "fail" if marks & {"failure", "error"} else "skip" if skipped else "pass"
