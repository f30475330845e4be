"""Lock and install conda-forge packages on a machine that has no conda.

py-rattler, the library behind pixi, comes from PyPI, so Debian's Python is enough to start from.
A lock holds one `name=version=build` a line, and so also works with `conda create --file`.
Installing also takes `name=version`, for the latest package of that release.
"""

import argparse
import asyncio
import os
import sys
from pathlib import Path

import yaml
from rattler import RepoDataRecord, VirtualPackage, install, solve
from rattler.exceptions import SolverError


async def resolve(specs: list[str]) -> list[RepoDataRecord]:
    records: list[RepoDataRecord] = await solve(
        ["conda-forge"], specs, virtual_packages=VirtualPackage.detect()
    )
    return records


async def write_lock(environment: Path, lock: Path) -> None:
    wanted = yaml.safe_load(environment.read_text())["dependencies"]
    records = await resolve([spec for spec in wanted if isinstance(spec, str)])
    pins = sorted(f"{r.name.normalized}={r.version}={r.build}\n" for r in records)
    lock.write_text("# Written by `make lock`.\n" + "".join(pins))


def spec(line: str) -> str:
    name, version, *build = line.split("=")
    return f"{name} =={version} {build[0]}" if build else f"{name} {version}.*"


async def install_lock(lock: Path, prefix: Path) -> None:
    lines = lock.read_text().splitlines()
    specs = [spec(line) for line in lines if not line.startswith("#")]
    await install(await resolve(specs), prefix.absolute(), show_progress=False)


def main() -> None:
    actions = {"lock": write_lock, "install": install_lock}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=actions)
    parser.add_argument("source", type=Path, help="an environment file to lock, or a lock")
    parser.add_argument("target", type=Path, help="the lock to write, or the prefix to fill")
    args = parser.parse_args()
    try:
        asyncio.run(actions[args.action](args.source, args.target))
    except SolverError as error:
        sys.exit(f"conda-forge: {error}")
    # rattler's threads may still call into Python, and crash it as it finalizes.
    os._exit(0)


if __name__ == "__main__":
    main()
