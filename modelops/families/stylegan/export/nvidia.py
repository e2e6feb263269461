"""`--as stylegan2-ada-pytorch`, `--as stylegan3` and `--as eg3d`: a pickle for the loader of that repository."""

from functools import partial

from modelops.base.errors import InputError
from modelops.base.progress import track
from modelops.base.text import some
from modelops.checkpoint.checkpoint import Checkpoint
from modelops.checkpoint.file_formats import Writer
from modelops.families.stylegan.converted import parts_of
from modelops.families.stylegan.export.formats import exportable, require_fit
from modelops.families.stylegan.export.repositories import LOADED, REPOSITORIES, Repository
from modelops.families.stylegan.extracted import lost_attributes
from modelops.families.stylegan.program import module_opcodes, program, written_size
from modelops.tensors.streams import Sink, ahead


def _write(repository: Repository, checkpoint: Checkpoint, sink: Sink) -> list[str]:
    checkpoint = exportable(checkpoint, repository.name)
    parts, warnings = repository.networks(checkpoint)
    require_fit(checkpoint, repository.name, repository.misfits(parts))
    stored = parts_of(checkpoint)
    if others := [name for name in stored if name not in LOADED]:
        warnings.append(f"Left out {some(others)}: --as {repository.name} writes only G, D and G_ema.")
    if lost := [text for name in LOADED if name in stored for text in lost_attributes(stored[name])]:
        raise InputError(lost[0], "pull the original pickle with this --as, or set them after modelops.load_network.")

    modules = {}
    for name in LOADED:
        part = parts[name]
        modules[name] = module_opcodes(part, repository.classes_for(name)[part.short_kind], repository.arguments(part))
    values = {"augment_pipe": None, "training_set_kwargs": checkpoint.get("training_set_kwargs")}
    with track("Writing", sum(map(written_size, parts.values()))) as advance:
        for chunk in ahead(program(modules, values)):
            sink.write(chunk)
            advance(len(chunk))
    return warnings


_WRITERS = {item.name: Writer(item.name, ".pkl", partial(_write, item)) for item in REPOSITORIES}
ADA_PYTORCH, STYLEGAN3, EG3D = _WRITERS["stylegan2-ada-pytorch"], _WRITERS["stylegan3"], _WRITERS["eg3d"]
