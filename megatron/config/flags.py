"""Every command-line flag, and what Lockstep does with it.

A row is `kind(spellings, default, note)`. The default gives the type: `False` or `None` is a switch that turns
something on, `True` is one that turns it off, and a bare type takes a value and defaults to None. A built flag reaches
the config field that is named as its `dest`, so building a feature means changing its rows to `built`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from functools import partial
from typing import Any

from megatron.config.execution import ATTENTION_BACKENDS


class Kind(Enum):
    BUILT = "built"  # the note says what it does
    NO_OP = "no-op"  # the note says why it cannot change results
    SETTING = "setting"  # the note is the feature that it belongs to, which is off
    REFUSED = "refused"  # the note is the feature that is missing; the default value is accepted


@dataclass(frozen=True)
class Feature:
    """Something that Megatron-DeepSpeed has and Lockstep does not."""

    name: str
    way_out: str = "remove the flag"

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True, kw_only=True)
class Flag:
    kind: Kind
    names: tuple[str, ...]
    note: str | Feature
    dest: str
    default: Any
    type: Callable[[str], Any] | None  # None: a switch
    nargs: str | None = None
    choices: tuple[Any, ...] | None = None
    unbuilt_choices: Mapping[str, Feature] = field(default_factory=dict)

    def spell(self, value: Any) -> str:
        """The flag as it is typed to give it this value."""
        if self.type is None:
            return self.names[0]
        return " ".join([self.names[0], *map(str, value if isinstance(value, list) else [value])])

    def missing_feature(self, value: Any) -> Feature | None:
        """What would have to be built for this value to work."""
        if self.unbuilt_choices:
            return self.unbuilt_choices.get(value)
        if self.kind is not Kind.REFUSED or not isinstance(self.note, Feature):
            return None
        neutral = set(value) == set(self.default or ()) if isinstance(value, list) else value == self.default
        return None if neutral else self.note


def _row(kind: Kind, spellings: str, default: Any, note: str | Feature, **options: Any) -> Flag:
    names = tuple(spellings.split())
    stem = names[0].removeprefix("--no-" if default is True else "--")
    options.setdefault("dest", stem.lstrip("-").replace("-", "_"))
    if isinstance(default, type):
        options["type"], default = default, None
    options.setdefault("type", None if default is None or isinstance(default, bool) else type(default))
    return Flag(kind=kind, names=names, default=default, note=note, **options)


built, no_op, setting, refused = (partial(_row, kind) for kind in Kind)

ACTIVATION_MEMORY = Feature("splitting saved activations", "use --sequence-parallel or more recomputation")
ARCHITECTURE = Feature("this variant of the layer", "remove the flag to train a GPT or Llama layer")
AUTORESUME = Feature("the ADLR cluster's auto-resume", "use --exit-signal-handler with --save and --load")
BACKEND = Feature("this communication back end", "use nccl or gloo")
BERT = Feature("BERT", "train a GPT or Llama model")
BERT_TOKENIZER = Feature("BERT's tokenizer", "use HFTokenizer with --tokenizer-model")
CURRICULUM = Feature("curriculum learning and token dropping", "train at one --seq-length")
DATASET_ONLY = Feature("building datasets without training")
DISTILLATION = Feature("distillation", "remove the flag to train without a teacher")
EPOCHS = Feature("counting epochs", "give the run's length with --train-samples; the data repeats as needed")
FP8 = Feature("fp8 and Transformer Engine", "use --bf16")
INDEX_FILES = Feature("reading or returning sample indices", "remove the flag; the order follows from --seed")
INFERENCE = Feature("inference from the training program", "use --skip-train to evaluate")
INITIALIZATION = Feature("another initialisation", "remove the flag; --seed and --init-method-std set the weights")
LAZY_GROUPS = Feature("making process groups late")
MOE = Feature("mixture of experts", "train a dense model, with --num-experts 1")
PARAMETER_MEMORY = Feature("offloading or tiling parameters", "use --zero-stage 3 with --cpu-optimizer")
PATH_PREFIX = Feature("a prefix for data paths", "give whole paths in --data-path")
PRECISION = Feature("a precision for one part of the model", "remove the flag, or train in fp32")
PROFILING = Feature("profiling", "use --timing-log-level for the time of each phase")
RESET_ITERATION = Feature("restarting the count with the optimizer's state kept", "use --finetune")
RETRIEVAL = Feature("Retro and the retrievers", "train a GPT or Llama model")
T5 = Feature("T5", "use --num-layers and --seq-length for a GPT or Llama model")
VISION = Feature("vision models", "train a GPT or Llama model")
ZERO_BUBBLE = Feature("the zero-bubble schedule", "use --num-layers-per-virtual-pipeline-stage for a smaller bubble")
ZERO_COUNT = Feature("counting zeros in the gradient")

_ATTENTION = "Attention is always fused; --attention-backend chooses the kernel"
_BUFFERS = "It only tunes buffers, copies or overlap"
_DATA_FILES = "Datasets are always memory-mapped"
_ENGINE = "Every run uses one engine, with torch's optimizers"
_FUSION = "It only chooses whether operations are fused"
_LAYOUT = "Weights, checkpoints and results are the same in every layout"
_LAUNCHER = "The rank comes from the launcher's environment"
_SOFTMAX = "Attention's softmax is always computed in fp32"


def _renamed(successor: str) -> Feature:
    return Feature("an obsolete spelling", f"use {successor}")


# fmt: off
SECTIONS: Mapping[str, tuple[Flag, ...]] = {
    "Model": (
        built("--num-layers", int, "Transformer layers (required)"),
        built("--encoder-num-layers", int, "The same as --num-layers"),
        built("--hidden-size", int, "Width of the residual stream (required)"),
        built("--ffn-hidden-size", int, "Width of the MLP: 4h, or with SwiGLU 8h/3 rounded down to a multiple of 64"),
        built("--num-attention-heads", int, "Query heads (required)"),
        built("--num-key-value-heads", int, "K/V heads, if fewer than the query heads"),
        built("--kv-channels", int, "Size of a head, if not the hidden size over the query heads"),
        built("--max-position-embeddings", int, "Longest sequence (required with learned positions)"),
        built("--use-rotary-position-embeddings", False, "Rotary positions in place of learned ones"),
        built("--rotary-position-embeddings-theta", 10000.0, "Base of the rotary angles", dest="rope_theta"),
        built("--rotary-percent", 1.0, "Fraction of each head that rotates"),
        built("--no-position-embedding", True, "No learned positions", dest="add_position_embedding"),
        built("--make-vocab-size-divisible-by", 128, "Pad the embedding's rows to a multiple of this"),
        built("--normalization", "layernorm", "Kind of norm", choices=("layernorm", "rmsnorm")),
        built("--layernorm-epsilon", 1e-5, "Epsilon of either norm"),
        built("--swiglu", False, "A gated SiLU MLP"),
        built("--openai-gelu", False, "The tanh form of GELU, whatever the other flags say"),
        built("--no-bias-gelu-fusion", True, "Exact GELU in place of the tanh form"),
        built("--disable-bias-linear", True, "No biases in linear layers, and exact GELU", dest="add_bias_linear"),
        built("--untie-embeddings-and-output-weights", False, "Give the output layer weights of its own"),
        built("--attention-dropout", 0.1, "Dropout on attention probabilities"),
        built("--hidden-dropout", 0.1, "Dropout on embeddings and on each residual branch"),
        built("--init-method-std", 0.02, "Standard deviation of the initial weights"),
        built("--attention-backend", "auto", "The fastest kernels that have been measured; or only torch's; or "
              "Lockstep's own on a GPU; or plain matrix products", choices=ATTENTION_BACKENDS),
        built("--no-fused-kernels", True, "On a GPU, use torch's operators for norms, rotary, SwiGLU and the loss"),
        built("--compile", False, "Compile each layer with torch.compile"),
        no_op("--disable-mem-efficient-ln", True, _FUSION, dest="mem_efficient_ln"),
        no_op("--no-masked-softmax-fusion", True, _FUSION),
        no_op("--no-bias-dropout-fusion", True, _FUSION),
        no_op("--no-persist-layer-norm", False, _FUSION),
        no_op("--no-gradient-accumulation-fusion", True, _FUSION),
        no_op("--use-flash-attn --use-flash-attn-v1", False, _ATTENTION, dest="use_flash_attn_v1"),
        no_op("--use-flash-attn-v2", False, _ATTENTION),
        no_op("--use-flash-attn-triton", False, _ATTENTION),
        no_op("--use-flash-attn-builder", False, _ATTENTION),
        no_op("--use-cpu-initialization", None, _LAYOUT),
        refused("--apply-layernorm-1p", False, ARCHITECTURE),
        refused("--apply-residual-connection-post-layernorm", False, ARCHITECTURE),
        refused("--squared-relu", False, ARCHITECTURE),
        refused("--onnx-safe", bool, ARCHITECTURE),
        refused("--data-parallel-random-init", False, INITIALIZATION),
        refused("--init-method-xavier-uniform", False, INITIALIZATION),
        refused("--no-initialization", True, INITIALIZATION, dest="perform_initialization"),
    ),
    "Precision": (
        built("--fp16", False, "Train in float16, with loss scaling"),
        built("--bf16", False, "Train in bfloat16"),
        built("--loss-scale", float, "A fixed loss scale; without it, or at 0, the scale is dynamic"),
        built("--initial-loss-scale", 2**32, "First dynamic scale, a power of two", type=float),
        built("--min-loss-scale", 1.0, "Lowest dynamic scale, a whole number"),
        built("--loss-scale-window", 1000, "Updates without overflow before the scale doubles", type=float),
        built("--hysteresis", 2, "Overflows before the scale halves"),
        built("--accumulate-allreduce-grads-in-fp32", False, "Sum half-precision gradients in fp32. That is done "
              "anyway, unless the JSON's grad_accum_dtype names a half precision"),
        no_op("--no-query-key-layer-scaling", True, _SOFTMAX, dest="apply_query_key_layer_scaling"),
        no_op("--attention-softmax-in-fp32", False, _SOFTMAX),
        refused("--embedding-weights-in-fp32", False, PRECISION),
        refused("--fp32-residual-connection", False, PRECISION),
        refused("--fp16-lm-cross-entropy", False, PRECISION),
        refused("--fp8-e4m3", False, FP8),
        refused("--fp8-hybrid", False, FP8),
        refused("--transformer-impl", "local", FP8, choices=("local", "transformer_engine")),
        setting("--no-fp8-wgrad", True, FP8),
        setting("--fp8-margin", 0, FP8),
        setting("--fp8-interval", 1, FP8),
        setting("--fp8-amax-history-len", 1, FP8),
        setting("--fp8-amax-compute-algo", "most_recent", FP8, choices=("most_recent", "max")),
    ),
    "Recomputation": (
        built("--recompute-granularity", str, "Whole layers, or just MLP activations", choices=("full", "selective")),
        built("--recompute-method", str, "Every layer, in groups, or the first few", choices=("uniform", "block")),
        built("--recompute-num-layers", 1, "Layers in a group (uniform), or layers that are recomputed (block)"),
        built("--recompute-activations", False, "The same as --recompute-granularity selective"),
        built("--checkpoint-activations", False, "The same as --recompute-granularity full"),
        built("--checkpoint-num-layers", 1, "The same as --recompute-num-layers"),
        no_op("--deepspeed-activation-checkpointing", False, _ENGINE),
        no_op("--contigious-checkpointing", False, _BUFFERS),
        no_op("--synchronize-each-layer", False, _BUFFERS),
        built("--checkpoint-in-cpu", False, "Keep the inputs of recomputed layers in host memory"),
        refused("--partition-activations", False, ACTIVATION_MEMORY),
        refused("--distribute-saved-activations", False, ACTIVATION_MEMORY),
        refused("--distribute-checkpointed-activations", False, ACTIVATION_MEMORY),
    ),
    "Parallelism": (
        built("--tensor-model-parallel-size", 1, "Ranks that split each layer's weights (TP)"),
        built("--sequence-parallel", False, "Split norms and dropout along the sequence over the TP ranks"),
        built("--ds-sequence-parallel-size", 1, "Ranks that split the sequence with Ulysses (SP)"),
        built("--distributed-backend", str, "Without it, nccl if each rank has a GPU of its own, else gloo",
              choices=("nccl", "gloo", "ccl", "hccl"), unbuilt_choices={"ccl": BACKEND, "hccl": BACKEND}),
        built("--distributed-timeout-minutes", 10.0, "How long a collective may wait"),
        no_op("--local-rank --local_rank", int, _LAUNCHER),
        no_op("--no-pipeline-parallel", False, _ENGINE),
        no_op("--DDP-impl", "local", _ENGINE, choices=("local", "torch", "FSDP")),
        no_op("--force-ds-sequence-parallel", False, _LAYOUT),
        no_op("--no-async-tensor-model-parallel-allreduce", True, _BUFFERS),
        no_op("--no-contiguous-buffers-in-local-ddp", True, _BUFFERS, dest="use_contiguous_buffers_in_local_ddp"),
        no_op("--empty-unused-memory-level", 0, _BUFFERS, choices=(0, 1, 2)),
        refused("--model-parallel-size", int, _renamed("--tensor-model-parallel-size")),
        refused("--lazy-mpu-init", bool, LAZY_GROUPS),
        built("--ds-sequence-parallel-fpdt", False, "Run each layer a chunk of the sequence at a time (FPDT)"),
        built("--ds-sequence-parallel-fpdt-chunk-size", 65536, "Tokens in one of FPDT's chunks, over all SP ranks"),
        built("--ds-sequence-parallel-fpdt-offloading", False, "Keep FPDT's chunks and layer inputs in host memory"),
        built("--pipeline-model-parallel-size", 1, "Ranks that split the layers (PP), on the 1F1B schedule"),
        built("--num-layers-per-virtual-pipeline-stage", int, "Interleave stages of at least this many layers"),
        setting("--pipeline-model-parallel-split-rank", int, T5),
        no_op("--overlap-p2p-communication", False, _BUFFERS, dest="overlap_p2p_comm"),
        no_op("--no-scatter-gather-tensors-in-pipeline", True, _BUFFERS),
        no_op("--use-ring-exchange-p2p", False, _BUFFERS),
        no_op("--standalone-embedding-stage", False, _LAYOUT),
        refused("--enable-zbh1-pipeline", False, ZERO_BUBBLE),
        setting("--enable-zbh1-exact-semantics", False, ZERO_BUBBLE),
    ),
    "DeepSpeed and ZeRO": (
        built("--deepspeed", False, "Make ZeRO stage 1 the default"),
        built("--deepspeed_config", str, "A DeepSpeed JSON file, whole or partial"),
        built("--deepscale", False, "The same as --deepspeed"),
        built("--deepscale_config", str, "The same as --deepspeed_config"),
        built("--zero-stage", int, "0 to 3; without it, 1 with --deepspeed or --cpu-optimizer, else 0"),
        built("--use-distributed-optimizer", False, "Split the optimizer's state: ZeRO stage 1 at least"),
        built("--cpu-optimizer", False, "Keep and update the optimizer's state on the CPU"),
        built("--zero-reduce-scatter", False, "DeepSpeed's reduce_scatter"),
        built("--zero-contigious-gradients", False, "DeepSpeed's contiguous_gradients"),
        built("--zero-reduce-bucket-size", 0, "DeepSpeed's reduce_bucket_size; 0 follows the model's size"),
        built("--zero-allgather-bucket-size", 0, "DeepSpeed's allgather_bucket_size; 0 keeps its default"),
        no_op("--use-pin-memory", False, _BUFFERS),
        refused("--remote-device", "none", PARAMETER_MEMORY, choices=("none", "cpu", "nvme")),
        refused("--scattered-embeddings", False, PARAMETER_MEMORY),
        refused("--split-transformers", False, PARAMETER_MEMORY),
        refused("--memory-centric-tiled-linear", False, PARAMETER_MEMORY),
        setting("--tile-factor", 1, PARAMETER_MEMORY),
    ),
    "Optimizer": (
        built("--optimizer", "adam", "adam has decoupled weight decay (AdamW)", choices=("adam", "sgd")),
        built("--optimizer-backend", "torch", "Whose Adam: torch's fused one, or NVIDIA apex's",
              choices=("torch", "apex")),
        built("--adam-beta1", 0.9, "Decay of the mean gradient"),
        built("--adam-beta2", 0.999, "Decay of the mean squared gradient"),
        built("--adam-eps", 1e-8, "Added to Adam's denominator"),
        built("--sgd-momentum", 0.9, "Momentum of SGD"),
        built("--clip-grad", 1.0, "Largest global gradient norm; 0 turns clipping off"),
        no_op("--cpu_torch_adam", False, _ENGINE),
        no_op("--ds_fused_adam", False, _ENGINE),
    ),
    "Batches and length": (
        built("--micro-batch-size", int, "Samples in one forward pass of one data-parallel rank (required)"),
        built("--global-batch-size", int, "Samples in one update; without it, one micro-batch on each rank"),
        built("--rampup-batch-size", int, "START STEP SAMPLES: grow the global batch over SAMPLES", nargs="*"),
        built("--train-iters", int, "Length of the run in iterations"),
        built("--train-samples", int, "Length of the run in samples"),
        built("--train-tokens", int, "Length of the run in tokens, or a limit on either length above"),
        refused("--batch-size", int, _renamed("--micro-batch-size")),
        refused("--train-data-exact-num-epochs", int, EPOCHS),
        no_op("--repeated-dataloader", False, "The data always repeats as needed"),
        refused("--random-ltd", False, CURRICULUM),
        refused("--data-efficiency-curriculum-learning", False, CURRICULUM),
    ),
    "Learning rate and weight decay": (
        built("--lr", float, "Peak learning rate (required)"),
        built("--min-lr", 0.0, "Where the decay ends"),
        built("--lr-decay-style", "linear", "Shape of the decay",
              choices=("constant", "linear", "cosine", "inverse-square-root")),
        built("--lr-decay-iters", int, "End of the decay in iterations, if not the run's end"),
        built("--lr-decay-samples", int, "End of the decay in samples"),
        built("--lr-decay-tokens", int, "End of the decay in tokens"),
        built("--lr-warmup-fraction", float, "Warm-up as a fraction of the decay's iterations or samples"),
        built("--lr-warmup-iters", 0, "Warm-up in iterations"),
        built("--lr-warmup-samples", 0, "Warm-up in samples"),
        built("--lr-warmup-tokens", int, "Warm-up in tokens"),
        built("--weight-decay", 0.01, "Weight decay, when it is constant"),
        built("--weight-decay-incr-style", "constant", "Shape of its rise", choices=("constant", "linear", "cosine")),
        built("--start-weight-decay", float, "Where a rising weight decay starts"),
        built("--end-weight-decay", float, "Where it ends"),
        built("--override-opt_param-scheduler", False, "On resuming, follow the flags' schedule"),
        built("--use-checkpoint-opt_param-scheduler", False, "On resuming, follow the checkpoint's schedule"),
        refused("--warmup", int, _renamed("--lr-warmup-fraction")),
    ),
    "Data": (
        built("--seq-length", int, "Tokens in a sample (required)"),
        built("--encoder-seq-length", int, "The same as --seq-length"),
        built("--data-path", str, "A dataset's prefix, or WEIGHT PREFIX pairs to blend", nargs="*"),
        built("--split", "969, 30, 1", "Shares of --data-path for training, validation and test"),
        built("--train-data-path", str, "Training data, in place of --data-path", nargs="*"),
        built("--valid-data-path", str, "Validation data, in place of --data-path", nargs="*"),
        built("--test-data-path", str, "Test data, in place of --data-path", nargs="*"),
        built("--data-cache-path", str, "Folder for the sample indices"),
        built("--dataloader-type", str, "Read once in order, or reshuffle each epoch", choices=("single", "cyclic")),
        built("--no-data-sharding", True, "With cyclic, shuffle across ranks and not within each rank's share"),
        built("--num-workers", 2, "Loader processes on each rank"),
        built("--reset-position-ids", False, "Restart positions at each document"),
        built("--reset-attention-mask", False, "Keep attention within each document"),
        built("--eod-mask-loss", False, "Take no loss at end-of-document tokens"),
        built("--calculate-per-token-loss", False, "Each target of the global batch weighs the same. Without it, each "
              "micro-batch does"),
        no_op("--data-impl", "infer", _DATA_FILES, choices=("mmap", "infer")),
        no_op("--mmap-warmup", False, _DATA_FILES),
        refused("--aml-data-download-path", str, PATH_PREFIX),
        refused("--use-dataset-only", False, DATASET_ONLY, type=bool),
        refused("--return-data-index", False, INDEX_FILES),
        refused("--train-idx-path", str, INDEX_FILES),
        refused("--train-desc-path", str, INDEX_FILES),
        refused("--train-doc-idx-path", str, INDEX_FILES),
        refused("--train-sample-idx-path", str, INDEX_FILES),
        refused("--train-shuffle-idx-path", str, INDEX_FILES),
    ),
    "Tokenizer": (
        built("--tokenizer-type", str, "Without it, GPT2BPETokenizer",
              choices=("GPT2BPETokenizer", "SentencePieceTokenizer", "GPTSentencePieceTokenizer", "HFTokenizer",
                       "NullTokenizer", "ByteTokenizer", "BertWordPieceLowerCase", "BertWordPieceCase"),
              unbuilt_choices={"BertWordPieceLowerCase": BERT_TOKENIZER, "BertWordPieceCase": BERT_TOKENIZER}),
        built("--vocab-file", str, "GPT-2's vocabulary"),
        built("--merge-file", str, "GPT-2's merges"),
        built("--tokenizer-model", str, "A SentencePiece file, or a Hugging Face folder or name"),
        built("--vocab-size", int, "NullTokenizer's ids, not counting end-of-document"),
        built("--vocab-extra-ids", 0, "Sentinel tokens added to SentencePieceTokenizer"),
        built("--trust-remote-code", False, "Let HFTokenizer run the code that comes with it"),
    ),
    "Validation and stopping": (
        built("--seed", 1234, "Seed of the weights, dropout and sample order"),
        built("--eval-iters", 100, "Global batches in each validation; 0 turns it off"),
        built("--eval-interval", 1000, "Iterations between validations"),
        built("--skip-train", False, "Only validate and test"),
        built("--exit-interval", int, "Stop when the iteration is a multiple of this"),
        built("--exit-duration-in-mins", float, "Stop after this many minutes"),
        built("--exit-signal-handler", False, "Stop cleanly on SIGTERM"),
        built("--kill-switch-file", str, "Stop when this file exists"),
        refused("--adlr-autoresume", False, AUTORESUME),
        setting("--adlr-autoresume-interval", 1000, AUTORESUME),
    ),
    "Checkpoints": (
        built("--save", str, "Folder to save checkpoints in"),
        built("--save-interval", int, "Iterations between checkpoints"),
        built("--keep-checkpoints", int, "Once a save is whole, remove all but this many of the newest"),
        built("--async-save", False, "Copy the state to host memory, and write it while training goes on"),
        built("--no-save-optim", None, "Leave out the optimizer's state"),
        built("--no-save-rng", None, "Leave out the random state"),
        built("--load", str, "Folder to resume from"),
        built("--load-tag", str, "Which checkpoint in it, if not the latest"),
        built("--no-load-optim", None, "Start the optimizer afresh"),
        built("--no-load-rng", None, "Start the random state afresh"),
        built("--no-load-lr-state", False, "Start the schedule afresh"),
        built("--finetune", False, "Load only the weights, and start at iteration 0"),
        built("--exit-on-missing-checkpoint", False, "Stop if --load holds no checkpoint"),
        no_op("--universal-checkpoint", False, _LAYOUT),
        built("--qkv-layout", str, "How a Megatron-DeepSpeed checkpoint is read, if its clues mislead",
              choices=("interleaved", "concatenated", "by-channel")),
        no_op("--use-checkpoint-args", False, "Model flags that you leave out always come from the checkpoint"),
        refused("--reset-iteration", False, RESET_ITERATION),
    ),
    "Logging": (
        built("--log-interval", 100, "Iterations between log lines"),
        built("--log-params-norm", False, "Also log the norm of the weights"),
        built("--tensorboard-dir", str, "Folder for TensorBoard's events"),
        built("--tensorboard-log-interval", 1, "Iterations between TensorBoard's points"),
        built("--tensorboard-queue-size", 1000, "Events that may wait to be written"),
        built("--log-timers-to-tensorboard", False, "Add the time per iteration"),
        built("--log-batch-size-to-tensorboard", False, "Add the global batch size"),
        built("--log-validation-ppl-to-tensorboard", False, "Add the validation perplexity"),
        built("--log-optimizer-states-to-tensorboard", False, "Add norms of the optimizer's state"),
        built("--log-memory-to-tensorboard", False, "Add the memory in use"),
        built("--log-world-size-to-tensorboard", False, "Add the number of ranks"),
        built("--no-log-learnig-rate-to-tensorboard", True, "Leave out the learning rate",
              dest="log_learning_rate_to_tensorboard"),
        built("--no-log-loss-scale-to-tensorboard", True, "Leave out fp16's loss scale"),
        refused("--log-num-zeros-in-grad", False, ZERO_COUNT),
        built("--timing-log-level", 0, "Print the time of a step's phases (1) and their parts (2)", choices=(0, 1, 2)),
        built("--timing-log-option", "minmax", "Which ranks' times to print", choices=("max", "minmax", "all")),
        no_op("--no-barrier-with-level-1-timing", True, "The loop's timers never wait for other ranks",
              dest="barrier_with_L1_time"),
        refused("--profile", str, PROFILING, choices=("pt", "pt-full")),
        refused("--profile-backward", False, PROFILING),
        setting("--profile_steps", "2,3", PROFILING),
        setting("--profile-ranks", int, PROFILING, nargs="+"),
        built("--wandb-project", "", "Send TensorBoard's scalars to this Weights & Biases project"),
        built("--wandb-exp-name", "", "The run's name there"),
        built("--wandb-save-dir", "", "Where it keeps its files, if not in --save or else the working folder"),
    ),
    "Other models and programs": (
        refused("--num-experts", [1], MOE, type=int, nargs="+"),
        refused("--num-experts-switch", int, MOE),
        setting("--mlp-type", "standard", MOE),
        setting("--topk", 1, MOE),
        setting("--expert-interval", 2, MOE),
        setting("--disable-moe-token-dropping", True, MOE, dest="moe_token_dropping"),
        setting("--moe-train-capacity-factor", 1.0, MOE),
        setting("--moe-eval-capacity-factor", 1.0, MOE),
        setting("--moe-min-capacity", 4, MOE),
        setting("--moe-loss-coeff", 0.1, MOE),
        setting("--create-moe-param-group", False, MOE),
        setting("--disable-moe-top2-2nd-expert-sampling", True, MOE, dest="moe_top2_2nd_expert_sampling"),
        setting("--use-tutel", False, MOE),
        setting("--enable-expert-tensor-parallelism", False, MOE),
        setting("--moe-expert-parallel-size", 1, MOE),
        refused("--mos", False, DISTILLATION),
        refused("--kd", False, DISTILLATION),
        setting("--num-layers-teacher", int, DISTILLATION),
        setting("--num-experts-teacher", [1], DISTILLATION, type=int, nargs="+"),
        setting("--hidden-size-teacher", int, DISTILLATION),
        setting("--num-attention-heads-teacher", int, DISTILLATION),
        setting("--kd-alpha-ce", 1.0, DISTILLATION),
        setting("--kd-beta-ce", 1.0, DISTILLATION),
        setting("--kd-temp", 1.0, DISTILLATION),
        setting("--load-teacher", str, DISTILLATION),
        refused("--inference", False, INFERENCE),
        refused("--ds-inference", False, INFERENCE),
        setting("--inference-batch-times-seqlen-threshold", 512, INFERENCE),
        setting("--max-tokens-to-oom", 12000, INFERENCE),
        refused("--decoder-num-layers", int, T5),
        refused("--decoder-seq-length", int, T5),
        refused("--bert-load", str, BERT),
        refused("--output-bert-embeddings", False, BERT),
        setting("--bert-no-binary-head", True, BERT, dest="bert_binary_head"),
        setting("--bert-embedder-type", "megatron", BERT, choices=("megatron", "huggingface")),
        setting("--mask-prob", 0.15, BERT),
        setting("--short-seq-prob", 0.1, BERT),
        refused("--retro-add-retriever", False, RETRIEVAL),
        refused("--retro-workdir", str, RETRIEVAL),
        refused("--ict-load", str, RETRIEVAL),
        setting("--retro-cyclic-train-iters", int, RETRIEVAL),
        setting("--retro-encoder-layers", 2, RETRIEVAL),
        setting("--retro-encoder-hidden-dropout", 0.1, RETRIEVAL),
        setting("--retro-encoder-attention-dropout", 0.1, RETRIEVAL),
        setting("--retro-num-neighbors", 2, RETRIEVAL),
        setting("--retro-num-retrieved-chunks", 2, RETRIEVAL),
        setting("--retro-return-doc-ids", False, RETRIEVAL),
        setting("--retriever-seq-length", 256, RETRIEVAL),
        setting("--retriever-report-topk-accuracies", [], RETRIEVAL, type=int, nargs="+"),
        setting("--retriever-score-scaling", False, RETRIEVAL),
        setting("--sample-rate", 1.0, RETRIEVAL),
        setting("--ict-head-size", int, RETRIEVAL),
        setting("--biencoder-projection-dim", 0, RETRIEVAL),
        setting("--biencoder-shared-query-context-model", False, RETRIEVAL),
        setting("--titles-data-path", str, RETRIEVAL),
        setting("--query-in-block-prob", 0.1, RETRIEVAL),
        setting("--use-one-sent-docs", False, RETRIEVAL),
        setting("--evidence-data-path", str, RETRIEVAL),
        setting("--block-data-path", str, RETRIEVAL),
        setting("--embedding-path", str, RETRIEVAL),
        setting("--indexer-batch-size", 128, RETRIEVAL),
        setting("--indexer-log-interval", 1000, RETRIEVAL),
        refused("--vision-pretraining", False, VISION),
        setting("--vision-pretraining-type", "classify", VISION, choices=("classify", "inpaint", "dino")),
        setting("--vision-backbone-type", "vit", VISION, choices=("vit", "mit", "swin")),
        setting("--swin-backbone-type", "tiny", VISION, choices=("tiny", "base", "h3")),
        setting("--num-classes", 1000, VISION),
        setting("--img-h", 224, VISION),
        setting("--img-w", 224, VISION),
        setting("--num-channels", 3, VISION),
        setting("--patch-dim", 16, VISION),
        setting("--classes-fraction", 1.0, VISION),
        setting("--data-per-class-fraction", 1.0, VISION),
        setting("--head-lr-mult", 1.0, VISION),
        setting("--mask-type", "random", VISION, choices=("random", "row")),
        setting("--mask-factor", 1.0, VISION),
        setting("--iter-per-epoch", 1250, VISION),
        setting("--dino-local-img-size", 96, VISION),
        setting("--dino-local-crops-number", 10, VISION),
        setting("--dino-head-hidden-size", 2048, VISION),
        setting("--dino-bottleneck-size", 256, VISION),
        setting("--dino-freeze-last-layer", 1.0, VISION),
        setting("--dino-norm-last-layer", False, VISION),
        setting("--dino-warmup-teacher-temp", 0.04, VISION),
        setting("--dino-teacher-temp", 0.07, VISION),
        setting("--dino-warmup-teacher-temp-epochs", 30, VISION),
    ),
}
# fmt: on

FLAGS: Mapping[str, Flag] = {flag.dest: flag for section in SECTIONS.values() for flag in section}
