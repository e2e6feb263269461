"""Choosing the experiment that runs go to: the one that the environment names, else the default or the user's own."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from modelops.base.errors import PermanentError, StoreError
from modelops.registry.client.failures import AlreadyExistsError, DeniedError, NotFoundError, only_denial

if TYPE_CHECKING:
    from mlflow import MlflowClient

DEFAULT = "modelops"
WRITE_RIGHT = "EDIT on that experiment; or set MLFLOW_EXPERIMENT_NAME to a new name, which becomes your own"
_NAMESAKES = 5
"""How many experiment names are tried for one user name. With token authentication, many users may be `root`."""


@dataclass(frozen=True)
class Experiment:
    name: str
    id: str | None = None
    """The experiment's id. It and `location` are None until the experiment has been created."""
    location: str | None = None
    is_substitute: bool = False
    """Whether it stands in for the default experiment, which the user may not write to."""

    @property
    def remark(self) -> str | None:
        if not self.is_substitute:
            return None
        return (
            f"The experiment '{DEFAULT}' is someone else's, so runs and files go to '{self.name}'. "
            "Set MLFLOW_EXPERIMENT_NAME to choose one."
        )


@dataclass(frozen=True)
class Experiments:
    """A store's experiments, as one user finds them."""

    client: Callable[[str, str | None], AbstractContextManager[MlflowClient]]
    user: str
    can_tell_rights: bool
    wanted_id: str | None
    new_location: str | None

    def find(self) -> Experiment:
        """The experiment to use, which may not exist yet.

        Raises `PermanentError` if it cannot take this user's runs.
        """
        if name := os.environ.get("MLFLOW_EXPERIMENT_NAME"):
            return self._named(name)
        if self.wanted_id:
            return self._numbered(self.wanted_id)
        try:
            return self._named(DEFAULT)
        except DeniedError:
            own = f"{DEFAULT}-{self.user}"
            for name in (own, *(f"{own}-{number}" for number in range(2, _NAMESAKES + 1))):
                with suppress(DeniedError):
                    return self._named(name, is_substitute=True)
            raise

    def find_or_create(self) -> Experiment:
        right = "the right to create experiments; or set MLFLOW_EXPERIMENT_NAME to one on which you have EDIT"
        found = self.find()
        while found.id is None:
            with suppress(AlreadyExistsError), self.client(f"create the experiment '{found.name}'", right) as client:
                client.create_experiment(found.name, self.new_location)
            # Whoever creates it first owns it, so the loser of a race may have to choose another.
            tried, found = found, self.find()
            if found == tried:
                raise StoreError(f"the experiment '{found.name}' was created, but cannot be found.", "run it again.")
        return found

    def _named(self, name: str, *, is_substitute: bool = False) -> Experiment:
        with self.client(f"use the experiment '{name}'", WRITE_RIGHT) as client:
            found = client.get_experiment_by_name(name)
        return Experiment(name, is_substitute=is_substitute) if found is None else self._usable(found, is_substitute)

    def _numbered(self, experiment_id: str) -> Experiment:
        try:
            with self.client(f"use experiment {experiment_id} (MLFLOW_EXPERIMENT_ID)", WRITE_RIGHT) as client:
                found = client.get_experiment(experiment_id)
        except NotFoundError:
            message = f"MLFLOW_EXPERIMENT_ID is {experiment_id}, and the store has no such experiment."
            raise PermanentError(message, "correct it, or unset it.") from None
        return self._usable(found, False)

    def _usable(self, found: Any, is_substitute: bool) -> Experiment:
        if self.can_tell_rights:
            with only_denial(), self.client(f"write to the experiment '{found.name}'", WRITE_RIGHT) as client:
                client.set_experiment_tag(found.experiment_id, "", "")
        if found.lifecycle_stage != "active":
            raise PermanentError(
                f"the experiment '{found.name}' has been deleted.",
                "restore it with `mlflow experiments restore`, or set MLFLOW_EXPERIMENT_NAME to another.",
            )
        return Experiment(found.name, str(found.experiment_id), str(found.artifact_location), is_substitute)
