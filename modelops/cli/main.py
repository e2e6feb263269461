"""The entry point, and the one boundary where errors become messages and exit codes."""

import atexit
import gc
import io
import logging
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from contextlib import redirect_stdout, suppress
from typing import NoReturn

import typer

from modelops.base.errors import InputError, ModelopsError
from modelops.base.progress import display
from modelops.base.text import without_credentials
from modelops.cli.app import build_app
from modelops.cli.progress_bars import show_progress
from modelops.cli.replies import Reply, Terminal, say, terminal

_INTERRUPTED = 130
_MLFLOW_DEFAULTS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    # MLflow's own retries would take minutes to report a server that has gone away.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",
    "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "1",
}


def main() -> NoReturn:
    # A scheduler's SIGTERM gets the same cleaning up as Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # Importing MLflow makes a million long-lived objects, and at the usual threshold they are scanned over and over.
    gc.set_threshold(500_000)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    code = run(sys.argv[1:])
    # An ordinary exit would first wait for every thread, and so for the jobs that a stopping worker has handed back.
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()
    os._exit(code)


def run(argv: Sequence[str]) -> int:
    """Run one command, and return its exit code."""
    for name, value in _MLFLOW_DEFAULTS.items():
        os.environ.setdefault(name, value)
    logging.getLogger("mlflow.store").setLevel(logging.WARNING)
    args = [arg for arg in argv if arg not in ("--json", "--debug")] or ["--help"]
    screen = Terminal(sys.stdout, as_json="--json" in argv)
    terminal_token, display_token = terminal.set(screen), display.set(show_progress)
    try:
        # Libraries print now and then, and stdout is for the reply alone.
        with redirect_stdout(sys.stdout if _asks_for_help(args) else sys.stderr):
            reply = _dispatch(args)
        if isinstance(reply, Reply):
            screen.show(reply)
            return reply.exit_code
        return reply or 0
    except (Exception, KeyboardInterrupt) as error:
        if "--debug" in argv:
            say(without_credentials(traceback.format_exc()), sys.stderr)
        message, hint, code = _explain(error)
        retryable = error.retryable if isinstance(error, ModelopsError) else code == _INTERRUPTED
        screen.show_error(without_credentials(message), hint and without_credentials(hint), retryable=retryable)
        return code
    finally:
        terminal.reset(terminal_token)
        display.reset(display_token)


def _dispatch(args: list[str]) -> Reply | int | None:
    command = typer.main.get_command(build_app(args[0]))
    try:
        with command.make_context("modelops", list(args)) as context:
            reply: Reply | None = command.invoke(context)
            return reply
    except typer.Exit as stop:
        return stop.exit_code
    except BrokenPipeError:
        if _asks_for_help(args):
            return 0
        raise


def _asks_for_help(args: list[str]) -> bool:
    return not {"--help", "-h"}.isdisjoint(args)


def _explain(error: BaseException) -> tuple[str, str | None, int]:
    if isinstance(error, ModelopsError):
        return error.message, error.hint, error.exit_code
    if isinstance(error, KeyboardInterrupt | typer.Abort):
        return "interrupted.", "run it again to finish; nothing half-made was kept.", _INTERRUPTED
    if isinstance(error, typer.TyperException):
        context = getattr(error, "ctx", None)
        message = error.format_message() if hasattr(error, "format_message") else str(error)
        return message, f"see `{context.command_path if context else 'modelops'} --help`.", InputError.exit_code
    hint = "this is a bug in modelops or in a plug-in; run it again with --debug to see where."
    return f"{type(error).__name__}: {error}", hint, ModelopsError.exit_code
