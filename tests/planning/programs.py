"""Runs many plans in one process, since the imports take seconds and a process can plan for only one kind of device."""

import contextlib
import io
import json
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

ROOT = Path(__file__).parents[2]


def in_one_process(function, device, cases):
    """`function` of this file, for each of the named cases."""
    question = json.dumps([function.__name__, device, cases])
    command = [sys.executable, "-m", "tests.planning.programs"]
    done = subprocess.run(command, input=question, cwd=ROOT, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def plan(device, flags):
    """What the command prints, and its error."""
    from megatron.cli.plan import main
    from megatron.errors import UsageError

    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            main(["--device", device, *flags.split()])
        except UsageError as error:
            return {"error": str(error)}
    return {"out": out.getvalue(), "err": err.getvalue()}


def composed_and_whole(device, case):
    """The peaks of the estimate, and those of traces of the whole run on its first and last ranks."""
    from megatron.config.arguments import parse_run
    from megatron.config.devices import parse_device
    from megatron.planning import estimator
    from megatron.planning.estimate import GPU_PROCESS_BYTES
    from megatron.planning.machine import Machine
    from megatron.planning.stand_ins import bare, stand_ins
    from megatron.planning.tracing.timeline import Request

    ranks, flags = case
    run = parse_run([*flags.split(), "--train-iters", "2", "--lr", "0", "--tokenizer-type", "ByteTokenizer"], ranks)
    run, machine = replace(run, model=replace(run.model, vocab_size=1000)), Machine(parse_device(device), ranks, 2)
    (estimate,) = estimator.Estimator(machine, run.model.params_dtype).estimate([run])
    requests = [Request(bare(run), state.rank, state.group_size, 2) for state in stand_ins(run).states]
    whole = estimator._in_new_processes(partial(estimator._trace_quietly, machine=machine), requests)
    peaks = [peak for each in whole for peak in (each.earlier_peak, *(span.peak for span in each.spans))]
    sent = max(sum(span.cost[-2:].sum() for span in each.spans) for each in whole)
    return {
        "device": [estimate.peak_bytes, max(int(peak[0]) for peak in peaks)],
        "host": [estimate.host_bytes - GPU_PROCESS_BYTES, max(int(peak[1]) for peak in peaks)],
        "sent": [estimate.bytes_within_machines + estimate.bytes_between_machines, sent],
        "seconds": [estimate.step_seconds, sum(span.cost[0] for span in whole[0].spans)],
    }


if __name__ == "__main__":
    from megatron.config.devices import parse_device
    from megatron.planning.tracing.fake_machine import prepare

    name, device, cases = json.load(sys.stdin)
    prepare(parse_device(device))
    print(json.dumps({key: globals()[name](device, case) for key, case in cases.items()}))
