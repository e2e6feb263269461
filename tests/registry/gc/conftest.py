import pytest
import torch

from tests.registry.gc.support import Stored


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    path = tmp_path_factory.mktemp("tiny") / "tiny.pt"
    torch.save({"w": torch.ones(300)}, path)
    return path


@pytest.fixture
def net(store_after, tiny):
    """The stored model of net@v1, in an embedded store that has nothing else."""
    return Stored.of(store_after(("import", tiny, "--name", "net")).client, "net")
