"""Which names of a state dict stand for one weight.

A torch file shows that by sharing a storage. A safetensors file leaves out all names but one, or repeats the values,
and only the model's class knows which it ties. So a language model's ties are found by the names that transformers
gives to its embedding and its head.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from modelops.checkpoint.config import Config, setting
from modelops.checkpoint.known_classes import EMBEDDING, HAS_HEAD, HEAD, SCALED_IF_TIED, UNUSUAL_HEADS
from modelops.tensors.tensor import Tensor

TIE_FLAG = "tie_word_embeddings"


@dataclass(frozen=True)
class Vocabulary:
    """The names of the tensors that have a row for each token. The file may leave out all but the first embedding."""

    embeddings: tuple[str, ...] = ()
    """The input embedding, then an encoder's and a decoder's names for it."""
    head: str | None = None
    biases: tuple[str, ...] = ()
    """The head's bias, which BERT and its kin hold under two names."""

    @property
    def names(self) -> tuple[str, ...]:
        return (*self.embeddings, *filter(None, [self.head]), *self.biases)

    def with_ties(self, tied: Mapping[str, str]) -> "Vocabulary":
        """Take the head's name from `tied`, which maps each name that the class ties to the one that it follows."""
        heads = [name for name in tied if tied[name] in self.embeddings and name not in self.embeddings]
        return replace(self, head=heads[0]) if len(heads) == 1 and self.head not in tied.values() else self


def is_in_a_stack(key: str) -> bool:
    """Whether `key` belongs to one of a model's numbered layers."""
    return any(map(str.isdigit, key.split(".")))


def is_head(key: str) -> bool:
    return HEAD.fullmatch(key) is not None and not is_in_a_stack(key)


def find_vocabulary(tensors: Mapping[str, Tensor], config: Config, mentioned: Collection[str] = ()) -> Vocabulary:
    """Find the embedding, the head and its bias.

    `mentioned` are other names that the model is known to have, which show what an omitted head is called.
    """
    matrices = {key: tensor for key, tensor in tensors.items() if len(tensor.shape) == 2 and not is_in_a_stack(key)}
    embedding, head = _embedding(matrices, config), next(filter(is_head, matrices), None)
    embeddings = [embedding] if embedding else []
    if embedding and f".{embedding}".endswith(".shared.weight"):
        sides = [embedding.removesuffix("shared.weight") + side for side in ("encoder.", "decoder.")]
        embeddings += [f"{side}embed_tokens.weight" for side in sides if any(key.startswith(side) for key in tensors)]
    if head is None and embedding and config and setting(config, TIE_FLAG, True):
        head = next(filter(is_head, mentioned), None) or _omitted_head(tensors, config, tensors[embedding].shape[0])
    if head is None:
        return Vocabulary(tuple(embeddings))
    own_bias = head.removesuffix("weight") + "bias"
    biases = dict.fromkeys([own_bias.replace(".decoder.bias", ".bias"), own_bias])
    return Vocabulary(tuple(embeddings), head, tuple(biases) if any(key in tensors for key in biases) else ())


def tied_groups(
    tensors: Mapping[str, Tensor], config: Config, vocabulary: Vocabulary, wanted: Collection[str]
) -> list[list[str]]:
    """Return the groups of names that are one weight once loaded, for the groups that include a `wanted` name.

    A group may include names that the file omits, but starts with one that it has. Values are read only to see whether
    a stored head repeats the embedding.
    """
    is_tied = bool(setting(config, TIE_FLAG, True))
    is_shared = is_tied or config.get("model_type") in SCALED_IF_TIED
    heads = filter(None, [vocabulary.head if is_tied else None])
    embeddings = vocabulary.embeddings if is_shared else vocabulary.embeddings[:1]
    groups = []
    for names in ([*embeddings, *heads], list(vocabulary.biases) if is_tied else []):
        stored = [name for name in names if name in tensors]
        if stored and any(name in wanted for name in names):
            same = [name for name in names if name not in tensors or tensors[name].equals(tensors[stored[0]])]
            groups.append(list(dict.fromkeys([stored[0], *same])))
    by_storage = {_storage(tensors[name]): group for group in groups for name in group if name in tensors}
    # If the config says that they are untied, the loader unties them, even if they share one storage.
    listed = {name for group in groups for name in group}.union(() if is_tied else vocabulary.names)
    for key, tensor in tensors.items():
        if key not in listed and tensor.numel:
            if (storage := _storage(tensor)) not in by_storage:
                groups.append(by_storage.setdefault(storage, []))
            by_storage[storage].append(key)
    return [group for group in groups if len(group) > 1 and any(name in wanted for name in group)]


def unknown_ties(tensors: Mapping[str, Tensor], config: Config, vocabulary: Vocabulary) -> list[str]:
    """List the tensors that may be tied to an omitted one, when the config has ties but the names do not show which."""
    if vocabulary.embeddings or not (setting(config, TIE_FLAG, True) and _has_head(config)):
        return []
    return [key for key, tensor in tensors.items() if tensor.shape[:-1] == (setting(config, "vocab_size"),)]


def _storage(tensor: Tensor) -> object:
    return tensor.data, tensor.shape


def _has_head(config: Config) -> bool:
    return HAS_HEAD.search(str(config.get("architectures"))) is not None


def _embedding(matrices: Mapping[str, Tensor], config: Config) -> str | None:
    size = setting(config, "vocab_size")
    sized = [key for key, tensor in matrices.items() if tensor.shape[0] == size and not is_head(key)]
    found = list(filter(EMBEDDING.fullmatch, sized or matrices)) or sized
    for word in ("shared", "decoder"):
        found = [key for key in found if word in key.split(".")] or found
    return found[0] if len(found) == 1 else None


def _omitted_head(tensors: Mapping[str, Tensor], config: Config, size: int) -> str | None:
    """Work out the name of a tied head that the file omits.

    A head's bias is never omitted, so it shows where the head is. Without a bias, the model type decides.
    """
    for key, tensor in tensors.items():
        module = key.removesuffix("bias")
        if tensor.shape == (size,) and (is_head(f"{module}weight") or is_head(f"{module}decoder.weight")):
            has_parts = any(other.startswith(module) and other != key for other in tensors)
            return f"{module}decoder.weight" if has_parts else f"{module}weight"
    if not _has_head(config):
        return None
    biases = [key for key, tensor in tensors.items() if key.endswith(".bias") and tensor.shape == (size,)]
    if lone := [weight for key in biases if (weight := key.removesuffix("bias") + "weight") not in tensors]:
        return lone[0]
    return f"{UNUSUAL_HEADS.get(str(config.get('model_type')), 'lm_head')}.weight"
