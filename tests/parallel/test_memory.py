"""Counts the bytes that would be on the device: every live tensor but the parked ones."""

import json
import os
import subprocess
import sys
import weakref
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from megatron.execution import offload
from megatron.kernels import loss
from megatron.model import GPTModel
from megatron.parallel import Mesh
from tests.models import GPT, LLAMA
from tests.parallel.test_fpdt import FULL, chunked
from tests.parallel.test_layouts import check_training, in_layout

SMALL = replace(
    LLAMA, hidden_size=64, kv_channels=32, num_attention_heads=2, num_key_value_heads=2, ffn_hidden_size=256
)
STATE = 64 * 4  # the bytes of one token's hidden state


class Resident(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.live, self.peak, self.is_parking = {}, 0, False

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        for storage in (leaf.untyped_storage() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)):
            if id(storage) not in self.live:
                self.live[id(storage)] = 0 if self.is_parking else storage.nbytes()
                weakref.finalize(storage, self.live.pop, id(storage))
                self.peak = max(self.peak, sum(self.live.values()))
        return result


@pytest.fixture
def measure(monkeypatch):
    monkeypatch.setattr(loss, "CHUNK_LOGITS", {})
    monkeypatch.setattr(loss, "_MIN_CHUNK_TOKENS", 64)
    host_buffer = offload.host_buffer

    def peak(config, length):
        model, ids, watch = GPTModel(config), torch.randint(100, (8, length)), Resident()

        def parked(like):
            watch.is_parking = True
            buffer = host_buffer(like)
            watch.is_parking = False
            return buffer

        monkeypatch.setattr(offload, "host_buffer", parked)
        with watch:
            model(ids, labels=ids, loss_mask=torch.ones(8, length))[0].backward()
        return watch.peak

    def per_token(config, layers):
        """In hidden states, for each added token. Both lengths fill the double buffers, and outweigh the weights."""
        config = replace(config, num_layers=layers)
        return (peak(config, 512) - peak(config, 256)) / (8 * 256) / STATE

    return per_token


@pytest.mark.slow
def test_fpdt_keeps_what_its_mode_says_and_offloading_keeps_nothing_for_any_layer(measure):
    def per_layer(config):
        return (measure(config, 3) - measure(config, 1)) / 2

    assert per_layer(chunked(SMALL, 64)) == pytest.approx(4, abs=0.1)  # input, keys, values, attention's output
    assert per_layer(chunked(SMALL, 64, **FULL)) == pytest.approx(1, abs=0.1)
    assert per_layer(chunked(SMALL, 64, True)) == pytest.approx(0, abs=0.1)
    assert per_layer(chunked(SMALL, 64, **FULL, checkpoint_in_cpu=True)) == pytest.approx(0, abs=0.1)


def test_fpdt_holds_the_layers_inputs_and_five_more_states_and_offloading_holds_none(measure):
    default, plain, parked = (
        measure(replace(config, **FULL), 2) for config in (SMALL, chunked(SMALL, 64), chunked(SMALL, 64, True))
    )
    assert parked < 0.2  # ids, labels, the loss mask and the losses
    assert 6 < plain < 2 + 5 + 0.3  # one layer's keys and values, their gradients, and its output's
    assert plain < default / 3


def test_with_offloading_an_added_token_costs_a_gpu_only_a_few_numbers_and_the_host_never_waits():
    root = Path(__file__).parents[2]
    command = [sys.executable, "benchmarks/device_memory.py", "--paths", "fpdt-offload", "--json"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(root), *sys.path]), "OMP_NUM_THREADS": "1"}
    result = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    found = json.loads(result.stdout)["fpdt-offload"]
    assert 0 <= found["Bytes for each added token"] <= 32  # a hidden state has 8,192, and a rotary row 512
    assert found["Waits of the host"] == 0


def test_checkpoint_in_cpu_keeps_no_layer_input_on_the_default_path(measure):
    config = replace(SMALL, **FULL)
    assert measure(config, 5) - measure(config, 2) == pytest.approx(3, abs=0.1)
    config = replace(config, checkpoint_in_cpu=True)
    assert measure(config, 5) - measure(config, 2) == pytest.approx(0, abs=0.1)


def test_checkpoint_in_cpu_changes_no_result(device):
    config = replace(GPT, num_layers=3, **FULL, checkpoint_in_cpu=True)
    check_training(config, Mesh.single())
    in_layout(check_training, config, 2, 2, sequence_parallel=True)
