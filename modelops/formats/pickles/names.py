"""How the names in a pickle are spelled. Below protocol 3, an unpickler treats them as Python 2 names."""

from _compat_pickle import IMPORT_MAPPING, NAME_MAPPING

from modelops.checkpoint.inert import Global

RESULT_OF = "(...)"
"""The suffix of a maker's name when the result of a call is itself called. The inner call is the first argument."""


def as_imported(module: str, name: str, protocol: int) -> Global:
    """The global that an unpickler would look up."""
    if module in ("__builtin__", "copy_reg"):
        # Names such as `builtins.unicode` are not translated, since stored digests contain them. The writer restores
        # the module's old name.
        return Global(IMPORT_MAPPING[module], name)
    if protocol >= 3:
        return Global(module, name)
    return Global(*NAME_MAPPING.get((module, name), (IMPORT_MAPPING.get(module, module), name)))


def fits_protocol_2(named: Global) -> bool:
    """Whether protocol 2 can name this global.

    It cannot name a nested class, or a module that shares its name with a renamed Python 2 module.
    """
    is_plain = named.name.isidentifier() and all(part.isidentifier() for part in named.module.split("."))
    return is_plain and as_imported(named.module, named.name, 2) == named


def name_to_keep(named: Global) -> str:
    """Return the name that a `--keep-class` pattern must match to keep this global."""
    return str(named).replace(RESULT_OF, "")
