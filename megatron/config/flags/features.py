"""What Megatron-DeepSpeed has and Lockstep does not, each with what to do in its place."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Feature:
    name: str
    way_out: str = "remove the flag"

    def __str__(self) -> str:
        return self.name


ACTIVATION_MEMORY = Feature("splitting saved activations", "use --sequence-parallel or more recomputation")
ARCHITECTURE = Feature("this variant of the layer", "remove the flag to train a GPT or Llama layer")
AUTORESUME = Feature("the ADLR cluster's auto-resume", "use --exit-signal-handler with --save and --load")
BACKEND = Feature("this communication back end", "use nccl or gloo")
BERT = Feature("BERT", "train a GPT or Llama model")
BERT_TOKENIZER = Feature("BERT's tokenizer", "use HFTokenizer with --tokenizer-model")
CURRICULUM = Feature("data efficiency and random token dropping", "use curriculum_learning in the DeepSpeed JSON")
DATASET_ONLY = Feature("building datasets without training")
DISTILLATION = Feature("distillation", "remove the flag to train without a teacher")
EPOCHS = Feature("counting epochs", "give the run's length with --train-samples; the data repeats as needed")
FP8 = Feature("fp8 and Transformer Engine", "use --bf16")
INDEX_FILES = Feature("reading or returning sample indices", "remove the flag; the order follows from --seed")
INFERENCE = Feature("inference from the training program", "use --skip-train to evaluate")
INITIALIZATION = Feature("another initialisation", "remove the flag; --seed and --init-method-std set the weights")
LAZY_GROUPS = Feature("making process groups late")
PARAMETER_MEMORY = Feature("offloading or tiling parameters", "use --zero-stage 3 with --cpu-optimizer")
PRECISION = Feature("a precision for one part of the model", "remove the flag, or train in fp32")
PROFILING = Feature("profiling", "use --timing-log-level for the time of each phase")
RESET_ITERATION = Feature("restarting the count with the optimizer's state kept", "use --finetune")
RETRIEVAL = Feature("Retro and the retrievers", "train a GPT or Llama model")
SWITCH = Feature("the Switch Transformer's own expert layer", "use --num-experts with --expert-interval 1")
T5 = Feature("T5", "use --num-layers and --seq-length for a GPT or Llama model")
VISION = Feature("vision models", "train a GPT or Llama model")
ZERO_COUNT = Feature("counting zeros in the gradient")


def renamed(successor: str) -> Feature:
    return Feature("an obsolete spelling", f"use {successor}")
