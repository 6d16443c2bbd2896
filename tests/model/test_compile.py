"""Compiled layers against the same layers run eagerly, which the other tests hold to the float64 reference."""

import gc
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch

from megatron.errors import UsageError
from megatron.execution.compiled import _compiled_steps
from megatron.kernels import opaque
from megatron.parallel import Mesh, launch
from tests.models import GPT, LLAMA, assert_matches, build, sample, with_heads
from tests.parallel.test_fpdt import chunked
from tests.ranks import on_ranks

NOISE = {"hidden_dropout": 0.2, "attention_dropout": 0.2}


@contextmanager
def counted_graphs():
    """Traces both directions as usual, but generates no code."""
    graphs = []

    def backend(graph, inputs, **options):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    _compiled_steps.cache_clear()
    try:
        with mock.patch("torch.compile", partial(torch.compile, backend=backend)):
            yield graphs
    finally:
        _compiled_steps.cache_clear()


def assert_same_steps(config, mesh, lengths=(13, 13)):
    """Each step has its own tokens, documents and dropout."""
    device = launch.local_device()
    eager, compiled = (build(replace(config, compile=compiles), mesh).to(device) for compiles in (False, True))
    assert list(compiled.state_dict()) == list(eager.state_dict())
    for step, length in enumerate(lengths):
        ids, labels, segments, loss_mask = (tensor.to(device) for tensor in sample(length=length, seed=step))
        ids, labels = (mesh.split(tensor, 1, config=config) for tensor in (ids, labels))
        losses = []
        for model in (eager, compiled):
            torch.manual_seed(step)
            model.zero_grad()
            losses.append(model(ids, None, segments.roll(step, 1), labels=labels, loss_mask=loss_mask)[0])
            losses[-1].backward()
        assert_matches(losses[1], losses[0])
        for (name, ours), expected in zip(compiled.named_parameters(), eager.parameters(), strict=True):
            if expected.requires_grad:
                assert_matches(ours.grad, expected.grad, name=name)


@pytest.mark.parametrize(
    "config",
    [replace(GPT, **NOISE, recompute_granularity="full"), replace(LLAMA, **NOISE, recompute_granularity="selective")],
    ids=["gpt, full recomputation", "llama, selective recomputation"],
)
def test_one_graph_serves_every_layer_and_step(config):
    with counted_graphs() as graphs:
        assert_same_steps(config, Mesh.single())
    assert len(graphs) == 1
    gc.collect()
    assert not opaque._kernels


def test_a_second_length_costs_one_more_graph_and_a_third_none():
    with counted_graphs() as graphs:
        assert_same_steps(GPT, Mesh.single(), lengths=(13, 11, 7))
    assert len(graphs) == 2


def test_fpdt_compiles_a_chunk_once_for_each_direction():
    with counted_graphs() as graphs:
        assert_same_steps(chunked(replace(LLAMA, **NOISE), 4), Mesh.single(), lengths=(12, 12))
    assert len(graphs) == 2


def check_layout(config, tp, sp):
    with counted_graphs() as graphs:
        assert_same_steps(config, Mesh(tp=tp, sp=sp))
    return len(graphs)


@pytest.mark.parametrize(
    ("config", "tp", "sp"),
    [(replace(LLAMA, **NOISE), 1, 2), (with_heads(4, 1, **NOISE, sequence_parallel=True), 2, 1)],
    ids=["Ulysses with uneven heads", "sequence parallel with a shared K/V head"],
)
def test_the_graph_holds_the_collectives(config, tp, sp):
    assert on_ranks(2, check_layout, config, tp, sp) == [1, 1]


def check_zero_3():
    from megatron.config.run import OptimizerConfig
    from megatron.model import GPTModel
    from megatron.training.engine import Engine

    mesh, results = Mesh(), []
    options = {"zero_optimization": {"stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}}
    optimizer = OptimizerConfig(optimizer="sgd", zero_stage=3, deepspeed_options=options)
    ids, labels, segments, loss_mask = (t.to(launch.local_device()) for t in sample(seed=mesh.dp_rank))
    with counted_graphs() as graphs:
        for config in (GPT, replace(GPT, compile=True)):
            torch.manual_seed(0)
            engine = Engine(lambda config=config: GPTModel(config, mesh=mesh), config, optimizer, mesh)
            for _ in range(3):
                engine.backward(engine(ids, None, segments, labels=labels, loss_mask=loss_mask)[0], 1)
                engine.step(0.1, 0.1)
            results.append(torch.cat([values.flatten() for _, _, values in engine.state.tensors()]))
            engine.close()
    assert_matches(results[1], results[0])
    return len(graphs)


def test_zero_3_trains_compiled_layers():
    assert on_ranks(2, check_zero_3) == [1, 1]


@pytest.mark.slow
def test_inductor_gives_the_same_results():
    torch.compiler.reset()
    assert_same_steps(replace(LLAMA, **NOISE), Mesh.single())


def test_a_call_with_a_cache_runs_eagerly(device):
    model, ids = build(replace(LLAMA, compile=True)), sample()[0]
    with counted_graphs() as graphs:
        _, past = model(ids[:, :9], get_present=True)
        logits, _ = model(ids[:, 9:], layer_past=past)
    assert not graphs
    assert_matches(logits, build(LLAMA)(ids)[0][:, 9:])


def test_a_missing_compiler_is_named_when_the_model_is_built(monkeypatch):
    monkeypatch.setenv("CXX", "absent-compiler")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(UsageError, match=r"--compile needs a C\+\+ compiler .* absent-compiler was not found"):
        build(replace(GPT, compile=True))
