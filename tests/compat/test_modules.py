"""The wrappers, `set_input_tensor`, `InferenceParams` and `Timers.write`."""

from argparse import Namespace
from dataclasses import replace
from unittest import mock

import pytest
import torch

from megatron.config import ModelConfig
from megatron.errors import UsageError
from megatron.model import GPTModel, ParallelTransformer
from megatron.parallel import Mesh
from megatron.training.timers import Timer, Timers
from tests.models import assert_matches
from tests.ranks import on_ranks

CONFIG = ModelConfig(
    num_layers=2,
    hidden_size=16,
    num_attention_heads=2,
    vocab_size=20,
    max_position_embeddings=8,
    init_method_std=0.3,
    untie_embeddings_and_output_weights=True,
    hidden_dropout=0,
    attention_dropout=0,
)
IDS = torch.arange(12).view(2, 6)


def test_without_pre_process_the_hidden_states_come_from_set_input_tensor():
    whole, rest = GPTModel(CONFIG), GPTModel(CONFIG, pre_process=False)
    stack = ParallelTransformer(CONFIG, pre_process=False)
    assert not rest.load_state_dict(whole.state_dict(), strict=False).missing_keys
    stack.load_state_dict(whole.encoder.state_dict())
    embedded = []
    whole.embedding.register_forward_hook(lambda module, inputs, hidden: embedded.append(hidden))
    whole.set_input_tensor(None)
    logits = whole(IDS)[0]
    with pytest.raises(UsageError, match="call it first"):
        rest(IDS)
    hidden = embedded[0].detach().requires_grad_()
    rest.set_input_tensor([hidden])
    stack.set_input_tensor(hidden)
    assert_matches(rest(IDS)[0], logits)
    assert_matches(stack(None)[0], whole.encoder(hidden)[0])
    (actual,), (expected,) = (
        torch.autograd.grad(rest(IDS)[0].sum(), hidden),
        torch.autograd.grad(logits.sum(), embedded),
    )
    assert_matches(actual, expected)
    with pytest.raises(UsageError, match="input_ids needs"):
        rest(IDS[:, :3])
    with pytest.raises(UsageError, match="only with pre_process=False"):
        whole.set_input_tensor(hidden)
    with pytest.raises(UsageError, match="tied"):
        GPTModel(replace(CONFIG, untie_embeddings_and_output_weights=False), pre_process=False)


def wraps():
    from megatron.model import DistributedDataParallel
    from megatron.model.module import Float16Module
    from megatron.utils import unwrap_model

    mesh = Mesh()
    torch.manual_seed(0)
    model = GPTModel(CONFIG, mesh=mesh)
    half = Float16Module(model, Namespace(fp16=False, bf16=True))
    wrapped = DistributedDataParallel(half, False, True)
    assert unwrap_model(wrapped, (DistributedDataParallel, Float16Module)) is model
    assert wrapped.state_dict().keys() == model.state_dict().keys()
    wrapped.set_input_tensor(None)
    logits, bare = wrapped(IDS + mesh.dp_rank)[0], model(IDS + mesh.dp_rank)[0]
    assert (logits.dtype, bare.dtype) == (torch.float32, torch.bfloat16)
    assert torch.equal(logits, bare.float())
    logits.square().sum().backward()
    weight = model.output_layer.weight
    own = weight.grad.float()
    with mock.patch.object(Mesh, "_default", mesh):
        wrapped.allreduce_gradients()
    assert torch.equal(weight.grad, (mesh.world.all_reduce(own) / 2).bfloat16())


def test_the_wrappers_cast_average_and_unwrap():
    on_ranks(2, wraps)


def swaps():
    from megatron.text_generation.forward_step import InferenceParams

    model, cache = GPTModel(CONFIG).eval(), InferenceParams(2, 6)
    with torch.no_grad():
        model(IDS[:, :4], inference_params=cache)
        cache.sequence_len_offset += 4
        cache.swap_key_value_dict(torch.tensor([1, 0]))
        assert_matches(model(IDS.flip(0)[:, 4:], inference_params=cache)[0], model(IDS.flip(0))[0][:, 4:])


def test_inference_params_go_on_from_swapped_rows():
    on_ranks(1, swaps)


def writes():
    ranks = Mesh().world
    timers, writer = Timers(0, "minmax", ranks), mock.Mock()
    with mock.patch.object(Timer, "_now", side_effect=[0, 8 - 2 * ranks.rank]), timers("load"):
        pass
    for reset in (False, True, True):
        timers.write(["load", "unknown"], writer if ranks.rank else None, 7, normalizer=2, reset=reset)
    return [call.args for call in writer.add_scalar.call_args_list]


def test_timers_write_the_slowest_ranks_seconds():
    assert on_ranks(2, writes) == [[], [("load-time", 4, 7), ("load-time", 4, 7), ("load-time", 0, 7)]]
