"""What can be run: servers, workloads and variants, as the configuration describes them."""

import itertools
import re
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, StringConstraints, model_validator

# Names become paths and targets.
Name = Annotated[str, StringConstraints(pattern=r"^[a-z0-9][a-z0-9.-]*$")]
Options = dict[str, bool | int | float | str]


class Spec(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False
    )


class ServerSpec(Spec):
    flavor: Literal["mysql", "mariadb"]
    binary: str
    """A program's name, or its path: absolute, or from the checkout's root."""
    data_from: str | None = None
    """Another build that creates the data directories, so that builds share them."""
    options: Options = {}
    """Server options without their dashes. Prefix `loose-` to those that one flavor lacks."""
    preload: str | None = None
    """A library for LD_PRELOAD, such as an allocator."""
    storage: Literal["memory", "disk"] = "memory"
    """Where the data directory goes. Data too large for memory goes to disk regardless."""
    disk_iops: PositiveInt | None = None
    """Slow the server's disk to this many reads, writes and syncs a second."""
    cores: PositiveInt | None = None
    """Cores for the server; the load gets the rest. The default is half of the machine."""


class WorkloadSpec(Spec):
    driver: str = "oltp"
    """A driver registered in `dynopt_eval.workloads`: oltp, tpcc, ledger or wordpress."""
    script: str = "oltp_point_select"
    """oltp: one of sysbench's scripts, or the path of one that is built on `oltp_common`."""
    tables: PositiveInt = 2
    rows: PositiveInt = 200_000
    """Rows a table (oltp, ledger), items (tpcc; 100,000 by its specification) or posts."""
    warehouses: PositiveInt = 1
    engine: str = "innodb"
    options: Options = {}
    """More sysbench options without their dashes, such as `rand-type: pareto`."""
    connections: PositiveInt = 8
    processes: PositiveInt = 1
    """How many sysbench processes share the connections."""
    transport: Literal["socket", "tcp"] = "socket"
    optimized: bool = False
    """Attach dynopt to sysbench too, for all the variants."""


class VariantSpec(Spec):
    start: Literal["native", "dynamorio", "launch", "attach"] = "native"
    """Plainly, in DynamoRIO with no client, under `drrun -c libdynopt.so`, or attached to."""
    options: list[str | int | float] = []
    """dynopt's options: one dash each for a launch, two for an attach."""
    binary: str | None = None
    """Another build of the server, which must read the same data directory."""
    env: dict[str, str] = {}
    train_on: Name | None = None
    """Profile this workload instead of the measured one."""
    tiers: list[str] = Field(default=[], examples=[["php"]])
    """Other tiers of the workload to attach dynopt to as well."""

    @model_validator(mode="after")
    def _needs_dynopt(self) -> Self:
        if (self.options or self.train_on or self.tiers) and not self.ours:
            raise ValueError("options, train_on and tiers need `start: launch` or `start: attach`")
        return self

    @property
    def ours(self) -> bool:
        return self.start in ("launch", "attach")

    @property
    def optimized(self) -> bool:
        """Whether the server ends up `dynimized`. The in-cache mode never leaves DynamoRIO."""
        return self.ours and not re.search(r"-mode[ =]cache", " ".join(map(str, self.options)))

    @property
    def awaits_load(self) -> bool:
        """Whether it is a launch that profiles nothing before load arrives."""
        told = any(re.match(r"--?(profile|warmup)\b", str(option)) for option in self.options)
        return self.start == "launch" and self.optimized and not told

    @property
    def policy(self) -> str | None:
        """The variant as `dynopt simulate --policy` spells it, if that can model it."""
        if self.binary or self.env or self.train_on or self.tiers or self.start == "dynamorio":
            return None
        if not self.ours:
            return "native"
        words = [word for option in self.options for word in str(option).split("=")]
        policy, passes = "ext-tsp", []
        for name, value in itertools.zip_longest(words[::2], words[1::2], fillvalue=""):
            if name.lstrip("-") == "policy":
                policy = value
            elif name.lstrip("-") == "disable":
                passes += [f"no-{name}" for name in value.split(",")]
            else:
                return None
        return ":".join([policy, *passes]).lower()


class ModelSpec(Spec):
    """What `dynopt simulate` is asked."""

    machines: list[str] = Field(default=["host"], min_length=1)
    """Built-in names, or paths of TOML files from the checkout's root."""
    requests: PositiveInt = 200
    """How many to trace, at least. The first half trains the policies; the rest is measured."""
    sizes: dict[Literal["l1i", "itlb"], list[PositiveInt]] = {}
    """models: bytes of L1i and entries of iTLB to try in the first machine."""
    measured: Name | None = None
    """models: the experiment whose CPU factors the model of the host is ranked against."""


def flags(options: Options) -> list[str]:
    """Spells options as both servers and sysbench read them."""
    spelled = {k: ("ON" if v else "OFF") if isinstance(v, bool) else v for k, v in options.items()}
    return [f"--{name}={value}" for name, value in spelled.items()]
