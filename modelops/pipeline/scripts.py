"""Running a Python file that the user named, as `--plugin` and `--eval` do."""

import hashlib
import os
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from importlib.util import decode_source
from pathlib import Path
from types import ModuleType

from modelops.core.errors import InputError
from modelops.core.limits import MAX_SIDECAR_BYTES
from modelops.storage.local import LocalLocation

_IMPORTS = threading.RLock()


@dataclass(frozen=True, eq=False)
class Script:
    """A file that has been run as a module. It can import the modules beside it, which no one else then sees."""

    path: Path
    text: str
    sha256: str
    module: ModuleType
    _neighbours: dict[str, ModuleType] = field(default_factory=dict)

    @classmethod
    def load(cls, given: str | os.PathLike[str]) -> "Script":
        path = Path(os.path.abspath(os.path.expanduser(given)))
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
                exec(compile(script.text, path, "exec", dont_inherit=True), vars(module))
        except (Exception, SystemExit) as error:
            raise InputError(f"{given} could not be loaded: {failure_text(error)}") from error
        return script

    @contextmanager
    def running(self) -> Iterator[None]:
        """Let the block import from the file's folder."""
        folder = str(self.path.parent)
        with _IMPORTS:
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

    def neighbour_hashes(self) -> dict[str, str]:
        """Of the imported modules that lie beside it, on which its behaviour may depend."""
        modules = {**sys.modules, **self._neighbours}
        files = {name: self._file_beside(name, module) for name, module in modules.items()}
        return {
            name: hashlib.sha256(file.read_bytes()).hexdigest()
            for name, file in sorted(files.items())
            if file and file.is_file() and name.partition(".")[0] not in ("modelops", "registry_hooks")
        }

    def _file_beside(self, name: str, module: object) -> Path | None:
        top, file = self.path.parent / name.partition(".")[0], getattr(module, "__dict__", {}).get("__file__")
        return Path(file) if isinstance(file, str) and file.startswith((f"{top}.py", f"{top}{os.sep}")) else None


def failure_text(error: BaseException) -> str:
    """The exception in a line, and then its traceback from where the user's code begins."""
    frames = error.__traceback__.tb_next if error.__traceback__ else None
    lines = traceback.format_exception(type(error), error, frames)
    return (
        f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:300]}\n{''.join(lines).rstrip()[-8000:]}"
    )
