"""Redis under redis-benchmark, pipelined.

redis-benchmark stops at an error, but reads no answer and takes no seed. So each batch is followed
by seeded commands of the same kinds on another database, whose replies are kept.
"""

import random
import socket

from dynopt_eval.paths import UNPACKED
from dynopt_eval.processes import Command, Process
from dynopt_eval.programs.base import TIMEOUT, Service

BENCHMARK = UNPACKED / "usr/bin/redis-benchmark"
# Whatever one test adds to a collection, another takes out, so the data stops growing.
TESTS = {
    "set": "SET key:{0} {1}",
    "get": "GET key:{0}",
    "incr": "INCR counter:{0}",
    "lpush": "LPUSH list {1}",
    "lpop": "LPOP list",
    "hset": "HSET hash {0} {1}",
    "zadd": "ZADD sorted {1} {0}",
    "zpopmin": "ZPOPMIN sorted",
}
KEYS, REQUESTS, PIPELINE, QUESTIONS = 10_000, 12_800, 16, 400


class Redis(Service):
    binary = UNPACKED / "usr/bin/redis-server"
    needs = (BENCHMARK,)

    def start(self) -> None:
        options = ["--port", "0", "--unixsocket", "socket", "--save", ""]
        self.launch([self.binary, *options], "ready to accept connections")

    def _benchmark(self, requests: int) -> Command:
        sizes = ["-c", "8", "-P", str(PIPELINE), "-r", str(KEYS), "-n", str(requests)]
        return [BENCHMARK, "-s", "socket", "--csv", *sizes, "-t", ",".join(TESTS)]

    def training(self, seed: int) -> Process:
        # Short tests, so that even a brief profile sees them all.
        return self.client([*self._benchmark(REQUESTS // 4), "-l"])

    def work(self, seed: int) -> int:
        self.ask(self._benchmark(REQUESTS))
        dice = random.Random(seed)
        kinds = dice.choices(list(TESTS.values()), k=QUESTIONS)
        questions = [kind.format(dice.randrange(50), dice.randrange(10**6)) for kind in kinds]
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(TIMEOUT)
            connection.connect(str(self.directory / "socket"))
            connection.sendall("\r\n".join(["SELECT 1", *questions, "QUIT", ""]).encode())
            with connection.makefile(errors="replace") as replies:
                self.answers.append(replies.read())
        return len(TESTS) * REQUESTS + QUESTIONS
