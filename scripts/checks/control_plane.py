"""Put scripts/kubernetes.yaml before a real API server and Job controller, on the loopback address.

It needs etcd, kube-apiserver, kube-controller-manager, kubectl and openssl, and takes six minutes.
No kubelet runs, so this script ends the pods, with the statuses that the launcher would give.
"""

import json
import secrets
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime, timedelta
from itertools import count
from pathlib import Path
from typing import Any

MANIFEST = Path(__file__).resolve().parents[1] / "kubernetes.yaml"
LONGEST_BACK_OFF = timedelta(minutes=10)


def output_of(*command: str) -> str:
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def wait_for(find: Callable[[], Any], seconds: float = 120) -> Any:
    deadline = time.monotonic() + seconds
    while not (found := find()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Nothing happened in {seconds:.0f} s.")
        time.sleep(2)
    return found


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def control_plane(folder: Path) -> Iterator[str]:
    """Yields the option that points a client at it."""
    key, tokens, config = (folder / name for name in ("key.pem", "tokens.csv", "config"))
    token, port = secrets.token_hex(), free_port()
    store, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    output_of("openssl", "genrsa", "-out", str(key))
    tokens.write_text(f"{token},check,check,system:masters\n")
    option = f"--kubeconfig={config}"
    for setting in (
        f"set-cluster check --server=https://127.0.0.1:{port} --insecure-skip-tls-verify",
        f"set-credentials check --token={token}",
        "set-context check --cluster=check --user=check",
        "use-context check",
    ):
        output_of("kubectl", option, "config", *setting.split())

    with ExitStack() as stack:

        def start(*command: str) -> None:
            log = stack.enter_context((folder / f"{command[0]}.log").open("w"))
            server = stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log))
            stack.callback(server.kill)

        start(
            *("etcd", f"--data-dir={folder / 'etcd'}", f"--listen-peer-urls={peers}"),
            *(f"--listen-client-urls={store}", f"--advertise-client-urls={store}"),
        )
        start(
            *("kube-apiserver", f"--etcd-servers={store}", f"--cert-dir={folder}"),
            *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", f"--secure-port={port}"),
            *(f"--token-auth-file={tokens}", "--authorization-mode=RBAC"),
            *(f"--service-account-key-file={key}", f"--service-account-signing-key-file={key}"),
            *("--service-account-issuer=check", "--disable-admission-plugins=ServiceAccount"),
            "--endpoint-reconciler-type=none",
        )
        probe = ["kubectl", option, "get", "namespace", "default"]
        wait_for(lambda: subprocess.run(probe, capture_output=True).returncode == 0)
        start(
            *("kube-controller-manager", option, "--controllers=job"),
            *("--secure-port=0", "--leader-elect=false"),
        )
        yield option


class Job:
    """The manifest, applied in a namespace of its own."""

    def __init__(self, config_option: str, namespace: str) -> None:
        self._client = ("kubectl", config_option, f"--namespace={namespace}")
        output_of(*self._client, "create", "namespace", namespace)
        output_of(*self._client, "apply", "--validate=strict", f"--filename={MANIFEST}")

    def failure(self) -> str | None:
        conditions = self._get("jobs")[0]["status"].get("conditions", [])
        return next((each["reason"] for each in conditions if "Fail" in each["type"]), None)

    def pods(self) -> list[str]:
        """Both pods, in order, once they are there. None if the Job has failed."""
        wait_for(lambda: len(self._waiting()) == 2 or self.failure(), 700)
        return [] if self.failure() else self._waiting()

    def end(self, pod: str, code: int, *, evicted: bool = False, long_ago: bool = False) -> None:
        """The back-off counts from a pod's end, so `long_ago` spares the wait."""
        finished = datetime.now(UTC) - LONGEST_BACK_OFF * long_ago
        ended = {"exitCode": code, "finishedAt": f"{finished:%Y-%m-%dT%H:%M:%SZ}"}
        status = {
            "phase": "Failed",
            "conditions": [{"type": "DisruptionTarget", "status": "True"}] if evicted else [],
            "containerStatuses": [{"name": "trainer", "state": {"terminated": ended}}],
        }
        patch = f"--patch={json.dumps({'status': status})}"
        output_of(*self._client, "patch", "pod", pod, "--subresource=status", patch)

    def _waiting(self) -> list[str]:
        pending = self._get("pods", "--field-selector=status.phase=Pending")
        return sorted(pod["metadata"]["name"] for pod in pending)

    def _get(self, *arguments: str) -> list[Any]:
        return json.loads(output_of(*self._client, "get", *arguments, "--output=json"))["items"]


def check_failing(job: Job, code: int, expected_attempts: int) -> None:
    for attempts in count():
        if not (pods := job.pods()):
            break
        assert attempts < expected_attempts, f"Status {code} is still tried again."
        job.end(pods[0], code, long_ago=True)
    assert attempts == expected_attempts, f"Status {code} failed the Job at attempt {attempts}."
    print(f"Status {code} fails the Job at attempt {attempts}: {job.failure()}.", flush=True)


def check_preemptions(job: Job) -> None:
    """More of them than the limit on failures. The first five are timed."""
    pods = job.pods()
    for number in range(12):
        is_timed, start = number < 5, time.monotonic()
        for index, pod in enumerate(pods):
            job.end(pod, 76, evicted=index == number % 2, long_ago=not is_timed)
        pods = job.pods()
        assert pods, f"Pre-emption {number + 1} failed the Job: {job.failure()}."
        if is_timed:
            seconds = time.monotonic() - start
            print(f"Pre-emption {number + 1}: new pods after {seconds:.0f} s.", flush=True)
    print(f"{number + 1} pre-emptions have not failed the Job.")


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch, control_plane(Path(scratch)) as option:
        # Bad input, W&B's Stop button, a set-up error, and a pod that never answers.
        for code, attempts in {2: 1, 130: 1, 1: 11, 75: 11}.items():
            check_failing(Job(option, f"status-{code}"), code, attempts)
        check_preemptions(Job(option, "pre-emptions"))


if __name__ == "__main__":
    main()
