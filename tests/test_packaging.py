"""The package works when installed, away from the checkout."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.cases import ROOT

pytestmark = pytest.mark.slow

PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
OFFLINE = ["--no-index", "--no-deps", "--no-build-isolation"]


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_installed_package_converts_a_checkpoint(origin, tmp_path, jasper_v1, store):
    if origin == "wheel":
        subprocess.run([*PIP, "wheel", *OFFLINE, "--wheel-dir", "dist", ROOT], check=True)
        (requirement,) = (tmp_path / "dist").iterdir()
    elif (ROOT / ".git").exists():
        requirement = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("this is not a git checkout")
    subprocess.run([*PIP, "install", *OFFLINE, "--target", "site", requirement], check=True)

    def output(*command):
        environment = {**os.environ, "PYTHONPATH": str(tmp_path / "site")}
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, env=environment).stdout

    places = output(sys.executable, "-c", "import modelops as m, registry_hooks as r; print(m.__file__, r.__file__)")
    assert all(place.startswith(str(tmp_path / "site")) for place in places.split())
    assert "hooks" in output("site/bin/modelops", "--help")
    arguments = ["--model", jasper_v1, "--with", "jasper.toml", "--name", "jasper", "--json"]
    result = json.loads(output("site/bin/modelops", "transform", *arguments))
    assert result["layout"] == "jasper:v2"
    assert "This version loads with mlflow.pyfunc.load_model." in result["notes"]
