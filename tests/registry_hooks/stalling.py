"""`modelops`, except that a transform stops for good once its checkpoint is written, and says so in a file."""

import os
import threading
from pathlib import Path

from modelops.cli.main import main
from modelops.jobs import transform
from registry_hooks import worker

write_checked = transform.write_checked


def write_and_stall(*args):
    write_checked(*args)
    Path(f"stalled-{os.getpid()}").touch()
    threading.Event().wait()


if __name__ == "__main__":
    transform.write_checked = write_and_stall
    worker._GRACE_SECONDS = 1  # a stalled job would use up all ten
    main()
