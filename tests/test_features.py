from itertools import combinations, product

import pytest

from tests import features
from tests.features import CHOICES, FEATURES, MODEL_FEATURES, TABLE, Combination


def is_allowed(row, most_ranks):
    needs = [names for name in row.names for names in (CHOICES[name].needs, CHOICES[name].also_needs) if names]
    return row.ranks <= most_ranks and all(set(names) & set(row.names) for names in needs)


def pairs_in(rows):
    return {frozenset(pair) for row in rows for pair in combinations(row.names, 2)}


def test_each_choice_has_a_name_of_its_own_and_each_default_can_always_be_made():
    assert len(CHOICES) == sum(map(len, FEATURES.values()))
    assert all(needed in CHOICES for choice in CHOICES.values() for needed in choice.needs + choice.also_needs)
    assert is_allowed(Combination(), most_ranks=1)


def test_the_allowed_pairs_are_those_that_trying_every_combination_finds():
    bound = ["tensor parallel", "Ulysses", "pipeline", "data parallel", "Megatron sequence parallel", "ZeRO"]
    bound += ["context parallel", "interleaving", "optimizer offload", "experts", "expert parallel"]
    found = set()
    for choices in product(*(FEATURES[feature] for feature in bound)):
        names = [choice.name for choice in choices]
        if is_allowed(Combination(*names), most_ranks=4):
            found.update(map(frozenset, combinations(names, 2)))
    assert TABLE.allowed_pairs(bound, 4) == found


@pytest.mark.parametrize("is_slow", [False, True])
def test_the_training_runs_cover_every_allowed_pair_and_in_fp32_unless_it_holds_a_precision(is_slow):
    narrow, wide = features.all_training_arrays()
    rows, most_ranks, without = (narrow + wide, 8, []) if is_slow else (narrow, 4, features.FOUR_WAYS)
    assert all(is_allowed(row, most_ranks) for row in rows if row not in features.FIXED_RUNS)
    assert {name for row in rows for name in row.names} == set(CHOICES)
    allowed = TABLE.allowed_pairs(FEATURES, most_ranks, without)
    if not is_slow:
        allowed -= {frozenset(pair) for pair in product(features.FAMILIES, ["top1", "top2", "ep2"])}
        allowed = {pair for pair in allowed if "curriculum" not in pair}
    assert allowed <= pairs_in(rows)
    without_halves = {pair for pair in allowed if not pair & {"bf16", "fp16"}}
    assert without_halves <= pairs_in(row for row in rows if "fp32" in row.names)


def test_the_models_cover_every_allowed_pair():
    rows = features.model_array("pipeline")
    assert all(is_allowed(row, most_ranks=4) for row in rows)
    assert TABLE.allowed_pairs(MODEL_FEATURES.keys() - {"pipeline"}, 4, features.FOUR_WAYS) <= pairs_in(rows)
    structure = features.STRUCTURE_FEATURES.keys() - {"pipeline"}
    assert TABLE.allowed_pairs(structure, 4, features.FAMILIES) <= pairs_in(rows)


def test_the_models_with_experts_cover_the_pairs_that_remain_and_need_no_data_parallel_ranks():
    rows = features.model_array("pipeline") + features.expert_model_array("pipeline")
    assert all(is_allowed(row, most_ranks=4) and "dp1" in row.names for row in rows)
    both = (MODEL_FEATURES | features.EXPERT_FEATURES).keys() - {"pipeline"}
    assert TABLE.allowed_pairs(both, 4, [*features.FOUR_WAYS, *features.FAMILIES]) <= pairs_in(rows)


def test_a_seed_gives_one_array():
    first, again, other = (list(map(str, features.covering_array(MODEL_FEATURES, seed=seed))) for seed in (0, 0, 1))
    assert first == again != other
