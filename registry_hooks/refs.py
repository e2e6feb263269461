"""What the refs in a rule stand for in one job, and the fence within which each is read."""

from dataclasses import dataclass

from modelops.base.refs import FileRef, VersionRef, parse_ref
from modelops.registry.artifacts.own_places import artifact_roots, fenced_to_source
from modelops.registry.client.store import Store
from modelops.registry.client.versions import Version, get_version
from registry_hooks.rules import VERSION, Rule, Rules


@dataclass(frozen=True)
class Refs:
    store: Store
    rules: Rules
    rule: Rule
    version: Version
    """The version that triggered the rule."""

    def locate(self, ref: str) -> tuple[Store, str | Version]:
        """Resolve a rule's ref, and return it with the fenced store to read it through.

        Each version gets a fence of its own, since whoever registered it chose where it points.
        """
        parsed = self.version if ref == VERSION else parse_ref(ref)
        if isinstance(parsed, Version | VersionRef):
            version = parsed if isinstance(parsed, Version) else get_version(self.store, parsed)
            return fenced_to_source(self.store, version, self.rules.allow_sources), version
        return self.store.within([*self.rules.allow_sources, *artifact_roots(self.store)]), self._path(ref) or ref

    def locate_example(self, ref: str) -> tuple[Store, str | Version]:
        """Like `locate`, for the `fits` checkpoint.

        None of it ends up in a result, so the rule may name any local file.
        """
        return (self.store, path) if ref != VERSION and (path := self._path(ref)) else self.locate(ref)

    def _path(self, ref: str) -> str | None:
        is_path = isinstance(parse_ref(ref), FileRef) and "://" not in ref
        return self.rule.path(ref) if is_path else None
