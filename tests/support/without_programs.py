"""A pytest plug-in that hides the optional programs, and keeps only the tests that would notice.

`make test-bare` loads it, to show on a machine that has those programs that `make test` passes on one that does not.
"""

import os

import pytest

_FIXTURES = {"s3_endpoint", "s3_store", "team"}
"""Those that start MinIO or PostgreSQL."""
_WORDS = ("postgres", "ui_review")
"""In the ids of the tests that start PostgreSQL or Chromium themselves."""


def pytest_configure():
    os.environ["HIDE_PROGRAMS"] = "1"
    os.environ.pop("REQUIRE_PROGRAMS", None)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if not _needs_a_program(item)])
    items[:] = filter(_needs_a_program, items)


def _needs_a_program(item):
    values = item.callspec.params.values() if hasattr(item, "callspec") else ()
    names = {*item.fixturenames, *(value for value in values if isinstance(value, str))}
    return bool(_FIXTURES & names) or any(word in item.nodeid for word in _WORDS)
