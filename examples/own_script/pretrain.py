"""A training script in Megatron-DeepSpeed's manner: three providers, and `pretrain`. It takes pretrain_gpt.py's flags.

torchrun --nproc-per-node 2 examples/own_script/pretrain.py --pipeline-model-parallel-size 2 FLAGS
"""

import argparse
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import deepspeed
import torch
from deepspeed.sequence.fpdt_layer import FPDT_InputConstruct
from megatron.core import mpu, tensor_parallel
from megatron.core.enums import ModelType
from torch import Tensor

from megatron import get_args, get_timers, get_tokenizer, print_rank_0
from megatron.arguments import core_transformer_config_from_args
from megatron.data.gpt_dataset import build_train_valid_test_datasets
from megatron.model import GPTModel, GPTModelPipe
from megatron.training import pretrain
from megatron.utils import average_losses_across_data_parallel_group, get_ltor_masks_and_position_ids


def add_flags(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    parser.add_argument("--log-easy-tokens", type=float, metavar="LOSS", help="Log the share of tokens below this loss")
    return parser


def provide_datasets(sample_counts: Sequence[int]) -> Sequence[Any]:
    args = get_args()
    print_rank_0(f"> asking for {sample_counts} training, validation and test samples")
    separate = args.train_data_path, args.valid_data_path, args.test_data_path
    return build_train_valid_test_datasets(
        *(args.data_path, args.data_impl, args.split, sample_counts, args.seq_length, args.seed, True, *separate),
        data_cache_path=args.data_cache_path,
    )


def provide_model(pre_process: bool = True, post_process: bool = True) -> GPTModel:
    args = get_args()
    config = core_transformer_config_from_args(args)
    ranks = mpu.get_sequence_data_parallel_group()
    with deepspeed.zero.Init(
        data_parallel_group=ranks, config_dict_or_path=args.deepspeed_config_dict, mpu=mpu, enabled=args.zero_stage == 3
    ):
        if not args.ds_pipeline_enabled:
            return GPTModel(config, pre_process=pre_process, post_process=post_process)
        model: Any = GPTModelPipe(config)
        model._megatron_batch_fn = whole_sequences
        return model


def whole_sequences(batch: dict[str, Tensor]) -> tuple[tuple[Tensor, Tensor, Tensor | None], tuple[Tensor, Tensor]]:
    args, text = get_args(), tensor_parallel.broadcast_data(["text"], batch, torch.int64)["text"]
    ids, labels = text[:, :-1], text[:, 1:]
    resets = args.reset_position_ids, args.reset_attention_mask, args.eod_mask_loss
    mask, counted, positions = get_ltor_masks_and_position_ids(ids, get_tokenizer().eod, *resets, args.use_flash_attn)
    return (ids, positions, mask), (labels, counted)


def own_part(batch: dict[str, Tensor]) -> Sequence[Any]:
    """Ids, labels, loss mask, attention mask and positions. The masks stay whole."""
    args = get_args()
    (ids, positions, mask), (labels, counted) = whole_sequences(batch)
    ranks, rank = mpu.get_sequence_parallel_world_size(), mpu.get_sequence_parallel_rank()
    if args.ds_sequence_parallel_fpdt:
        return FPDT_InputConstruct(ids, labels, counted, mask, positions, args, ranks, rank).generate()
    labels = labels.tensor_split(ranks, dim=1)[rank]
    if args.sequence_parallel:
        ranks, rank = mpu.get_tensor_model_parallel_world_size(), mpu.get_tensor_model_parallel_rank()
    return ids.tensor_split(ranks, dim=1)[rank], labels, counted, mask, positions.tensor_split(ranks, dim=1)[rank]


def forward_step(batches: Iterator[dict[str, Tensor]], model: Any) -> tuple[Tensor, Callable[[Tensor], Any]]:
    get_timers()("batch-generator", log_level=2).start()
    ids, labels, counted, mask, positions = own_part(next(batches))
    get_timers()("batch-generator").stop()
    output, balance_losses = model(ids, positions, mask, labels=labels)  # a dense model has none

    def reduce(losses: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        means = {"lm loss": (losses * counted).sum() / counted.sum()}
        if (limit := get_args().log_easy_tokens) is not None:
            means["easy tokens"] = ((losses < limit) * counted).sum() / counted.sum()
        logged = dict(zip(means, average_losses_across_data_parallel_group(means.values()), strict=True))
        return means["lm loss"] + get_args().moe_loss_coeff * sum(balance_losses), logged

    return output, reduce


def main() -> list[Any]:
    providers = provide_datasets, provide_model, ModelType.encoder_or_decoder, forward_step
    return pretrain(*providers, extra_args_provider=add_flags, args_defaults={"tokenizer_type": "GPT2BPETokenizer"})


if __name__ == "__main__":
    main()
