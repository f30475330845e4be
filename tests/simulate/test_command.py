"""`dynopt simulate` as users call it."""

import json
import subprocess

import pytest

from dynopt_eval import cachegrind, dynopt

TIMEOUT = 120
ROUNDS = 2000 + 40
CORES = ["haswell", "skylake-sp", "golden-cove", "zen2", "zen4", "zen5"]


def simulate(*arguments, **options):
    options = {"capture_output": True, "timeout": TIMEOUT, "input": b"", **options}
    return subprocess.run(dynopt.command("simulate", *arguments), check=False, **options)


def refusal(*arguments):
    done = simulate(*arguments)
    assert done.returncode in (1, 2) and done.stdout == b""
    return done.stderr.decode()


def test_every_machine_meets_every_policy_on_the_same_instructions(subject):
    report = subject.simulate("--machine", "all", "--policy", "all")
    results, trace = report["results"], report["trace"]
    assert [it["machine"] for it in results[::7]] == CORES and len(results) == 6 * 7
    assert {it["original_instructions"] for it in results} == {trace["measured"]}
    assert trace["trained"] == pytest.approx(trace["instructions"] / 2, abs=100)
    assert {key: report[key] for key in results[0]} == results[0]
    by_policy = {it["policy"]: it for it in results if it["machine"] == "zen4"}
    native, best, worst = (by_policy[name] for name in ("native", "ext-tsp", "random"))
    assert native["instructions"] == trace["measured"] and native["copy_share"] == 0
    assert best["copy_share"] > 0.9
    assert best["taken_branches"] < min(native["taken_branches"], worst["taken_branches"])
    assert best["mpki"]["branches"] == pytest.approx(1000 * best["branches"] / trace["measured"])
    assert subject.simulate("--machine", "Zen4", "--policy", "EXT-TSP")["results"] == [best]


def test_pages_and_passes_can_be_changed(subject):
    policies = "native,native:huge-pages,c3,c3:small-pages,c3:no-passes"
    native, huge, c3, small, bare = subject.simulate("--policy", policies)["results"]
    assert huge["itlb_misses"] < native["itlb_misses"] == native["footprint_pages"]
    assert small["itlb_misses"] == small["footprint_pages"] >= c3["itlb_misses"]
    assert small["l1i_misses"] == c3["l1i_misses"]
    assert bare["taken_branches"] > c3["taken_branches"]


def test_a_sweep_equals_machines_of_those_sizes(subject, tmp_path):
    machine = tmp_path / "Tiny.toml"
    text = "\ufeffFormat = 1\r\nbase = 'plain'\r\n[L1I]\r\nsize = '1 KB' # small\r\n"
    machine.write_bytes(f"{text}[itlb]\r\nentries = 2\r\nways = 2".encode())
    tiny = subject.simulate("--machine", machine)
    sweeps = ["--sweep", "l1i=1K,32K", "--sweep", "itlb=2"]
    whole, small, same, tlb = subject.simulate("--machine", "plain", *sweeps)["results"]
    assert (tiny["machine"], small["machine"]) == ("Tiny", "plain[l1i=1024]")
    assert small["l1i_misses"] == tiny["l1i_misses"] > same["l1i_misses"] == whole["l1i_misses"]
    assert tlb["itlb_misses"] == tiny["itlb_misses"] > whole["itlb_misses"]
    assert small["itlb_misses"] is None and tlb["sweep"] == {"part": "itlb", "size": 2}


def test_functions_and_the_address_map_add_up(subject):
    report = subject.simulate(
        "--policy", "native,ext-tsp", "--functions", 9999, "--address-map", 64
    )
    for result, bins in zip(report["results"], report["address_maps"], strict=True):
        assert {"work", "recursive"} <= {it["function"] for it in result["functions"]}
        for key in ("instructions", "l1i_misses", "direction_misses", "stall_cycles"):
            assert sum(it[key] for it in result["functions"]) == pytest.approx(result[key])
        assert sum(it["instructions"] for it in bins["bins"]) == result["instructions"]
        copied = sum(it["instructions"] for it in bins["bins"] if it["region"].startswith("copy"))
        assert copied / result["instructions"] == pytest.approx(result["copy_share"])


def test_requests_are_counted_or_given(subject):
    warm = subject.simulate("--request-at", "library")
    assert warm["trace"]["requests"] == ROUNDS
    assert warm["per_request"]["l1i_misses"] == pytest.approx(warm["l1i_misses"] / ROUNDS)
    cold = subject.simulate("--request-at", "library", "--flush")
    assert cold["per_request"]["l1i_misses"] > 10 > warm["per_request"]["l1i_misses"]
    given = subject.simulate("--requests", 1000, "--train", 0.75)
    assert given["trace"]["requests"] == pytest.approx(250, abs=0.1)


def test_another_process_can_train(subject, tmp_path):
    other = subject.record(tmp_path / "other.trace", "500")
    report = subject.simulate("--policy", "ext-tsp", "--train-on", other)
    assert report["trace"]["trained"] == 0 and report["copy_share"] > 0.9


@pytest.mark.parametrize("policy", ["native", "ext-tsp"])
def test_a_program_gives_what_its_trace_does(subject, tmp_path, monkeypatch, policy):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    done = simulate("--json", "--policy", policy, "--", subject.binary)
    expected = subject.simulate("--policy", policy)["instructions"]
    assert json.loads(done.stdout)["instructions"] == pytest.approx(expected, rel=0.01)
    assert not list(tmp_path.iterdir())


def test_a_programs_output_and_failure_are_kept_apart_from_the_results(build):
    done = simulate("--json", "--", "sh", "-c", "echo hello; exit 3")
    assert json.loads(done.stdout)["instructions"] > 0 and done.returncode == 1
    assert done.stderr == b"hello\ndynopt: sh ended with exit status: 3\n"
    assert "no-such-program" in refusal("--", "no-such-program")


def test_the_table_has_the_figures_of_the_json(subject, tmp_path):
    options = ["--machine", "plain", "--policy", "native,net", "--functions", 2, "--requests", 9]
    dynopt.call("simulate", *options, "--output", tmp_path / "table", "--", subject.trace)
    rows = [line.split() for line in (tmp_path / "table").read_text().splitlines()]
    net = subject.simulate(*options)["results"][1]
    found = [row[3] for row in rows if row[:2] == ["plain", "net"]]
    assert found == [f"{net[kind]['l1i_misses']:.2f}" for kind in ("mpki", "per_request")]
    assert rows[-2][-1] == net["functions"][0]["function"]


def test_a_pipe_serves_for_one_pass(subject):
    piped = simulate("--json", "/dev/stdin", input=subject.trace.read_bytes())
    assert json.loads(piped.stdout) == subject.simulate()
    assert "must be a file" in refusal("--policy", "c3", "/dev/stdin")


def test_memory_does_not_grow_with_the_trace(subject, tmp_path):
    # Even the short one fills the reader's 16 MiB of history.
    traces = [subject.record(tmp_path / rounds, rounds) for rounds in ("25000", "150000")]
    commands = [cachegrind.simulation("--policy", "ext-tsp", trace) for trace in traces]
    short, long = map(cachegrind.peak_memory, commands)
    assert long < 1.1 * short


@pytest.mark.parametrize("policy", ["native", "ext-tsp"])
def test_a_damaged_trace_gives_no_results(subject, tmp_path, policy):
    whole, damaged = subject.trace.read_bytes(), tmp_path / "damaged"
    for size in (0, 10, len(whole) // 2, len(whole) - 1):
        damaged.write_bytes(whole[:size])
        assert f"{damaged}: the trace is truncated" in refusal("--policy", policy, damaged)
    assert "not a dynopt trace" in refusal("--policy", policy, subject.binary)
    assert "No such file" in refusal("--policy", policy, tmp_path / "absent")


def test_mistakes_are_named(subject, tmp_path):
    machine = tmp_path / "bad.toml"
    machine.write_text("format = 1\nbase = 'zen4'\n[l1i]\nways = 0\n")
    before = subject.trace.read_bytes()
    for options, expected in [
        (["--machine", machine], f"machine file {machine}: l1i.ways is 0"),
        (["--machine", subject.binary], "not UTF-8 text"),
        (["--machine", "zen9"], "no machine is named zen9"),
        (["--policy", "best"], "no policy is named `best`"),
        (["--policy", "c3:no-magic"], "no-inline"),
        (["--policy", "c3", "--train", 0], "needs --train-on or --profile"),
        (["--train", 1], "from 0 to under 1"),
        (["--sweep", "l1i=1000"], "l1i.size is 1000"),
        (["--request-at", "nothing"], "no function is named nothing"),
        (["--request-at", "main", "--train", 0.5], "main is never called in the measured part"),
        (["--output", subject.trace], "would overwrite a trace"),
        (["--addresses", subject.trace], "would overwrite a trace"),
        (["--machine", machine, "--output", machine], "another option names it too"),
        (["--output", tmp_path / "a", "--addresses", tmp_path / "a"], "names it too"),
    ]:
        assert expected in refusal(*options, subject.trace)
    assert subject.trace.read_bytes() == before
