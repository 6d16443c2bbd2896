"""With every pair of these features, a step of a split model is that of the same model in one process."""

import copy

import pytest
import torch

import megatron
from megatron.errors import UsageError
from megatron.parallel.mesh import Mesh
from tests.any_model.models import FAMILIES, assert_same_gradients, batch_of, tiny
from tests.features import Choice, Table
from tests.ranks import on_ranks

LAYOUTS = {"sp2": (2, 1, 1), "cp2": (1, 2, 1), "sp2 cp2": (2, 2, 1), "cp2 dp2": (1, 2, 2)}
LENGTHS = {"even": 16, "odd": 19, "short": 3}
TABLE = Table(
    {
        "family": tuple(map(Choice, FAMILIES)),
        "layout": tuple(Choice(name, ranks=sp * cp * dp) for name, (sp, cp, dp) in LAYOUTS.items()),
        "length": tuple(map(Choice, LENGTHS)),
        "batch": (Choice("plain"), Choice("padded"), Choice("packed")),
        "labels": (Choice("all labels"), Choice("last labels")),
        "window": (Choice("no window"), Choice("window", needs=("gemma2", "mixtral"))),
        "peft": (Choice("no peft"), Choice("peft")),
        "recomputation": (Choice("no recomputation"), Choice("recomputation")),
        "loop": (Choice("plain loop"), *(Choice(f"zero{stage}", slowdown=2) for stage in range(4))),
    }
)
ROWS = [dict(sorted(TABLE.by_feature(names).items())) for names in TABLE.covering_array(list(TABLE.features))]


def model_for(row):
    settings = {"sliding_window": 2 if row["length"] == "short" else 5} if row["window"] == "window" else {}
    model = tiny(row["family"], **settings)
    if row["peft"] == "peft":
        import peft

        targets = ["c_attn"] if row["family"] == "gpt2" else ["q_proj", "k_proj", "v_proj"]
        options = {"init_lora_weights": False, "fan_in_fan_out": row["family"] == "gpt2"}
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules=targets, **options))
    return model


def batch_for(row, seed):
    batch = batch_of(row["batch"], seed, LENGTHS[row["length"]])
    if row["labels"] == "last labels":  # so that some ranks have none
        batch["labels"][:, :-2] = -100
        batch["num_items_in_batch"] = 7
    return batch


def step_under_deepspeed(model, mesh, batch, stage, partitions=True):
    """The loss, and how each weight changed. Under SGD at a rate of 1, that is its gradient."""
    import deepspeed

    from megatron.training.zero import connect, forget_mpu, gathered, mpu

    before = [parameter.detach().clone() for parameter in model.parameters()]
    zero = {"stage": stage, "reduce_bucket_size": 10**5, "allgather_bucket_size": 10**5}
    config = {"train_micro_batch_size_per_gpu": 2, "zero_optimization": zero, "gradient_clipping": 0.0}
    config["zero_allow_untested_optimizer"] = True
    optimizer = torch.optim.SGD([parameter for parameter in model.parameters() if parameter.requires_grad], lr=1.0)
    connect()
    try:
        if stage == 3 and partitions:
            deepspeed.zero.Init(model, mesh.replica_group.handle, config_dict_or_path=config, mpu=mpu(mesh))
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config, mpu=mpu(mesh))
        loss = engine(**batch).loss
        engine.backward(loss)
        engine.step()
        with gathered(model.parameters()):
            changes = [old - new.data for old, new in zip(before, model.parameters(), strict=True)]
        engine.destroy()
    finally:
        forget_mpu()
    return loss, changes


def compare_with_one_process(row):
    sp, cp, _ = LAYOUTS[row["layout"]]
    mesh, reference = Mesh(sp=sp, cp=cp), model_for(row)
    model = megatron.init_sequence_parallel(copy.deepcopy(reference), mesh)
    assert model.state_dict().keys() == reference.state_dict().keys()
    if row["recomputation"] == "recomputation":
        model.gradient_checkpointing_enable()
    batches = [batch_for(row, seed) for seed in range(mesh.dp)]
    losses = [reference(**batch, use_cache=False).loss for batch in batches]
    (sum(losses) / mesh.dp).backward()
    if row["loop"] == "plain loop":
        loss = model(**batches[mesh.dp_rank]).loss
        loss.backward()
        mesh.reduce_gradients(model)
        assert_same_gradients(model, reference)
    else:
        loss, changes = step_under_deepspeed(model, mesh, batches[mesh.dp_rank], int(row["loop"].removeprefix("zero")))
        for change, theirs in zip(changes, reference.parameters(), strict=True):
            expected = theirs.grad if theirs.requires_grad else torch.zeros_like(theirs)
            torch.testing.assert_close(change, expected, atol=2e-5, rtol=1e-4)
    torch.testing.assert_close(loss, losses[mesh.dp_rank])


@pytest.mark.parametrize("row", ROWS, ids=lambda row: " ".join(row.values()))
def test_loss_and_gradients_are_one_process_s(row):
    if row["peft"] == "peft":
        pytest.importorskip("peft")
    on_ranks(TABLE.ranks(row.values()), compare_with_one_process, row)


def forget_to_partition():
    mesh = Mesh(sp=2)
    model = megatron.init_sequence_parallel(tiny("granite"), mesh)
    with pytest.raises(UsageError, match="ZeRO stage 3 must partition"):
        step_under_deepspeed(model, mesh, batch_of("plain"), stage=3, partitions=False)


def test_zero_3_over_too_few_ranks_is_refused():
    on_ranks(2, forget_to_partition)
