"""examples/custom_layer.py, which fails unless its layout gives one process's losses and parameters."""

import contextlib
import io
import re
import runpy
from pathlib import Path

import pytest

from tests.ranks import on_ranks

EXAMPLE = Path(__file__).parents[2] / "examples/custom_layer.py"


def run_example():
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(str(EXAMPLE))["main"]()
    return output.getvalue()


def test_a_layer_from_outside_the_package_trains_under_tp_ulysses_and_fpdt_as_in_one_process():
    output = on_ranks(4, run_example)[0]
    rows = [[float(value) for value in row.split(",")] for row in re.findall(r"tensor\(\[(.*?)\]", output, re.DOTALL)]
    losses, scales, gates = rows[1::2]
    assert losses == pytest.approx(rows[0], abs=2e-4)  # as they are printed
    assert losses[-1] < 0.8 * losses[0]
    assert scales != pytest.approx([0.5, 0.8, 1.1, 1.4, 1.7, 2.0], abs=1e-3)
    assert gates != pytest.approx([0] * 6, abs=1e-3)
