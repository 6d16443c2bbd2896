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
def test_the_sweep_reports_memory_and_speed(sweep):
    (row,) = sweep("--paths fpdt-offload --lengths 40 --chunk-size 16 --num-workers 0")
    assert re.fullmatch(r"\| 40 \| [1-9][\d,]* MiB, [1-9][\d,]* tokens/s \|", row)


@pytest.mark.slow
def test_the_sweep_marks_the_runs_that_do_not_fit(sweep):
    assert sweep("--paths default --lengths 40 80 --host-memory-limit 1") == [
        f"| {n} | does not fit |" for n in (40, 80)
    ]
