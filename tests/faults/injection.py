"""Making the Nth outside call go wrong: a call to MLflow, to S3, to the artifact proxy, or a write to disk."""

import errno
import itertools
import multiprocessing
import os
import signal
import threading
from contextlib import ExitStack, contextmanager
from unittest import mock

from tests.support.command_line import cli

_MLFLOW_VERBS = ("create_", "get_", "search_", "set_", "log_", "update_", "delete_", "finalize_")
_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(["tests.faults.preloaded"])


def _targets():
    from botocore.client import BaseClient
    from botocore.exceptions import EndpointConnectionError
    from mlflow import MlflowClient
    from mlflow.store.artifact.http_artifact_repo import HttpArtifactRepository
    from mlflow.tracking._model_registry.client import ModelRegistryClient
    from mlflow.utils import rest_utils

    for client in (MlflowClient, ModelRegistryClient):
        for name in vars(client):
            if name.startswith(_MLFLOW_VERBS):
                yield client, name, lambda: ConnectionError("injected")
    for name in ("log_artifact", "list_artifacts", "download_artifacts", "delete_artifacts"):
        yield HttpArtifactRepository, name, lambda: ConnectionError("injected")
    yield rest_utils, "http_request", lambda: ConnectionError("injected")
    yield BaseClient, "_make_api_call", lambda: EndpointConnectionError(endpoint_url="injected")
    for name in ("fsync", "link", "replace", "rename"):
        yield os, name, lambda: OSError(errno.EIO, "injected")


@contextmanager
def fault_at(number, mode):
    """Call `number`, counted from 0, fails `before` or `after` it acts, or is followed by `kill` or `interrupt`.

    Gives the list of the calls that were made.
    """
    calls, counter, inside = [], itertools.count(), threading.local()

    def wrap(function, name, make_error):
        def wrapper(*args, **kwargs):
            if getattr(inside, "call", False):
                return function(*args, **kwargs)
            is_chosen = next(counter) == number
            calls.append(args[1] if name == "_make_api_call" else name)
            if is_chosen and mode == "before":
                raise make_error()
            inside.call = True
            try:
                result = function(*args, **kwargs)
            finally:
                inside.call = False
            if is_chosen and mode == "after":
                raise make_error()
            if is_chosen:
                os.kill(os.getpid(), signal.SIGKILL if mode == "kill" else signal.SIGINT)
            return result

        return wrapper

    with ExitStack() as patches:
        for owner, name, make_error in _targets():
            patches.enter_context(mock.patch.object(owner, name, wrap(getattr(owner, name), name, make_error)))
        yield calls


def run_with_fault(command, number, mode):
    """The command's outcome, or None if it was killed."""
    if mode in ("kill", "interrupt"):
        return in_processes([command], number, mode)[0]
    with fault_at(number, mode):
        return cli(*command, "--json")


def in_processes(commands, number=None, mode=None):
    """Run each command in a process of its own, all starting together. They are forked with MLflow imported."""
    barrier, started = _processes.Barrier(len(commands)), []
    for command in commands:
        reader, writer = _processes.Pipe(duplex=False)
        arguments = (command, dict(os.environ), os.getcwd(), number, mode, barrier, writer)
        started.append((process := _processes.Process(target=_child, args=arguments), reader))
        process.start()
        writer.close()
    outcomes = []
    for process, reader in started:
        try:
            assert reader.poll(300), "the command hangs"
            outcomes.append(reader.recv())
        except EOFError:
            outcomes.append(None)
        finally:
            process.kill()
            process.join()
    return outcomes


def _child(command, environment, folder, number, mode, barrier, reply):
    import tempfile

    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    tempfile.tempdir = None
    signal.signal(signal.SIGINT, signal.default_int_handler)
    barrier.wait(300)
    with fault_at(number, mode):
        reply.send(cli(*command, "--json"))
