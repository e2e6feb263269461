"""A rule's `keep_classes`."""

import pytest
import torch

from modelops.base.errors import InputError
from modelops.registry.client.store import Store
from registry_hooks.jobs import attempt
from registry_hooks.queue import Task
from registry_hooks.rules_file import read_rules
from tests.operations.test_keep_class import STAGE, WEIGHTS, Stage, recorded
from tests.registry_hooks.support import register, write_rules

pytestmark = pytest.mark.slow


def rules(extra=""):
    text = f"rules: [{{name: half, model: jasper, steps: [{{step: cast, with: {{dtype: float16}}}}], {extra}}}]"
    return read_rules(write_rules(text))


def test_rule_keeps_the_classes_that_it_names(store, queue):
    torch.save({"state_dict": WEIGHTS, "stage": Stage.WARM_UP}, "in.pt")
    version = register(store.client, "jasper", "in.pt")
    outcome = attempt(Store.at(), rules("keep_classes: ['tests.*']"), Task.of("half", version))
    assert (outcome.status, recorded(store, 2)) == ("created", [STAGE])


def test_key_of_a_rule_changes_only_when_it_keeps_something():
    settings = ("", "keep_classes: []", "keep_classes: a.B", "keep_classes: [a.B]")
    plain, empty, one, listed = (rules(extra).by_name["half"].key for extra in settings)
    assert plain == empty != one == listed


def test_class_must_be_named_by_text():
    with pytest.raises(InputError, match=r"line 1.*named by text"):
        rules("keep_classes: [[a.B]]")
