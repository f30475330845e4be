"""gdb, perf and `dynopt symbols` name the original function for an address in the copy."""

import os
import re
import subprocess
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from dynopt_eval import dynopt
from dynopt_eval.errors import Failure

HOTTEST = "engine::hottest"


def run(*command):
    words = list(map(str, command))
    done = subprocess.run(words, capture_output=True, text=True, timeout=120, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


def gdb(*arguments, commands=("bt",)):
    steps = [word for command in commands for word in ("-ex", command)]
    return run("gdb", "-nx", "-batch", "-iex", "set debuginfod enabled off", *arguments, *steps)


def backtrace_in_copy(take):
    """A stop is nearly always in the copy."""
    for _ in range(10):
        frames = re.findall(r"^#\d.*", text := take(), re.MULTILINE)
        if frames and "<signal handler called>" in frames[0]:
            return text, frames
    pytest.fail(text)


def assert_original_frames(frames):
    names = re.findall(r"(\S+) \(.*\) at \S*subject.cc:\d+", "\n".join(frames))
    assert names[-2:] == ["outer", "main"], frames
    assert names[:-2] in ([], [HOTTEST], ["warm"], ["middling"], ["tepid"]), frames
    assert not any("??" in frame for frame in frames), frames


def perf_report(pid, tmp_path):
    data = tmp_path / "perf.data"
    record = ["perf", "record", "-N", "-B", "-e", "cpu-clock:u", "-o", data]
    if subprocess.run([*record, "true"], capture_output=True, timeout=60, check=False).returncode:
        pytest.skip("this machine does not allow perf_event_open")
    run(*record, "-p", pid, "--", "sleep", "1")
    report = run("perf", "report", "-i", data, "--stdio", "-q", "--sort", "dso,sym")
    return report.strip().splitlines()


@pytest.fixture
def process(subject, spin, optimized):
    child = spin(subject.command("wait"))
    optimized(child.pid)
    return child


def test_gdb_needs_no_extra_command(process):
    commands = ["bt", "info symbol $pc"]
    text, frames = backtrace_in_copy(lambda: gdb("-p", process.pid, commands=commands))
    assert_original_frames(frames)
    # gdb shows the suffix of a C name as `[dynopt]`.
    assert re.search(rf"[.\[]dynopt.* in section \.text of /tmp/dynopt-{process.pid}-0\.elf", text)


def test_gdb_reads_a_core_file(subject, process, tmp_path):
    def dump_and_read():
        gdb("-p", process.pid, commands=[f"gcore {tmp_path}/core"])
        return gdb(subject.binary, tmp_path / "core")

    assert_original_frames(backtrace_in_copy(dump_and_read)[1][1:])


def test_the_loader_can_append_to_our_list(process):
    process.stdin.write("open\n")
    process.stdin.flush()
    assert process.stdout.readline() == "opened\n"
    dynopt.call("symbols", process.pid)
    libraries = gdb("-p", process.pid, commands=["info sharedlibrary"])
    assert libraries.count(f"dynopt-{process.pid}-0.elf") == 1
    assert libraries.count("libc.so.6") == 2


def test_perf_names_the_hottest_function(process, tmp_path):
    assert re.search(rf"\[JIT\].* {HOTTEST}$", perf_report(process.pid, tmp_path)[0])


def test_a_stripped_program_gets_offsets(subject, spin, optimized, tmp_path):
    run("strip", "-o", tmp_path / "bare", subject.binary)
    child = spin(replace(subject, binary=tmp_path / "bare").command("wait"))
    optimized(child.pid)
    offset = int(re.search(r"(\w+) T _ZN6engine7hottestEi", run("nm", subject.binary))[1], 16)
    assert f" bare+{offset:#x}\n" in Path(f"/tmp/perf-{child.pid}.map").read_text()


def test_a_process_in_its_own_namespaces(subject, spin, optimized, build):
    unshare = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
    if subprocess.run([*unshare, "true"], capture_output=True, timeout=60, check=False).returncode:
        pytest.skip("this user cannot make namespaces")
    # The subject's folder and the checkout may lie in /tmp, so both are opened first.
    script = """cd "$0" && exec 3<"$1" && mount -t tmpfs none /tmp && mkdir -p "$1" &&
        mount --no-canonicalize --bind /proc/self/fd/3 "$1" && shift && exec "$@" 3<&-"""
    local = replace(subject, binary="./subject", profile="subject.prof")
    folders = [subject.binary.parent, build]
    child = spin([*unshare, "sh", "-c", script, *folders, *local.command("wait")])
    pid = next(p.pid for p in psutil.Process(child.pid).children() if p.name() == "subject")
    optimized(pid)
    assert "perf: /tmp/perf-1.map" in dynopt.call("symbols", pid)
    assert Path(f"/proc/{pid}/root/tmp/perf-1.map").exists()
    assert not Path(f"/tmp/perf-{pid}.map").exists()


def test_symbols_writes_private_files_again(process):
    files = [Path(f"/tmp/perf-{process.pid}.map"), Path(f"/tmp/dynopt-{process.pid}-0.elf")]
    contents = [file.read_bytes() for file in files]
    for file in files:
        file.unlink()
    output = dynopt.call("symbols", process.pid)
    for file, content in zip(files, contents, strict=True):
        assert str(file) in output
        assert file.read_bytes() == content
        assert (file.stat().st_uid, file.stat().st_mode & 0o777) == (os.geteuid(), 0o600)


def test_symbols_resolves_addresses(process):
    lines = Path(f"/tmp/perf-{process.pid}.map").read_text().splitlines()
    start = next(line.split()[0] for line in lines if line.endswith(HOTTEST))
    answer = dynopt.call("symbols", process.pid, start)
    assert re.fullmatch(rf"0x{start} copy of {HOTTEST}\S* \(subject\+0x\w+\)\n", answer)
    with pytest.raises(Failure, match="in no module and no copy"):
        dynopt.call("symbols", process.pid, "0x10")


def test_symbols_leaves_a_native_process_alone(subject, spin):
    child = spin([subject.binary, "wait"])
    with pytest.raises(Failure, match="has no optimized code"):
        dynopt.call("symbols", child.pid)
