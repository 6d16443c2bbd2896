#!/usr/bin/env bash
# Trains a Llama on long sequences along one path. Further arguments go to pretrain_gpt.py, and override those below.
#
#   train.sh default|ulysses|context|fpdt|fpdt-offload --data-path PREFIX [FLAGS]
#
# RANKS (2), LENGTH (8192), CHUNK (2048), MODEL (small or 1b), PYTHON and PROGRAM are read from the environment.
set -euo pipefail
ranks=${RANKS:-2} length=${LENGTH:-8192}

ulysses=(--ds-sequence-parallel-size "$ranks")
fpdt=("${ulysses[@]}" --ds-sequence-parallel-fpdt --ds-sequence-parallel-fpdt-chunk-size "${CHUNK:-2048}")
case ${1:-} in
    default) path=() ;; # the ranks are data parallel, and each holds a whole sequence
    ulysses) path=("${ulysses[@]}") ;;
    context) path=(--context-parallel-size "$ranks") ;;
    fpdt) path=("${fpdt[@]}") ;;
    fpdt-offload) path=("${fpdt[@]}" --ds-sequence-parallel-fpdt-offloading) ;;
    *) echo "usage: $0 default|ulysses|context|fpdt|fpdt-offload --data-path PREFIX [FLAGS]" >&2 && exit 2 ;;
esac
case ${MODEL:-small} in
    small) model=(--num-layers 2 --hidden-size 256 --num-attention-heads 4 --ffn-hidden-size 1024) ;;
    1b) model=(--num-layers 16 --hidden-size 2048 --num-attention-heads 32 --num-key-value-heads 8
        --ffn-hidden-size 8192 --bf16) ;;
    *) echo "MODEL must be small or 1b, not $MODEL" >&2 && exit 2 ;;
esac

exec "${PYTHON:-python}" -m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node "$ranks" \
    "${PROGRAM:-$(dirname "$0")/../../pretrain_gpt.py}" "${model[@]}" "${path[@]}" \
    --normalization rmsnorm --swiglu --disable-bias-linear --use-rotary-position-embeddings \
    --attention-dropout 0 --hidden-dropout 0 --recompute-granularity full --zero-stage 1 \
    --seq-length "$length" --max-position-embeddings "$length" --micro-batch-size 1 \
    --tokenizer-type ByteTokenizer --split 1 --eval-iters 0 --train-iters 20 --lr 1e-3 --log-interval 1 "${@:2}"
