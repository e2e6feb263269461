"""Showing that a job streams, by what Python and NumPy allocate while it runs."""

import tracemalloc


def traced(function, *args):
    """Call `function`, and return its result and the most bytes that it held at once."""
    tracemalloc.start()
    try:
        return function(*args), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
