"""After a change of layout, training resumes on the new code with the losses that the old code would have had."""

from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
import yaml
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from tests.support.command_line import ok

WORDS, WIDTH = 7, 4
APART = {"q": 4, "k": 4, "v": 2}
FUSE = {
    "from": {f"<m*>.{name}.<p>": f"{name} ..." for name in APART},
    "to": {"<m*>.qkv.<p>": "(q+k+v) ..."},
    "sizes": APART,
}
SPLIT = {**FUSE, "from": FUSE["to"], "to": FUSE["from"]}
ADD = {"from": {}, "to": {"block.shift.value": "n"}, "sizes": {"n": WIDTH}, "fill": {"n": 0}}


class Net(nn.Module):
    """One function, whose code may fuse its projections, declare them in any order, or have an unused layer."""

    def __init__(self, order=("q", "k", "v", "out"), block="block"):
        super().__init__()
        sizes = {**APART, "qkv": 10, "unused": 3}
        layers = {name: nn.Linear(WIDTH, size) for name, size in sizes.items()}
        layers |= {"out": nn.Linear(2, WIDTH), "shift": nn.ParameterDict({"value": torch.zeros(WIDTH)})}
        self.embed = nn.Embedding(WORDS, WIDTH)
        self.register_buffer("mask", torch.ones(5, 5).tril())
        self.norm = nn.BatchNorm1d(WIDTH)
        self.head = nn.Linear(WIDTH, WORDS, bias=False)
        self.head.weight = self.embed.weight
        self.block_name = block
        self.add_module(block, nn.ModuleDict({name: layers[name] for name in order}))

    def forward(self, words):
        x, block = self.norm(self.embed(words)), self.get_submodule(self.block_name)
        q, k, v = block.qkv(x).split([4, 4, 2], -1) if "qkv" in block else (block[name](x) for name in APART)
        x = x + block.out((q @ k.T * self.mask).softmax(-1) @ v)
        return self.head(x + block.shift["value"] if "shift" in block else x)


class Run:
    """A trainer with two parameter groups, a scheduler and an average."""

    def __init__(self, model, listing="declared"):
        self.model = model.double()
        named = sorted(model.named_parameters()) if listing == "sorted" else list(model.named_parameters())
        groups = [[it if listing == "named" else it[1] for it in named if it[1].ndim == rank] for rank in (2, 1)]
        self.optimizer = torch.optim.AdamW([{"params": groups[0]}, {"params": groups[1], "weight_decay": 0}], lr=0.05)
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)
        self.average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.7))
        self.parts = {"model": model, "optimizer": self.optimizer, "scheduler": self.schedule, "ema": self.average}

    def train(self, steps=3):
        """The losses of the model and of its average."""
        losses, words = [], torch.tensor([1, 4, 2, 6, 0])
        for _ in range(steps):
            self.optimizer.zero_grad()
            (loss := nn.functional.cross_entropy(self.model(words), words.roll(1))).backward()
            self.optimizer.step()
            self.schedule.step()
            self.average.update_parameters(self.model)
            losses += [loss.item(), nn.functional.cross_entropy(self.average(words), words.roll(1)).item()]
        return losses

    def save(self, path):
        torch.save({name: part.state_dict() for name, part in self.parts.items()}, path)

    def load(self, path):
        for name, state in torch.load(path).items():
            self.parts[name].load_state_dict(state)
        return self


def started(order, listing="declared"):
    torch.manual_seed(0)
    (run := Run(Net(order), listing)).train()
    run.save("in.pt")
    return run


def migrate(step, source="in.pt", **settings):
    Path("recipe.yaml").write_text(yaml.safe_dump({"steps": [{"step": step, "with": settings}]}, sort_keys=False))
    return ok("transform", "--model", source, "--recipe", "recipe.yaml", "--output", "out.pt")


@pytest.mark.parametrize("listing", ["declared", "sorted", "named"])
@pytest.mark.parametrize(
    ("old", "new", "step", "settings"),
    [
        ("q k v out", "qkv out", "remap", {"rules": [FUSE]}),
        ("qkv out", "q k v out", "remap", {"rules": [SPLIT]}),
        ("q k v out", "out v k q", "remap", {"rules": [], "like": "like.pt"}),
        ("q k unused v out", "q k v out", "drop-keys", {"pattern": r"^block\.unused"}),
    ],
    ids=["fusion", "split", "reordering", "drop"],
)
def test_training_resumes_with_the_same_losses(old, new, step, settings, listing):
    run, resumed = started(old.split(), listing), Run(Net(new.split()), listing)
    torch.save(resumed.model.state_dict(), "like.pt")
    migrate(step, **settings)
    assert resumed.load("out.pt").train() == pytest.approx(run.train(), rel=1e-7)


@pytest.mark.parametrize("listing", ["declared", "sorted", "named"])
def test_a_renaming_moves_the_slots_only_of_code_that_sorts(listing):
    run = started(["qkv", "out"], listing)
    migrate("rename-keys", rule=r"^block\. -> trunk.")
    resumed = Run(Net(["qkv", "out"], "trunk"), listing).load("out.pt")
    assert resumed.train() == run.train()
    if listing == "named":
        assert resumed.optimizer.param_groups[0]["param_names"][1] == "trunk.qkv.weight"


def test_an_added_parameter_trains_as_one_that_has_had_no_gradient():
    started(["qkv", "out"])
    torch.manual_seed(0)
    reference = Run(Net(["qkv", "out", "shift"]))
    reference.model.block.shift.requires_grad_(False)
    reference.train()
    reference.model.requires_grad_(True)
    migrate("remap", rules=[ADD])
    resumed = Run(Net(["qkv", "out", "shift"])).load("out.pt")
    assert resumed.train() == pytest.approx(reference.train(), rel=1e-7)
    assert resumed.model.block.shift["value"].all()


@pytest.mark.filterwarnings("ignore")
def test_a_distributed_checkpoint_resumes_by_name():
    run, resumed = started(["q", "k", "v", "out"]), Run(Net(["qkv", "out"]))
    model, optimizer = get_state_dict(run.model, run.optimizer)
    dcp.save({"model": model, "optimizer": optimizer}, checkpoint_id="sharded")
    assert "by name" in " ".join(migrate("remap", "sharded", rules=[FUSE])["notes"])
    saved = torch.load("out.pt")
    set_state_dict(
        resumed.model, resumed.optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"]
    )
    assert resumed.train()[::2] == pytest.approx(run.train()[::2], rel=1e-7)
