"""The files that MLflow's `transformers` flavour keeps around a model folder. MLflow itself writes them."""

from importlib import metadata
from pathlib import Path

from modelops.base.errors import InputError
from modelops.checkpoint.library import quiet
from modelops.formats.containers.mlmodel import MLMODEL, as_sidecar, parse_mlmodel
from modelops.storage.scratch import scratch_folder

FLAVOURS = ("python_function", "transformers")
MODEL = "model"
"""Where the flavour keeps the model folder."""


def flavour_files(stub: Path, task: str, name: str) -> dict[str, bytes]:
    """Every file outside `MODEL`, for the model whose config and tokenizer are in `stub`."""
    import mlflow.transformers

    # Left to itself, MLflow also asks for torchvision. A local version such as 2.13.0+cpu is on no public index.
    pins = [f"{library}=={metadata.version(library).partition('+')[0]}" for library in ("torch", "transformers")]
    with scratch_folder() as scratch, quiet("mlflow"), quiet("transformers"):
        try:
            # An absolute path is no repository's name, so MLflow's search for a model card never reaches the Hub.
            mlflow.transformers.save_model(str(stub.absolute()), str(scratch), task=task, pip_requirements=pins)
        except mlflow.MlflowException as error:
            raise InputError(f"MLflow cannot save the model for {task}: {error.message}") from error
        paths = [path.relative_to(scratch) for path in sorted(scratch.rglob("*")) if path.is_file()]
        files = {path.as_posix(): (scratch / path).read_bytes() for path in paths if path.parts[0] != MODEL}
    files.pop("LICENSE.txt", None)  # it says only that the stub's path has no licence on the Hub
    body = parse_mlmodel(files[MLMODEL])
    body["flavors"]["transformers"]["source_model_name"] = name
    return files | {MLMODEL: as_sidecar(body)}
