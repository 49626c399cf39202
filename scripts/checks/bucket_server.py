"""SeaweedFS on the loopback address, for bucket.py."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

# The tests' proxy and client. They have no annotations, so mypy is not led to them.
servers: Any = import_module("tests.storage.servers")


def program(name: str) -> str:
    if (path := shutil.which(name)) is None:
        sys.exit(f"{name} is not on PATH. Install seaweedfs and rclone from conda-forge.")
    return path


@contextmanager
def seaweed(folder: Path) -> Iterator[int]:
    """Yields its S3 port. From then on, this process's clients have its made-up keys."""
    folder.mkdir(parents=True)
    port = servers.free_port()
    environment = servers.environment_for(port)
    os.environ.pop("AWS_PROFILE", None)
    os.environ.update(environment)
    keys = {
        "accessKey": environment["AWS_ACCESS_KEY_ID"],
        "secretKey": environment["AWS_SECRET_ACCESS_KEY"],
    }
    user = {"name": "trainer", "credentials": [keys], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
    parts = ("master", "volume", "filer")
    ports = [f"{part}.port{kind}" for part in parts for kind in ("", ".grpc")] + ["s3.port.grpc"]
    command = [
        *(program("weed"), "server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"),
        *("-master.telemetry=false", "-master.volumeSizeLimitMB=2000", "-volume.max=100"),
        *("-s3", f"-s3.port={port}", "-s3.config=s3.json", "-s3.port.iceberg=0"),
        *("-s3.localSocket=s3.sock", "-filer.localSocket=filer.sock"),
        *(f"-{name}={servers.free_port()}" for name in ports),
    ]
    with (
        (folder / "server.log").open("w") as log,
        subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as server,
    ):
        try:
            servers.wait_until(lambda: servers.is_listening(port))
            yield port
        finally:
            server.kill()


def checked_steps(bucket: Any, run: str) -> list[int]:
    """Those with a manifest. Exits if one lacks a byte, or the step last noted as saved is gone."""
    names, steps = bucket.names(f"{run}/"), []
    for name in names:
        if not name.endswith("/manifest.json"):
            continue
        manifest = json.loads(bucket.get(f"{run}/{name}"))
        for file, record in manifest["files"].items():
            key = name.replace("manifest.json", file)
            content = bucket.get(f"{run}/{key}") if key in names else b""
            if hashlib.sha256(content).hexdigest() != record["sha256"]:
                sys.exit(f"{run}/{key} is missing or partial, though its manifest is stored.")
        steps.append(manifest["step"])
    if ".saved-step" in names:
        noted = int(bucket.get(f"{run}/.saved-step"))
        if noted > max(steps, default=0):
            sys.exit(f"{run} notes step {noted} as saved, but has only {steps}.")
    return steps
