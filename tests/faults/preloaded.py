"""What the fault tests' processes import once, before they are forked."""

from modelops.operations import export_features, export_poses, import_checkpoint, transform  # noqa: F401
from modelops.registry.client.store import import_mlflow
from modelops.storage import s3  # noqa: F401

import_mlflow()

import sqlalchemy.orm  # noqa: E402
from mlflow.store.model_registry import sqlalchemy_store as registry_store  # noqa: E402, F401
from mlflow.store.tracking import sqlalchemy_store as tracking_store  # noqa: E402, F401

sqlalchemy.orm.configure_mappers()
