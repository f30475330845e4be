"""Finds the hazard programs, reads their headers and builds them. docs/suites.md lists the keys."""

import re
import subprocess
from dataclasses import dataclass
from functools import cache
from itertools import takewhile
from pathlib import Path

HARNESS = Path(__file__).parent / "harness"
PROGRAMS = Path(__file__).parent / "programs"
# Clang's programs get Debian's C++ library and unwinder, as Debian's servers do. That unwinder
# asks `_dl_find_object`, where conda-forge's, which may come with GCC, asks `dl_iterate_phdr`.
DEBIAN_GCC = "--gcc-install-dir=/usr/lib/gcc/x86_64-linux-gnu/12"
DEBIAN_LIBRARIES = "/usr/lib/x86_64-linux-gnu"
COMPILERS = {
    "gcc": {".c": ["gcc", "-std=gnu23"], ".cc": ["g++", "-std=gnu++23"]},
    "clang": {
        ".c": ["clang-22", "-std=gnu23", DEBIAN_GCC],
        ".cc": ["clang++-22", "-std=gnu++23", DEBIAN_GCC],
    },
}
LIBRARY_KEYS = ("linked", "loaded", "preloaded")
BUILD_KEYS = {"compilers", "flags", *COMPILERS, *LIBRARY_KEYS}
RUN_KEYS = {"environment", "status", "partly", "fires", "declined", "may-decline", "blend", "limit"}
KEYS = BUILD_KEYS | RUN_KEYS
FLAGS = ["-O2", "-Wall", "-Werror", "-pthread", f"-I{HARNESS}"]


@dataclass(frozen=True)
class Hazard:
    source: Path

    @property
    def name(self) -> str:
        return self.source.stem

    def get(self, key: str, default: str = "") -> str:
        return header(self.source).get(key, default)

    def words(self, key: str) -> list[str]:
        return self.get(key).split()

    @property
    def compilers(self) -> list[str]:
        return self.words("compilers") or list(COMPILERS)


@dataclass(frozen=True)
class Binary:
    hazard: Hazard
    compiler: str
    path: Path

    @property
    def environment(self) -> dict[str, str]:
        """All of it, so that a program can compare it with the native run's."""
        settings = dict(word.split("=", 1) for word in self.hazard.words("environment"))
        if preloaded := self.hazard.words("preloaded"):
            settings["LD_PRELOAD"] = ":".join(f"{self.path.parent}/lib{n}.so" for n in preloaded)
        if self.compiler == "clang":
            settings["LD_LIBRARY_PATH"] = DEBIAN_LIBRARIES
        return {"PATH": "/usr/bin:/bin", **settings}


@cache
def header(source: Path) -> dict[str, str]:
    lines = takewhile(lambda line: line.startswith("//"), source.read_text().splitlines())
    found = {m[1]: m[2] for line in lines if (m := re.fullmatch(r"// ([a-z-]+): (.*)", line))}
    if unknown := found.keys() - KEYS:
        raise ValueError(f"{source}: unknown keys {sorted(unknown)}; valid are {sorted(KEYS)}")
    return found


def hazards() -> list[Hazard]:
    return [Hazard(p) for p in sorted(PROGRAMS.iterdir()) if p.suffix in (".c", ".cc", ".S")]


def compile_with(*command: str | Path) -> None:
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    assert done.returncode == 0, f"{' '.join(map(str, command))}\n{done.stderr}"


def compiling(compiler: str, source: Path) -> list[str | Path]:
    return [*COMPILERS[compiler][".cc" if source.suffix == ".cc" else ".c"], *FLAGS, source]


@cache
def harness(compiler: str, root: Path) -> Path:
    output = root / f"harness-{compiler}.o"
    compile_with(*compiling(compiler, HARNESS / "harness.c"), "-fPIE", "-c", "-o", output)
    return output


@cache
def build_program(hazard: Hazard, compiler: str, root: Path) -> Binary:
    """Builds the program, and from the same source each library that its header names."""
    directory = root / f"{hazard.name}-{compiler}"
    directory.mkdir()
    start = compiling(compiler, hazard.source)
    flags = hazard.words("flags") + hazard.words(compiler)
    libraries = [name for key in LIBRARY_KEYS for name in hazard.words(key)]
    for name in libraries:
        shared = [flag for flag in flags if not flag.endswith("no-pie")] + ["-shared", "-fPIC"]
        compile_with(*start, *shared, f"-DLIBRARY_{name}", "-o", directory / f"lib{name}.so")
    if libraries:
        flags += [f"-L{directory}", f"-Wl,-rpath,{directory},--enable-new-dtags,--no-as-needed"]
        flags += [f"-l{name}" for name in hazard.words("linked")]
    compile_with(*start, harness(compiler, root), *flags, "-o", directory / hazard.name)
    return Binary(hazard, compiler, directory / hazard.name)
