#!/usr/bin/env bash
# One machine's share of a run that combines FPDT with TP and ZeRO-3. Start it on every machine, with the model's, the
# data's and the schedule's flags as arguments.
#
#   NODES=2 NODE_RANK=0 MASTER_ADDR=first-machine cluster.sh --num-layers 32 ...
#
# RANKS (8 on each machine), TP (2), CHUNK (65536), MASTER_PORT and PYTHON are read from the environment too.
set -euo pipefail
nodes=${NODES:-1} ranks=${RANKS:-8} tp=${TP:-2}

exec "${PYTHON:-python}" -m torch.distributed.run --nnodes "$nodes" --node-rank "${NODE_RANK:-0}" \
    --master-addr "${MASTER_ADDR:-127.0.0.1}" --master-port "${MASTER_PORT:-29500}" --nproc-per-node "$ranks" \
    "$(dirname "$0")/../../pretrain_gpt.py" \
    --tensor-model-parallel-size "$tp" --sequence-parallel --ds-sequence-parallel-size $((nodes * ranks / tp)) \
    --ds-sequence-parallel-fpdt --ds-sequence-parallel-fpdt-chunk-size "${CHUNK:-65536}" \
    --ds-sequence-parallel-fpdt-offloading --recompute-granularity full --zero-stage 3 "$@"
