"""Running a Python file that the user named, as `--plugin` and `--eval` do."""

import ast
import hashlib
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, wraps
from importlib.util import decode_source
from pathlib import Path
from types import ModuleType
from typing import ParamSpec, TypeVar

from modelops.base.errors import InputError
from modelops.base.limits import MAX_SIDECAR_BYTES
from modelops.jobs.plugins.working_folder import actual_folder, callers_folder, visiting
from modelops.storage.local import LocalLocation

P = ParamSpec("P")
R = TypeVar("R")

_IMPORTS = threading.RLock()


@dataclass(frozen=True, eq=False)
class Script:
    """A Python file that has been run as a module.

    Modules that it imports from its own folder are removed from `sys.modules` afterwards.
    """

    path: Path
    text: str
    sha256: str
    module: ModuleType
    _neighbours: dict[str, ModuleType] = field(default_factory=dict)
    _working_folder: str | None = None
    """The folder that the file changed to as it was loaded. Its functions are called there."""

    @classmethod
    def load(cls, given: str | os.PathLike[str]) -> "Script":
        path = Path(os.path.abspath(os.path.join(callers_folder(), os.path.expanduser(given))))
        if "://" in os.fspath(given) or not path.is_file():
            raise InputError(f"there is no Python file {given} on this machine.")
        raw = LocalLocation(path).read_bytes(MAX_SIDECAR_BYTES)
        sha256 = hashlib.sha256(raw).hexdigest()
        module = ModuleType(f"_modelops_script_{sha256[:16]}")
        module.__file__ = str(path)
        sys.modules[module.__name__] = module  # where pydantic and pickle look for its classes
        try:
            script = cls(path, decode_source(raw), sha256, module)
            with script.running():
                before = actual_folder()
                exec(compile(script.text, path, "exec", dont_inherit=True), vars(module))
                after = actual_folder()
        except (Exception, SystemExit) as error:
            raise InputError(f"{given} could not be loaded: {failure_text(error)}") from error
        return script if after == before else replace(script, _working_folder=after)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Let the block import from the file's folder, and undo any change of the working folder afterwards."""
        folder = str(self.path.parent)
        with _IMPORTS, visiting(self._working_folder):
            known = set(sys.modules)
            sys.path.insert(0, folder)
            sys.modules.update({name: module for name, module in self._neighbours.items() if name not in known})
            try:
                yield
            finally:
                with suppress(ValueError):
                    sys.path.remove(folder)
                for name, module in list(sys.modules.items()):
                    if name.partition(".")[0] not in known and self._file_beside(name, module):
                        self._neighbours[name] = sys.modules.pop(name)

    def in_its_folder(self, function: Callable[P, R]) -> Callable[P, R]:
        """`function`, called in the working folder that the file chose, and without effect on ours."""

        @wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            with visiting(self._working_folder):
                return function(*args, **kwargs)

        return call

    @cached_property
    def neighbour_hashes(self) -> dict[str, str]:
        """The SHA-256 of each file in the script's folder that it imports, directly or through another, by path."""
        folder, found, sources = self.path.parent, dict[str, str](), [self.text]
        for source in sources:
            for name in _imported_names(source) - {"modelops", "registry_hooks"}:
                for file in (*folder.glob(f"{name}.py"), *folder.glob(f"{name}/**/*.py")):
                    if (path := file.relative_to(folder).as_posix()) not in found and file.is_file():
                        raw = LocalLocation(file).read_bytes(MAX_SIDECAR_BYTES)
                        found[path] = hashlib.sha256(raw).hexdigest()
                        with suppress(SyntaxError, UnicodeError):
                            sources.append(decode_source(raw))
        return dict(sorted(found.items()))

    def _file_beside(self, name: str, module: object) -> Path | None:
        top, file = self.path.parent / name.partition(".")[0], getattr(module, "__dict__", {}).get("__file__")
        return Path(file) if isinstance(file, str) and file.startswith((f"{top}.py", f"{top}{os.sep}")) else None


def _imported_names(source: str) -> set[str]:
    """The top-level modules that the source's import statements name, also within functions."""
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError):
        return set()
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module and not node.level]
    return {name.partition(".")[0] for name in names}


def failure_text(error: BaseException) -> str:
    """The exception in a line, and then its traceback from where the user's code begins."""
    frames = error.__traceback__.tb_next if error.__traceback__ else None
    lines = traceback.format_exception(type(error), error, frames)
    return (
        f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:300]}\n{''.join(lines).rstrip()[-8000:]}"
    )
