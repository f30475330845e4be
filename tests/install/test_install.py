"""What `make install` and `make deb` deliver works by itself. They reuse the checkout's build."""

import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pytest

from dynopt_eval.paths import ROOT
from dynopt_eval.processes import Process, wait_until

TIMEOUT = 600
PAGES = ["man1/dynopt.1", "man1/drrun.1", "man5/dyni.conf.5", "man8/dyni.8"]
BARE = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin"}


def run(*command: str | Path, env: dict[str, str] | None = None) -> str:
    done = subprocess.run(
        command, cwd="/", env=env, capture_output=True, text=True, timeout=TIMEOUT, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def make(*arguments: str) -> str:
    return run("make", "-C", ROOT, "--assume-old=stage", *arguments)


def files(tree: Path) -> set[str]:
    return {str(path.relative_to(tree)) for path in tree.rglob("*") if not path.is_dir()}


@pytest.fixture(scope="module")
def prefix(build: Path) -> Iterator[Path]:
    run("make", "-C", ROOT, "--assume-old=build", "--assume-old=setup-build", "stage")
    with tempfile.TemporaryDirectory() as name:
        make("install", f"PREFIX={name}/my tools")
        yield Path(name) / "my tools"


def test_the_installed_commands_optimize(prefix: Path, tmp_path: Path) -> None:
    program, panel, config = (tmp_path / name for name in ("installed-db", "panel", "dyni.conf"))
    run("gcc", "-O2", ROOT / "tests/service/server.c", "-o", program)
    panel.write_bytes(b"\1".ljust(4096, b"\0"))
    config.write_text(f'[exeList]\n"{program}"\n')
    config.chmod(0o644)
    env = {**BARE, "DYNI_CONF": str(config)}

    def is_dynimized(pid: int) -> bool:
        return "dynimized" in run(prefix / "bin/dynopt", "status", str(pid), env=BARE)

    launch = [prefix / "bin/drrun", "-c", "libdynopt.so", "-warmup", "0.2", "--", program, panel]
    with Process("launched", launch, tmp_path / "log", env=BARE) as server:
        maps = Path(f"/proc/{server.pid}/maps")
        wait_until(lambda: str(panel) in maps.read_text(), "the last exec", 120)
        wait_until(lambda: is_dynimized(server.pid), "a launch", 120)
        assert str(ROOT / "build") not in maps.read_text()
    with Process("server", [program, panel], tmp_path / "log") as server:
        run(prefix / "bin/dyni", "-start", env=env)
        try:
            wait_until(lambda: is_dynimized(server.pid), "the service", 120, step=0.2)
        finally:
            run(prefix / "bin/dyni", "-stop", env=env)


def test_nothing_installed_needs_the_checkout(prefix: Path) -> None:
    for file in [*prefix.glob("bin/*"), *prefix.glob("lib/*.so")]:
        assert not re.search("RPATH|RUNPATH", run("readelf", "--dynamic", file))
    unit = (prefix / "lib/systemd/system/dyni.service").read_text()
    assert f'ExecStart="{prefix}/bin/dyni" -foreground\n' in unit
    sample = {**BARE, "DYNI_CONF": str(prefix / "share/doc/dynopt/dyni.conf")}
    assert "[exeList]\nmysqld\nmariadbd\n" in run(prefix / "bin/dyni", "-check", env=sample)


def test_the_manual_has_every_option(prefix: Path) -> None:
    typeset = ["groff", "-man", "-ww", "-Tascii", "-P-cbou", "-rHY=0", "-rLL=200n"]
    text = {Path(page).stem: run(*typeset, prefix / "share/man" / page) for page in PAGES}
    assert not any("warning" in page or "@" in page for page in text.values())
    for program, *arguments in [
        ["dynopt", "attach", "-h"],
        ["dynopt", "status", "-h"],
        ["drrun", "-help"],
        ["drrun", "-c", "libdynopt.so", "-help"],
        ["dyni", "-help"],
    ]:
        options = re.findall(r"(?m)^ +(--?\w[\w-]+)", run(prefix / "bin" / program, *arguments))
        assert options and all(option in text[program] for option in options)
    sample = (prefix / "share/doc/dynopt/dyni.conf").read_text()
    assert all(key in text["dyni.conf"] for key in re.findall(r"(?m)^#?(\w+:)", sample))


def test_the_licences_of_what_is_bundled_come_along(prefix: Path) -> None:
    text = (prefix / "share/doc/dynopt/copyright").read_text()
    assert "Primary DynamoRIO License" in text and re.search(r"(?m)^iced-x86 \S+: MIT", text)


def test_uninstall_removes_only_its_own_files(prefix: Path, tmp_path: Path) -> None:
    (tmp_path / "opt/bin").mkdir(parents=True)
    (tmp_path / "opt/bin/other").touch()
    where = ["PREFIX=/opt", f"DESTDIR={tmp_path}"]
    for _ in range(2):
        make("install", *where)
    assert files(tmp_path / "opt") == files(prefix) | {"bin/other"}
    assert '"/opt/bin/dyni"' in (tmp_path / "opt/lib/systemd/system/dyni.service").read_text()
    for _ in range(2):
        make("uninstall", *where)
    assert files(tmp_path) == {"opt/bin/other"}


def test_the_debian_package_installs_and_starts_nothing(prefix: Path, tmp_path: Path) -> None:
    package = shutil.copy(ROOT / re.findall(r"'(build/\S+\.deb)'", make("deb"))[0], tmp_path)
    assert "libc6" in run("dpkg-deb", "--field", package, "Depends")
    root = tmp_path / "root"
    (root / "var/lib/dpkg/updates").mkdir(parents=True)
    (root / "var/lib/dpkg/status").touch()
    forced = "--force-depends,script-chrootless,not-root"
    dpkg = ["dpkg", f"--root={root}", f"--log={os.devnull}", forced]

    run(*dpkg, "--install", package, env=BARE)
    installed = {file for file in files(root) if not file.startswith("var/lib/dpkg")}
    assert {"etc/dyni.conf", *(f"usr/share/man/{page}.gz" for page in PAGES)} <= installed
    assert all(file.startswith("usr/") for file in installed - {"etc/dyni.conf"})
    assert "No license" in run(root / "usr/sbin/dyni", "-license=start", env=BARE)
    assert "-policy" in run(root / "usr/bin/drrun", "-c", "libdynopt.so", "-help", env=BARE)
    run(*dpkg, "--purge", "dynopt", env=BARE)
    assert all(file.startswith("var/lib/dpkg") for file in files(root))
