import pytest

from examples import make_features, make_poses


@pytest.fixture
def features(tmp_path):
    """The arguments that export a recipe of ten utterances, whose root is the test's folder."""
    make_features.write(tmp_path, frames=12, columns=5)
    return ["export", "features", "--conf", "conf/ctc_config.yaml", "--batchsize", 5, "--pad-frames", 10]


@pytest.fixture
def poses(tmp_path):
    """The arguments that export two clips, of one chunk each, from the test's folder."""
    make_poses.write(tmp_path, clips=2, frames=95, joints=3)
    return ["export", "poses", "outputs.pt"]


@pytest.fixture(params=["features", "poses"])
def export(request):
    return request.getfixturevalue(request.param)
