"""Where the tools, the caches and the scratch files are."""

import fcntl
import hashlib
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from dynopt_eval.errors import Failure

ASSETS = Path(__file__).parent / "assets"
# Installed by pip, the package is outside any checkout and works on the current directory's.
_CHECKOUT = Path(__file__).parents[2]
ROOT = _CHECKOUT if (_CHECKOUT / "Snakefile").exists() else Path.cwd()
BUILD = ROOT / "build"
CACHE = BUILD / "cache"
CACHE_FORMAT = 1
# Debian packages that would enable a service are unpacked here instead of installed.
UNPACKED = BUILD / "debs"


def tool(name: str) -> Path:
    """Finds a program by name, preferring this checkout's own, or by a path from its root."""
    if "/" in name:
        found = shutil.which(ROOT / name)
    else:
        ours = [BUILD / "bin", BUILD / "env/bin", BUILD / "tools/bin"]
        ours += [UNPACKED / "usr/bin", UNPACKED / "usr/sbin"]
        search = [*map(str, ours), *os.get_exec_path(), "/usr/sbin"]
        found = shutil.which(name, path=os.pathsep.join(search))
    if found is None:
        raise Failure(f"no program named {name}; `make setup build` provides the standard ones")
    return Path(found)


def scratch(size: int = 0, on_disk: bool = False) -> tempfile.TemporaryDirectory[str]:
    """A private directory for `size` bytes, in memory if they fit: write-back disturbs timings."""
    memory = Path("/dev/shm")
    if not on_disk and memory.is_dir() and shutil.disk_usage(memory).free > 4 * size + 2**30:
        return tempfile.TemporaryDirectory(prefix="dynopt-", dir=memory)
    CACHE.mkdir(parents=True, exist_ok=True)
    return tempfile.TemporaryDirectory(prefix="scratch-", dir=CACHE)


def socket_directory() -> tempfile.TemporaryDirectory[str]:
    """A private directory whose path fits a socket's 107 bytes, whatever the checkout or TMPDIR."""
    return tempfile.TemporaryDirectory(prefix="dynopt-", dir="/tmp")


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Holds an exclusive lock, on a file that may be another user's."""
    flags = os.O_RDONLY | os.O_NOFOLLOW | (0 if path.exists() else os.O_CREAT)
    descriptor = os.open(path, flags, 0o644)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def identity(file: Path) -> list[object]:
    """Stands for a large file in a recipe."""
    return [str(file), file.stat().st_size, file.stat().st_mtime_ns]


def cached(name: str, recipe: object, make: Callable[[Path], None]) -> Path:
    """A directory that `make` creates once for each `recipe`, which is all that decides it.

    It appears by a rename, so an interrupted one is never mistaken for a finished one.
    """
    key = hashlib.sha256(json.dumps([CACHE_FORMAT, recipe]).encode()).hexdigest()[:12]
    finished = CACHE / "data" / f"{name}-{key}"
    finished.parent.mkdir(parents=True, exist_ok=True)
    with locked(finished.with_suffix(".lock")):
        if not finished.exists():
            print(f"creating {finished}, once", file=sys.stderr)
            partial = finished.with_suffix(".partial")
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            make(partial / "data")
            partial.rename(finished)
    return finished / "data"
