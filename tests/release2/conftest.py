import json

import pytest

from tests.conftest import Registry
from tests.release1.conftest import restore
from tests.support.cases import DATA

FROZEN = DATA / "release2"
REPLIES = json.loads((FROZEN / "replies.json").read_text())


@pytest.fixture
def released(tmp_path):
    """The store, queue and inputs that release 2 left, in the test's folder as if they had been made there."""
    restore(FROZEN / "store.tar.xz", "/srv/models", tmp_path)
    return Registry(f"sqlite:///{tmp_path}/mlflow.db", "llama")
