"""Bad options stop the program from starting, and bad traces are named."""

import pytest

from .tracer import Tracer


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["-outptu", "x"], "The options are -output, -wait"),
        (["-limit", "-3"], "positive whole number"),
        (["-duration", "soon"], "number of seconds"),
        (["-wait", "-delay", "1"], "cannot be used with"),
        (["-output", "missing/x"], "No such file"),
        (["-output", "."], "not a regular file"),
        (["-output", "notes"], "not a trace"),
        (["-output", "link"], "not a trace"),
    ],
)
def test_wrong_options(tracer: Tracer, options: list[str], message: str) -> None:
    (tracer.folder / "notes").write_text("mine")
    (tracer.folder / "link").symlink_to("notes")
    result = tracer.run("spin", options=options)
    assert (result.returncode, result.stdout) == (2, "") and message in result.stderr
    assert (tracer.folder / "notes").read_text() == "mine"


def test_a_file_that_the_program_wrote_is_not_replaced(tracer: Tracer) -> None:
    result = tracer.execute(*tracer.command(["-output", "out"], ["sh", "-c", "echo mine > out"]))
    assert (tracer.folder / "out").read_text() == "mine\n"
    (kept,) = tracer.folder.glob(".dynopt-*")
    assert "not a trace" in result.stderr and kept.name in result.stderr


def test_help_needs_no_program(tracer: Tracer) -> None:
    result = tracer.execute(*tracer.command(["-help"], []))
    assert result.returncode == 0 and " -output <FILE>" in result.stdout
    assert not list(tracer.folder.iterdir())


def test_a_static_program_needs_early_injection(tracer: Tracer) -> None:
    result = tracer.execute(*tracer.command([], [tracer.programs / "exact"]))
    assert result.returncode == 2 and "-early" in result.stderr


def test_damaged_traces(tracer: Tracer) -> None:
    tracer.run("spin")
    whole = tracer.file.read_bytes()
    middle = len(whole) // 2
    for damaged, message in [
        (whole[:-1], "truncated"),
        (whole[:middle] + bytes(64) + whole[middle + 64 :], "corrupt"),
        (whole[:8] + b"\x63" + whole[9:], "version 99"),
        (b"#!/bin/sh\n", "not a dynopt trace"),
    ]:
        tracer.file.write_bytes(damaged)
        result = tracer.dynopt("show", tracer.file)
        assert (result.returncode, result.stdout) == (1, "") and message in result.stderr
