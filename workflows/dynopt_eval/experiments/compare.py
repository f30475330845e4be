"""Variants side by side: all servers are up at once, and the load visits them in shuffled slices.

A server is charged for the whole of a round, not only for its slice, so work that it puts off
until the load has left still counts.
"""

import math
import time
from collections.abc import Sequence

from dynopt_eval import dynopt
from dynopt_eval.deployment import Bench, Deployment, Row, Tables, stop
from dynopt_eval.errors import Failure
from dynopt_eval.load import Load, percentile_ms
from dynopt_eval.processes import CpuTime, sleep_until

STATUS_KEYS = ("pause_ms", "detach_pause_ms", "added_bytes", "hot_bytes", "coverage", "huge_pages")
# A server that stays in DynamoRIO is still having its code translated for about this long.
TRANSLATION_SECONDS = 2.5
# One after another on a connection, at least; and the most that a slice grows by to hold them.
REQUESTS_A_SLICE, LONGEST_STRETCH = 20, 8


def status_row(deployment: Deployment) -> Row:
    status = deployment.status()
    return {key: status.get(key) for key in STATUS_KEYS}


def optimize(bench: Bench, deployment: Deployment) -> tuple[Row, int]:
    """Returns what optimizing cost from the load's arrival, and how many requests that took."""
    variant = deployment.variant
    rate = 0 if bench.method.train_saturated or variant.train_on else bench.rate
    deployment.check_awaits_load()
    # Connecting is load too, and a launch may start to profile during it.
    start, cpu = time.monotonic(), deployment.cpu_time()
    with bench.load([deployment], rate, variant.train_on) as load:
        deployment.optimize(load)
        row: Row = {
            "optimize_seconds": round(time.monotonic() - start, 3),
            "optimize_cpu_ns": deployment.cpu_time().since(cpu).total,
            "optimize_events": int(load.events()[0]),
            **status_row(deployment),
        }
        for tier in variant.tiers:
            dynopt.call("attach", deployment.target.tiers[tier].pid)
        load.stop()
        return row, 0 if variant.train_on else int(load.events()[0])


def prepare(bench: Bench, deployments: Sequence[Deployment]) -> dict[str, Row]:
    """Optimizes and warms the variants, checks their answers, and returns the costs."""
    costs, served = {}, {deployment.name: 0 for deployment in deployments}
    for deployment in bench.shuffled(deployments):
        if deployment.variant.optimized:
            costs[deployment.name], served[deployment.name] = optimize(bench, deployment)
    # Whoever touches its memory first may get other pages than the rest.
    order = bench.shuffled(deployments)
    for deployment in order:
        bench.workload.warm(deployment.target)
    with bench.load(order, rate=0) as load:
        for index, deployment in enumerate(order):
            load.direct(index)
            translates = deployment.variant.start != "native" and not deployment.variant.optimized
            load.run_for(max(bench.method.warmup_seconds, TRANSLATION_SECONDS * translates))
        if bench.workload.writes:
            # Tables that have grown more would cost more.
            totals = load.events() + [served[deployment.name] for deployment in order]
            for index, total in enumerate(totals):
                load.direct(index)
                load.advance(int(totals.max() - total), timeout=3600)
        load.stop()
    if not bench.workload.slow_answers:
        check_answers(bench, deployments)
    return costs


def check_answers(bench: Bench, deployments: Sequence[Deployment]) -> None:
    expected = bench.answers(deployments[0])
    for deployment in deployments[1:]:
        bench.expect(deployment, expected)


def check_rate(name: str, events: int, seconds: float, rate: int, tolerance: float) -> None:
    """Arrivals are at worst Poisson, so four standard deviations are left to chance.

    A tolerance of 1 accepts any rate, such as that of a backlog which drains.
    """
    expected = rate * seconds
    allowed = tolerance * expected + 4 * math.sqrt(expected)
    if rate and tolerance < 1 and abs(events - expected) > allowed:
        raise Failure(
            f"variant {name} missed the rate: it answered {events / seconds:.0f} requests a second "
            f"instead of {rate}. Lower method.load or method.rate, or stop other programs."
        )


def _clocks(deployments: Sequence[Deployment], search: bool) -> list[tuple[CpuTime, int]]:
    """Each server's CPU time, and the total of the tiers in front of it."""
    return [
        (d.cpu_time(search), sum(tier.cpu_time().total for tier in d.target.tiers.values()))
        for d in deployments
    ]


def settle(bench: Bench, load: Load, targets: int) -> tuple[int, float]:
    """Visits each server once, untimed. Returns how many rounds to run, and a slice's length.

    Saturated, a slice starts at the pace of the server before it, until that one has answered what
    it was sent. So a slice must be much longer than a request.
    """
    rounds, length = bench.method.rounds, bench.method.slice_seconds
    connections = bench.workload.spec.connections
    start, events = time.monotonic(), load.events().sum()
    for index in range(targets):
        load.direct(index)
        # A new connection's first requests are dearer than the rest.
        load.run_for(length / 5)
        if not bench.rate:
            load.advance(2 * connections)
    if bench.rate:
        return rounds, length
    latency = connections * (time.monotonic() - start) / (load.events().sum() - events)
    stretch = min(max(1, REQUESTS_A_SLICE * latency / length), LONGEST_STRETCH)
    return max(min(rounds, 2), round(rounds / stretch)), length * stretch


def interleave(
    bench: Bench, deployments: Sequence[Deployment], load: Load, rounds: int, length: float
) -> list[Row]:
    rows: list[Row] = []
    indices = range(len(deployments))
    seconds = [[0.0] * len(deployments) for _ in range(rounds)]
    first = events = load.events()
    clocks = _clocks(deployments, search=True)
    now = time.monotonic()
    for number, lengths in enumerate(seconds):
        order = bench.shuffled(indices)
        for index in order:
            load.direct(index)
            sleep_until(now + length)
            lengths[index] = time.monotonic() - now
            now += lengths[index]
        load.check()
        earlier_events, events = events, load.events()
        earlier, clocks = clocks, _clocks(deployments, search=False)
        # The last variant kept the load while the clocks were read.
        lengths[order[-1]] += (late := time.monotonic() - now)
        now += late
        for index, deployment in enumerate(deployments):
            cpu = clocks[index][0].since(earlier[index][0])
            rows.append(
                {
                    "variant": deployment.name,
                    "round": number,
                    "seconds": round(lengths[index], 4),
                    "events": int(events[index] - earlier_events[index]),
                    "cpu_ns": cpu.total,
                    "user_ticks_ns": cpu.user_ticks,
                    "all_ticks_ns": cpu.all_ticks,
                    "tiers_cpu_ns": clocks[index][1] - earlier[index][1],
                }
            )
    for index, deployment in enumerate(deployments):
        answered, total = int(events[index] - first[index]), sum(s[index] for s in seconds)
        check_rate(deployment.name, answered, total, bench.rate, bench.method.rate_tolerance)
        if not answered:
            raise deployment.server.process.failure(
                f"as variant {deployment.name} answered nothing"
            )
    return rows


def measure(bench: Bench, deployments: Sequence[Deployment], costs: dict[str, Row]) -> Tables:
    # The generator connects to its first target first, and starts on it.
    order = bench.shuffled(deployments)
    with bench.load(order, bench.rate) as load:
        schedule = settle(bench, load, len(order))
        latencies, retries = load.latencies(), load.retries()
        rounds = interleave(bench, order, load, *schedule)
        latencies, retries = load.latencies() - latencies, load.retries() - retries
        load.stop()
    processes: list[Row] = [
        {
            "variant": deployment.name,
            "rate": bench.rate,
            "cores": len(bench.cores.server),
            **{f"p{p}_ms": round(percentile_ms(latencies[i], p), 4) for p in (50, 95, 99)},
            "retries": int(retries[i]),
            "anonymous_bytes": deployment.server.process.anonymous_memory(),
            **costs.get(deployment.name, {}),
        }
        for i, deployment in enumerate(order)
    ]
    check_answers(bench, deployments)
    return {"rounds": rounds, "processes": processes}


def run(bench: Bench) -> Tables:
    with bench.deploy(list(bench.trial.variants)) as deployments:
        costs = prepare(bench, deployments)
        tables = measure(bench, deployments, costs)
        stop(deployments)
    return tables
