import re
import runpy
import sys
from pathlib import Path

import pytest

SWEEP = Path(__file__).parents[1] / "examples/sequence_parallel/sweep.py"


@pytest.fixture
def sweep(tmp_path, monkeypatch):
    pytest.importorskip("matplotlib")

    def run(flags):
        monkeypatch.setattr(sys, "argv", ["sweep.py", "--output", str(tmp_path), *flags.split()])
        runpy.run_path(str(SWEEP), run_name="__main__")
        assert (tmp_path / "sweep.png").read_bytes().startswith(b"\x89PNG")
        return (tmp_path / "sweep.md").read_text().splitlines()[2:]

    return run


@pytest.mark.slow
def test_the_sweep_reports_memory_speed_and_the_bytes_sent(sweep):
    (row,) = sweep("--paths ulysses fpdt-offload --lengths 512 --chunk-size 200 --num-workers 0")
    # In each of 2 layers and 3 passes, a rank sends half of its 256 tokens' q, k, v and output: 256 fp32 channels each.
    cell = r" [1-9][\d,]* MiB, [1-9][\d,]* tokens/s, "
    assert re.fullmatch(rf"\| 512 \|{cell}3 MiB sent \|{cell}[1-9] MiB sent \|", row)


@pytest.mark.slow
def test_the_sweep_marks_the_runs_that_do_not_fit(sweep):
    assert sweep("--paths default --lengths 40 80 --host-memory-limit 1") == [
        f"| {n} | does not fit |" for n in (40, 80)
    ]
