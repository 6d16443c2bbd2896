"""Runs the trials of `verify`, and prints their differences."""

import argparse
import shutil
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import torch

from megatron.config import finetune, precision_fields
from megatron.config.run import RunConfig
from megatron.verification.compare import differences
from megatron.verification.floor import Limits, measure_floors
from megatron.verification.runs import in_one_process, short_run
from megatron.verification.shrink import shrink
from megatron.verification.summary import describe_run, print_differences, print_verdict
from megatron.verification.trial import run_trial


def verify(args: argparse.Namespace) -> None:
    run = short_run(args, args.steps, loads_weights=not args.shrink, finetunes=finetune.is_asked_for(args))
    if args.shrink:
        run = shrink(run)
    print(describe_run(run), flush=True)

    in_fp32 = replace(run, model=replace(run.model, **precision_fields(torch.float32)))
    if not _matches_one_process(in_fp32, args.tolerance):
        sys.exit(1)
    if run.model.params_dtype != torch.float32 and not _matches_one_process(run, tolerance=None):
        sys.exit(1)


def _matches_one_process(run: RunConfig, tolerance: float | None) -> bool:
    """Trains both and prints their differences. Without a tolerance, the limits follow from the rounding floor."""
    reference = in_one_process(run)
    with tempfile.TemporaryDirectory() as folder:
        actual = run_trial(run, Path(folder, "layout"))
        expected = run_trial(reference, Path(folder, "one"))
        found = differences(actual, expected)
        shutil.rmtree(Path(folder, "layout"))
        if tolerance is None:
            floors = measure_floors(reference, expected, found, Path(folder, "floor"))
            listed = ", ".join(f"{quantity} {floor:.1e}" for quantity, floor in floors.items())
            print(f"\nThe rounding floor of this model in one process: {listed}")
            limits = Limits.above(floors)
        else:
            limits = Limits.fixed(tolerance)
    print_differences(found, limits, run.model.params_dtype)
    too_large = [difference for difference in found if limits.exceeded_by(difference)]
    print_verdict(too_large, limits)
    return not too_large
