from pathlib import Path

import pytest
import torch

from tests.support.command_line import fails, ok


class Remapping:
    """Runs rules, which stand from line 5 of `r.yaml` on, on `in.pt`."""

    def __call__(self, state, *rules, flags=(), code=0, **params):
        torch.save(state, "in.pt")
        self.write(*rules, **params)
        return self.run("in.pt", "out.pt", *flags, code=code)

    def write(self, *rules, **params):
        lines = [f"      rules:{'' if rules else ' []'}", *(f"        - {rule}" for rule in rules)]
        lines += [f"      {name}: {value}" for name, value in params.items()]
        Path("r.yaml").write_text("\n".join(["steps:", "  - step: remap", "    with:", *lines, ""]))

    def run(self, source, output, *flags, code=0):
        words = ("transform", "--model", source, "--recipe", "r.yaml", "--output", output, "--overwrite", *flags)
        if code:
            return fails(code, *words)
        self.reply = ok(*words)
        return torch.load(output) if Path(output).is_file() and output.endswith(".pt") else None

    def back(self, *flags, code=0):
        return self.run("out.pt", "back.pt", "--reverse", *flags, code=code)


@pytest.fixture
def remap():
    return Remapping()
