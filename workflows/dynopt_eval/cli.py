"""`dynopt-eval`: commands for use by hand, and the steps that the workflow's rules call.

What only some commands need is imported lazily, so that a measuring job does not load matplotlib.
"""

import argparse
import json
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from pydantic import TypeAdapter

from dynopt_eval import config, jobs
from dynopt_eval.errors import Failure
from dynopt_eval.paths import ROOT
from dynopt_eval.programs import PROGRAMS
lazy from dynopt_eval import by_hand, outputs, peers
lazy from dynopt_eval.samples import Samples

Arguments = argparse.Namespace


def serve(args: Arguments) -> None:
    """Start one private server under load, optionally under a command such as drrun."""
    by_hand.serve(args)


def compare(args: Arguments) -> None:
    """Compare variants with the native server, interleaved, in about a minute."""
    by_hand.compare(args)


def program(args: Arguments) -> None:
    """Compare variants of PostgreSQL, Redis, CPython or the compiler with the native one."""
    by_hand.program(args)


def report(args: Arguments) -> None:
    """Make the summary, figures, tables and report from a folder's samples, with no server."""
    outputs.write_all(args.source, args.output or args.source)


def publish(args: Arguments) -> None:
    """Copy a folder's samples to data/current, and redraw its summary and figures."""
    outputs.publish(args.source, ROOT / "data/current", args.experiments)


def schema(_: Arguments) -> None:
    """Print the configuration's JSON Schema."""
    print(config.schema(), end="")


@contextmanager
def _result(file: Path) -> Iterator[dict[str, object]]:
    """Finds out before the work, not after it, that `file` cannot be written."""
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=file.parent).close()
    except OSError as error:
        raise Failure(f"cannot write {file}: {error.strerror}") from None
    result: dict[str, object] = {}
    yield result
    file.write_text(json.dumps(result))


def calibrate(args: Arguments) -> None:
    """Workflow step: measure a server's capacity."""
    with _result(args.output) as result:
        result["capacity"] = jobs.capacity(args.trial)


def measure(args: Arguments) -> None:
    """Workflow step: run one replicate of a trial."""
    capacity = json.loads(args.calibration.read_text())["capacity"] if args.calibration else None
    with _result(args.output) as result:
        result |= jobs.measure(args.trial, args.replicate, capacity)


def collect(args: Arguments) -> None:
    """Workflow step: gather an experiment's replicates into tidy samples."""
    results = [json.loads(file.read_text()) for file in args.replicates]
    Samples.collect(args.output.name, args.experiment, results).write(args.output)


def peer(args: Arguments) -> None:
    """Workflow step: build one of the peers from MariaDB's source."""
    peers.build(args.name)


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(prog="dynopt-eval", description="Evaluates dynopt.")
    commands = top.add_subparsers(required=True, metavar="COMMAND")

    def command(run: Callable[[Arguments], None]) -> Callable[..., argparse.Action]:
        added = commands.add_parser(run.__name__, help=run.__doc__, description=run.__doc__)
        added.set_defaults(run=run)
        return added.add_argument

    def trial_options(add: Callable[..., argparse.Action], workload: str) -> None:
        add("server", help="a server's name in the configuration")
        add("--workload", default=workload, help="a workload's name (default: %(default)s)")
        add("--configfile", type=Path, action="append", default=[], help="changes to the config")
        add(
            "--set",
            action="append",
            default=[],
            metavar="KEY=VALUE",
            help="e.g. workload.rows=1000",
        )

    add = command(serve)
    trial_options(add, "ledger")
    add("--rate", type=int, default=300, help="requests a second; 0 saturates (default: 300)")
    add("--seconds", type=int, default=30, help="how long to run (default: 30)")
    add("prefix", nargs="*", help="after `--`, a command to start the server under")

    add = command(compare)
    trial_options(add, "point-select")
    add("variants", nargs="+", help="a variant's name, or e.g. 'launch -policy c3' or 'attach'")
    add("--rate", help="requests a second, or `saturated` (default: calibrated)")
    add("--rounds", type=int, default=80, help="slices for each variant (default: 80)")
    add("--replicates", type=int, default=1, help="sets of fresh processes (default: 1)")

    add = command(program)
    add("program", choices=PROGRAMS)
    add("variants", nargs="+", help="a variant's name, or e.g. 'attach --disable inline'")
    add("--rounds", type=int, default=10, help="batches for each variant (default: 10)")
    add("--replicates", type=int, default=1, help="sets of fresh processes (default: 1)")

    add = command(report)
    add("source", type=Path, help="a folder with samples/, such as results or data/current")
    add("output", type=Path, nargs="?", help="the folder to write to (default: the same)")
    add = command(publish)
    add("source", type=Path, nargs="?", default=Path("results"), help="default: results")
    add("experiments", nargs="*", help="which to add or replace (default: all in the source)")
    command(schema)

    add = command(calibrate)
    add("trial", type=config.Trial.model_validate_json)
    add("output", type=Path)
    add = command(measure)
    add("trial", type=TypeAdapter(config.AnyTrial).validate_json)
    add("replicate", type=int)
    add("output", type=Path)
    add("calibration", type=Path, nargs="?")
    add = command(collect)
    add("experiment", type=config.Experiment.model_validate_json)
    add("output", type=Path)
    add("replicates", type=Path, nargs="+")
    command(peer)("name")
    return top


def _interrupt(number: int, _frame: object) -> None:
    """Unwinds, so that every server and scratch file goes. A second signal must not cut in."""
    for other in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(other, signal.SIG_IGN)
    sys.exit(128 + number)


def main() -> None:
    args = parser().parse_args()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, _interrupt)
    try:
        args.run(args)
    except Failure as failure:
        sys.exit(f"dynopt-eval: {failure}")
