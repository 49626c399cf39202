"""Train from a bucket to a bucket on SeaweedFS, which this starts on the loopback address.

python -m scripts.checks.bucket FOLDER [--only CHECK...] [--kills 50] [--rounds 3]

It needs `weed` and `rclone` on PATH, the test extra, and 25 GB in FOLDER.
"""

import argparse
import os
import signal
import sys
from functools import cache
from pathlib import Path

from scripts.checks import bucket_faults as faults
from scripts.checks.bucket_server import seaweed, servers
from scripts.checks.bucket_speed import check_saving, check_staging

CHECKS = ("kills", "resizing", "flaky", "two-jobs", "paused", "staging", "saving")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the server, the hosts and the local runs")
    parser.add_argument("--only", nargs="+", choices=CHECKS, default=CHECKS)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--rounds", type=int, default=3, help="of each timing")
    parser.add_argument("--saving", nargs="+", default=[], metavar="KEY=VALUE", help="its settings")
    arguments = parser.parse_args()
    folder, rounds = arguments.folder.resolve(), arguments.rounds
    if any(folder.glob("*")):
        parser.error(f"{folder} is not empty. Name a new folder.")
    os.environ["OMP_NUM_THREADS"] = "1"
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # So that the server ends too.
    with seaweed(folder / "server") as port, servers.Proxy(port) as proxy:
        bucket = servers.Bucket(port, "faces")
        bench = cache(lambda: faults.Bench(folder, bucket, proxy))
        checks = {
            "kills": lambda: faults.check_kills(bench(), arguments.kills),
            "resizing": lambda: faults.check_resizing(bench()),
            "flaky": lambda: faults.check_flaky_store(bench()),
            "two-jobs": lambda: faults.check_two_jobs(bench()),
            "paused": lambda: faults.check_paused_job(bench()),
            "staging": lambda: check_staging(folder, bucket, rounds),
            "saving": lambda: check_saving(folder, bucket, proxy, rounds, arguments.saving),
        }
        for name in arguments.only:
            checks[name]()


if __name__ == "__main__":
    main()
