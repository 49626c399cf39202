"""How jobs end under a launcher, and the cluster files that rely on it."""

import os
import re
import resource
import socket
import subprocess
import sys
from datetime import timedelta
from unittest import mock

import psutil
import pytest
import torch
from omegaconf import OmegaConf
from torch.distributed.elastic.multiprocessing import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError, ProcessFailure
from torch.distributed.elastic.rendezvous import RendezvousTimeoutError, dynamic_rendezvous

from recognition.backbones import build_backbone
from recognition.distributed import failing_together, rank
from recognition.errors import InputError, PassingError, explanation
from recognition.jobs import endings as failure
from recognition.jobs import launcher as launch
from recognition.jobs.endings import Ending
from tests.training.runs import ROOT


@pytest.mark.parametrize(
    ("launcher", "status"), [("recognition.launch", 2), ("torch.distributed.run", 1)]
)
def test_a_typo_fails_once(tmp_path, launcher, status):
    options = ["--standalone", "--local-addr=127.0.0.1", "--max-restarts=3"]
    command = [sys.executable, "-m", launcher, *options, "-m", "recognition.train", "train.epocs=3"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=200)
    assert result.returncode == status
    assert result.stderr.count("Did you mean train.epochs?") == 1
    assert status == 1 or "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("/venv/bin/python3.11 /venv/bin/torchrun --standalone train.py", True),
        ("python -u -m torch.distributed.run train.py", True),
        ("/sbin/init", False),
        ("/sbin/tini -- torchrun train.py", False),
        ("bash wrapper.sh torchrun", False),
        ("python supervise.py torchrun train.py", False),
        ("", False),
    ],
)
def test_a_rank_signals_its_parent_only_if_that_is_the_launcher(words, expected, monkeypatch):
    parent = mock.Mock(pid=1, cmdline=words.split)
    monkeypatch.setenv("TORCHELASTIC_MAX_RESTARTS", "3")
    with mock.patch("psutil.Process", return_value=parent), mock.patch("os.kill") as kill:
        failure.tell_launcher(Ending.BAD_INPUT)
    assert parent.terminate.called == expected
    assert not kill.called


def test_a_wrapper_between_launcher_and_rank_outlives_bad_input():
    rank = f"{sys.executable} -m recognition.train train.epocs=3; echo survived"
    environment = os.environ | {"TORCHELASTIC_MAX_RESTARTS": "3"}
    ended = subprocess.run(["sh", "-c", rank], cwd=ROOT, env=environment, capture_output=True)
    assert ended.stdout == b"survived\n"


def child_failed(exitcode):
    return ChildFailedError("job", {1: ProcessFailure(1, 99, exitcode, "")})


@pytest.mark.parametrize(
    ("error", "ending", "status"),
    [
        (SignalException("", 15), Ending.SAVED, 143),
        (SignalException("", 15), None, 143),
        (child_failed(-9), Ending.NONE_YET, 1),
        (child_failed(143), Ending.SAVED, 75),  # The peer of a pod that was pre-empted.
        (RendezvousTimeoutError(), Ending.SAVED, 75),
        (RendezvousTimeoutError(), None, 75),
        (child_failed(1), Ending.LOST_RANK, 75),
        (child_failed(-9), Ending.LOST_RANK, 1),
        (child_failed(-6), Ending.NONE_YET, 75),  # NCCL's watchdog
        (child_failed(-6), None, 1),
        (child_failed(1), Ending.FAULT, 1),
        (SignalException("", 15), Ending.INTERRUPTED, 130),
        (child_failed(1), Ending.BAD_INPUT, 2),
    ],
)
def test_the_status_says_whether_to_try_again(error, ending, status):
    assert launch._explained(error, ending, None, True)[0] == status
    assert launch._explained(error, ending, 0, True)[0] == (0 if ending is Ending.SAVED else status)


@pytest.mark.parametrize(("nodes", "status"), [("1", 1), ("1:2", 75)])
def test_an_abort_in_training_is_a_lost_host_only_if_there_can_be_one(
    nodes, status, capsys, monkeypatch, tmp_path
):
    # Or torchrun would wait half a minute for the second host.
    timeouts = dynamic_rendezvous.RendezvousTimeout._DEFAULT_TIMEOUTS
    monkeypatch.setitem(timeouts, "last_call", timedelta(milliseconds=1))
    monkeypatch.setattr(dynamic_rendezvous, "_delay", lambda seconds: None)
    (script := tmp_path / "rank.sh").write_text(
        f"echo {Ending.NONE_YET.value} >> ${failure.FILE_VARIABLE}; ulimit -c 0; kill -ABRT $$"
    )
    options = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    options += [f"--nnodes={nodes}", "--monitor-interval=0.01", "--no-python"]
    with failure.keeping_signal_handlers():
        assert launch.main([*options, "sh", str(script)]) == status
    assert ("NCCL" in capsys.readouterr().err) == (status == 75)


def test_kubernetes_follows_those_statuses():
    _, job = map(OmegaConf.create, (ROOT / "scripts" / "kubernetes.yaml").read_text().split("---"))
    rules = [rule for rule in job.spec.podFailurePolicy.rules if "onExitCodes" in rule]
    actions = {code: rule.action for rule in rules for code in rule.onExitCodes["values"]}
    (container,) = job.spec.template.spec.containers
    saved, *arguments = sorted(container.args, key=lambda word: "--saved-status" not in word)
    final = dict.fromkeys((launch.BAD_INPUT, launch.INTERRUPTED), "FailJob")
    assert actions == {int(saved.partition("=")[2]): "Ignore", **final}
    assert launch.TRY_AGAIN not in actions  # So it counts toward the limit.
    parsed = launch.torchrun.parse_args(arguments)
    assert parsed.rdzv_endpoint.endswith(".svc.cluster.local:29400")
    assert {"cpu", "memory"} <= set(container.resources.requests)
    assert any(mount.mountPath.endswith("/.cache") for mount in container.volumeMounts)


def test_kubernetes_pods_share_only_a_bucket():
    _, job = map(OmegaConf.create, (ROOT / "scripts" / "kubernetes.yaml").read_text().split("---"))
    pod = job.spec.template.spec
    (container,) = pod.containers
    assert all("emptyDir" in volume for volume in pod.volumes)
    assert {mount.name for mount in container.volumeMounts} == {own.name for own in pod.volumes}
    assert container.envFrom[0].secretRef.name == "bucket"
    settings = dict(word.split("=", 1) for word in container.args if "=" in word)
    assert all(settings[key].startswith("s3://") for key in ("data.root", "output_dir"))
    (extras,) = re.findall(r'ARG EXTRAS="(.*)"', (ROOT / "Dockerfile").read_text())
    assert "s3" in extras.split()


def kind_on_every_rank(error):
    fail = mock.Mock(side_effect=error if rank() == 1 else None)
    with pytest.raises(InputError) as caught, failing_together():
        fail()
    return failure._explained(caught.value)[0]


@pytest.mark.parametrize(
    ("error", "ending"),
    [
        (InputError("a typo"), Ending.BAD_INPUT),
        (PassingError("the folder is locked"), Ending.FAULT),
        (OSError(116, "Stale file handle"), Ending.FAULT),
    ],
)
def test_only_a_fault_that_may_pass_is_tried_again(ranks, error, ending):
    assert ranks(2, kind_on_every_rank, error) == [ending] * 2


def on_two_ranks(script):
    """Both exit statuses, and what rank 0 showed."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    first, second = (
        subprocess.Popen(
            [sys.executable, "-c", script],
            cwd=ROOT,
            env=os.environ | place | {"WORLD_SIZE": "2", "RANK": rank},
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    )
    shown = first.communicate(timeout=200)[1]
    second.communicate(timeout=60)
    return (first.returncode, second.returncode), shown


def test_a_dead_rank_gives_the_others_one_line():
    statuses, shown = on_two_ranks(
        "import os, sys\n"
        "from recognition.distributed import barrier, process_group, rank, torch\n"
        "from recognition.jobs.endings import reporting_once\n"
        "with reporting_once(), process_group(torch.device('cpu')):\n"
        "    barrier()\n"
        "    os._exit(9) if rank() else barrier()\n"
    )
    assert statuses == (1, 9)
    assert "error: Another rank has died" in shown
    assert "Traceback" not in shown


@pytest.mark.skipif(sys.platform != "linux", reason="It sets the priority of threads.")
@pytest.mark.parametrize(
    ("ending", "status", "message"),
    [("pass", 0, ""), ("raise InputError('bad')", 1, "error: bad\n")],
)
def test_a_late_thread_of_gloo_does_not_abort_the_exit(ending, status, message):
    assert on_two_ranks(
        "from recognition import InputError\n"
        "from recognition.cli import main\n"
        "from recognition.distributed import process_group, torch\n"
        "from tests.slow_gloo import leave_a_tensor_to_gloo\n"
        "def command(_):\n"
        "    with process_group(torch.device('cpu')):\n"
        "        leave_a_tensor_to_gloo()\n"
        f"        {ending}\n"
        "main._run, main._SECONDS_FOR_FIRST_RANK = command, 1\n"
        "raise SystemExit(main.main(['runs', 'any']))\n"
    ) == ((status, status), message)


def test_a_lost_connection_without_words_is_explained():
    assert explanation(launch.DistError()).endswith("The connection said: DistError")


NCCL_KINDS = {
    "internal error": "ncclInternalError: Internal check failed.",
    "invalid usage": "ncclInvalidUsage: This usually reflects invalid usage of NCCL library.",
    "unhandled system error": "ncclSystemError: System call (e.g. socket, malloc) or external "
    "library call failed or device error. ",
    "remote process exited or there was a network error": "ncclRemoteError: A call failed "
    "possibly due to a network error or a remote process exiting prematurely.",
}


@pytest.mark.parametrize(
    ("kind", "cause", "ending"),
    [
        ("internal error", "Bootstrap : no socket interface found", Ending.FAULT),
        (
            "invalid usage",
            "Duplicate GPU detected : rank 0 and rank 1 both on CUDA device 1000",
            Ending.FAULT,
        ),
        (
            "unhandled system error",
            "Error while creating shared memory segment /dev/shm/nccl-VPyhzw (size 21823872), "
            "error: No space left on device (28)",
            Ending.FAULT,
        ),
        ("internal error", "Net : Connection closed by remote peer b<50260>", Ending.LOST_RANK),
        (
            "remote process exited or there was a network error",
            "NET/IB : Got completion from peer 10.0.0.2<39138> with error 12, opcode 0, len 0",
            Ending.LOST_RANK,
        ),
    ],
)
def test_an_nccl_error_keeps_its_cause_and_blames_a_peer_only_if_one_is_lost(kind, cause, ending):
    error = torch.distributed.DistBackendError(
        f"NCCL error in: /pytorch/torch/csrc/distributed/c10d/NCCLUtils.hpp:268, {kind}, NCCL "
        f"version 2.21.5\n{NCCL_KINDS[kind]}\nLast error:\n{cause}"
    )
    found, words = failure._explained(error)
    assert found is ending
    assert cause in words
    assert ("Another rank has died" in words) == (ending is Ending.LOST_RANK)
    assert "Traceback" not in words


def test_an_interface_that_does_not_exist_is_explained():
    with pytest.raises(RuntimeError) as caught:
        torch.distributed.ProcessGroupGloo.create_device(interface="absent0")
    assert "absent0\nCheck NCCL_SOCKET_IFNAME" in explanation(caught.value)


def words_for_a_huge_backbone():
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**28, limits[1]))
    try:
        build_backbone("iresnet18", image_size=384)  # 0.6 GiB: harmless even without the limit
    except Exception as error:
        return failure._explained(error)[1]
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


def test_a_backbone_too_large_for_ulimit_is_explained(ranks):
    (words,) = ranks(1, words_for_a_huge_backbone)
    assert words.startswith("error: Out of memory.")
    assert "smaller backbone" in words
    assert explanation(RuntimeError("a fault of ours")) is None
