"""State dicts written as text, and what `suggest` makes of them."""

import zlib

import torch

import modelops


def state(layers, seed=0):
    """From `name:4x8 other:8`, a weight for each. A name that ends in `+` has a bias too, of zeros."""
    found = {}
    for layer in layers.split():
        name, _, size = layer.partition(":")
        shape = [int(length) for length in (size or "4x4").split("x")]
        generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
        weight = torch.randn(shape, generator=generator) if len(shape) > 1 else torch.ones(shape)
        found[f"{name.rstrip('+')}.weight"] = weight
        if name.endswith("+"):
            found[f"{name[:-1]}.bias"] = torch.zeros(shape[0])
    return found


def fresh(layers):
    return state(layers, seed=1)


def suggested(old, new, **options):
    torch.save(old, "old.pt")
    torch.save(new, "new.pt")
    return modelops.suggest("old.pt", "new.pt", **options)


def moves(found):
    """The renamed layers."""
    return {pair.old.rpartition(".")[0]: pair.new.rpartition(".")[0] for pair in found.renamed}


def in_doubt(found):
    return {key.rpartition(".")[0] for doubt in found.doubts for key in doubt.old}


def migrated(recipe="migrate.yaml", source="old.pt"):
    modelops.transform(source, recipe=recipe, output="migrated.pt", overwrite=True)
    return torch.load("migrated.pt")


def assert_equal(found, expected):
    assert found.keys() == expected.keys()
    assert [key for key in expected if not torch.equal(found[key], expected[key])] == []
