"""Whatever can be trained can be planned. Code that reads the values of a device's tensor fails here."""

import json

import pytest

from tests.features import all_training_arrays
from tests.planning.programs import in_one_process, plan

ROWS = all_training_arrays()[0]


def flags_of(row, device):
    objective = row.choice("objective").name
    flags = row.flags() if device != "cpu" else row.flags().replace("--fp16", "--bf16")  # as most processors need
    return f"""{flags} --hidden-size 32 --kv-channels 8 --seq-length 15 --max-position-embeddings 32 --vocab-size 100
        --micro-batch-size 2 --global-batch-size 12 --ranks {row.ranks} --only-this-layout --json
        {"" if objective == "next token" else f"--objective {objective}"}"""


@pytest.mark.slow
@pytest.mark.parametrize(("device", "rows"), [("cpu", ROWS[::2]), ("h100", ROWS[1::2])], ids=["cpu", "h100"])
def test_the_runs_of_the_covering_array_are_traced(device, rows):
    for name, result in in_one_process(plan, device, {str(row): flags_of(row, device) for row in rows}).items():
        assert "error" not in result, name
        (layout,) = json.loads(result["out"])["layouts"]
        assert layout["fits"], name
        assert min(layout["parts"]["weights"], layout["step_seconds"]) > 0, name
