"""Recognising StyleGAN's pickles, and the stand-ins for the names in them. The source text in them is never kept."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from modelops.base.errors import InputError, UnsupportedError
from modelops.checkpoint.checkpoint import Checkpoint
from modelops.checkpoint.file_formats import Reader
from modelops.checkpoint.inert import Global, Object
from modelops.families.stylegan.snapshot_file import NETWORKS, lost_tensors, snapshot_checkpoint
from modelops.families.stylegan.tensorflow.file import read_network, tf_checkpoint
from modelops.formats.pickles.modules import Module, is_module_state, module_record
from modelops.formats.pickles.parse import Mentions, Pairs, parse
from modelops.formats.pickles.read import Interpreter, StandIn, Vocabulary
from modelops.formats.torch.read import vocabulary
from modelops.tensors.streams import ByteSource

# Forks move these into packages of their own, so each is matched by how its name ends.
_TF_NETWORK = (".tflib.network.Network", ".tfutil.Network")
_PERSISTENT = (".persistence._reconstruct_persistent_obj",)
_EASY_DICT = (".dnnlib.util.EasyDict", ".dnnlib.EasyDict")
_TELLING_CLASSES = (".SynthesisNetwork", ".SynthesisBlock", ".DiscriminatorEpilogue")

_EXPORTED_CLASSES = ("training.networks", "training.triplane.TriPlaneGenerator")
_PROJECT_PACKAGES = ("training.", "nsr.")
_RECORD_PACKAGES = (*_PROJECT_PACKAGES, "torch.nn.modules.")


def _read(source: ByteSource, drop_unknown: bool) -> Checkpoint | None:
    if bytes(source.read(0, min(source.size, 1))) != b"\x80":
        return None
    try:
        graph, _ = parse(source, mentions := Mentions())
    except InputError:
        return None  # the ordinary reader meets the same fault, and reports it
    names = mentions.names()
    if "functools.partial(...)" in names and any(name.startswith(_EXPORTED_CLASSES) for name in names):
        raise UnsupportedError(
            f"{source.name} is a program that builds its networks through functools.partial, which modelops will "
            "not run. Files exported with --as are like that.",
            "use the version or the file that it was exported from.",
        )
    if any(_is(name, _TF_NETWORK) for name in names):
        arrange = tf_checkpoint
    elif _is_snapshot(graph, names):
        arrange = snapshot_checkpoint
    else:
        return None
    reader = Interpreter(source, _vocabulary(names), mentions, drop_unknown=drop_unknown)
    checkpoint = reader.with_account(arrange(top := reader.tree(graph), source.name))
    if arrange is snapshot_checkpoint and (lost := lost_tensors(top)):
        return replace(checkpoint, reading=replace(checkpoint.reading, lost_tensors=lost))
    return checkpoint


STYLEGAN_PICKLE = Reader("StyleGAN pickle", _read)


def _is(name: str, endings: tuple[str, ...]) -> bool:
    return f".{name}".endswith(endings)


def _is_snapshot(graph: Any, names: set[str]) -> bool:
    """Whether a pickle is a StyleGAN snapshot. Any GAN may have modules under G and D, so another sign is needed."""
    if any(_is(name, _PERSISTENT) for name in names):
        return True
    flat = list(graph.pairs.values()) if isinstance(graph, Object) else graph if isinstance(graph, Pairs) else []
    modules = {
        key
        for key, value in zip(flat[::2], flat[1::2], strict=True)
        if isinstance(key, str) and key in NETWORKS and isinstance(value, Object) and is_module_state(value.state)
    }
    has_sign = any(name.startswith(_PROJECT_PACKAGES) or _is(name, _EASY_DICT + _TELLING_CLASSES) for name in names)
    return "G_ema" in modules or (bool(modules) and has_sign)


def _vocabulary(names: Iterable[str]) -> Vocabulary:
    stand_ins: dict[str, StandIn] = {}
    classes = set()
    for name in names:
        if _is(name, _TF_NETWORK):
            stand_ins[name] = read_network
        elif _is(name, _PERSISTENT):
            stand_ins[name] = _persistent
        elif _is(name, _EASY_DICT):
            stand_ins[name] = _easy_dict
        elif name.startswith(_RECORD_PACKAGES):
            stand_ins[name] = _instance
            classes.add(name)  # an encoder may keep a class itself, such as its kind of normalisation
    known = vocabulary().extended(stand_ins)
    return replace(known, inert=known.inert | classes)


def _easy_dict(reader: Interpreter, call: Object) -> dict[Any, Any]:
    reader.value(call.state)  # nothing of it is kept, but a forbidden name in it must still be refused
    return {**dict(*reader.value(call.args)), **reader.mapping(call.pairs.values())}


def _instance(reader: Interpreter, call: Object) -> Any:
    if not call.via_new:
        return reader.unknown(str(call.maker))
    reader.value(call.args)
    return module_record(reader, call) if is_module_state(call.state) else reader.inert(call)


def _persistent(reader: Interpreter, call: Object) -> Module | Object:
    reader.value(call.state)
    (meta,) = [reader.value(argument) for argument in call.args]
    class_name, state = meta["class_name"], meta["state"]
    if meta["type"] != "class" or not isinstance(class_name, str):
        raise ValueError("a persistent object names no class")
    if all(isinstance(state.get(name), dict) for name in ("_parameters", "_buffers", "_modules")):
        return Module(class_name, state)
    return Object(Global("persistent", class_name))
