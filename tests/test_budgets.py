"""Holds the counts of benchmarks/budgets.py, on two layers of the 8B Llama. A count may fall; lower its bound then."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
GB, GIB = 1e9, 2**30
TOKENS, HIDDEN, WORDS = 8192, 4096, 128256
PARAMETERS = 2 * WORDS * HIDDEN + 2 * 218_112_000 + HIDDEN
# A layer's launches forward and backward, a layer's GB moved, the step's GB moved, and the peak in GiB.
BUDGETS = {
    "zero-1": (10, 28, 3.2, 81, 15.9),
    "zero-3-packed": (16, 25, 5.6, 103, 13.2),
    "tp-8": (16, 36, 0.9, 28, 6.0),
    "pp-4-dropout": (14, 29, 4.5, 39, 8.2),
    "ulysses-8": (20, 87, 7.9, 131, 11.4),
    "fpdt-8": (66, 205, 25.8, 214, 11.0),
    "experts": (35, 57, 19.4, 206, 34.2),
    "experts-64": (35, 57, 17.2, 197, 33.4),
    "experts-ep-8": (40, 72, 7.9, 234, 33.4),
}


@pytest.fixture(scope="module")
def counts():
    # ZeRO-3 comes first: the later cases fail if it leaves `with torch.device(...)` without effect in the process.
    cases = dict.fromkeys(["zero-3-packed", *BUDGETS, "loss", "decode"])
    command = [sys.executable, "benchmarks/budgets.py", "--layers", "2", "--json", "--cases", *cases]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path]), "OMP_NUM_THREADS": "1"}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def total(part, what):
    return sum(part[what].values())


@pytest.mark.parametrize("case", [case for case in BUDGETS if case != "experts-ep-8"])
def test_a_training_step_waits_for_the_gpu_once_for_the_norm(case, counts):
    assert counts[case]["step"]["waits"] == {"megatron/gradient_norm.py:gradient_norm": 1}


@pytest.mark.parametrize("case", BUDGETS)
def test_launches_traffic_and_memory_stay_within_their_budgets(case, counts):
    step, forward, backward = (counts[case][part] for part in ("step", "layer forward", "layer backward"))
    found = (
        total(forward, "launches"),
        total(backward, "launches"),
        (total(forward, "moved") + total(backward, "moved")) / GB,
        total(step, "moved") / GB,
        step["peak_bytes"] / GIB,
    )
    # The lower bound shows that the tracer still sees the work.
    assert all(0.8 * budget <= value <= budget for value, budget in zip(found, BUDGETS[case], strict=True)), found


def test_by_default_a_layer_is_its_products_attention_and_one_kernel_between_each_two(counts):
    expected = {"mm": 4, "_scaled_dot_product_cudnn_attention": 1, "norm": 2, "rotary": 1, "swiglu": 1, "add": 1}
    assert counts["zero-1"]["layer forward"]["launches"] == expected


@pytest.mark.parametrize("case", ["zero-3-packed", "fpdt-8"])
def test_stage_3_orders_each_micro_batchs_gathers_after_the_update_and_its_reductions_before_the_next(case, counts):
    waits = counts[case]["step"]["stream_waits"]
    assert waits["deepspeed/partitioned_param_coordinator.py:wait_for_external_allgather_dependencies"] == 2
    assert waits["megatron/zero.py:<lambda>"] == 2


@pytest.mark.parametrize(("part", "products"), [("layer forward", 2), ("layer backward", 4)])
def test_a_layer_of_64_experts_launches_what_one_of_8_does(part, products, counts):
    assert counts["experts-64"][part]["launches"] == counts["experts"][part]["launches"]
    assert counts["experts"][part]["launches"]["_grouped_mm"] == products


def test_expert_parallelism_waits_once_in_a_layer_and_sends_each_route_there_and_back(counts):
    step, forward, backward = (counts["experts-ep-8"][part] for part in ("step", "layer forward", "layer backward"))
    assert forward["waits"] == {"megatron/experts.py:exchange_counts": 1}
    assert not backward["waits"]
    assert total(step, "waits") == 2 * 2 + 1  # for each layer and micro-batch, and for the norm
    routes = 2 * 4096
    for part in (forward, backward):
        assert part["collectives"]["all-to-all"] == 2
        assert part["collective_bytes"]["all-to-all"] == 2 * routes * 2 * HIDDEN


def test_packed_documents_are_one_attention_launch(counts):
    assert counts["zero-3-packed"]["layer forward"]["launches"]["_flash_attention_forward"] == 1


def test_the_loss_moves_at_most_12_bytes_for_each_logit(counts):
    loss = counts["loss"]["step"]
    assert 6 <= total(loss, "moved") / (TOKENS * WORDS) <= 12
    assert not loss["waits"]


def test_stage_1_reduces_its_fp32_gradients_once_in_a_step_of_two_micro_batches(counts):
    sent = counts["zero-1"]["step"]["collective_bytes"]
    assert sent == pytest.approx({"all-reduce": 4 * PARAMETERS, "all-gather": 2 * PARAMETERS}, rel=1e-4)


def test_a_layers_collectives_carry_only_what_they_must(counts):
    def sent(case, direction):
        return counts[case][f"layer {direction}"]["collective_bytes"], counts[case][f"layer {direction}"]["collectives"]

    hidden = 2 * TOKENS * HIDDEN
    assert sent("tp-8", "forward") == (
        {"all-gather": 2 * hidden, "reduce-scatter": 2 * hidden},
        {"all-gather": 2, "reduce-scatter": 4},
    )
    assert sent("tp-8", "backward") == (
        {"all-gather": 4 * hidden, "reduce-scatter": 2 * hidden, "all-reduce": 2 * 2 * HIDDEN},
        {"all-gather": 4, "reduce-scatter": 2, "all-reduce": 2},
    )
    # Queries and outputs, and a quarter as many keys and values.
    assert sent("ulysses-8", "forward") == ({"all-to-all": 2.5 * hidden}, {"all-to-all": 4})
    pipeline = counts["pp-4-dropout"]["step"]
    assert pipeline["collectives"]["send"] == pipeline["collectives"]["receive"] == 4, "no header travels"
    assert pipeline["collective_bytes"]["send"] == 4 * hidden


def test_a_decoded_token_is_one_graph_and_one_wait(counts):
    token, graph = counts["decode"]["step"], counts["decode"]["graph"]
    assert token["launches"]["graph"] == 1
    assert total(token, "launches") <= 26
    assert total(graph, "launches") <= 2 * 12 + 9
    assert (total(token, "moved") + total(graph, "moved")) <= 1e6
    assert total(token, "waits") == 1
    assert not graph["waits"]
    assert not token["collectives"]
    assert token["peak_bytes"] <= 1.01 * 2 * PARAMETERS
