"""The commands for trying a server or a variant without the workflow."""

import shlex
from argparse import Namespace

import yaml

from dynopt_eval import config, jobs, quick, workloads
from dynopt_eval.config import AnyTrial, Case, Experiment, Trial
from dynopt_eval.errors import Failure
from dynopt_eval.specs import VariantSpec
lazy from dynopt_eval import summary
lazy from dynopt_eval.samples import Samples

SHOWN = ["factor", "user_factor", "stack_factor", "throughput_ratio", "cpu_us", "idle_percent"]
SHOWN += [
    "hot_kib",
    "coverage",
    "optimize_seconds",
    "pause_ms",
    "added_mib",
    "optimize_cpu_seconds",
    "net_factor",
]


def _variant(study: config.Config, text: str) -> VariantSpec:
    """Reads `[NAME=VALUE...] VARIANT [OPTION...]`, as a shell would."""
    words = shlex.split(text)
    env = {}
    while words and "=" in words[0]:
        name, _, env[name] = words.pop(0).partition("=")
    known = {**study.variants, "launch": VariantSpec(start="launch")}
    base = config.look_up(known, words[0] if words else "", "variant")
    return config.changed(base, {"options": [*base.options, *words[1:]], "env": env}, text)


def _trial(args: Namespace, variants: list[str], settings: list[str]) -> tuple[Experiment, Trial]:
    study = config.read(args.configfile)
    changes = study.override.model_dump()
    for setting in (*settings, *args.set):
        key, _, value = setting.partition("=")
        changes = config.merged(changes, config.nested(key, yaml.safe_load(value)))
    specs = {f"v{number}": _variant(study, text) for number, text in enumerate(variants)}
    override = config.changed(Case(), changes, "--set")
    study = study.model_copy(update={"variants": specs, "override": override})
    config.look_up(study.servers, args.server, "server")
    config.look_up(study.workloads, args.workload, "--workload")
    experiment = Experiment(
        title="", servers=[args.server], workload=args.workload, variants=[*specs]
    )
    return experiment, next(study.expand("by-hand", experiment))


def serve(args: Namespace) -> None:
    if args.rate < 0:
        raise Failure("--rate cannot be negative")
    _, trial = _trial(args, ["native"], [])
    workload = workloads.create(trial.workload)
    with quick.serve(trial.server, workload, args.prefix) as target:
        server = target.server
        print(f"pid {server.pid}\nsocket {server.socket}\nlog {server.process.log}", flush=True)
        with workload.load([target], args.rate) as load:
            for second in range(1, args.seconds + 1):
                events, cpu = load.events()[0], server.process.cpu_time()
                load.run_for(1)
                busy = server.process.cpu_time().since(cpu).total / 1e7
                print(
                    f"{second} s: {load.events()[0] - events} answers, {busy:.0f}% CPU", flush=True
                )
            load.stop()
        workload.answers(target)
        server.stop()
        print("the server stopped cleanly")


def compare(args: Namespace) -> None:
    labels = ["native", *args.variants]
    settings = [f"method.rounds={args.rounds}", f"method.replicates={args.replicates}"]
    settings += [f"method.rate={args.rate}"] if args.rate else []
    experiment, trial = _trial(args, labels, settings)
    capacity = jobs.capacity(trial) if trial.method.rate == "calibrated" else None
    print(f"rate: {jobs.rate(trial.method, capacity) or 'saturated'}", flush=True)
    _show(experiment, trial, labels, capacity)


def program(args: Namespace) -> None:
    study, labels = config.read(), ["native", *args.variants]
    specs = {f"v{number}": _variant(study, text) for number, text in enumerate(labels)}
    experiment = Experiment(
        title="",
        kind="programs",
        programs=[args.program],
        variants=[*specs],
        method={"rounds": args.rounds, "replicates": args.replicates},
    )
    (trial,) = study.model_copy(update={"variants": specs}).expand_programs("by-hand", experiment)
    _show(experiment, trial, labels, None)


def _show(
    experiment: Experiment, trial: AnyTrial, labels: list[str], capacity: float | None
) -> None:
    results = [jobs.measure(trial, number, capacity) for number in range(trial.method.replicates)]
    samples = Samples.collect("by-hand", experiment, results)
    rows = summary.summarize(samples)
    table = rows.pivot(index="variant", columns="metric", values="estimate")
    table = table.reindex(experiment.variants).filter(SHOWN)
    # A compilation is a single request, which its rounds only cut up.
    by_round = samples.tables["rounds"].events.all()
    intervals = {"over rounds": summary.within_processes(samples)} if by_round else {}
    if trial.method.replicates > 1:
        intervals["over processes"] = rows[rows.metric == "factor"].set_index("variant")
    for name, bounds in intervals.items():
        text = bounds.low.map("{:.3f}".format) + "–" + bounds.high.map("{:.3f}".format)
        table.insert(1, f"95% {name}", text)
    table = table.set_axis(labels).rename_axis(columns=None)
    print(table.to_string(na_rep="", float_format="{:.3f}".format))
