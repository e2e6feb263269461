"""How the names in a pickle are spelled. Below protocol 3, an unpickler takes them for Python 2's."""

from _compat_pickle import IMPORT_MAPPING, NAME_MAPPING

from modelops.core.inert import Global

RESULT_OF = "(...)"
"""Ends the maker's name where a call's result is itself called. That inner call is then the first argument."""


def as_imported(module: str, name: str, protocol: int) -> Global:
    """The global that an unpickler would look up."""
    if module in ("__builtin__", "copy_reg"):
        # Stored digests have `builtins.unicode` and its like, which the writer turns back.
        return Global(IMPORT_MAPPING[module], name)
    if protocol >= 3:
        return Global(module, name)
    return Global(*NAME_MAPPING.get((module, name), (IMPORT_MAPPING.get(module, module), name)))


def fits_protocol_2(named: Global) -> bool:
    """Protocol 2 cannot name a nested class, nor a module that has the name of one of Python 2's."""
    is_plain = named.name.isidentifier() and all(part.isidentifier() for part in named.module.split("."))
    return is_plain and as_imported(named.module, named.name, 2) == named


def name_to_keep(named: Global) -> str:
    """What `--keep-class` must match."""
    return str(named).replace(RESULT_OF, "")
