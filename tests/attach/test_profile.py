"""The counting copy's profile, against known counts and against the DynamoRIO client's."""

import re
from collections import Counter
from pathlib import Path

import pytest

from dynopt_eval import workloads
from dynopt_eval.paths import tool
from dynopt_eval.processes import run, wait_until
from dynopt_eval.quick import serve
from dynopt_eval.specs import WorkloadSpec

from ..hazards.dialog import QUICK, TIMEOUT, launcher
from .conftest import Builder
from .watching import start

# Calls for each step.
KNOWN = {
    "every_step": 1,
    "every_fourth": 1 / 4,
    "by_pointer_often": 7 / 8,
    "by_pointer_seldom": 1 / 8,
    "by_tail_call": 1,
    "by_case": 1 / 4,
    "after_system_call": 1 / 64,
}


def listing(profile: Path) -> str:
    command = [tool("dynopt"), "traces", profile, "--disable", "inline,import,thread"]
    return run("dynopt traces", command, profile.parent, TIMEOUT)


def instruction_counts(profile: Path) -> dict[str, int]:
    """How often each instruction that the optimizer would copy ran."""
    rows = re.findall(r"^  @\w+ +(\d+)  (\S+)", listing(profile), re.MULTILINE)
    return {address: int(count) for count, address in rows}


def overlap(first: dict[str, int], second: dict[str, int]) -> float:
    """The share of all executed instructions on which two profiles agree."""
    a, b = sum(first.values()), sum(second.values())
    return sum(min(count / a, second.get(at, 0) / b) for at, count in first.items())


def test_counts_are_the_true_ones(program: Builder, tmp_path: Path) -> None:
    profile = tmp_path / "attach.prof"
    with start(program("known_counts.c")) as target:
        done = target.dynopt("attach", "--duration", "0.3", "--save-profile", str(profile))
        assert done.returncode == 0, done.stderr
    shown = run("dynopt", [tool("dynopt"), "profile", "show", profile], tmp_path, TIMEOUT)
    # The counted functions are of one size, so their shares are as their calls.
    shares = {name: float(share) for share, name in re.findall(r"([\d.]+)%  (\w+) \(", shown)}
    calls = {name: shares[name] / shares["every_step"] for name in KNOWN}
    assert calls == pytest.approx(KNOWN, rel=0.02, abs=0.001)
    assert "never" not in shares


@pytest.mark.parametrize("name", ["known_counts.c", "virtual_calls.cc", "jump_table.c"])
def test_both_profilers_agree(program: Builder, name: str, tmp_path: Path) -> None:
    launched, attached = tmp_path / "launch.prof", tmp_path / "attach.prof"
    with start(program(name), launcher(*QUICK, "-save-profile", launched)) as target:
        assert target.settled()["state"] == "dynimized"
        done = target.dynopt("attach", "--duration", "0.3", "--save-profile", str(attached))
        assert done.returncode == 0, done.stderr
    assert overlap(instruction_counts(launched), instruction_counts(attached)) > 0.9


@pytest.mark.usefixtures("build")
def test_both_profilers_agree_on_a_server(tmp_path: Path) -> None:
    launched, attached = tmp_path / "launch.prof", tmp_path / "attach.prof"
    workload = workloads.create(WorkloadSpec(script="oltp_read_only", rows=10_000, connections=4))
    prefix = launcher("-warmup", 1, "-save-profile", launched)
    with serve("mariadb", workload, prefix) as target, workload.load([target], rate=40) as load:
        pid = str(target.server.pid)

        def dynopt(*words: str | Path) -> str:
            return run("dynopt", [tool("dynopt"), *words], tmp_path, 2 * TIMEOUT)

        wait_until(lambda: "dynimized" in dynopt("status", pid), "the launch", 3 * TIMEOUT, 0.5)
        dynopt("attach", pid, "--save-profile", attached)
        load.advance(50)
        load.stop()
        target.server.stop()
    first, second = instruction_counts(launched), instruction_counts(attached)
    hot = Counter(first).most_common(10_000)
    assert sum(at in second for at, _ in hot) > 0.95 * len(hot)
    assert overlap(first, second) > 0.85
