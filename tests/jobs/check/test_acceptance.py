"""`--accept` lets one named check fail, and leaves a trace."""

import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import modelops
from modelops.checkpoint.acceptance import ACCEPTABLE
from tests.registry_hooks.support import write_rules
from tests.support.cases import ROOT
from tests.support.command_line import fails, ok
from tests.support.folders import HALF, weights, write

JOB = ("transform", "--model", "in.pt", "--as", "safetensors", "--name", "net")
ACCEPT = ("--accept", "networks")
SHARD = "model-00001-of-00003.safetensors"


@pytest.fixture(autouse=True)
def two_networks():
    torch.save({"model": weights(), "head": weights(7.0), "model_ema": weights(2.0)}, "in.pt")


def accepted(reply):
    return [check["id"] for check in reply["checks"] if check["outcome"] == "accepted"]


def test_the_refusal_gives_the_flag_and_the_outcome_is_kept(store):
    for flags in ((), ("--dry-run",), ("--accept", "zeros")):
        assert "head would be left out" in (said := fails(3, *JOB, *flags)) and "--accept networks" in said
    assert "model_ema" not in said and store.versions("net") == []
    assert accepted(ok(*JOB, *ACCEPT)) == ["networks"]
    assert "1 accepted" in store.client.get_model_version("net", "1").description
    assert ok("verify", "net@v1", "--replay")["ok"]


def test_an_accepted_result_is_reused_only_by_a_job_that_accepts_it_too(store):
    ok(*JOB, *ACCEPT)
    assert "--accept networks" in fails(3, *JOB, "--alias", "live")
    again = ok(*JOB, *ACCEPT, "--accept", "zeros")
    assert (again["status"], accepted(again)) == ("reused", ["networks"])


def test_accepting_a_check_that_does_not_fail_changes_nothing(store):
    job = ("transform", "--model", "in.pt", *HALF, "--name", "net")
    assert accepted(ok(*job, *ACCEPT)) == [] and ok(*job)["status"] == "reused"


def test_neither_everything_nor_a_gate_can_be_accepted(store):
    assert "'all' is not a check" in fails(2, *JOB, "--accept", "all")
    assert "--accept" not in fails(3, *JOB, *ACCEPT, "--require", "parameters<1")


def test_recipes_rules_and_python_accept_too(store):
    write("r.yaml", "steps: [{step: cast, with: {dtype: float16}}]\naccept: [Networks]")
    assert accepted(ok(*JOB, "--recipe", "r.yaml")) == ["networks"]
    assert modelops.pull("in.pt", "out", output_format="safetensors", accept="networks").checkpoint.exists()
    ok("import", "in.pt", "--name", "both")
    write_rules("rules: [{name: flat, model: both, as: safetensors, accept: networks}]")
    assert ok("hooks", "reconcile", "--wait")["counts"] == {"done": 1}


def test_a_lone_shard_is_no_model_unless_that_is_accepted(store):
    write(SHARD, weights())
    write("whole.safetensors", weights())
    for command in (
        ("import", SHARD, "--name", "net"),
        ("pull", SHARD, "--output", "pulled"),
        ("transform", "--model", SHARD, *HALF, "--output", "out.safetensors"),
        (
            "transform",
            "--model",
            "whole.safetensors",
            "--apply",
            "average",
            "--other",
            SHARD,
            *HALF,
            "--output",
            "m.pt",
        ),
    ):
        assert "--accept shard" in fails(3, *command)
        assert accepted(ok(*command, "--accept", "shard")) == ["shard"]
    assert set(load_file("out.safetensors")) == set(weights())
    store.client.create_model_version("net", os.path.abspath(SHARD))
    assert "--accept shard" in fails(3, "promote", "net@v2", "--alias", "live")


def test_the_manual_lists_every_id():
    page = Path(ROOT, "docs/reference/validation.md").read_text()
    assert [word for word in ACCEPTABLE if f"| `{word}` |" not in page] == []
