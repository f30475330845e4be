"""Fixtures for the launch tests."""

import subprocess
from collections.abc import Iterator
from pathlib import Path

import pytest

from .launcher import Launcher


@pytest.fixture(scope="session")
def programs(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """A folder with each of the test programs, a static `spin-static` and a `big_heap-fixed`."""
    folder = tmp_path_factory.mktemp("programs")
    sources = Path(__file__).parent / "programs"
    builds = [(source, source.stem, []) for source in sources.glob("*.c")]
    builds.append((sources / "spin.c", "spin-static", ["-static"]))
    builds.append((sources / "big_heap.c", "big_heap-fixed", ["-no-pie"]))
    for source, name, flags in builds:
        command = ["gcc", "-O2", "-pthread", *flags, "-o", folder / name, source]
        subprocess.run(command, check=True, timeout=120)
    return folder


@pytest.fixture
def launcher(build: Path, tmp_path: Path) -> Iterator[Launcher]:
    with Launcher(build, tmp_path) as made:
        yield made


@pytest.fixture(params=["late", "early"])
def either(launcher: Launcher, request: pytest.FixtureRequest) -> Launcher:
    """Runs a test under our drrun's injection, and under the kind that DynamoRIO's own uses."""
    launcher.drrun_options = ["-early"] if request.param == "early" else []
    return launcher
