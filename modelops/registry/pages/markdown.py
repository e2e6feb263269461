"""Markdown as the MLflow UI renders it, in which text from users stays text."""

import re
from collections.abc import Iterable, Sequence
from urllib.parse import quote

# Backslashes are unreliable in the UI, so anything that could start markup becomes a numeric entity.
_MARKUP = re.compile(
    r"""[&<>\[\]\\`*|~$!#{}=^]"""
    r"|(?<![^\W_])[_@]|_(?![^\W_])"  # emphasis and mentions; inside a word these are plain
    r"|:(?=\S+:|//)|(?<=www)\.|@(?=[\w-]+\.)"  # emoji and automatic links
    r"|^[-+]|(?<=^\d)[.)]"
)


def text(value: object) -> str:
    return _MARKUP.sub(lambda found: f"&#{ord(found[0])};", " ".join(str(value).split()))


def code(value: object) -> str:
    """Fixed-width text, or plain text if it has characters that a code span cannot be trusted with."""
    words = " ".join(str(value).split())
    return f"`{words}`" if re.fullmatch(r"[^`|\\<>&$~]+", words) else text(words)


def link(label: str, target: str) -> str:
    return f"[{text(label)}]({target})"


def table(header: Sequence[str], rows: Iterable[Sequence[str]], *, padded: bool = False) -> str:
    """Cells are Markdown already. `padded` is for descriptions, whose tables have no spacing and centred headers."""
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
    return f"#/models/{_segment(name.replace('%', '%25'))}/versions/{number}"


def run_url(experiment_id: str, run_id: str, artifact: str | None = None) -> str:
    page = f"/artifacts/{artifact}" if artifact else ""
    # Without the query, the UI opens in its GenAI mode.
    return f"#/experiments/{experiment_id}/runs/{run_id}{page}?workflowType=machine_learning"


def image(caption: str, run_id: str, artifact: str) -> str:
    return f"![{text(caption)}](get-artifact?path={_segment(artifact)}&run_uuid={run_id})"


def block(lines: str) -> str:
    """Fixed-width lines. Indented, they cannot end the block themselves."""
    return "\n".join(f"    {line}" for line in lines.splitlines())
