"""The bounds that the hooks keep to."""

MAX_BODY_BYTES = 1 << 20
WINDOW_SECONDS = 300
"""How far a delivery's timestamp may be from our clock.

MLflow's retries keep the first timestamp, for up to 100 s when the receiver is slow.
"""
DEFAULT_CONCURRENCY = 2
PAUSES = (1.0, 2.0, 4.0, 8.0, 16.0, 32.0)
"""Seconds between the attempts at a job that meets transient errors."""
MAX_DEATHS = 5
"""How many workers may die while running one job before it is given up.

By then the job is probably what kills them, for example by using up the memory.
"""
NOTICE_SECONDS = 10.0
"""How long MODELOPS_NOTIFY_URL gets to accept the connection, and then again to answer."""
