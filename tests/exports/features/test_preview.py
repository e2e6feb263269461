import io

import numpy as np
from PIL import Image

from modelops.exports.features.preview import draw_features

WHITE, LOWEST, HIGHEST = (255, 255, 255), (16, 16, 64), (255, 235, 90)


def pixels(*utterances):
    with Image.open(io.BytesIO(draw_features(utterances))) as picture:
        return np.asarray(picture.convert("RGB"))


def test_time_runs_right_on_one_scale_and_the_first_column_is_at_the_bottom():
    matrix = np.zeros((40, 10), "f4")
    matrix[:20, :5] = 1
    found = pixels(("long", matrix), ("short", matrix[10:30]))
    assert [tuple(found[y, x]) for y in (50, 100) for x in (100, 500)] == [LOWEST, LOWEST, HIGHEST, LOWEST]
    assert [tuple(found[213, x]) for x in (100, 250, 500)] == [HIGHEST, LOWEST, WHITE]


def test_captions_are_dark_grey_on_white():
    caption = pixels(("utt0000", np.ones((4, 4), "f4")))[:32].reshape(-1, 3)
    assert (caption == caption[:, :1]).all()
    assert caption.min() < 80 and np.median(caption) == 255


def test_values_that_are_not_finite_stay_on_the_scale():
    found = pixels(("odd", np.array([[np.nan], [-np.inf], [np.inf], [0], [1]], "f4")))
    assert [tuple(found[70, x]) for x in range(70, 640, 128)] == [LOWEST, LOWEST, HIGHEST, LOWEST, HIGHEST]
