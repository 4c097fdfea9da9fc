"""The process that trains for the review page. It outlives the page and its server, and speaks to them through files.

`python -m captioner.web.training_job FOLDER` reads job.json there, and writes progress.txt and then outcome.json.
It stops when a file named stop appears.
"""

import json
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from caption_common.atomic import write_file
from caption_common.progress import current_display

JOB_NAME, PROGRESS_NAME, OUTCOME_NAME, STOP_NAME = "job.json", "progress.txt", "outcome.json", "stop"


def _keep_in_touch(folder: Path) -> None:
    while True:
        time.sleep(1)
        if (folder / STOP_NAME).exists():
            # The trainers save a checkpoint first. On Windows, a signal from another process would kill at once.
            signal.raise_signal(signal.SIGTERM)
        elif (display := current_display()).part != "Starting":
            with suppress(OSError):  # Windows replaces no file while it is being read.
                write_file(folder / PROGRESS_NAME, display.line(), durable=False)


def main(folder: Path) -> None:
    threading.Thread(target=_keep_in_touch, args=(folder,), daemon=True).start()
    from captioner.training import train

    try:
        result = train(**json.loads((folder / JOB_NAME).read_bytes()))
        outcome = {"verdict": result["verdict"] if result else ""}
    except (ValueError, OSError) as error:
        outcome = {"error": str(error)}
    write_file(folder / OUTCOME_NAME, json.dumps(outcome))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
