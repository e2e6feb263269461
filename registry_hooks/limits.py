"""The bounds that the hooks keep to."""

MAX_BODY_BYTES = 1 << 20
WINDOW_SECONDS = 300
"""For a delivery's timestamp. MLflow's repeats keep the first one, for up to 100 s when the receiver is slow."""
DEFAULT_CONCURRENCY = 2
PAUSES = (1.0, 2.0, 4.0, 8.0, 16.0, 32.0)
"""Seconds between the attempts at a job that meets passing faults."""
MAX_DEATHS = 5
"""Of workers running one job. By then it is probably the job that kills them, by using up the memory, say."""
NOTICE_SECONDS = 10.0
"""For MODELOPS_NOTIFY_URL to connect, and again to answer."""
