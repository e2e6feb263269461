"""Stored models, and jobs that end badly, for the tests of `gc`."""

from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

from modelops.base.errors import MissingError
from modelops.registry.artifacts.locate import artifact_location
from modelops.registry.client.store import Store
from modelops.registry.publish import attempts
from tests.support.command_line import cli, ok

NOW = ("gc", "--older-than", "0")


@dataclass
class Stored:
    client: Any
    name: str
    number: str
    run_id: str
    model_id: str
    uri: str

    @classmethod
    def of(cls, client, name, number=1):
        version = client.get_model_version(name, str(number))
        return cls(client, name, str(number), version.run_id, version.source.split("/")[-2], version.source)

    @property
    def path(self):
        return Path(self.uri.removeprefix("file://"))

    def files(self):
        return files_in(self.uri)

    def delete_version(self):
        self.client.delete_model_version(self.name, self.number)


def files_in(uri):
    try:
        return artifact_location(Store.at(), uri).files() or {}
    except MissingError:
        return {}


def register(client, source, name="other", **more):
    """A version with no tags and no run, so that only its source can tell what it refers to."""
    if not client.search_registered_models(f"name = '{name}'"):
        client.create_registered_model(name)
    return client.create_model_version(name, str(source), await_creation_for=0, **more)


def collect(*flags):
    return ok(*NOW, "--yes", *flags)


def reasons(reply):
    return " ".join(folder["reason"] for folder in reply["spared"])


@contextmanager
def killed_at(target):
    """A job in this block stops at that function and cleans nothing up, as after kill -9."""
    with mock.patch(target, side_effect=KeyboardInterrupt), mock.patch.object(attempts.Attempt, "give_up"):
        yield


def abandon(*command, at="modelops.registry.publish.drafts._fill_run"):
    with killed_at(at):
        assert cli(*command).code == 130
