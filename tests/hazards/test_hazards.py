"""Each hazard program behaves the same natively and optimized, however it came to be optimized."""

import json
import re
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import pytest

from dynopt_eval.processes import Command

from .catalog import Binary, Hazard, build_program
from .dialog import QUICK, Dialog, launcher


class Behaviour(NamedTuple):
    rare: str
    ending: tuple[str, int]


@pytest.fixture
def binary(hazard: Hazard, compiler: str, binaries: Path) -> Binary:
    return build_program(hazard, compiler, binaries)


def start(binary: Binary, prefix: Command = ()) -> Dialog:
    return Dialog([*prefix, binary.path], binary.environment, greeting="ready\n")


@cache
def native(binary: Binary) -> Behaviour:
    with start(binary) as program:
        seen = Behaviour(program.ask("rare"), program.finish())
    assert seen.ending[1] == int(binary.hazard.get("status", "0")), seen.ending[0]
    return seen


def check_copy_runs(program: Dialog, hazard: Hazard, status: dict[str, Any]) -> None:
    # Without either, the short functions of libraries run in the original code.
    lacks_a_pass = not {"guard", "import"} <= set(status["passes"])
    least = 0 if hazard.get("partly") or lacks_a_pass else 1 / 3
    assert any(program.share_in(status) > least for _ in range(20)), json.dumps(status)


def check(program: Dialog, binary: Binary, status: dict[str, Any]) -> bool:
    """Checks the rare paths, and that the copy runs before and after. False if declined."""
    hazard, expected = binary.hazard, native(binary).rare
    if status["state"] != "dynimized":
        excuse = hazard.get("declined") or hazard.get("may-decline")
        assert excuse and re.search(excuse, status["reason"]), status["reason"]
        assert program.ask("rare") == expected
        return False
    assert not hazard.get("declined"), status
    check_copy_runs(program, hazard, status)
    assert program.ask("rare") == expected
    check_copy_runs(program, hazard, status)
    return True


@cache
def launch(binary: Binary) -> Path | None:
    """Checks a launch, and returns the profile that it saved unless it was declined."""
    profile = binary.path.with_suffix(".profile")
    with start(binary, launcher(*QUICK, "-save-profile", profile)) as program:
        status = program.settled()
        optimized = check(program, binary, status)
        assert all(status["passes"][name] for name in binary.hazard.words("fires")), status
        assert program.finish() == native(binary).ending
    return profile if optimized else None


def test_launch(binary: Binary) -> None:
    launch(binary)


def test_launch_blended(binary: Binary) -> None:
    """The rare paths run under DynamoRIO too, and so become part of the copy."""
    with start(binary, launcher(*QUICK)) as program:
        program.ask("blend")
        check(program, binary, program.settled())
        assert program.finish() == native(binary).ending


def test_saved_profile(binary: Binary, policy: str, disabled: str) -> None:
    profile = launch(binary)
    if profile is None:
        pytest.skip("declined, as its header allows, so there is no profile")
    options = [
        "-profile",
        profile,
        "-policy",
        policy,
        *(["-disable", disabled] if disabled else []),
    ]
    with start(binary, launcher(*options)) as program:
        status = program.settled()
        if check(program, binary, status):
            assert status["policy"] == policy
        assert program.finish() == native(binary).ending


def test_attach(binary: Binary) -> None:
    """Attach, undo, and attach again, the second time with the rare paths in the profile."""
    with start(binary) as program:
        status = program.attach()
        if check(program, binary, status):
            undone = program.dynopt("undo")
            assert undone.returncode == 0, undone.stderr
            assert program.status()["state"] == "native"
            assert program.ask("rare") == native(binary).rare
            assert program.share_in(status) == 0
            if not binary.hazard.get("blend"):
                program.ask("blend")
            check(program, binary, program.attach())
        assert program.finish() == native(binary).ending


def test_known_limit(binary: Binary) -> None:
    """These programs can tell, as the docs admit. They also show that the driver would notice."""
    with start(binary, launcher(*QUICK)) as program:
        status = program.settled()
        assert program.share_in(status) > 0, status
        assert program.finish() != native(binary).ending, "no longer a limit: update the docs"
