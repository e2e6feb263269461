import random

from modelops.base.limits import MIB
from modelops.storage.ranged import RangedFile
from modelops.tensors.streams import read_chunks

CONTENT = random.Random(0).randbytes(24 * MIB)


def remote():
    fetched = []
    return RangedFile("f", len(CONTENT), None, lambda a, b: fetched.append(b - a) or CONTENT[a:b]), fetched


def test_reads_in_any_order_give_the_files_bytes():
    (file, _), rng, at = remote(), random.Random(1), 0
    for _ in range(400):
        at = rng.choice([at, at + 100, at - 100, rng.randrange(file.size)]) % file.size
        length = min(rng.choice([0, 7, 20_000, MIB + 1]), file.size - at)
        found = b"".join(read_chunks(file, at, length)) if rng.random() < 0.5 else file.read(at, length)
        assert bytes(found) == CONTENT[at : at + length]
        at += length
    file.close()


def test_many_small_tensors_in_order_take_few_requests():
    file, fetched = remote()
    for at in range(0, file.size, 4096):
        list(read_chunks(file, at + 64, 4032))
    file.close()
    assert len(fetched) < 60 and sum(fetched) < file.size + MIB
