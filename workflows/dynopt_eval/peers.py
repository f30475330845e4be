"""Debian's MariaDB source, built plainly and with each ahead-of-time peer of dynopt.

All builds share their compiler flags, and all that need a profile are trained on one mix of
the workloads that they are measured on. Each build lands in build/peers/NAME/mariadbd.
"""

import os
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from dynopt_eval import quick, workloads
from dynopt_eval.config import look_up
from dynopt_eval.datasets import dataset
from dynopt_eval.errors import Failure
from dynopt_eval.paths import BUILD, ROOT, tool
from dynopt_eval.servers import Server
from dynopt_eval.specs import ServerSpec, WorkloadSpec

HOME = BUILD / "peers"
SOURCE = HOME / "source"
# BOLT needs the relocations, and cannot read functions that GCC has split.
COMPILE = "-O2 -DNDEBUG -fno-reorder-blocks-and-partition"
LINK = "-Wl,--emit-relocs"
WITHOUT = (
    "ARCHIVE BLACKHOLE COLUMNSTORE CONNECT FEDERATED FEDERATEDX MROONGA OQGRAPH PARTITION "
    "PERFSCHEMA ROCKSDB S3 SPHINX SPIDER"
)
LAYOUT = (
    "-reorder-blocks=ext-tsp -reorder-functions=cdsort -split-functions -split-all-cold -split-eh "
    "-plt=all"
)
BOLT = "llvm-bolt-22"
# Seconds of each. PHP takes most of a page's time, so WordPress needs longer to weigh as much.
TRAINING = [
    (WorkloadSpec(script="oltp_point_select"), 8),
    (WorkloadSpec(script="oltp_read_only"), 8),
    (WorkloadSpec(script="oltp_read_write"), 8),
    (WorkloadSpec(driver="tpcc", warehouses=1, rows=100_000), 8),
    (WorkloadSpec(driver="wordpress", rows=100, connections=2), 24),
]


def _run(*command: str | Path) -> None:
    print("+", *command, flush=True)
    if code := subprocess.run(command, check=False, timeout=6 * 3600).returncode:
        raise Failure(f"{command[0]} exited with {code}")


def _compile(tree: Path, flags: str = "") -> Path:
    """Reconfigures `tree`, since GCC finds a profile by the path of the object file."""
    settings = {
        "CMAKE_BUILD_TYPE": "Release",
        "CMAKE_C_FLAGS_RELEASE": f"{COMPILE} {flags}",
        "CMAKE_CXX_FLAGS_RELEASE": f"{COMPILE} {flags}",
        "CMAKE_EXE_LINKER_FLAGS": LINK,
        "CMAKE_AR": tool("gcc-ar"),
        "CMAKE_RANLIB": tool("gcc-ranlib"),
        # So that the server finds the error messages of Debian's package.
        "CMAKE_INSTALL_PREFIX": "/usr",
        "INSTALL_LAYOUT": "DEB",
        **dict.fromkeys(["WITH_SSL", "WITH_ZLIB", "WITH_PCRE", "WITH_LIBFMT"], "system"),
        **dict.fromkeys(["WITH_WSREP", "WITH_UNIT_TESTS", "WITH_MARIABACKUP"], "OFF"),
        "UPDATE_SUBMODULES": "OFF",
        **{f"PLUGIN_{name}": "NO" for name in WITHOUT.split()},
    }
    _run("cmake", "-S", SOURCE, "-B", tree, *(f"-D{k}={v}" for k, v in settings.items()))
    _run("cmake", "--build", tree, "--target", "mariadbd", f"-j{len(os.sched_getaffinity(0))}")
    return tree / "sql/mariadbd"


def _train(binary: Path) -> None:
    mix = [(workloads.create(spec), seconds) for spec, seconds in TRAINING]
    data = dataset(quick.SERVERS["mariadb"], [workload for workload, _ in mix])
    with Server(ServerSpec(flavor="mariadb", binary=str(binary)), data).ready() as server:
        for workload, seconds in mix:
            with workload.target(server) as target, workload.load([target]) as load:
                load.run_for(seconds)
                load.stop()
        server.stop()


def _plain(_: Path, output: Path) -> None:
    shutil.copy(_compile(output.parent / "tree"), output)


def _pgo_lto(_: Path, output: Path) -> None:
    tree = output.parent / "tree"
    instrumented = _compile(tree, "-fprofile-generate")
    # The build runs instrumented tools of its own.
    for counts in tree.rglob("*.gcda"):
        counts.unlink()
    _train(instrumented)
    flags = "-fprofile-use -fprofile-correction -Wno-missing-profile -flto=auto"
    shutil.copy(_compile(tree, flags), output)


def _bolt_profile(base: Path) -> Path:
    """Counts, since there may be no branch records to sample."""
    profile = base.with_name("bolt.fdata")
    if not profile.exists() or profile.stat().st_mtime < base.stat().st_mtime:
        instrumented, partial = base.with_name("instrumented"), profile.with_suffix(".partial")
        _run(BOLT, base, "-o", instrumented, "-instrument", f"-instrumentation-file={partial}")
        _train(instrumented)
        instrumented.unlink()
        partial.rename(profile)
    return profile


def _bolt(layout: str) -> Callable[[Path, Path], None]:
    def make(base: Path, output: Path) -> None:
        profile = f"-data={_bolt_profile(base)}"
        _run(BOLT, base, "-o", output, profile, "-hugify", *layout.split())

    return make


class Peer(NamedTuple):
    base: str
    """The peer whose binary this one starts from, if any."""
    make: Callable[[Path, Path], None]


PEERS = {
    "plain": Peer("", _plain),
    # The executed functions move to huge pages, with their blocks in the order they had.
    "huge-pages": Peer("plain", _bolt("-lite -reorder-blocks=none -reorder-functions=none")),
    "bolt": Peer("plain", _bolt(LAYOUT)),
    "pgo-lto": Peer("", _pgo_lto),
    "pgo-lto-bolt": Peer("pgo-lto", _bolt(LAYOUT)),
}


def build(name: str) -> None:
    peer = look_up(PEERS, name, "peer")
    _run(ROOT / "scripts/setup", "peers")
    _run(ROOT / "scripts/fetch-mariadb-source", SOURCE)
    (HOME / name).mkdir(parents=True, exist_ok=True)
    partial = HOME / name / "partial"
    peer.make(HOME / peer.base / "mariadbd", partial)
    # BOLT's `-hugify` gets huge pages only where the kernel reads the code from disk anew.
    with partial.open("rb") as file:
        os.fsync(file)
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    partial.rename(HOME / name / "mariadbd")
