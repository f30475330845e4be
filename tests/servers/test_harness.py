"""The harness notices what it must: a wrong answer, an inconsistency, a dead server."""

import itertools
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from dynopt_eval import config, quick, workloads
from dynopt_eval.deployment import Bench
from dynopt_eval.errors import Failure
from dynopt_eval.experiments import stalls
from dynopt_eval.paths import ROOT, tool
from dynopt_eval.processes import has_ended, wait_until
from dynopt_eval.specs import WorkloadSpec


def counter(target, name: str) -> int:
    return int(target.server.query(f"SHOW GLOBAL STATUS LIKE '{name}'")[0][1])


@pytest.mark.parametrize("transport", ["socket", "tcp"])
def test_requests_are_counted_for_the_server_that_ran_them(transport):
    workload = workloads.create(WorkloadSpec(rows=2000, processes=2, transport=transport))
    with quick.serve("mariadb", workload) as one, quick.serve("mariadb", workload) as other:
        with workload.load([one, other], rate=1000) as load:
            load.advance(100)
            load.direct(1)
            load.advance(300)
            load.stop()
        assert load.events().all()
        assert list(load.events()) == [counter(t, "Com_stmt_execute") for t in (one, other)]
        assert list(load.events()) == list(load.latencies().sum(axis=1))


def test_the_ledger_notices_a_wrong_answer():
    workload = quick.ledger()
    with quick.serve("mariadb", workload) as target, workload.load([target], rate=200) as load:
        target.server.query("UPDATE facts SET n = n + 1")
        with pytest.raises(Failure, match="wrong answer to SELECT"):
            load.run_for(60)


def test_a_variant_with_other_rows_is_refused():
    bench = Bench(config.read([ROOT / "config/tiny.yaml"]).trials("point-select")[1], 0, 0)
    with bench.deploy(["native", "control"]) as (native, control):
        expected = bench.answers(native)
        bench.expect(control, expected)
        control.server.query("UPDATE sbtest2 SET c = 'other' WHERE id = 3")
        with pytest.raises(Failure, match="variant control answered SELECT c FROM sbtest2"):
            bench.expect(control, expected)


def test_a_dead_server_is_reported_with_its_log():
    workload = quick.ledger()
    with quick.serve("mariadb", workload) as target, workload.load([target], rate=200) as load:
        os.kill(target.server.pid, signal.SIGKILL)
        with pytest.raises(
            Failure, match=r"(?s)mariadbd .* died of SIGKILL.*ready for connections"
        ):
            load.run_for(60)


def test_tpcc_keeps_its_conditions_and_notices_a_broken_one(flavor):
    workload = workloads.create(WorkloadSpec(driver="tpcc", rows=2000, warehouses=2, connections=2))
    with quick.serve(flavor, workload) as target:
        before = workload.answers(target)
        with workload.load([target]) as load:
            load.advance(600)
            load.stop()
        assert workload.answers(target) == before
        ((payments,),) = target.server.query(
            "SELECT COUNT(*) FROM history WHERE YEAR(h_date) > 2020"
        )
        assert payments / load.events()[0] == pytest.approx(0.43, abs=0.03)
        for condition, damage in (
            ("12", "UPDATE customer SET c_balance = c_balance + 1 LIMIT 1"),
            ("4", "DELETE FROM order_line LIMIT 1"),
            ("1", "UPDATE district SET d_ytd = 0 LIMIT 1"),
        ):
            target.server.query(damage)
            with pytest.raises(Failure, match=f"consistency condition {condition} "):
                workload.answers(target)


def test_wordpress_notices_a_changed_page():
    workload = workloads.create(WorkloadSpec(driver="wordpress", rows=20, connections=2))
    with quick.serve("mariadb", workload) as target, workload.load([target], rate=10) as load:
        load.advance(4)
        target.server.query("UPDATE wp_posts SET post_title = 'other'")
        with pytest.raises(Failure, match="wrong answer for /"):
            load.run_for(60)


def test_perf_is_read_and_a_missing_counter_is_left_out():
    counts = stalls.count({"faults": "page-faults", **stalls.EVENTS}, seconds=0.01)
    if not counts:
        pytest.skip("perf_event_paranoid forbids counting")
    assert counts["faults"] > 0
    assert all(isinstance(count, float) for count in counts.values())


def is_scratch(path: Path) -> bool:
    """Whether this is one of the temporary directories that the harness makes."""
    return path.is_dir() and re.fullmatch(r"(dynopt|scratch)-\w{8}", path.name) is not None


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_no_process_outlives_the_harness(ending):
    command = [tool("dynopt-eval"), "serve", "mariadb", "--workload", "wordpress", "--rate", "5"]
    command += ["--configfile", ROOT / "config/tiny.yaml", "--seconds", "120"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as harness:
        lines = (line.split() for line in harness.stdout)
        named = dict(itertools.islice(lines, 3))
        next(lines)
        started = psutil.Process(harness.pid).children(recursive=True)
        programs = {Path(process.exe()).name for process in started}
        assert {"mariadbd", "nginx", "php-fpm8.2", "node"} <= programs
        places = {Path(named["socket"]), *(Path(process.cwd()) for process in started)}
        harness.send_signal(ending)
    wait_until(lambda: all(map(has_ended, started)), "the processes to end", timeout=60)
    left = {part for place in places for part in (place, place.parent) if is_scratch(part)}
    for directory in left:
        shutil.rmtree(directory)
    assert ending == signal.SIGKILL or not left
