"""Saved profiles from the command line: show, merge, traces, -only and bisect."""

import re
import subprocess

import pytest

from dynopt_eval import dynopt
from dynopt_eval.errors import Failure


def where_middling_ran(subject, *options):
    command = subject.command("tell", *options)
    return subprocess.check_output(command, text=True, timeout=120).strip()


def test_show_ranks_the_functions(subject):
    functions = dynopt.call("profile", "show", subject.profile, "--top", 4).splitlines()[-4:]
    names = [line.split()[1] for line in functions]
    assert names == ["engine::hottest", "warm", "middling", "tepid"]


def test_merge_adds_the_counts(subject, tmp_path):
    def counts(profile):
        listing = dynopt.call("traces", profile, "--function", "warm", "--policy", "original")
        return [int(count) for count in re.findall(r"^  @\w+ +(\d+)", listing, re.MULTILINE)]

    dynopt.call("profile", "merge", subject.profile, subject.profile, "-o", tmp_path / "sum")
    assert max(counts(tmp_path / "sum")) == 2 * max(counts(subject.profile)) > 0


def test_a_replay_matches_the_live_result(subject, spin, optimized):
    live = optimized(spin(subject.command("wait")).pid)
    heading = dynopt.call("traces", subject.profile).splitlines()[0]
    assert f"{live['functions']} functions, {live['blocks']} blocks" in heading
    assert f"{live['redirects']} redirects" in heading


def test_traces_prints_one_function(subject):
    listing = dynopt.call("traces", subject.profile, "--function", "engine::hottest")
    assert set(re.findall(r"^(\S+) \(.*\):$", listing, re.MULTILINE)) == {"engine::hottest"}
    assert re.search(r"^  @\w+ +[1-9]\d* +subject\+0x\w+ +imul ", listing, re.MULTILINE)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        ("absent", "no function is named absent"),
        ("absent+0x10", "no module is named absent; there are .*subject"),
        ("subject+0xzz", "not hexadecimal"),
        ("subject+0xffffffffffffffff", "not in the code of subject"),
        ("_start", "_start has no copy"),
    ],
)
def test_a_wrong_function_is_refused(subject, function, cause):
    with pytest.raises(Failure, match=cause):
        dynopt.call("traces", subject.profile, "--function", function)


def test_a_truncated_profile_is_refused_by_name(subject, tmp_path):
    (tmp_path / "half").write_bytes(subject.profile.read_bytes()[:100])
    with pytest.raises(Failure, match="half: truncated: 100 of"):
        dynopt.call("profile", "merge", subject.profile, tmp_path / "half", "-o", tmp_path / "sum")
    assert not (tmp_path / "sum").exists()


def test_a_closed_pipe_is_no_error(subject):
    command = dynopt.command("traces", subject.profile)
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        child.stdout.close()
        assert (child.wait(120), child.stderr.read()) == (0, b"")


def test_only_and_limit_choose_the_functions(subject):
    assert where_middling_ran(subject, "-only", "warm,middling") == "in a copy"
    assert where_middling_ran(subject, "-only", "warm,engine::hottest") == "at home"
    assert where_middling_ran(subject, "-limit", 3) == "in a copy"
    assert where_middling_ran(subject, "-limit", 2) == "at home"


def bisect(subject, mode, *options):
    return dynopt.call("bisect", "--profile", subject.profile, *options, "--", subject.binary, mode)


@pytest.mark.parametrize(("mode", "options"), [("fussy", []), ("tell", ["--same-output"])])
def test_bisect_names_the_function(subject, mode, options):
    verdict = bisect(subject, mode, *options)
    assert re.match(r"middling \(subject\+0x\w+\) is the first function that fails, 3 of", verdict)
    assert "It fails with that function alone: -only subject+0x" in verdict


def test_bisect_checks_a_server(subject):
    status = f"'{dynopt.command()[0]}' status $DYNOPT_PID --json"
    settled = f"""until {status} | grep -Eq 'dynimized|none of its hot code'; do sleep 0.05; done"""
    check = f"{settled}; ! grep -qs tepid /tmp/perf-$DYNOPT_PID.map"
    assert bisect(subject, "serve", "--check", check, "--timeout", 60).startswith("tepid (")


def test_bisect_blames_nothing_without_a_difference(subject):
    with pytest.raises(Failure, match="does not fail with"):
        bisect(subject, "tell")
    with pytest.raises(Failure, match=r"fails with nothing optimized \(it timed out"):
        bisect(subject, "serve", "--timeout", 1)
