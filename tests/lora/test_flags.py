"""The flags' meanings, and the arithmetic that a LoRA step is charged with."""

from dataclasses import replace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from megatron.config.arguments import parse_args, parse_run, run_config_from_args
from megatron.errors import UsageError
from megatron.training.sizes import flops_per_token
from tests.models import LLAMA, build, sample
from tests.training.runs import MODELS, words


def model_of(flags):
    return parse_run(words("unread", MODELS["gpt"], "--lr 0.1", flags)).model


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--lora-alpha 16", "no adapter for --lora-alpha"),
        ("--lora-rank 0 --lora-dropout 0.1 --lora-targets q_proj", "--lora-targets and --lora-dropout"),
        ("--lora-rank -1", "--lora-rank must be a positive whole number"),
        ("--lora-rank 2 --lora-alpha 0", "--lora-alpha must be positive"),
        ("--lora-rank 2 --lora-dropout 1", "--lora-dropout must be at least 0 and below 1"),
        ("--lora-rank 2 --lora-targets lm_head", "lm_head, which is no linear layer within"),
        ("--lora-rank 2 --lora-targets mlp.q_proj", "mlp.q_proj, which is no linear layer within"),
        ("--lora-rank 2 --lora-targets gate_proj", "has no gate"),
        ("--lora-rank 2 --lora-targets c_attn q_proj", "both by itself and as a part"),
        ("--lora-rank 2 --lora-targets", "names no layer"),
    ],
)
def test_flags_that_cannot_work_are_refused_by_name(flags, message):
    with pytest.raises(UsageError, match=message):
        model_of(flags)


def test_spellings_of_one_adapter_describe_one_model():
    plain = model_of("--lora-rank 4 --lora-targets q_proj v_proj")
    assert model_of("--lora-rank 4 --lora-alpha 4 --lora-targets v_proj,self_attn.q_proj").architecture == (
        plain.architecture
    )


def test_a_step_computes_no_gradient_of_a_frozen_matrix_and_the_log_counts_so():
    # With one adapter for each product, the counter sees no zeros of a block diagonal.
    config = replace(LLAMA, lora_rank=3, lora_targets=("qkv_proj", "o_proj", "gate_up_proj", "down_proj"))
    model, (ids, labels, _, _) = build(config), sample()
    # The first layer then passes a gradient on, as all others do.
    model.embedding.register_forward_hook(lambda module, inputs, hidden: hidden.requires_grad_())
    with FlopCounterMode(display=False) as counter:
        torch.nn.functional.cross_entropy(model(ids)[0].transpose(1, 2), labels).backward()
    counts = counter.get_flop_counts()["Global"]
    products = counts.get(torch.ops.aten.mm, 0) + counts.get(torch.ops.aten.addmm, 0)
    assert products == ids.numel() * flops_per_token(replace(config, vocab_size=104), seq_length=0)


def test_a_script_with_lora_flags_of_its_own_keeps_them_and_gets_a_plain_model():
    def provider(parser):
        parser.add_argument("--lora-rank", type=int, default=8)
        parser.add_argument("--lora-alpha", type=int, default=32)
        parser.add_argument("--lora_dropout", type=float, default=0.1)
        parser.add_argument("--lora-modules", dest="lora_targets", default="mine")

    args = parse_args(words("unread", MODELS["gpt"], "--lr 0.1 --lora-rank 4"), extra_args_provider=provider)
    assert (args.lora_rank, args.lora_alpha, args.lora_dropout, args.lora_targets) == (4, 32, 0.1, "mine")
    assert run_config_from_args(args).model == model_of("")


def test_a_users_module_named_adapter_on_a_linear_layer_is_not_taken_for_lora():
    model, ids = build(LLAMA), sample()[0]
    expected = model(ids)[0]
    attention = model.encoder.layers[0].self_attention
    attention.query_key_value.adapter, attention.dense.adapter = torch.nn.Identity(), torch.nn.Identity()
    assert torch.equal(model(ids)[0], expected)
