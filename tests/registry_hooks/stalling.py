"""`modelops`, except that a transform stops for good once its checkpoint is written, and says so in a file."""

import os
import threading
from pathlib import Path

from modelops.cli.main import main
from modelops.jobs import transform
from registry_hooks import worker

check_result = transform.check_result


def check_and_stall(*args):
    check_result(*args)
    Path(f"stalled-{os.getpid()}").touch()
    threading.Event().wait()


if __name__ == "__main__":
    transform.check_result = check_and_stall
    worker._GRACE_SECONDS = 1  # a stalled job would use up all ten
    main()
