import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from modelops.exports.features.kaldi import MatrixError, Span, read_matrix
from modelops.tensors.streams import MemorySource

VALUES = np.arange(12, dtype="f4").reshape(4, 3)


def plain(word, rows, columns, content=b""):
    return b"\0B" + word + b" " + struct.pack("<bibi", 4, rows, 4, columns) + content


def compressed(word, span, content):
    return b"\0B" + word + b" " + struct.pack("<ffii", 0, span, 4, 3) + content


ENCODINGS = {
    "FM": plain(b"FM", 4, 3, VALUES.tobytes()),
    "DM": plain(b"DM", 4, 3, VALUES.astype("<f8").tobytes()),
    "CM": compressed(b"CM", 65535, struct.pack("<4H", 0, 64, 192, 255) * 3 + VALUES.T.astype("u1").tobytes()),
    "CM2": compressed(b"CM2", 65535, VALUES.astype("<u2").tobytes()),
    "CM3": compressed(b"CM3", 255, VALUES.astype("u1").tobytes()),
    "text": b" [\n 0 1 2\n 3 4 5\n 6 7 8\n 9 10 11 ]",
    "untidy text": b"\xef\xbb\xbf\r\n[0\t1  2.0\r\n\r\n+3 4 5e0 \r\n6 7 8\r\n9 10 1.1E1\r\n]",
}


def read(content, rows=None, columns=None):
    return read_matrix(MemorySource("feats.ark", b"utt " + content), 4, rows, columns)


@pytest.mark.parametrize("content", ENCODINGS.values(), ids=ENCODINGS)
def test_ranges_include_both_ends_in_every_encoding(content):
    assert read(content).tobytes() == VALUES.tobytes()
    assert read(content, Span(1, 2), Span(1, 1)).tolist() == [[4], [7]]
    assert read(content, Span(3, 5)).tolist() == [[9, 10, 11]]
    for spans in ([Span(0, 6)], [Span(4, 4)], [None, Span(0, 3)]):
        with pytest.raises(MatrixError, match="outside the matrix"):
            read(content, *spans)


@pytest.mark.parametrize("name", list(ENCODINGS)[:-1])
def test_a_cut_anywhere_after_the_opening_says_so(name):
    for length in range(2, len(ENCODINGS[name])):
        with pytest.raises(MatrixError, match="cut short"):
            read(ENCODINGS[name][:length])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"PKL\x80\x04K\x01.", "pickle"),
        (plain(b"DV", 3, 3), "vector"),
        (plain(b"XM", 3, 3), "not a type of matrix"),
        (plain(b"FM", 0, 0), "empty"),
        (plain(b"FM", -1, 3), "damaged"),
        (plain(b"FM", 2**31 - 1, 2**31 - 1), "limit"),
        (plain(b"FM", 2**20, 100), "cut short"),
        (b"[ ]", "empty"),
        (b"[ 1 2\n 3 ]", "number of columns changed"),
        (b"[ 1,5 2,5 ]", "1,5"),
        (b"RIFF....WAVE", "no matrix starts there"),
    ],
)
def test_what_is_not_a_matrix_is_refused_with_the_cause(content, cause):
    with pytest.raises(MatrixError, match=cause):
        read(content)


def test_a_text_matrix_may_be_longer_than_one_read():
    values = np.arange(30_000).reshape(-1, 3)
    text = "\n".join(" ".join(map(str, row)) for row in values)
    assert np.array_equal(read(f"[\n{text} ]\nnext [ 1 ]".encode()), values)


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(st.sampled_from(list(ENCODINGS.values())), st.integers(0, 40), st.binary(max_size=4), st.integers(0, 4))
@pytest.mark.filterwarnings("error")
def test_damage_gives_a_small_matrix_or_our_error(content, position, patch, removed):
    damaged = content[:position] + patch + content[position + removed :]
    try:
        matrix = read(damaged)
    except MatrixError:
        return
    assert matrix.ndim == 2
    assert 0 < matrix.size <= len(damaged)
