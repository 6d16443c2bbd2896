"""What `make bench` and `make gpu-check` run: named parts, one after the other, each in processes of its own."""

import argparse
import math
import os
import shlex
import signal
import subprocess
import sys
import time
from enum import Enum
from importlib.util import find_spec
from pathlib import Path

import offline
from parts import SUITES, Part
from processes import GRACE_SECONDS, run_limited
from results import Results

ROOT = Path(__file__).resolve().parents[1]
# gpu-check's limits. They include the time that it takes to end a part.
TOTAL_MINUTES = 25
PART_SECONDS = 8 * 60
ENDING_SECONDS = 3 * GRACE_SECONDS
SHORTEST_SECONDS = 20  # with less than this left, a part would only get through its imports
LARGE_GPU_GIB = 70


class Outcome(Enum):
    PASSED = "passed"
    FAILED = "FAILED"
    TOO_SLOW = "FAILED: ended at the limit for one part"
    CUT_SHORT = "unfinished: the run's time ended"
    NO_TIME = "not run: no time was left"
    NO_LARGE_GPU = f"not run: it needs a GPU with more than {LARGE_GPU_GIB} GiB"
    NO_LLAMA_CPP = "not run: it needs the llama-cpp extra, which docs/inference.md says how to build"
    NO_TRL = "not run: it needs the trl extra"


class Runner:
    """Runs the parts of one invocation, within its limits."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.results = Results(None if args.dry_run else args.results)
        self.deadline = time.monotonic() + 60 * args.minutes - ENDING_SECONDS
        self.part_seconds = PART_SECONDS - ENDING_SECONDS if args.suite == "gpu-check" else math.inf
        self.environment = dict(os.environ)

    def run(self, name: str, part: Part) -> Outcome:
        arguments = shlex.split(part.arguments)
        if self.args.rehearse:
            arguments += shlex.split(part.rehearsal)
        seconds_left = self.deadline - time.monotonic()
        if seconds_left < SHORTEST_SECONDS:
            return self.leave_out(name, Outcome.NO_TIME)

        environment, prefix = self.environment, ""
        if part.hides_gpus or self.args.rehearse:
            environment, prefix = environment | {"CUDA_VISIBLE_DEVICES": ""}, "CUDA_VISIBLE_DEVICES= "
        self.results.say(f"\n## {name} ({part.purpose})\n\n$ {prefix}python {shlex.join(arguments)}")
        if self.args.dry_run:
            return Outcome.PASSED

        self.results.record(f"{name}: started")
        start = time.monotonic()
        status = run_limited(
            [sys.executable, *arguments],
            seconds=min(self.part_seconds, seconds_left),
            folder=ROOT,
            environment=environment,
            write=self.results.write,
        )
        if status is None:
            outcome = Outcome.CUT_SHORT if seconds_left < self.part_seconds else Outcome.TOO_SLOW
        else:
            outcome = Outcome.PASSED if status == 0 else Outcome.FAILED
        line = f"{name}: {outcome.value} ({time.monotonic() - start:.0f} s)"
        self.results.record(line)
        # A benchmark's own last line is its result.
        if self.args.suite == "gpu-check" or outcome is not Outcome.PASSED:
            self.results.say(f"\n{line}")
        return outcome

    def leave_out(self, name: str, outcome: Outcome) -> Outcome:
        self.report(f"{name}: {outcome.value}")
        return outcome

    def report(self, line: str) -> None:
        self.results.record(line)
        self.results.say(line)

    def install_wheels(self, folder: Path) -> None:
        setup = Part(
            "install what this Python lacks, and build ops/", shlex.join(["benchmarks/offline.py", str(folder)])
        )
        if self.run("setup", setup) is not Outcome.PASSED:
            raise SystemExit("the setup did not succeed, so no part ran")
        self.environment |= offline.environment()


def gpu_gib() -> float:
    """The memory of the first GPU, or 0. Another process asks, so that this one holds none of it."""
    script = "import torch; print(torch.cuda.get_device_properties(0).total_memory if torch.cuda.is_available() else 0)"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    if result.returncode:
        raise SystemExit(f"{result.stderr}\n{sys.executable} must have a working torch")
    return int(result.stdout.split()[-1]) / 2**30


def command_for(names: list[str], args: argparse.Namespace) -> str:
    """The command that runs these parts as this run would have."""
    words = ["make", args.suite, f"PART={' '.join(names)}"]
    if args.wheels:
        words += [f"WHEELS={os.path.relpath(args.wheels, ROOT)}", f"PYTHON={sys.executable}"]
    if args.rehearse:
        words.append("REHEARSE=1")
    return shlex.join(words)


def conclude(outcomes: dict[str, Outcome], runner: Runner) -> None:
    """Say what is left to do, and exit with an error unless everything that was required has passed."""
    args, parts = runner.args, SUITES[runner.args.suite]
    failed = [name for name, outcome in outcomes.items() if outcome in (Outcome.FAILED, Outcome.TOO_SLOW)]
    unfinished = [name for name, outcome in outcomes.items() if outcome in (Outcome.CUT_SHORT, Outcome.NO_TIME)]
    if args.suite == "gpu-check" and not args.dry_run:
        passed = [name for name, outcome in outcomes.items() if outcome is Outcome.PASSED]
        runner.report(f"\n{len(passed)} of {len(outcomes)} parts passed; the output is in {args.results}")
    if unfinished:
        runner.report(f"To run the parts that got no time, or too little: {command_for(unfinished, args)}")
    if failed:
        runner.report(f"To run the failed parts again: {command_for(failed, args)}")

    if args.parts:
        missed = [name for name, outcome in outcomes.items() if outcome is not Outcome.PASSED]
    else:
        missed = failed + [name for name in unfinished if not parts[name].is_optional]
    if missed:
        raise SystemExit(f"these parts failed or could not run: {', '.join(missed)}")


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("parts", nargs="*", help="without any, all that this machine can run")
    parser.add_argument("--wheels", type=Path, metavar="FOLDER", help="first install from here and build the ops")
    parser.add_argument("--results", type=Path, metavar="FOLDER", help="for gpu-check, runs/gpu-check by default")
    parser.add_argument("--minutes", type=float, help=f"for the whole run; for gpu-check, {TOTAL_MINUTES} by default")
    parser.add_argument("--rehearse", action="store_true", help="run on the CPU, at small sizes")
    parser.add_argument("--dry-run", action="store_true", help="print the commands, whatever the machine")
    args = parser.parse_args(argv)

    parts = SUITES[args.suite]
    if unknown := [name for name in args.parts if name not in parts]:
        parser.error(f"{args.suite} has no part {', '.join(unknown)}; it has {', '.join(parts)}")
    if args.wheels and not args.wheels.is_dir():
        parser.error(f"{args.wheels} is not a folder; `make wheels` makes one on a machine with a network")
    if args.minutes is None:
        args.minutes = TOTAL_MINUTES if args.suite == "gpu-check" else math.inf
    if not 60 * args.minutes > SHORTEST_SECONDS + ENDING_SECONDS:
        parser.error(f"{args.minutes:g} minutes leave no time for any part; give at least 1")
    if args.suite == "gpu-check" and not args.results:
        args.results = ROOT / "runs" / "gpu-check"
    return args


def main(argv: list[str] | None = None) -> None:
    args = parse_arguments(argv)
    runner, suite = Runner(args), SUITES[args.suite]
    parts = {name: suite[name] for name in args.parts or suite}

    has_room = True
    needs_gpu = args.suite == "gpu-check" or any(part.needs_large_gpu for part in parts.values())
    if needs_gpu and not (args.dry_run or args.rehearse):
        memory = gpu_gib()
        if args.suite == "gpu-check" and not memory:
            raise SystemExit("gpu-check needs a CUDA GPU, and torch finds none; REHEARSE=1 runs it on the CPU")
        has_room = memory > LARGE_GPU_GIB

    runner.results.record(f"# {time.strftime('%Y-%m-%d %H:%M:%S')} {command_for(list(parts), args)}")
    if args.wheels:
        runner.install_wheels(args.wheels.resolve())
    outcomes = {}
    for name, part in parts.items():
        if part.needs_large_gpu and not has_room:
            outcomes[name] = runner.leave_out(name, Outcome.NO_LARGE_GPU)
        elif part.needs_llama_cpp and not args.dry_run and not (find_spec("llama_cpp") and find_spec("gguf")):
            outcomes[name] = runner.leave_out(name, Outcome.NO_LLAMA_CPP)
        elif part.needs_trl and not args.dry_run and not find_spec("trl"):
            outcomes[name] = runner.leave_out(name, Outcome.NO_TRL)
        else:
            outcomes[name] = runner.run(name, part)
    conclude(outcomes, runner)


if __name__ == "__main__":
    # As an exception, a signal ends the running part's processes too.
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, lambda number, _: sys.exit(128 + number))
    main()
