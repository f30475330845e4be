"""The service, as an operator and an operator's scripts use it."""

import os
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from dynopt_eval.experiments.kills import code_digest
from dynopt_eval.paths import tool
from dynopt_eval.processes import Command, Process, has_ended, wait_until
from dynopt_eval.quick import ledger, serve

from .stage import TIMEOUT, Stage, dynopt, status

FRESH, SAVED = "dynimized from a new profile", "dynimized from a saved profile"


def test_start_status_and_stop(stage: Stage) -> None:
    service = stage.service("fastCompile:n")
    assert service("-status") == service("-stop") == "Dynimize is not running\n"
    assert "No license is needed" in service("-license=start", "-token=any")
    assert "-undo" in service("-help") and not service.state.exists()

    with ThreadPoolExecutor() as pool:
        said = sorted(pool.map(service, ["-start"] * 4))
    assert said == ["Dynimize is running already\n"] * 3 + ["Dynimize started\n"]
    assert service("-status") == "Dynimize is running\n"
    assert stage.service()("-status") == "Dynimize is not running\n"
    assert "fastCompile has no effect" in service.log()

    # Neither needs the file while the service runs.
    service.config.write_text("broken")
    daemon = psutil.Process(service.pid)
    assert service("-status") == "Dynimize is running\n"
    assert service("-stop") == "Dynimize stopped\n"
    assert has_ended(daemon)


def test_a_bad_config_starts_nothing(stage: Stage) -> None:
    for line, message in [("optimiseOnce:y", "line 5: unknown option"), ("log:no/log", "no/log")]:
        service = stage.service(line)
        done = service.attempt("-start")
        assert done.returncode == 1 and message in done.stderr
        assert service("-stop") == "Dynimize is not running\n"


def test_a_stale_pid_file_harms_nobody(stage: Stage) -> None:
    service, bystander = stage.service(), stage.server(workload=0)
    service("-start")
    os.kill(service.pid, signal.SIGKILL)
    wait_until(lambda: "not running" in service.attempt("-status").stdout, "its end", TIMEOUT)
    (service.state / "pid").write_text(f"{bystander.pid}\n")
    assert service("-stop") == "Dynimize is not running\n"
    assert service("-start") == "Dynimize started\n"
    bystander.process.check()


def test_the_life_of_a_server(stage: Stage) -> None:
    service, server, idle = stage.service(), stage.server(), stage.server(workload=0)
    # It only claims the listed name.
    listed, stage.program = stage.program, stage.directory / "link" / stage.program.name
    stage.program.parent.mkdir()
    stage.program.symlink_to(shutil.copy(listed, stage.directory / "unlisted"))
    impostor, stage.program = stage.server(), listed
    original = code_digest(server.pid)

    service("-start")
    service.wait_for_log(FRESH)
    line = f"{server.name}, pid: {server.pid}, dynimized\n"
    assert service("-status") == f"Dynimize is running\n{line}"
    assert server.share_in_copy() > 0.5
    assert status(idle.pid)["added_bytes"] == status(impostor.pid)["added_bytes"] == 0
    impostor.process.kill()

    assert service("-undo") == f"{server.name}, pid: {server.pid}, native\n"
    time.sleep(2)
    assert code_digest(server.pid) == original and service.states() == {}
    service("-start")
    service.wait_for_log(SAVED)
    service("-redo")
    service.wait_for_log(FRESH, times=2)

    # An upgrade has replaced the file.
    server.process.kill()
    server = stage.server()
    shutil.copy(listed, listed.with_suffix(".new"))
    listed.with_suffix(".new").replace(listed)
    service.wait_for_log(f"pid: {server.pid}, {SAVED}")
    service("-stop")
    assert service.states() == {server.pid: "dynimized"} and server.share_in_copy() > 0.5
    service("-undo")
    assert server.share_in_copy() == 0


@pytest.mark.parametrize("workers", [(), (2, 3)], ids=["alone", "short-lived workers"])
def test_follows_a_changed_workload_but_not_an_undo(stage: Stage, workers: tuple[int, ...]) -> None:
    service, server = stage.service("checkInterval:1"), stage.server(*workers)
    service("-start")
    service.wait_for_log(FRESH)
    # The same job goes on to measure what later checks are compared with.
    jobs = psutil.Process(service.pid).children()
    wait_until(lambda: not any(job.is_running() for job in jobs), "the job's end", TIMEOUT)
    server.panel.workload = 2
    service.wait_for_log(FRESH, times=2)
    assert "its workload has changed" in service.log() and server.share_in_copy() > 0.5
    if not workers:
        dynopt("undo", server.pid)
        service.wait_for_log("was undone")


def test_a_damaged_profile_is_replaced(stage: Stage) -> None:
    service, server = stage.service("optimizeOnce:y"), stage.server()
    service("-start")
    service.wait_for_log(FRESH)
    service("-stop")
    (profile,) = service.state.glob(f"profiles/{os.geteuid()}/*")
    profile.write_bytes(profile.read_bytes()[:100])
    service("-undo")
    service("-start")
    service.wait_for_log(FRESH, times=2)
    assert "cannot use its saved profile" in service.log() and server.share_in_copy() > 0.5


def test_a_stuck_or_killed_job_does_not_take_the_service_along(stage: Stage) -> None:
    service, server = stage.service(), stage.server()
    service("-start")
    service.wait_for_log(", profiling")
    (job,) = psutil.Process(service.pid).children()
    job.suspend()
    assert service("-status").startswith("Dynimize is running\n")
    job.kill()
    service.wait_for_log("died of SIGKILL; next attempt in 5 s")
    wait_until(lambda: service.states() == {server.pid: "dynimized"}, "a retry", TIMEOUT)
    server.check()


def test_in_the_foreground_it_finds_a_server_that_starts_late(stage: Stage) -> None:
    service, log = stage.service(), stage.directory / "stderr"
    gate = stage.directory / "gate"
    os.mkfifo(gate)
    shell = ["sh", "-c", 'read line <"$0"; exec "$1" "$2"', gate, stage.program, gate.parent / "p"]
    (stage.directory / "p").write_bytes(bytes(4096))
    env = {"DYNI_CONF": str(service.config)}
    with (
        Process("sh", shell, stage.directory / "sh.log") as late,
        Process("dyni", [tool("dyni"), "-foreground"], log, env=env) as daemon,
    ):
        wait_until(lambda: "started" in daemon.output(), "the service", TIMEOUT)
        time.sleep(1)
        gate.write_text("go\n")
        service.wait_for_log(f"pid: {late.pid}, found")
        daemon.terminate()
        assert "stopped" in daemon.finish(TIMEOUT)


def test_optimizes_a_real_server(stage: Stage) -> None:
    shutil.copy(tool("mariadbd"), stage.program)
    instead: Command = ["sh", "-c", 'shift; exec "$0" "$@"', stage.program]
    service, workload = stage.service(), ledger()
    with serve("mariadb", workload, instead) as target, workload.load([target], rate=300) as load:
        service("-start")
        load.wait_for(lambda: FRESH in service.log(), "the service to optimize it", TIMEOUT)
        assert service.states() == {target.server.pid: "dynimized"}
        load.run_for(1)
        service("-undo")
        load.run_for(0.5)
        load.stop()
        target.server.stop()
