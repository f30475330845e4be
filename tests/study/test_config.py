"""The shipped configurations are sound, and a bad one is refused by its key."""

import re
import subprocess

import pytest

from dynopt_eval import config, jobs, machine
from dynopt_eval.errors import Failure
from dynopt_eval.paths import ROOT
from dynopt_eval.plan import Plan
from dynopt_eval.specs import VariantSpec


@pytest.fixture
def read(tmp_path):
    def read(text: str | bytes) -> config.Config:
        file = tmp_path / "changes.yaml"
        file.write_bytes(text if isinstance(text, bytes) else text.encode())
        return Plan(config.read([file]).model_dump()).study

    return read


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sead: 1", "sead: unknown key"),
        ("version: 2", "version: Input should be 1"),
        ("method: {rounds: 0}", "method.rounds: Input should be greater than 0"),
        ("method: {rate: fast}", "method.rate"),
        ("study: [tpc]", "study: 'tpc' is not one of: point-select,"),
        ("servers: {mine: {flavor: oracle, binary: x}}", "servers.mine.flavor"),
        ("servers: {mysql: {binary: /no/mysqld}}", "servers.mysql.binary: no program named"),
        ("workloads: {tpcc: {driver: tpch}}", "workloads.tpcc.driver: 'tpch' is not one of: oltp"),
        ("workloads: {read-only: {script: oltp}}", "experiments.timeline: workload.script: "),
        ("variants: {../up: {}}", "variants.../up"),
        ("variants: {dynopt: {tiers: [php]}}", "variants.dynopt.tiers in experiments.point-select"),
        ("variants: {control: {options: [-policy, c3]}}", "variants.control: "),
        ("experiments: {tpcc: {variants: [native, fast]}}", "experiments.tpcc.variants: 'fast'"),
        ("experiments: {tpcc: {variants: [native, native]}}", "named twice"),
        ("experiments: {tpcc: {method: {rats: 5}}}", "experiments.tpcc.method.rats: unknown key"),
        ("experiments: {tpcc: {plot: [factr]}}", "experiments.tpcc.plot: 'factr' is not one of"),
        ("experiments: {cores: {sweep: {values: [0]}}}", "experiments.cores.sweep.server.cores"),
        ("experiments: {kills: {variants: [dynopt]}}", "kills needs `start: attach`"),
        ("experiments: {tpcc: {servers: []}}", "experiments.tpcc.servers: name at least one"),
        ("experiments: {programs: {programs: [perl]}}", "programs.programs: 'perl' is not one of"),
        ("experiments: {programs: {servers: [mysql]}}", "experiments.programs.servers: "),
        ("experiments: {programs: {variants: [native, dynopt]}}", "attached to, unlike dynopt"),
        ("experiments: {models: {variants: [native, in-cache]}}", "modelled, unlike in-cache"),
        ("experiments: {models: {model: {machines: [zen9]}}}", "model.machines: 'zen9' is not"),
        ("experiments: {models: {model: {machines: [a.toml]}}}", "model.machines: there is no"),
        ("experiments: {models: {model: {measured: polices}}}", "model.measured: 'polices'"),
        ("experiments: {peers: {cases: {mean: {}}}}", "experiments.peers.cases.mean: "),
        ("experiments: {scaling: {sweep: {values: [0]}}}", "scaling.sweep.workload.connections"),
        ("workloads: {wordpress: {optimized: true}}", "workload.optimized: needs"),
        ("[1, 2]", "must hold keys"),
        ("method: {rounds: 1", "line 1"),
    ],
)
def test_a_mistake_is_named(read, text, message):
    with pytest.raises(Failure, match=re.escape(message)):
        read(text)


def test_a_file_saved_on_windows_reads_like_a_clean_one(read):
    assert read(b"\xef\xbb\xbf# mine\r\n\r\nseed: 5\r\n") == read("seed: 5\n")


def test_later_changes_win(read):
    study = read(
        """
        method: {rounds: 7, load: 0.1, count: 1}
        override: {method: {count: 4}}
        experiments:
          scaling:
            method: {load: 0.2, count: 2}
            cases: {socket: null, tcp: {method: {load: 0.3, count: 3}}}
            sweep: {values: [2], restart: true}
        """
    )
    trial, _ = study.trials("scaling")
    assert trial.name == "scaling/mysql/tcp-2"
    assert (trial.workload.transport, trial.workload.connections) == ("tcp", 2)
    assert (trial.method.load, trial.method.count) == (0.3, 4)


@pytest.mark.parametrize("restart", [False, True])
def test_a_sweep_of_the_load_shares_one_calibration(read, restart):
    sweep = f"{{values: [0.05, 0.15, 0.5], restart: {restart}}}"
    study = read(f"experiments: {{load-sweep: {{servers: [mysql], sweep: {sweep}}}}}")
    trials = study.trials("load-sweep")
    assert len(trials) == (3 if restart else 1)
    assert len({jobs.calibration(trial).name for trial in trials}) == 1
    points = trials if restart else trials[0].points
    assert [jobs.rate(point.method, 40_123) for point in points] == [2000, 6000, 20_000]


def test_a_sweep_of_the_server_always_restarts_it(read):
    trials = read("experiments: {cores: {sweep: {restart: false}}}").trials("cores")
    assert [(trial.server.cores, trial.points) for trial in trials[:2]] == [(1, []), (2, [])]


@pytest.mark.parametrize(
    ("variant", "policy"),
    [
        ({}, "native"),
        ({"start": "launch"}, "ext-tsp"),
        ({"start": "launch", "options": ["-disable", "bind,guard"]}, "ext-tsp:no-bind:no-guard"),
        ({"start": "attach", "options": ["--policy=c3", "--disable", "guard"]}, "c3:no-guard"),
        ({"start": "launch", "options": ["-limit", 5]}, None),
        ({"start": "dynamorio"}, None),
        ({"binary": "other"}, None),
    ],
)
def test_a_variant_is_modelled_as_it_would_run_or_not_at_all(variant, policy):
    assert VariantSpec(**variant).policy == policy


def test_the_paper_has_the_published_sizes():
    trial = config.read([ROOT / "config/paper.yaml"]).trials("point-select-skewed")[0]
    assert trial.workload.tables * trial.workload.rows == 300_000_000
    assert jobs.rate(trial.method, None) == 25_000
    assert trial.method.replicates * trial.method.rounds * trial.method.slice_seconds == 1830


def test_a_small_machine_is_refused():
    with pytest.raises(Failure, match=r"too small: requires\.cores is 9999"):
        machine.check_size(config.Requirements(cores=9999))


def test_the_schema_file_is_current():
    stored = (ROOT / "workflows/config.schema.json").read_text()
    assert stored == config.schema(), "run `dynopt-eval schema > workflows/config.schema.json`"


def test_the_passes_experiment_switches_off_every_pass(build):
    command = [build / "bin/dynopt", "attach", "--help"]
    usage = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout
    passes = re.search(r"--disable.*?possible values: (.*?)]", usage, re.DOTALL)[1].split(",")
    variants = config.read().trials("passes")[0].variants
    off = [variant.options[1] for variant in variants.values() if variant.options]
    names = [name.strip() for name in passes]
    assert off == [*names, ",".join(names)]
