"""What a user adds to a layer, by overriding a step or by hooking a module, is followed by every execution."""

from dataclasses import FrozenInstanceError, replace
from functools import partial

import pytest
import torch
from torch import nn

from megatron.errors import UsageError
from megatron.execution.steps import WithResidual, residual_of
from megatron.model import GPTModel, ParallelAttention, ParallelTransformerLayer
from megatron.model.call import Call, context_for_hidden
from megatron.parallel import Mesh
from megatron.parallel.initialization import Initializer
from megatron.parallel.stage import Stage
from tests import reference
from tests.model.test_compile import counted_graphs
from tests.models import LLAMA, assert_gradients_match, assert_matches, build, expected_weights, sample

FPDT = {"ds_sequence_parallel_fpdt": True, "ds_sequence_parallel_fpdt_chunk_size": 5}
FULL = {"recompute_granularity": "full"}
EXECUTIONS = {"plain": {}, "recomputed": FULL, "chunked": FPDT, "chunked and recomputed": FPDT | FULL}


class DoubledInFirstStep(ParallelTransformerLayer):
    def before_attention(self, hidden, context):
        query, key, value = super().before_attention(hidden, context)
        return query, key, 2 * value


class DoubledInMiddleStep(ParallelTransformerLayer):
    def attend(self, query, key, value, context, past=None):
        return super().attend(query, key, 2 * value, context, past)


class DoubledInLastStep(ParallelTransformerLayer):
    def after_attention(self, hidden, attended, context):
        return super().after_attention(hidden, 2 * attended, context)


class DoubledByHook(ParallelTransformerLayer):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.self_attention.register_forward_hook(lambda module, inputs, result: (2 * result[0], result[1]))


class Doubling(nn.Module):
    def __init__(self, attention):
        super().__init__()
        self.attention = attention

    def forward(self, *args, **kwargs):
        output, present = self.attention(*args, **kwargs)
        return 2 * output, present


class DoubledByWrapper(ParallelTransformerLayer):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.self_attention = Doubling(self.self_attention)


class DoublingAttention(ParallelAttention):
    def before_attention(self, hidden, context):
        query, key, value = super().before_attention(hidden, context)
        return query, key, 2 * value


class DoubledByOwnAttention(ParallelTransformerLayer):
    def __init__(self, config, layer_number, **options):
        super().__init__(config, layer_number, **options)
        self.self_attention = DoublingAttention(config, layer_number, **options)


STEP_OVERRIDES = [DoubledInFirstStep, DoubledInMiddleStep, DoubledInLastStep]
VARIANTS = [*STEP_OVERRIDES, DoubledByHook, DoubledByWrapper, DoubledByOwnAttention]


def assert_doubles_the_values(model, scaled="value.weight", layers=""):
    """Without biases, every variant here is the model whose value weights are twice as large."""
    weights, ids = expected_weights(LLAMA), sample()[0]
    doubled = {name: w * (2 if name.endswith(scaled) and layers in name else 1) for name, w in weights.items()}
    expected, _ = reference.gpt(LLAMA, doubled, ids)
    logits, _ = model(ids)
    assert_matches(logits, expected)
    for result in (logits, expected):
        result.sin().mean().backward()
    assert_gradients_match(model, weights)


@pytest.mark.parametrize("execution", EXECUTIONS)
@pytest.mark.parametrize("variant", VARIANTS)
def test_every_execution_follows_a_variant(variant, execution):
    assert_doubles_the_values(
        build(replace(LLAMA, **EXECUTIONS[execution]), kind=partial(GPTModel, layer_class=variant))
    )


@pytest.mark.parametrize("variant", VARIANTS)
@torch.no_grad()
def test_the_cache_follows_a_variant(variant):
    model, ids = build(LLAMA, kind=partial(GPTModel, layer_class=variant)), sample()[0]
    _, past = model(ids[:, :9], get_present=True)
    assert_matches(model(ids[:, 9:], layer_past=past)[0], model(ids)[0][:, 9:])


def test_an_overridden_step_is_compiled():
    model = build(replace(LLAMA, compile=True), kind=partial(GPTModel, layer_class=DoubledInFirstStep))
    with counted_graphs() as graphs:
        assert_doubles_the_values(model)
    assert len(graphs) == 1


def test_a_hook_in_one_compiled_layer_is_not_lost_to_the_graph_that_the_others_share():
    model = build(replace(LLAMA, compile=True))
    model.encoder.layers[1].self_attention.dense.register_forward_hook(lambda module, inputs, output: 2 * output)
    with counted_graphs():
        assert_doubles_the_values(model, layers="layers.1.")


@pytest.mark.parametrize("variant", [DoubledByHook, DoubledByWrapper])
def test_a_users_own_torch_compile_calls_a_hooked_or_wrapped_attention(variant):
    layer, expected = build(LLAMA, kind=variant), build(LLAMA, kind=DoubledInLastStep)
    hidden = torch.randn(12, 2, 32, generator=torch.Generator().manual_seed(0))
    context = context_for_hidden(layer, Call(None, None, None, get_present=False), hidden)
    torch.compiler.reset()
    assert_matches(torch.compile(layer, backend="eager")(hidden, context=context)[0], expected(hidden)[0])


def test_fpdt_recomputes_the_keys_that_a_hook_on_the_attention_has_changed():
    gradients = []
    for changes in ({}, FPDT | FULL):
        layer = build(replace(LLAMA, **changes), kind=ParallelTransformerLayer)
        layer.self_attention.register_forward_pre_hook(lambda module, inputs: (inputs[0].tanh(),))
        hidden = torch.randn(12, 2, 32, generator=torch.Generator().manual_seed(0), requires_grad=True)
        layer(hidden)[0].sin().sum().backward()
        gradients.append(hidden.grad)
    assert_matches(*gradients)


def test_a_global_hook_sees_the_attention_and_changes_no_result():
    seen = []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(type(module))):
        build(LLAMA)(sample()[0])
        assert seen.count(ParallelAttention) == LLAMA.num_layers
        assert_doubles_the_values(build(LLAMA, kind=partial(GPTModel, layer_class=DoubledInFirstStep)))


@pytest.mark.parametrize("variant", STEP_OVERRIDES)
def test_a_hook_that_an_overridden_step_would_bypass_is_refused(variant):
    layer = build(LLAMA, kind=variant)
    layer.self_attention.register_forward_hook(lambda *_: None)
    with pytest.raises(UsageError, match="subclass of ParallelAttention"):
        layer(torch.randn(4, 1, 32))


def test_the_residual_is_the_layers_input_if_a_subclass_gave_the_first_step_another():
    hidden, other, passed_through = torch.randn(3, 4)
    heads = WithResidual.of((hidden, hidden, hidden), hidden, passed_through)
    assert residual_of(heads, hidden) is passed_through
    assert residual_of(heads, other) is other


def test_the_context_cannot_be_changed():
    class Meddling(ParallelTransformerLayer):
        def before_attention(self, hidden, context):
            context.rotation = None

    with pytest.raises(FrozenInstanceError):
        build(LLAMA, kind=Meddling)(torch.randn(4, 1, 32))


def test_a_stage_and_an_initializer_are_arguments_and_leave_no_state_behind():
    mesh, config = Mesh.single(), replace(LLAMA, num_layers=4)
    before = torch.get_rng_state()
    last = GPTModel(config, mesh=mesh, stage=Stage(mesh, 1, 2), initializer=Initializer(7))
    whole = GPTModel(config, mesh=mesh, initializer=Initializer(7))
    assert torch.equal(torch.get_rng_state(), before)
    assert [layer.layer_number for layer in last.encoder.layers] == [3, 4]
    assert torch.equal(
        last.encoder.layers[0].mlp.dense_4h_to_h.weight, whole.encoder.layers[2].mlp.dense_4h_to_h.weight
    )
