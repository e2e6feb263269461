"""A team's MLflow server: basic auth, PostgreSQL, proxied artifacts, and no rights but those that are granted."""

import os
import uuid
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from unittest import mock

import requests

from modelops.registry.client.store import import_mlflow
from tests.registry_hooks.support import postgres
from tests.support import servers

ADMIN = "admin"
PASSWORD = "made-up-password-for-tests"
_CONFIG = """\
[mlflow]
default_permission = NO_PERMISSIONS
database_uri = sqlite:///{folder}/users.db
admin_username = {admin}
admin_password = {password}
auth_cache_ttl_seconds = 3600
"""


@dataclass
class Team:
    url: str
    database_url: str
    folder: Path
    """The proxy keeps its files in `artifacts` there."""

    @cached_property
    def client(self):
        """MLflow's own client. It acts as whoever is logged in when a call is made."""
        import_mlflow()
        from mlflow import MlflowClient

        return MlflowClient(self.url, self.url)

    def new_user(self, name="user"):
        """The name of a new user, who may create models and experiments, and can see nobody else's."""
        user = f"{name}-{uuid.uuid4().hex[:8]}"
        self.as_admin("2.0/mlflow/users/create", username=user, password=PASSWORD)
        return user

    def grant(self, user, permission, *, model=None, experiment_id=None):
        """Give READ, EDIT or MANAGE on a model, on an experiment, or on both."""
        for kind, resource in (("registered_model", model), ("experiment", experiment_id)):
            if resource is not None:
                grant = {"resource_type": kind, "resource_id": resource, "permission": permission}
                self.as_admin("3.0/mlflow/users/permissions/grant", username=user, **grant)

    def settings(self, user):
        return {"MLFLOW_TRACKING_URI": self.url, "MLFLOW_TRACKING_USERNAME": user, "MLFLOW_TRACKING_PASSWORD": PASSWORD}

    def logged_in(self, user, experiment=None):
        """A context in which commands and `client` act as `user`, in `experiment` if one is named."""
        chosen = {"MLFLOW_EXPERIMENT_NAME": experiment} if experiment else {}
        return mock.patch.dict(os.environ, self.settings(user) | chosen)

    def as_admin(self, endpoint, **body):
        reply = requests.post(f"{self.url}/api/{endpoint}", json=body, auth=(ADMIN, PASSWORD), timeout=60)
        assert reply.ok, reply.text
        return reply.json()


@contextmanager
def team_server(folder):
    config = folder / "auth.ini"
    config.write_text(_CONFIG.format(folder=folder, admin=ADMIN, password=PASSWORD))
    env = {"MLFLOW_AUTH_CONFIG_PATH": str(config), "MLFLOW_FLASK_SERVER_SECRET_KEY": "made-up-key-for-tests"}
    with postgres() as url:
        database_url = url.replace("postgresql:", "postgresql+psycopg:")
        with servers.mlflow_server(
            folder, env, database_url=database_url, flags=["--app-name", "basic-auth"]
        ) as server_url:
            yield Team(server_url, database_url, folder)
