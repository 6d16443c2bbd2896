"""The table of features, and the covering arrays that stand for all their combinations.

A covering array is a short list of combinations in which every two choices that can go together do so at least once.
To test a new feature with all the others, add a row to one of the tables, such as

    "QK norm": switch("--qk-layernorm"),

If the feature changes what is computed, tests/reference.py must compute it too.
"""

import math
import random
from dataclasses import dataclass
from functools import cache
from itertools import combinations, product
from pathlib import Path


@dataclass(frozen=True, eq=False)
class Choice:
    name: str
    flags: str = ""
    ranks: int = 1  # multiplies the number of ranks
    slowdown: float = 1  # multiplies each rank's time, roughly
    needs: tuple[str, ...] = ()  # the names of other choices, one of which must be made too
    also_needs: tuple[str, ...] = ()  # and one of these
    is_exact: bool = True  # False if rounding would hide another feature's small error
    first_step: str = ""  # the flags of another layout, on two ranks, whose checkpoint the run resumes


class Table:
    """Features with their choices, and the covering arrays over them. No two choices have the same name."""

    def __init__(self, features):
        self.features = features
        self.choices = {choice.name: choice for choices in features.values() for choice in choices}
        self.feature_of = {choice.name: feature for feature, choices in features.items() for choice in choices}

    def by_feature(self, names):
        return {self.feature_of[name]: name for name in names}

    def ranks(self, names):
        return math.prod(self.choices[name].ranks for name in names)

    def is_possible(self, names, most_ranks):
        """Whether some combination on at most so many ranks makes all of these choices."""
        taken = self.by_feature(names)
        if len(taken) < len(names) or self.ranks(names) > most_ranks:
            return False
        needs = self._unmet_need(names)
        return not needs or any(self.is_possible([*names, needed], most_ranks) for needed in needs)

    def _unmet_need(self, names):
        """The choices of this table, one of which must still be made. Empty if the names need no other."""
        for name in names:
            for needs in (self.choices[name].needs, self.choices[name].also_needs):
                if needs and not any(needed in names for needed in needs):
                    return [needed for needed in needs if needed in self.choices]
        return []

    def allowed_pairs(self, features, most_ranks, without=()):
        """Of these features' choices, but for those named in `without`."""
        pairs = set()
        for first, second in combinations(features, 2):
            for one, other in product(self.features[first], self.features[second]):
                if self.is_possible([one.name, other.name], most_ranks):
                    pairs.add(frozenset([one.name, other.name]))
        return {pair for pair in pairs if pair.isdisjoint(without)}

    def checked_pairs(self, names):
        """The pairs that a test of this combination vouches for. In half precision, only the precision's own."""
        pairs = {frozenset(pair) for pair in combinations(names, 2)}
        inexact = {name for name in names if not self.choices[name].is_exact}
        return {pair for pair in pairs if pair & inexact} if inexact else pairs

    def covering_array(self, features, most_ranks=4, without=(), given=(), seed=0):
        """The lists of names that, with the `given` ones, check every allowed pair of these features' choices.

        Each is the one, among a few random candidates, that checks the most missing pairs for its time.
        """
        rng, rows = random.Random(seed), []
        pairs = self.allowed_pairs(features, most_ranks, without).difference(*map(self.checked_pairs, given))
        # A pair is worth the time of a run of its own, so the dear ones are placed first, and together.
        missing = {pair: self._time(pair) for pair in pairs}
        while missing:
            dearest = max(missing.values())
            starts = sorted(sorted(pair) for pair in missing if missing[pair] == dearest)
            candidates = [
                self._complete(start, features, missing, most_ranks, rng) for start in rng.choices(starts, k=8)
            ]
            best = max(candidates, key=lambda names: self._worth(names, missing))
            rows.append(best)
            for pair in self.checked_pairs(best):
                missing.pop(pair, None)
        return rows

    def _time(self, names):
        """Of the cheapest run with these choices, if one with the defaults takes 1."""
        if needs := self._unmet_need(names):
            return min(self._time([*names, needed]) for needed in needs)
        return self.ranks(names) * math.prod(self.choices[name].slowdown for name in names)

    def _worth(self, names, missing):
        overhead = 2  # the start of a run, and its reference
        return sum(missing.get(pair, 0) for pair in self.checked_pairs(names)) / (self._time(names) + overhead)

    def _complete(self, start, features, missing, most_ranks, rng):
        """Takes the other features in a random order, and for each the choice that makes the combination worth most."""
        names = list(start)
        rest = [feature for feature in features if feature not in self.by_feature(start)]
        for feature in rng.sample(rest, len(rest)):
            # An inexact choice would undo the pair that this combination is for.
            longer = [[*names, choice.name] for choice in self.features[feature] if choice.is_exact]
            possible = [each for each in longer if self.is_possible(each, most_ranks)]
            names = max(possible, key=lambda each: self._worth(each, missing))
        return names


def switch(flags, needs=()):
    """Off or on, and named after its first flag."""
    name = flags.split()[0].removeprefix("--")
    return Choice(f"no {name}"), Choice(name, flags, needs=needs)


def sizes(name, flag, *counts):
    return tuple(Choice(f"{name}{count}", f"{flag} {count}", ranks=count) for count in counts)


_ROTARY = "--use-rotary-position-embeddings"
_LLAMA = f"{_ROTARY} --normalization rmsnorm --swiglu --disable-bias-linear --untie-embeddings-and-output-weights"
_WINDOW = "--attention-window 4 --attention-window-layers 0"
_STRETCH = "--rope-scaling-factor 4 --rope-original-max-position-embeddings 8"
_HEADS = "--num-attention-heads 9 --num-key-value-heads 3"
# What each Hugging Face family adds. tests/checkpointing compares the same fields with transformers.
FAMILIES = {
    "qwen3": f"{_HEADS} {_LLAMA} --qk-layernorm --rope-scaling yarn {_STRETCH} --rope-beta-slow 0.05",
    "gemma3": f"--num-attention-heads 8 --num-key-value-heads 1 {_ROTARY} --normalization rmsnorm "
    "--disable-bias-linear --geglu --openai-gelu --qk-layernorm --norm-placement both --apply-layernorm-1p "
    f"--embedding-scale 5.5 --attention-scale 0.3 {_WINDOW} --rope-local-theta 50 "
    "--rope-scaling linear --rope-scaling-factor 4",
    "phi3": f"{_HEADS} {_LLAMA} --rotary-percent 0.75 --rope-scaling longrope {_STRETCH} "
    "--rope-short-factors 1 1.2 1.5 --rope-long-factors 1.5 3 4",
    "olmo3": f"{_HEADS} {_LLAMA} --qk-layernorm-all-heads --norm-placement after {_WINDOW}",
    "smollm3": f"{_HEADS} {_LLAMA} --layers-without-rotary 1",
    "gpt-neox": f"--num-attention-heads 9 {_ROTARY} --rotary-percent 0.25 --parallel-residual --no-bias-gelu-fusion "
    "--untie-embeddings-and-output-weights",
}
_FPDT = "--ds-sequence-parallel-fpdt --ds-sequence-parallel-fpdt-chunk-size"
_REPLICAS = ("dp2", "sp2", "sp4", "cp2")  # ZeRO has nothing to partition without them

# A feature's first choice is its default, which takes one rank and needs nothing.
# These decide what a model computes, and on which ranks.
STRUCTURE_FEATURES = {
    "variant": (
        Choice("gpt", "--num-attention-heads 8"),
        Choice("grouped", f"--num-attention-heads 8 --num-key-value-heads 2 {_ROTARY}"),
        Choice("llama", f"{_HEADS} {_LLAMA}"),
        *(Choice(name, flags) for name, flags in FAMILIES.items()),
    ),
    "QK norm": switch("--qk-layernorm"),
    "LoRA": switch("--lora-rank 3 --lora-alpha 12"),
    "tensor parallel": sizes("tp", "--tensor-model-parallel-size", 1, 2, 4),
    "Megatron sequence parallel": switch("--sequence-parallel", needs=("tp2", "tp4")),
    "Ulysses": sizes("sp", "--ds-sequence-parallel-size", 1, 2, 4),
    "context parallel": sizes("cp", "--context-parallel-size", 1, 2),
    "pipeline": sizes("pp", "--pipeline-model-parallel-size", 1, 2, 4),
}
# These decide when its steps are computed.
EXECUTION_FEATURES = {
    "FPDT": (
        Choice("no fpdt"),
        Choice("fpdt", f"{_FPDT} 5", slowdown=3),
        Choice("fpdt offloading", f"{_FPDT} 6 --ds-sequence-parallel-fpdt-offloading", slowdown=3),
    ),
    "recomputation": (
        Choice("no recomputation"),
        Choice("selective", "--recompute-granularity selective"),
        Choice("full", "--checkpoint-activations"),
    ),
    "recomputed layers": (
        Choice("each layer"),
        Choice("in pairs", "--recompute-num-layers 2", needs=("full",)),
        Choice("first layer", "--recompute-method block", needs=("full",)),
    ),
    "layer inputs on the host": switch("--checkpoint-in-cpu", needs=("full",)),
}
MODEL_FEATURES = STRUCTURE_FEATURES | EXECUTION_FEATURES
# These exist only in a training run.
RUN_FEATURES = {
    "interleaving": (
        Choice("1f1b"),
        Choice("interleaved", "--num-layers-per-virtual-pipeline-stage 1", slowdown=2, needs=("pp2",)),
    ),
    "data parallel": (Choice("dp1"), Choice("dp2", ranks=2)),
    "ZeRO": (
        Choice("zero0"),
        Choice("zero1", "--zero-stage 1", needs=_REPLICAS),
        Choice("zero2", "--zero-stage 2", needs=_REPLICAS),
        Choice("zero3", "--zero-stage 3", slowdown=2, needs=_REPLICAS),
    ),
    "optimizer offload": switch("--cpu-optimizer", needs=("zero1", "zero2", "zero3")),
    # Adam would hide a wrongly scaled gradient, and with a tiny epsilon it turns rounding noise into whole steps.
    "optimizer": (
        Choice("sgd", "--optimizer sgd --lr 0.1 --clip-grad 0.5"),
        Choice("adam", "--lr 0.01 --adam-eps 1e-3 --clip-grad 0.5"),
    ),
    "objective": (Choice("next token"), Choice("sft"), Choice("dpo", slowdown=2)),
    "packed documents": switch("--reset-attention-mask --reset-position-ids --eod-mask-loss", needs=("next token",)),
    "per-token loss": switch("--calculate-per-token-loss", needs=("reset-attention-mask",)),
    "precision": (
        Choice("fp32"),
        Choice("bf16", "--bf16", is_exact=False),
        Choice("fp16", "--fp16 --initial-loss-scale 1024", is_exact=False),
    ),
    "resuming": (
        Choice("from the start"),
        Choice("after tp2", first_step="--tensor-model-parallel-size 2"),
        Choice("after zero3", first_step="--ds-sequence-parallel-size 2 --zero-stage 3"),
    ),
}
_DROPLESS = "--disable-moe-token-dropping --disable-moe-top2-2nd-expert-sampling"
_SHARED = "--moe-ffn-hidden-size 22 --moe-shared-expert-intermediate-size 18 --moe-shared-expert-gate"
# These get runs of their own, for the pairs that the dense models' runs leave out.
EXPERT_FEATURES = {
    "experts": (
        Choice("dense"),
        Choice("top1", f"--num-experts 3 --expert-interval 1 {_DROPLESS}"),
        Choice("top2", f"--num-experts 5 --topk 2 {_SHARED} {_DROPLESS}"),
    ),
    "expert parallel": (
        Choice("ep1"),
        Choice("ep2", "--moe-expert-parallel-size 2", needs=_REPLICAS, also_needs=("top1", "top2")),
    ),
}
# So does this. Its first step has fewer tokens than some layouts have ranks.
CURRICULUM_LENGTHS = (3, 8, 13)
CURRICULUM_FEATURES = {
    "curriculum": (
        Choice("whole samples"),
        Choice("curriculum", f"--deepspeed_config {Path(__file__).parent}/curriculum.json", needs=("next token",)),
    ),
}
DENSE_FEATURES = MODEL_FEATURES | RUN_FEATURES
FEATURES = DENSE_FEATURES | EXPERT_FEATURES | CURRICULUM_FEATURES
TABLE = Table(FEATURES)
CHOICES = TABLE.choices
DEFAULTS = {feature: choices[0].name for feature, choices in FEATURES.items()}


class Combination:
    """One choice for each feature: those that are named, and the defaults of the rest."""

    def __init__(self, *names):
        self.names = tuple((DEFAULTS | TABLE.by_feature(names)).values())
        self.ranks = TABLE.ranks(self.names)

    def __str__(self):
        return " ".join(name for name in self.names if name not in DEFAULTS.values()) or "defaults"

    def choice(self, feature):
        return CHOICES[TABLE.by_feature(self.names)[feature]]

    def flags(self):
        return self._flags_of(self.names)

    def flags_without_layout(self):
        """Those that one process can take, which compute the same."""
        return self._flags_of(name for name in self.names if TABLE.is_possible([name], most_ranks=1))

    def _flags_of(self, names):
        stages = self.choice("pipeline").ranks * (2 if "interleaved" in self.names else 1)
        layers = stages + 1  # so that the stages differ in size
        return " ".join([f"--num-layers {layers}", *(CHOICES[name].flags for name in names)])


def covering_array(features, most_ranks=4, without=(), given=(), seed=0):
    table = Table({feature: FEATURES[feature] for feature in features})
    given = [[name for name in row.names if name in table.choices] for row in given]
    rows = table.covering_array(features, most_ranks, without, given, seed)
    return [Combination(*names) for names in rows]


FOUR_WAYS = [name for name, choice in CHOICES.items() if choice.ranks == 4]


@cache
def model_array(*left_out):
    """Over the model's features, but for those that a check cannot see.

    A split four ways meets only the structure, and leaves the families to the training runs.
    """
    features = [feature for feature in MODEL_FEATURES if feature not in left_out]
    narrow = covering_array(features, without=FOUR_WAYS)
    structure = [feature for feature in features if feature in STRUCTURE_FEATURES]
    return narrow + covering_array(structure, without=FAMILIES, given=narrow)


@cache
def expert_model_array(*left_out):
    """What `model_array` lacks for experts. The families and the splits four ways are left to the training runs."""
    features = [feature for feature in MODEL_FEATURES | EXPERT_FEATURES if feature not in left_out]
    return covering_array(features, without=[*FOUR_WAYS, *FAMILIES], given=model_array(*left_out))


# Each split four ways, the three splits at once, and ZeRO with a single replica.
FIXED_RUNS = [
    Combination("grouped", "tp4", "sequence-parallel", "full", "zero3", "cpu-optimizer"),
    Combination("llama", "sp4", "zero1", "adam", "reset-attention-mask", "after tp2"),
    Combination("pp4", "zero2"),
    Combination("llama", "tp2", "sp2", "pp2", "sequence-parallel", "zero1"),
    Combination("llama", "zero1"),
]
WIDEST_RUN = Combination("tp2", "sp2", "pp2", "sequence-parallel", "interleaved", "zero3")


@cache
def training_arrays():
    """The runs of `make test`, and those that add the pairs which need eight ranks or a split four ways."""
    narrow = FIXED_RUNS + covering_array(DENSE_FEATURES, without=FOUR_WAYS, given=FIXED_RUNS)
    return narrow, [WIDEST_RUN, *covering_array(DENSE_FEATURES, most_ranks=8, given=[*narrow, WIDEST_RUN])]


# With EP on two of four ranks, ZeRO has replicas to partition the experts over. The embeddings are tied.
FIXED_EXPERT_RUNS = [
    Combination("top2", "ep2", "dp2", "sp2", "zero3", "adam", "full", "cpu-optimizer"),
    Combination("top1", "ep2", "dp2", "pp2", "zero1", "bf16", "cpu-optimizer"),
    Combination("top2", "ep2", "sp2", "pp2", "zero2", "fp16"),
]


@cache
def expert_training_arrays():
    """What `training_arrays` lack for experts: the runs of `make test`, and the families and wide pairs."""
    narrow, wide = training_arrays()
    given, features = [*narrow, *FIXED_EXPERT_RUNS], DENSE_FEATURES | EXPERT_FEATURES
    quick = covering_array(features, without=[*FOUR_WAYS, *FAMILIES], given=given)
    return FIXED_EXPERT_RUNS + quick, covering_array(features, most_ranks=8, given=[*given, *wide, *quick])


_PACKED = ("reset-attention-mask", "calculate-per-token-loss")
FIXED_CURRICULUM_RUNS = [
    Combination("curriculum", "llama", "tp2", "sequence-parallel", "pp2", *_PACKED, "after zero3"),
    Combination("curriculum", "top2", "ep2", "sp2", "cp2", "fpdt", "zero1"),
]


@cache
def all_training_arrays():
    """The runs of `make test` and the slow ones, to which the curriculum adds most of its pairs."""
    narrow, wide = (dense + experts for dense, experts in zip(training_arrays(), expert_training_arrays(), strict=True))
    narrow += FIXED_CURRICULUM_RUNS
    return narrow, wide + covering_array(FEATURES, most_ranks=8, given=narrow + wide)
