"""Markdown as the MLflow UI renders it, in which text from users stays text."""

import re
from collections.abc import Iterable, Sequence
from urllib.parse import quote

from modelops.base.text import without_credentials
from modelops.registry.client.servers import is_http
from modelops.registry.client.store import Store

# Backslashes are unreliable in the UI, so anything that could start markup becomes a numeric entity.
_MARKUP = re.compile(
    r"""[&<>\[\]\\`*|~$!#{}=^]"""
    r"|(?<![^\W_])[_@]|_(?![^\W_])"  # emphasis and mentions; inside a word these are plain
    r"|:(?=\S+:|//)|(?<=www)\.|@(?=[\w-]+\.)"  # emoji and automatic links
    r"|^[-+]|(?<=^\d)[.)]"
)


def _one_line(value: object) -> str:
    # A file's name can hold bytes that are not UTF-8.
    return " ".join(str(value).split()).encode(errors="backslashreplace").decode()


def text(value: object) -> str:
    return _MARKUP.sub(lambda found: f"&#{ord(found[0])};", _one_line(value))


def code(value: object) -> str:
    """Fixed-width text, or plain text if it has characters that a code span cannot be trusted with."""
    words = _one_line(value)
    return f"`{words}`" if re.fullmatch(r"[^`|\\<>&$~]+", words) else text(words)


def link(label: str, target: str) -> str:
    return f"[{text(label)}]({target})"


def table(header: Sequence[str], rows: Iterable[Sequence[str]], *, padded: bool = False) -> str:
    """A table of cells that are already Markdown.

    Use `padded` in descriptions, where the UI centres headers and puts no space between columns.
    """
    lines = [list(header), *map(list, rows)]
    if padded:
        lines[0] = [f"**{cell}**" for cell in header]
        lines = [["&nbsp;"] * len(header), *([f"{cell}&emsp;&emsp;" for cell in cells] for cells in lines)]
    lines.insert(1, [":--"] * len(header))
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _segment(name: str) -> str:
    # Left as they are, `_` and `~` could be read as emphasis.
    return quote(name, safe="").replace("_", "%5F").replace("~", "%7E")


def version_url(name: str, number: int) -> str:
    # The UI decodes the name twice.
    return _in_workspace(f"#/models/{_segment(name.replace('%', '%25'))}/versions/{number}")


def version_link(name: str, number: int, run_id: str | None) -> str:
    """A link to the version's page, and one to its run, which still works after the model has been renamed."""
    lasting = _in_workspace(f"#/runs/{run_id}?workflowType=machine_learning")
    return link(f"{name}@v{number}", version_url(name, number)) + (
        f" ({link('run', lasting)})" if run_id and run_id.isalnum() else ""
    )


def download_url(run_id: str, artifact: str) -> str:
    return f"get-artifact?path={_segment(artifact)}&run_uuid={run_id}"


def run_url(experiment_id: str, run_id: str, artifact: str | None = None) -> str:
    page = f"/artifacts/{artifact}" if artifact else ""
    # Without the query, the UI opens in its GenAI mode.
    return _in_workspace(f"#/experiments/{experiment_id}/runs/{run_id}{page}?workflowType=machine_learning")


def image(caption: str, experiment_id: str, run_id: str, artifact: str, root: str = "") -> str:
    if _workspace() not in (None, "default"):
        # The server learns a workspace only from a header, which a browser does not send for an image.
        return link(caption, run_url(experiment_id, run_id, _segment(artifact)))
    return f"![{text(caption)}]({root}{download_url(run_id, artifact)})"


def _in_workspace(url: str) -> str:
    name = _workspace()
    return f"{url}{'&' if '?' in url else '?'}workspace={_segment(name)}" if name else url


def _workspace() -> str | None:
    """The name of the workspace that MLflow's client is using, or None."""
    from mlflow.utils.workspace_context import get_request_workspace

    return get_request_workspace()


def block(lines: str) -> str:
    """A code block. It is indented rather than fenced, so that nothing in `lines` can end it."""
    return "\n".join(f"    {line}" for line in lines.splitlines())


def version_address(store: Store, name: str, number: int) -> str | None:
    """The whole address of the version's page. Only a server has one."""
    server = without_credentials(store.registry_uri).rstrip("/")
    return f"{server}/{version_url(name, number)}" if is_http(server) else None
