import pytest
import torch

from examples import make_singer
from tests.families.diffsinger.singers import TABLE, edit, refusal, table_of

DROP = ("--drop", "1,3")


def adamw(shapes):
    state = {slot: {"exp_avg": torch.rand(shape)} for slot, shape in enumerate(shapes) if shape}
    return {"state": state, "param_groups": [{"params": list(range(len(shapes)))}]}


def chained(state, muon_shapes, adamw_shapes):
    outer = {**adamw([None] * len(state)), "optimizers": [adamw(muon_shapes), adamw(adamw_shapes)]}
    return {"state_dict": state, "optimizer_states": [outer], "category": "acoustic"}


def test_dropped_rows_stay_zero_when_training_resumes_without_them():
    result, _ = edit(make_singer.checkpoint(), *DROP)
    model = make_singer.network()
    model.load_state_dict(result["state_dict"])
    optimizer = torch.optim.AdamW(model.parameters())
    optimizer.load_state_dict(result["optimizer_states"][0])
    table = model.get_parameter(TABLE)
    table[[0, 2, 4]].sum().backward()
    optimizer.step()
    assert table.any(dim=1).tolist() == [True, False, True, False, True]


def test_a_slot_that_two_deals_disagree_on_is_refused_until_the_optimizer_goes():
    state = {"model.a.weight": torch.rand(5, 8), TABLE: torch.rand(5, 8), "model.b.weight": torch.rand(5, 8)}
    tree = chained(state, [(5, 8)], [(5, 8), (5, 8)])
    message = refusal(2, tree, *DROP)
    assert "several slots fit" in message and "strip-training-state" in message
    result, _ = edit(tree, *DROP, before=("--apply", "strip-training-state"))
    assert result["optimizer_states"] == [] and not table_of(result)[1].any()


def test_a_vector_between_equal_shapes_settles_the_deal():
    state = {"model.a.weight": torch.rand(5, 8), "model.a.bias": torch.rand(5), TABLE: torch.rand(5, 8)}
    result, _ = edit(chained(state, [(5, 8)], [(5,), (5, 8)]), *DROP)
    muon, adam = result["optimizer_states"][0]["optimizers"]
    assert muon["state"][0]["exp_avg"].all()
    assert adam["state"][1]["exp_avg"].any(dim=1).tolist() == [True, False, True, False, True]


def test_a_frozen_table_has_no_moments_to_zero():
    tree = make_singer.checkpoint()
    del tree["optimizer_states"][0]["state"][4]
    assert edit(tree, *DROP)[1]["metrics"]["speakers.moments_zeroed"] == 0


DOUBTS = {
    "weights have 8": lambda tree, saved: tree["state_dict"].update({"model.new.weight": torch.ones(2)}),
    "2 parameter groups": lambda tree, saved: saved["param_groups"].append({"params": []}),
    "not a list of one": lambda tree, saved: tree["optimizer_states"].append(saved),
    "shapes do not fit": lambda tree, saved: saved["state"][4].update(row_var=torch.ones(5, 1)),
    "not a torch optimizer": lambda tree, saved: saved["state"].update({99: {}}),
    "did not write": lambda tree, saved: tree.update(optimizer=tree.pop("optimizer_states")[0]),
}


@pytest.mark.parametrize(("reason", "spoil"), DOUBTS.items())
def test_any_doubt_is_refused_and_the_hint_works(reason, spoil):
    tree = make_singer.checkpoint()
    spoil(tree, tree["optimizer_states"][0])
    assert reason in refusal(2, tree, *DROP)
    result, _ = edit(tree, *DROP, before=("--apply", "strip-training-state"))
    assert not result.get("optimizer_states") and "optimizer" not in result and result["category"] == "acoustic"
