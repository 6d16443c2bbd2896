#!/usr/bin/env bash
# Goes on pretraining SmolLM2-135M on plain text over 2 Ulysses ranks, straight from the hub, and exports it for
# transformers. Its 9 query and 3 K/V heads do not divide by 2, and need not.
# To fine-tune on conversations with the `finetune` command, see examples/finetune/ instead.
#
#   finetune_smollm2.sh FOLDER [CORPUS.jsonl [FLAGS]]
#
# Without a corpus it learns from Python's own documentation. FLAGS go to pretrain_gpt.py, and override those below.
set -euo pipefail
folder=${1:?usage: $0 FOLDER [CORPUS.jsonl [FLAGS]]} corpus=${2:-$1/docs.jsonl}
python=${PYTHON:-python} model=HuggingFaceTB/SmolLM2-135M

mkdir -p "$folder"
if [ $# -lt 2 ]; then
    "$python" -c 'import json, pydoc_data.topics as docs
for text in docs.topics.values(): print(json.dumps({"text": text}))' >"$corpus"
fi
"$python" -m megatron preprocess --input "$corpus" --output-prefix "$folder/corpus" --append-eod \
    --tokenizer-type HFTokenizer --tokenizer-model $model

# The model's shape, dropout and tokenizer come from the checkpoint.
"$python" -m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2 -m megatron pretrain \
    --load $model --finetune --save "$folder/checkpoints" --ds-sequence-parallel-size 2 --zero-stage 1 \
    --data-path "$folder/corpus_text_document" --split 95,5,0 --seq-length 256 --micro-batch-size 1 \
    --train-iters 10 --lr 1e-4 --lr-warmup-iters 1 \
    --log-interval 1 --eval-interval 5 --eval-iters 2 "${@:3}"

"$python" -m megatron convert --input "$folder/checkpoints" --output "$folder/huggingface" --to hf
"$python" -c 'import sys, transformers
print(transformers.pipeline("text-generation", sys.argv[1])("The return statement", max_new_tokens=40)[0]["generated_text"])
' "$folder/huggingface"
