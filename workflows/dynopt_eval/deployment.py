"""A trial's variants as running processes: started, optimized, checked and stopped alike."""

import copy
import difflib
import itertools
import random
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from dynopt_eval import dynopt, machine, workloads
from dynopt_eval.config import Point, Trial
from dynopt_eval.datasets import dataset
from dynopt_eval.errors import Failure
from dynopt_eval.load import Load
from dynopt_eval.paths import cached, identity, tool
from dynopt_eval.processes import Command, CpuTime, Process
from dynopt_eval.servers import Server
from dynopt_eval.specs import VariantSpec
from dynopt_eval.workloads.base import Answers, Target

# A job's result: rows of plain values, by table.
Row = dict[str, object]
Tables = dict[str, list[Row]]
OPTIMIZE_TIMEOUT = 180


@dataclass
class Deployment:
    """One variant's server, with its workload's tiers."""

    name: str
    variant: VariantSpec
    target: Target
    controllers: dynopt.Controllers

    @property
    def server(self) -> Server:
        return self.target.server

    def cpu_time(self, search: bool = True) -> CpuTime:
        """The server's, and that of anything of ours that works on it."""
        time = self.server.process.cpu_time()
        return time.plus(self.controllers.cpu_time(search)) if self.variant.ours else time

    def status(self) -> dynopt.Status:
        self.server.process.check()
        return dynopt.status(self.server.pid)

    def check_awaits_load(self) -> None:
        """A launch that took its start-up for load would be measured with the wrong profile."""
        if self.variant.awaits_load and dynopt.stage(status := self.status()) != "waiting":
            why = status["reason"] or "it took its start-up for load"
            problem = f"is {status['state']} before its load has arrived: {why}"
            raise self.server.process.failure(f"as variant {self.name} {problem}")

    def attach(self) -> Process:
        command = dynopt.command("attach", self.server.pid, *self.variant.options)
        log = self.server.directory / "attach.log"
        return Process("dynopt attach", command, log, env=self.variant.env)

    def wait_for_state(self, load: Load, *states: str, step: float = 0.1) -> dynopt.Status:
        """Fails with dynopt's reason if it gives up on the way."""
        deadline = time.monotonic() + OPTIMIZE_TIMEOUT
        while dynopt.stage(status := self.status()) not in states:
            load.check()
            # A controller's time can be read only while it runs.
            self.controllers.cpu_time()
            if (status["state"] == "native" and status["reason"]) or time.monotonic() > deadline:
                problem = f"is {status['state']}, not {states[0]}: {status.get('reason')}"
                raise self.server.process.failure(f"as variant {self.name} {problem}")
            time.sleep(step)
        return status

    def optimize(self, load: Load) -> None:
        """Returns once the server, which `load` is on, runs optimized code."""
        if self.variant.start == "attach":
            with self.attach() as attach:

                def done() -> bool:
                    self.controllers.cpu_time()
                    return not attach.running

                load.wait_for(done, "dynopt attach", OPTIMIZE_TIMEOUT)
                attach.finish(timeout=1)
        self.wait_for_state(load, "dynimized")


class Bench:
    """One replicate of a trial. All its chance comes from the trial's seed."""

    def __init__(self, trial: Trial, replicate: int, rate: int) -> None:
        self.trial = trial
        self.method = trial.method
        self.rate = rate
        self.random = random.Random(f"{trial.seed}/{trial.name}/{replicate}")
        self.cores = machine.split_cores(trial.server.cores)
        self.workload = workloads.create(trial.workload)
        self.training = {name: workloads.create(spec) for name, spec in trial.training.items()}
        self.data = dataset(trial.server, [self.workload, *self.training.values()])

    def at(self, point: Point, rate: int) -> Self:
        """The same replicate under another load."""
        bench = copy.copy(self)
        bench.trial = self.trial.model_copy(update={"workload": point.workload})
        bench.method, bench.rate = point.method, rate
        bench.workload = workloads.create(point.workload)
        return bench

    def shuffled[T](self, items: Sequence[T]) -> list[T]:
        return self.random.sample(items, len(items))

    @contextmanager
    def deploy(
        self, names: Sequence[str], more: Sequence[str] = (), binary: str | None = None
    ) -> Iterator[list[Deployment]]:
        """Starts fresh processes on restored data; `more` are options for a launch."""
        variants = {name: self.trial.variants[name] for name in names}
        for name, variant in variants.items():
            own = variant.train_on or variant.binary
            if self.trial.shared_profile and variant.optimized and not own:
                options = [*variant.options, "--profile", str(self._shared_profile())]
                variants[name] = variant.model_copy(update={"options": options})
        prefixes = {name: dynopt.prefix(variant, more) for name, variant in variants.items()}
        with self.start(variants, prefixes, binary) as deployments:
            yield deployments

    @contextmanager
    def start(
        self,
        variants: Mapping[str, VariantSpec],
        prefixes: Mapping[str, Command],
        binary: str | None = None,
    ) -> Iterator[list[Deployment]]:
        with ExitStack() as stack:
            servers, places = {}, itertools.cycle(self.cores.for_starting())
            # Whatever the order of starting does to memory, it does to all variants alike.
            for name, variant in self.shuffled(list(variants.items())):
                program = binary or variant.binary or self.trial.server.binary
                # A launch that profiles has a controller, which stays where it was started.
                stays = variant.start == "launch" and "--profile" not in variant.options
                servers[name] = stack.enter_context(
                    Server(
                        self.trial.server.model_copy(update={"binary": program}),
                        self.data,
                        prefix=prefixes[name],
                        cpus=self.cores.server if stays else next(places),
                        env=variant.env,
                        tcp=self.trial.workload.transport == "tcp",
                    )
                )
            for server in servers.values():
                server.ready().process.move(self.cores.server)
            yield [
                Deployment(
                    name,
                    variant,
                    stack.enter_context(self.workload.target(servers[name], self.cores.load)),
                    dynopt.Controllers(servers[name].directory),
                )
                for name, variant in variants.items()
            ]

    def _shared_profile(self) -> Path:
        """Taken by a launch, once for all replicates and experiments with this server and load."""
        rate = 0 if self.method.train_saturated else self.rate

        def make(profile: Path) -> None:
            trainer = VariantSpec(start="launch", options=["-save-profile", str(profile)])
            with self.start({"trainer": trainer}, {"trainer": dynopt.prefix(trainer)}) as trainers:
                trainers[0].check_awaits_load()
                with self.load(trainers, rate) as load:
                    trainers[0].optimize(load)
                    load.wait_for(profile.exists, "the profile to be saved")

        server, workload = self.trial.server, self.trial.workload
        recipe = [
            server.model_dump(exclude={"cores"}),
            workload.model_dump(exclude={"processes", "optimized"}),
            [identity(tool(server.binary)), dynopt.profiler(), self.trial.seed, rate > 0],
        ]
        # Whether or not the profile is there already must not change what follows.
        state = self.random.getstate()
        profile = cached("profile", recipe, make)
        self.random.setstate(state)
        return profile

    def load(self, deployments: Sequence[Deployment], rate: int, other: str | None = None) -> Load:
        """Each load has its own seed, so profiling and measuring see different requests."""
        workload = self.training[other] if other else self.workload
        targets = [deployment.target for deployment in deployments]
        load = workload.load(targets, rate, self.random.randrange(2**24), self.cores.load)
        # Only a load on all the variants is timed.
        if workload.spec.optimized and len(targets) == len(self.trial.variants):
            profile = targets[0].server.directory / "generator.profile"
            with ExitStack() as stack:
                for process in stack.enter_context(load).processes:
                    option = "--profile" if profile.exists() else "--save-profile"
                    dynopt.call("attach", process.pid, option, profile)
                stack.pop_all()
        return load

    def answers(self, deployment: Deployment) -> Answers:
        return self.workload.answers(deployment.target)

    def expect(self, deployment: Deployment, expected: Answers) -> None:
        compare_answers(deployment.name, self.answers(deployment), expected)

    def native_answers(self) -> Answers:
        """From a server that dynopt has never touched."""
        with (
            Server(self.trial.server, self.data).ready() as server,
            self.workload.target(server) as target,
        ):
            return self.workload.answers(target)


def compare_answers(variant: str, answers: Answers, expected: Answers) -> None:
    for question, right in expected.items():
        if (given := answers.get(question, "")) != right:
            lines = difflib.unified_diff(right.splitlines(), given.splitlines(), n=0)
            difference = "\n".join(line[:300] for line in list(lines)[3:9])
            raise Failure(f"variant {variant} answered {question} wrongly:\n{difference}")


def stop(deployments: Sequence[Deployment]) -> None:
    """Fails unless each server is still in its variant's state, and ours then shut down cleanly."""
    for deployment in deployments:
        deployment.server.process.check()
        if deployment.variant.optimized and (status := deployment.status())["state"] != "dynimized":
            raise Failure(f"variant {deployment.name} did not stay optimized: {status}")
    servers = [d.server for d in deployments if d.variant.ours]
    for server in servers:
        server.process.terminate()
    for server in servers:
        server.stopped()
