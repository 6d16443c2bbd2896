"""`make gpu-check`'s runner, on parts that take no time or never end."""

import shlex
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

from tests.benchmarks.scripts import FOLDER, script

run, parts = script("run"), script("parts")

# As torchrun does, it starts a process in a session of its own.
HANGS = """
import subprocess, time
print("rank", subprocess.Popen(["sleep", "600"], start_new_session=True).pid)
time.sleep(600)
"""


def part(code, **fields):
    return parts.Part("a test", shlex.join(["-S", "-c", code]), **fields)


def assert_rank_ends(output):
    (pid,) = [int(line.split()[1]) for line in output.splitlines() if line.startswith("rank ")]
    deadline = time.monotonic() + 10
    with suppress(psutil.NoSuchProcess):
        while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.02)


@pytest.fixture
def check(tmp_path, monkeypatch):
    """Runs these parts as gpu-check. Returns the error, if any, the summary and the output."""
    monkeypatch.setattr(run, "gpu_gib", lambda: 40)
    monkeypatch.setattr(run, "ENDING_SECONDS", 0)
    monkeypatch.setattr(run, "SHORTEST_SECONDS", 0.5)

    def run_parts(suite, *arguments):
        monkeypatch.setitem(parts.SUITES, "gpu-check", suite)
        error = None
        try:
            run.main(["gpu-check", *arguments, "--results", str(tmp_path)])
        except SystemExit as ending:
            error = ending.code
        return error, (tmp_path / "results.txt").read_text(), (tmp_path / "output.log").read_text()

    return run_parts


def test_kernels_come_first_then_the_main_job_then_the_h100_rows_then_the_tests():
    names = list(parts.SUITES["gpu-check"])
    assert names == ["report", "main-job", *parts.H100_ROWS, "plan", *parts.CUDA_TESTS]
    assert [name for name in names if parts.SUITES["gpu-check"][name].is_optional] == list(parts.CUDA_TESTS)


def test_the_default_limits_are_under_8_minutes_for_a_part_and_25_in_all():
    runner = run.Runner(run.parse_arguments(["gpu-check", "--dry-run"]))
    ending = 2 * script("processes").GRACE_SECONDS
    assert runner.part_seconds + ending < 8 * 60
    assert runner.deadline + ending - time.monotonic() < 25 * 60


def test_a_part_finds_the_results_of_those_before_it_even_after_a_failure(check, tmp_path):
    reads = f"print('seen:', repr(open('{tmp_path}/results.txt').read()))"
    error, summary, output = check({"one": part("raise SystemExit('broken'.upper())"), "two": part(reads)})
    seen = next(line for line in output.splitlines() if line.startswith("seen:"))
    assert "one: FAILED" in seen and "two: started" in seen
    assert "BROKEN" in output and "two: passed" in summary
    assert "make gpu-check PART=one\n" in summary
    assert error == "these parts failed or could not run: one"


def test_runs_of_a_few_parts_add_to_the_same_two_files(check, tmp_path):
    suite = {"one": part("pass"), "two": part("pass"), "three": part("pass")}
    check(suite, "three")
    error, summary, _ = check(suite, "one")
    assert error is None
    assert [line.split(":")[0] for line in summary.splitlines() if ": passed" in line] == ["three", "one"]
    assert len(list(tmp_path.iterdir())) == 2


def test_a_part_at_its_limit_is_ended_with_its_ranks_and_the_next_one_runs(check, monkeypatch):
    monkeypatch.setattr(run, "PART_SECONDS", 2)
    error, summary, output = check({"slow": part(HANGS), "next": part("pass")})
    assert_rank_ends(output)
    assert "slow: FAILED: ended at the limit" in summary and "next: passed" in summary
    assert error.endswith(": slow")


@pytest.mark.parametrize("is_optional", [False, True])
def test_parts_that_get_no_time_are_named_with_their_command_and_fail_unless_optional(is_optional, check):
    suite = {"slow": part(HANGS, is_optional=True), "late": part("pass", is_optional=is_optional)}
    error, summary, output = check(suite, "--minutes", str(2 / 60))
    assert_rank_ends(output)
    assert "slow: unfinished" in summary and "late: not run: no time was left" in summary
    assert "make gpu-check 'PART=slow late'" in summary
    assert error == (None if is_optional else "these parts failed or could not run: late")


def test_a_row_for_an_h100_fails_on_a_smaller_gpu_only_if_it_is_named(check):
    suite = {"small": part("pass"), "large": part("pass", needs_large_gpu=True)}
    error, summary, _ = check(suite)
    assert error is None and "large: not run: it needs a GPU with more than 70 GiB" in summary
    assert check(suite, "large")[0].endswith(": large")


def test_a_rehearsal_hides_the_gpus_and_adds_the_small_sizes(check, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    code = "import os, sys; print([os.environ['CUDA_VISIBLE_DEVICES'], *sys.argv[1:]])"
    error, _, output = check({"large": part(code, rehearsal="--size tiny", needs_large_gpu=True)}, "--rehearse")
    assert error is None and "['', '--size', 'tiny']" in output


def test_a_terminated_run_keeps_what_it_had_and_leaves_no_process(tmp_path):
    suite = {"one": part("pass"), "slow": part(HANGS)}
    code = f"import runpy; from parts import *; SUITES['bench'] = {suite}; runpy.run_path('run.py', None, '__main__')"
    command = [sys.executable, "-c", code, "bench", "--results", tmp_path]
    with subprocess.Popen(command, cwd=FOLDER, stdout=subprocess.PIPE, text=True) as runner:
        next(line for line in runner.stdout if line.startswith("rank "))
        runner.terminate()
    assert runner.returncode == 128 + signal.SIGTERM
    assert_rank_ends((tmp_path / "output.log").read_text())
    summary = (tmp_path / "results.txt").read_text()
    assert "one: passed" in summary and summary.endswith("slow: started\n")


def test_nothing_follows_the_last_line_of_a_benchmark(monkeypatch, capsys):
    monkeypatch.setitem(parts.SUITES, "bench", {"job": part("print(6 * 7)")})
    run.main(["bench", "job"])
    assert capsys.readouterr().out.endswith("\n42\n")
