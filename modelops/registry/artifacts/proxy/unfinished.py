"""Finding a killed job's uploads again.

The proxy cannot list them, so each is noted in a tag of the run or logged model whose folder it is in. The tag holds
the file's path and the upload's id, which gives no access by itself.
"""

import hashlib
import json
import re
from contextlib import suppress

from modelops.base.errors import ModelopsError
from modelops.registry.artifacts.proxy.api import ProxiedFile

_TAG = "modelops.upload."
_OWNER = re.compile(r"/((?:m-)?[0-9a-f]{32})/artifacts$")


def note_upload(file: ProxiedFile, upload_id: str | None) -> None:
    if (owner := _owner(file)) and upload_id:
        with suppress(ModelopsError), file.store.client("note an upload") as client:
            key, value = _key(file), json.dumps([file.path, upload_id])
            client.set_logged_model_tags(owner, {key: value}) if _is_model(owner) else client.set_tag(owner, key, value)


def forget_upload(file: ProxiedFile) -> None:
    if owner := _owner(file):
        with suppress(ModelopsError), file.store.client("forget an upload") as client:
            (client.delete_logged_model_tag if _is_model(owner) else client.delete_tag)(owner, _key(file))


def noted_uploads(folder: ProxiedFile) -> list[tuple[str, str]]:
    """The path and the id of each upload below `folder` that has not been seen to end."""
    if not (owner := _owner(folder)):
        return []
    with folder.store.client("find unfinished uploads") as client:
        tags = client.get_logged_model(owner).tags if _is_model(owner) else client.get_run(owner).data.tags
    found = []
    for value in (value for key, value in tags.items() if key.startswith(_TAG)):
        with suppress(ValueError, TypeError):
            path, upload_id = map(str, json.loads(value))
            if f"/{path}/".startswith(f"/{folder.path}/" if folder.path else "/"):
                found.append((path, upload_id))
    return found


def _owner(file: ProxiedFile) -> str | None:
    return found[1] if (found := _OWNER.search(f"/{file.root}")) else None


def _is_model(owner: str) -> bool:
    return owner.startswith("m-")


def _key(file: ProxiedFile) -> str:
    return _TAG + hashlib.sha256(file.path.encode(errors="replace")).hexdigest()[:12]
