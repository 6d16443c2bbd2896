"""A stand-in for CUDA graphs on the CPU.

As on a GPU, a recording computes nothing and may read no value, and a replay runs no Python of the recorded code: it
repeats the operators, with the same numbers, on the same addresses.
"""

import gc
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from megatron.execution import graphs
from megatron.kernels import native


def _by_address(tensor):
    """It does not keep the memory alive."""
    storage = tensor.untyped_storage()
    borrowed = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), storage.device, storage.nbytes())
    return tensor.new_empty(0).set_(borrowed, tensor.storage_offset(), tensor.shape, tensor.stride())


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operators, self.overwritten = [], []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert operator is not torch.ops.aten._local_scalar_dense.default, "a recording cannot read a value"
        kwargs, schema = kwargs or {}, operator._schema
        by_name = dict(zip((each.name for each in schema.arguments), args, strict=False)) | kwargs
        written = [by_name[each.name] for each in schema.arguments if each.alias_info and each.alias_info.is_write]
        self.overwritten += [(tensor, tensor.clone()) for tensor in written]
        result = operator(*args, **kwargs)
        if not operator.is_view:
            outputs = [] if written else [each for each in tree_leaves(result) if isinstance(each, torch.Tensor)]
            self.operators.append((operator, *tree_map_only(torch.Tensor, _by_address, (args, kwargs)), outputs))
        return result


@contextmanager
def fake_graphs():
    """It gives the counts of recordings and replays."""
    counts = SimpleNamespace(recordings=0, replays=0)

    class Graph:
        def pool(self):
            return (0, 1)

        def replay(self):
            counts.replays += 1
            for operator, args, kwargs, outputs in self.operators:
                for output, result in zip(outputs, tree_leaves(operator(*args, **kwargs)), strict=False):
                    output.copy_(result)

    @contextmanager
    def record(graph, pool, stream, capture_error_mode):
        assert not gc.isenabled(), "a collection could destroy another graph"
        counts.recordings += 1
        with _Recorder() as recorder:
            yield
        for tensor, before in reversed(recorder.overwritten):
            tensor.copy_(before)
        graph.operators = recorder.operators

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(graphs, "can_record", lambda *_: True)
        patch.setattr(torch.cuda, "CUDAGraph", Graph)
        patch.setattr(torch.cuda, "graph", record)
        patch.setattr(torch.cuda, "Stream", object)
        # So that decode attention is the one that a GPU runs, which reads all of its reach.
        patch.setattr(native, "ops", None)
        patch.setattr(torch.Tensor, "is_cpu", False, raising=False)
        yield counts


@contextmanager
def counted_graphs():
    """Real graphs where there is a GPU, and else the stand-in."""
    if not torch.cuda.is_available():
        with fake_graphs() as counts:
            yield counts
        return
    counts = SimpleNamespace(recordings=0, replays=0)

    def count(method, name):
        original = getattr(torch.cuda.CUDAGraph, method)

        def counted(*args, **kwargs):
            vars(counts)[name] += 1
            return original(*args, **kwargs)

        patch.setattr(torch.cuda.CUDAGraph, method, counted)

    with pytest.MonkeyPatch.context() as patch:
        count("capture_begin", "recordings")
        count("replay", "replays")
        yield counts
