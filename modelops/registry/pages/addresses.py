"""Where a browser finds a version's page."""

from modelops.base.text import without_credentials
from modelops.registry.client.servers import is_http
from modelops.registry.client.store import Store
from modelops.registry.pages.markdown import version_url


def version_address(store: Store, name: str, number: int) -> str | None:
    """The address of the version's page, where its hooks' outcomes are shown. Only a server has one."""
    if not is_http(store.registry_uri):
        return None
    return f"{without_credentials(store.registry_uri).rstrip('/')}/{version_url(name, number)}"
