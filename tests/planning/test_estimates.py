"""An estimate is put together from small traces. A trace of the whole run must agree with it."""

import pytest

from tests.planning.programs import composed_and_whole, in_one_process

GPT = """--num-layers 8 --hidden-size 512 --num-attention-heads 4 --seq-length 8192 --max-position-embeddings 8192
    --micro-batch-size 1 --global-batch-size 4 --bf16"""
LLAMA = f"""{GPT} --swiglu --normalization rmsnorm --use-rotary-position-embeddings --num-key-value-heads 2
    --attention-dropout 0 --hidden-dropout 0"""
FULL = "--recompute-granularity full"
FPDT = "--ds-sequence-parallel-fpdt --ds-sequence-parallel-fpdt-chunk-size 2048"
EXPERTS = "--num-experts 4 --topk 2 --disable-moe-token-dropping --disable-moe-top2-2nd-expert-sampling"
QUICK = {
    "pipeline": (4, f"{LLAMA} --pipeline-model-parallel-size 2 --tensor-model-parallel-size 2 --sequence-parallel"),
    "experts": (2, f"{LLAMA} {EXPERTS} --moe-expert-parallel-size 2"),
    "offload": (4, f"{LLAMA} --ds-sequence-parallel-size 2 {FPDT} --ds-sequence-parallel-fpdt-offloading"),
}
SLOW = {
    "dropout": (2, GPT),
    "zero-3": (4, f"{LLAMA} --zero-stage 3 {FULL}"),
    "zero-2": (2, f"{LLAMA} --zero-stage 2 --micro-batch-size 2"),
    "cpu-optimizer": (2, f"{LLAMA} --zero-stage 2 --cpu-optimizer {FULL} --checkpoint-in-cpu"),
    "interleaved": (2, f"{LLAMA} --pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 2"),
    "uneven pipeline": (3, f"{GPT} --pipeline-model-parallel-size 3 {FULL}"),
    "context": (4, f"{LLAMA} --context-parallel-size 2 --ds-sequence-parallel-size 2"),
    "context with fpdt": (2, f"{LLAMA} --context-parallel-size 2 {FPDT} {FULL}"),
    "block": (1, f"{LLAMA} {FULL} --recompute-method block --recompute-num-layers 3"),
    "groups": (1, f"{LLAMA} {FULL} --recompute-num-layers 3"),
    "lora": (2, f"{LLAMA} --lora-rank 8"),
    "window": (1, f"{LLAMA} --attention-window 512"),
}


def check(found):
    for case, figures in found.items():
        for name, bound in {"device": 0.05, "host": 0.1, "sent": 0.03, "seconds": 0.1}.items():
            if name in ("sent", "seconds") and "pipeline-model" in (QUICK | SLOW)[case][1]:
                continue  # a rank's trace has neither the waits for the other stages nor their messages
            composed, whole = figures[name]
            assert composed == pytest.approx(whole, rel=bound, abs=2**20 * (name == "host")), (case, name)


def test_an_estimate_agrees_with_a_trace_of_the_whole_run():
    check(in_one_process(composed_and_whole, "h100", QUICK))


@pytest.mark.slow
def test_it_agrees_for_every_other_feature():
    check(in_one_process(composed_and_whole, "h100", SLOW))


@pytest.mark.slow
def test_it_agrees_with_the_kernels_of_an_a100():
    check(in_one_process(composed_and_whole, "a100", {"experts": QUICK["experts"]}))
