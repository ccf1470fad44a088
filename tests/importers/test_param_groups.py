"""Which saved hyperparameters a parameter can trust."""

from embzarr.foreign.contents import ANY_RANK
from embzarr.foreign.importing.param_groups import ParamGroup, read_groups


def test_a_value_counts_only_beside_params_from_a_rank_with_the_same_tables():
    leaves = {
        (0, "params"): {0: ["a"]},
        (0, "lr"): {1: 0.5},
        (0, "eps"): {2: 0.1},
        (0, "betas"): {ANY_RANK: (0, 0)},
    }
    rank_tables = {0: frozenset("a"), 1: frozenset("b"), 2: frozenset("a")}
    assert read_groups(leaves, rank_tables, str) == {"a": ParamGroup({"eps": 0.1}, {"lr", "betas"})}
    alike = dict.fromkeys(rank_tables, frozenset("a"))
    assert read_groups(leaves, alike, str) == {
        "a": ParamGroup({"lr": 0.5, "eps": 0.1, "betas": (0, 0)}, set())
    }
