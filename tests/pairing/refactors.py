"""Random networks and random refactors of them, with the true correspondence of their keys.

A refactor is left out only if no reader of the two files could notice it: with fresh values, exchanging the names of
look-alike layers, or putting a new layer in the place of a removed one of its shape.
"""

import copy
import itertools
import random
from dataclasses import dataclass, field

import numpy as np

from modelops import Tensor

SYNONYMS = [
    ["query", "q", "q_proj", "to_q", "wq"],
    ["key", "k", "k_proj", "to_k", "wk"],
    ["value", "v", "v_proj", "to_v", "wv"],
    ["out", "o", "out_proj", "dense", "wo"],
    ["attn", "attention", "self_attn", "mixer"],
    ["cross", "cross_attn", "xattn", "encoder_attn"],
    ["mlp", "ffn", "feed_forward"],
    ["fc1", "linear1", "up", "wi", "dense_in"],
    ["fc2", "linear2", "down", "w2", "dense_out"],
    ["norm1", "ln_1", "attn_norm", "input_layernorm"],
    ["norm2", "ln_2", "ffn_norm", "post_attention_layernorm"],
    ["layers", "blocks", "h", "layer"],
    ["encoder", "enc", "backbone", "left"],
    ["decoder", "dec", "generator", "right"],
    ["embed", "wte", "embeddings", "tok_emb"],
    ["head", "classifier", "lm_head", "fc"],
    ["final_norm", "ln_f", "norm"],
    ["conv", "convolution", "filter"],
    ["bn", "batch_norm", "normalization"],
    ["aux", "aux_head", "pooler"],
]
_identities = itertools.count()


@dataclass(eq=False)
class Module:
    name: str
    children: list = field(default_factory=list)
    kind: str | None = None
    shape: tuple = ()
    identity: int = field(default_factory=lambda: next(_identities))

    def walk(self):
        yield self
        for child in self.children:
            yield from child.walk()

    @property
    def is_list(self):
        return bool(self.children) and self.children[0].name.isdigit()

    @property
    def has_matrix(self):
        """Which even an untrained network has values of its own in."""
        return any(len(shape) > 1 for shape in self.shapes)

    @property
    def shapes(self):
        return sorted(module.shape for module in self.walk() if module.kind)


def _linear(name, rows, columns, kind="linear"):
    return Module(name, kind=kind, shape=(rows, columns))


def _numbered(name, children):
    for number, child in enumerate(children):
        child.name = str(number)
    return Module(name, children)


def _transformer(name, rng, width):
    parts, count = ["attn", "cross"][: rng.randint(1, 2)], rng.randint(1, 4)
    hidden = rng.choice([[width] * 4, [2 * width] * 4, [rng.choice([9, 10, 11]) for _ in range(4)]])

    def block(inner):
        attentions = [Module(part, [_linear(row[0], width, width) for row in SYNONYMS[:4]]) for part in parts]
        mlp = Module("mlp", [_linear("fc1", inner, width), _linear("fc2", width, inner)])
        norms = [Module(norm, kind="norm", shape=(width,)) for norm in ("norm1", "norm2")]
        return Module("", [norms[0], *attentions, norms[1], mlp])

    last = Module("final_norm", kind="norm", shape=(width,))
    return Module(name, [_numbered("layers", list(map(block, hidden[:count]))), last])


def _convolutions(name, rng, width):
    sizes = [rng.choice([width, width, 12]) for _ in range(rng.randint(2, 6))]
    blocks = [
        Module("", [Module("conv", kind="bare", shape=(b, a, 3)), Module("bn", kind="batch", shape=(b,))])
        for a, b in itertools.pairwise(sizes)
    ]
    return _numbered(name, blocks if rng.random() < 0.5 else [layer for block in blocks for layer in block.children])


def _perceptron(name, rng, width):
    return _numbered(name, [_linear("", width, width) for _ in range(rng.randint(1, 5))])


def network(rng):
    width, builders = rng.choice([6, 8]), [_transformer, _transformer, _convolutions, _perceptron]
    parts = [_linear("embed", 20, width, "bare")]
    parts += [rng.choice(builders)(name, rng, width) for name in ["encoder", "decoder"][: rng.randint(1, 2)]]
    parts += [_linear("aux", rng.choice([5, width]), width)] * (rng.random() < 0.5)
    head = _linear("head", *rng.choice([(5, width), (20, width, "bare")]))
    if head.kind == "bare" and rng.random() < 0.5:
        head.identity = parts[0].identity  # tied
    return Module("", [*parts, head])


def rename(root, rng, is_copy):
    for row in rng.sample(SYNONYMS, rng.randint(1, 10)):
        name = rng.choice(row)
        for module in root.walk():
            module.name = name if module.name in row else module.name


def declare_in_another_order(root, rng, is_copy):
    seed, size = rng.random(), len(rng.choice([module for module in root.walk() if module.children]).children)
    for module in root.walk():
        if len(module.children) == size and not module.is_list:
            random.Random(seed).shuffle(module.children)


def _a_list(root, rng):
    return rng.choice([module for module in root.walk() if module.is_list] or [Module("")])


def renumber(root, rng, is_copy):
    start, step = rng.randint(0, 2), rng.randint(1, 3)
    for index, child in enumerate(_a_list(root, rng).children):
        child.name = str(start + step * index)


def reorder_blocks(root, rng, is_copy):
    blocks = _a_list(root, rng)
    marks = {str((block.shapes, is_copy and block.has_matrix and block.identity)) for block in blocks.children}
    if len(marks) == len(blocks.children):
        rng.shuffle(blocks.children)
        _numbered("", blocks.children)


def swap_names(root, rng, is_copy):
    parent = rng.choice([module for module in root.walk() if len(module.children) > 1])
    first, second = rng.sample(parent.children, 2)
    names = {first.name, second.name}
    for module in root.walk():
        pair = [child for child in module.children if child.name in names and child.has_matrix]
        if len(pair) == 2 and not module.is_list and (is_copy or set(pair[0].shapes).isdisjoint(pair[1].shapes)):
            pair[0].name, pair[1].name = pair[1].name, pair[0].name


def wrap(root, rng, is_copy):
    moved = rng.randint(1, len(root.children))
    root.children[:moved] = [Module(rng.choice(["model", "net", "trunk"]), root.children[:moved])]


def flatten(root, rng, is_copy):
    name = rng.choice([module for module in root.walk() if module.children]).name
    for module in list(root.walk()):
        for child in [child for child in module.children if child.name == name and not name.isdigit()]:
            if child.children and not child.is_list:
                for inner in child.children:
                    inner.name = f"{name}_{inner.name}"
                index = module.children.index(child)
                module.children[index : index + 1] = child.children


def remove(root, rng, is_copy):
    parent = rng.choice([module for module in root.walk() if len(module.children) > 1])
    if len(parent.children) > 2 or parent is not root:
        parent.children.remove(rng.choice(parent.children))
        if parent.is_list and rng.random() < 0.7:
            _numbered("", parent.children)


def add(root, rng, is_copy):
    parent = rng.choice([module for module in root.walk() if module.children])
    new = copy.deepcopy(rng.choice(parent.children))
    for module in new.walk():
        module.identity = next(_identities)
    new.name = "extra"
    parent.children.insert(rng.randint(0, len(parent.children)), new)
    if any(child.name.isdigit() for child in parent.children):
        _numbered("", parent.children)


def resize(root, rng, is_copy):
    layer = rng.choice([module for module in root.walk() if module.kind])
    layer.shape = (17, *layer.shape[1:])


def _state(root, seeds, is_trained, prefix, dtype, is_sorted):
    """The tensors by key, and what each key truly is."""
    state, truth, made = {}, {}, {}

    def visit(module, path):
        for child in module.children:
            visit(child, [*path, child.name])
        if module.kind is None:
            return
        leaves = {"weight": module.shape}
        leaves |= {} if module.kind == "bare" else {"bias": module.shape[:1]}
        leaves |= dict.fromkeys(["running_mean", "running_var"] * (module.kind == "batch"), module.shape)
        for number, (leaf, shape) in enumerate(leaves.items()):
            if is_trained or len(shape) > 1:
                values = np.random.default_rng([seeds, module.identity - root.identity + 10**6, number]).normal(
                    size=shape
                )
            else:
                values = np.full(shape, leaf in ("weight", "running_var"))
            key, truth_of_key = prefix + ".".join([*path, leaf]), (module.identity, leaf)
            state[key] = made.setdefault((truth_of_key, shape), Tensor.from_numpy(values.astype("f4"), dtype))
            truth[key] = truth_of_key
        if module.kind == "batch":
            key = prefix + ".".join([*path, "num_batches_tracked"])
            state[key], truth[key] = Tensor.from_numpy(np.array(9 * is_trained)), (module.identity, "count")

    visit(root, [])
    return dict(sorted(state.items())) if is_sorted else state, truth


@dataclass
class Refactor:
    old: dict
    new: dict
    old_truth: dict
    new_truth: dict
    is_copy: bool
    steps: list

    @property
    def keeps_every_layer(self):
        return set(self.old_truth.values()) == set(self.new_truth.values())


def refactor(seed):
    rng = random.Random(seed)
    before, is_copy, is_trained = network(rng), rng.random() < 0.4, rng.random() < 0.6
    rename(before, rng, is_copy)
    after = copy.deepcopy(before)
    steps = rng.sample(
        [rename, rename, declare_in_another_order, renumber, swap_names, wrap, flatten], rng.randint(1, 4)
    )
    steps += rng.sample([reorder_blocks, remove, add, resize], rng.randint(0, 1))
    steps += [reorder_blocks] * (is_copy and rng.random() < 0.3)
    for step in steps:
        step(after, rng, is_copy)
    prefixes = [rng.choice(["", "", "", "module.", "_orig_mod."]) for _ in "ab"]
    old, old_truth = _state(before, 0, is_trained, prefixes[0], "float32", rng.random() < 0.15)
    dtype = rng.choice(["float32", "float32", "float16", "bfloat16"])
    new, new_truth = _state(after, int(not is_copy), is_copy and is_trained, prefixes[1], dtype, rng.random() < 0.15)
    return Refactor(old, new, old_truth, new_truth, is_copy, [step.__name__ for step in steps])
