"""Small versions of the benchmarks, on both real servers. Every answer is checked under load."""

from collections import Counter

import pytest

from dynopt_eval import config, jobs
from dynopt_eval.deployment import Bench
from dynopt_eval.errors import Failure
from dynopt_eval.experiments import compare
from dynopt_eval.paths import ROOT
from dynopt_eval.processes import wait_until

pytestmark = pytest.mark.usefixtures("build")


def run(experiment: str, flavor: str, **method: object) -> dict[str, list[dict]]:
    study = config.read([ROOT / "config/tiny.yaml"])
    trial = next(trial for trial in study.trials(experiment) if trial.server_name == flavor)
    changed = config.changed(trial, {"method": method}, "test")
    return jobs.measure(changed, replicate=0, capacity=None)["tables"]


def test_both_signals_stop_a_launch_cleanly_in_every_state(flavor):
    # MySQL takes ten times as long to start, so it is launched only until it is optimized.
    every = flavor == "mariadb"
    rows = run("launches", flavor, rate=300, count=2, other_states=every)["launches"]
    states = ["waiting", "profiling", "dynimizing", "native"] * every + ["dynimized"]
    stops = Counter((row["state"], row["stop"]) for row in rows)
    assert set(stops) == {(state, how) for state in states for how in ("SIGTERM", "SHUTDOWN")}
    assert all(row["events"] >= 320 for row in rows if row["state"] == "dynimized")


def test_a_launch_and_an_attach_give_native_answers(flavor):
    processes = run("costs", flavor, rate=1000)["processes"]
    optimized = {row["variant"]: row for row in processes if "coverage" in row}
    assert set(optimized) == {"dynopt", "attach"}
    for row in optimized.values():
        assert row["coverage"] > 0.5
        assert row["hot_bytes"] > 50_000
        assert row["optimize_cpu_ns"] > 0


def test_a_launch_that_was_optimized_before_its_load_is_not_measured():
    trial = config.read([ROOT / "config/tiny.yaml"]).trials("point-select")[-1]
    bench = Bench(trial, replicate=0, rate=300)
    # Hidden from the variant, these options stand for a start-up that was taken for load.
    with bench.deploy(["dynopt"], more=["-warmup", "0", "-duration", "0.1"]) as (early,):
        wait_until(lambda: early.status()["state"] == "dynimized", "the launch", 120)
        with pytest.raises(Failure, match="took its start-up for load"):
            compare.optimize(bench, early)


def test_the_server_outlives_its_controller(flavor):
    rows = run("kills", flavor, rate=300, count=2)["kills"]
    assert len(rows) == 2


def test_a_soak_leaves_sound_tables():
    rows = run("soak", "mariadb", rate=300)["memory"]
    assert all(row["events"] > 0 for row in rows[-2:])
    assert {row["variant"] for row in rows} == {"native", "dynopt"}


def test_an_attach_at_1000_connections():
    steps = run("attach-1000", "mariadb", rate=2000)["steps"]
    states = [step["state"] for step in steps if step["variant"] == "attach"]
    assert (states[0], states[-1]) == ("native", "dynimized")


def test_the_service_optimizes_a_server_and_is_timed():
    (row,) = run("idle", "mariadb", seconds=0.5)["service"]
    assert row["cpu_ns"] >= 0


@pytest.mark.parametrize("experiment", ["tpcc", "wordpress"])
def test_other_workloads_give_native_answers(experiment):
    rate = {"tpcc": 40, "wordpress": 10}[experiment]
    tables = run(experiment, "mariadb", rate=rate, slice_seconds=0.5)
    (launched,) = (row for row in tables["processes"] if row["variant"] == "dynopt")
    assert launched["coverage"] > 0.5
    assert any(row["tiers_cpu_ns"] for row in tables["rounds"]) == (experiment == "wordpress")
