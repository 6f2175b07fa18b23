"""Which results fail the benchmark of two traces and no model."""

from architecture_runs.score import Run, targets

WEIGHT = "transformer.h.2.mlp.c_fc.weight"
HEALTHY = Run(None, 0)
FOUND = Run(WEIGHT, 1, "model.layers.2.mlp.up_proj")


def missed(*runs):
    return [line.partition(":")[0] for line, met in targets(runs) if not met]


def test_a_respelled_name_in_the_right_layer_passes():
    assert not missed(HEALTHY, FOUND)


def test_one_fault_that_agrees_fails():
    assert missed(HEALTHY, *[FOUND] * 99, Run(WEIGHT, 0)) == ["faults that agree"]


def test_one_wrong_layer_in_twenty_passes_and_two_do_not():
    late = Run(WEIGHT, 1, "model.layers.3")
    assert not missed(HEALTHY, *[FOUND] * 19, late)
    assert missed(HEALTHY, *[FOUND] * 18, late, late) == ["faults in the right layer"]


def test_an_error_is_a_miss_for_both_kinds_of_run():
    assert len(missed(Run(None, 2), Run(WEIGHT, 2, "model.layers.2"))) == 2


def test_no_runs_meet_no_target():
    assert len(missed()) == 2
