"""The real huggingface_hub, against a stand-in for the Hub on the loopback address."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub.constants
import pytest
import torch

from recognition import InputError, load_model
from recognition.errors import PassingError, about
from recognition.models import open_model
from recognition.models.hub import PinnedFile
from tests.cli.commands import succeed
from tests.drawn_faces import settled_backbone, smooth_images, write_model

COMMIT = "a" * 40
SPEC = {"name": "mobilefacenet", "blocks": [1, 1, 1, 1], "scale": 1, "image_size": 32}


class Hub(BaseHTTPRequestHandler):
    """It has one repository, makers/faces."""

    def do_GET(self):
        files, path = self.server.files, self.path.partition("?")[0]
        self.server.asked.append(path)
        body = None
        if path.startswith("/api/models/makers/faces"):
            info = {"id": "makers/faces", "sha": COMMIT, "cardData": {"license": "cc-by-nc-4.0"}}
            body = json.dumps(info | {"siblings": [{"rfilename": name} for name in files]}).encode()
        elif path.startswith("/makers/faces/resolve/"):
            body = files.get(path.split("/", 5)[5])
        status, headers = self.server.refusal or (404 if body is None else 200, {})
        self.send_response(status)
        for header in headers.items():
            self.send_header(*header)
        self.send_header("Content-Length", str(len(body or b"")))
        self.send_header("ETag", hashlib.sha1(body or b"").hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body or b"")

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    torch.save(settled_backbone(SPEC, images=4).state_dict(), tmp_path / "faces.pt")
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files = {"w/faces.pt": (tmp_path / "faces.pt").read_bytes(), "model.py": b"1 / 0"}
        server.refusal = None
        server.asked, address = [], f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@torch.no_grad()
def test_weights_are_fetched_without_code_and_then_open_offline(hub, tmp_path, capsys, monkeypatch):
    images = smooth_images(2, 32)
    expected = load_model(tmp_path / "faces.pt")(images)
    assert torch.equal(load_model("hf:makers/faces")(images), expected)
    said = capsys.readouterr().err
    assert "Fetching the weights of makers/faces" in said
    assert "cc-by-nc-4.0, which forbids commercial use" in said
    assert {path.rpartition("/")[2] for path in hub.asked if "resolve" in path} == {"faces.pt"}

    hub.asked.clear()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    for address in ("hf:makers/faces", f"hf:makers/faces@{COMMIT}/w/faces.pt"):
        assert torch.equal(load_model(address)(images), expected)
        assert open_model(address).facts.licence == "cc-by-nc-4.0"
    assert not hub.asked


def test_a_revision_is_asked_for_and_import_keeps_the_licence(hub, tmp_path):
    succeed("import", "hf:makers/faces@v2", tmp_path / "model")
    assert "/makers/faces/resolve/v2/w/faces.pt" in hub.asked
    assert open_model(tmp_path / "model").facts.licence == "cc-by-nc-4.0"


def test_one_of_our_folders_comes_with_its_description(hub, tmp_path):
    hub.files |= {path.name: path.read_bytes() for path in write_model(tmp_path / "m").iterdir()}
    assert load_model("hf:makers/faces").embedding_dim == 48


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("hf:makers/absent", "could not be fetched.*give the file's path"),
        ("hf:makers/faces/absent.pt", "could not be fetched"),
        ("hf:makers/faces/model.py", "names no weights"),
        ("hf:makers/faces", "several weight files: other.pt, w/faces.pt"),
        ("hf:makers", "not a Hub address"),
    ],
)
def test_a_failure_says_what_to_do(hub, address, message):
    hub.files["other.pt"] = b""
    with pytest.raises(InputError, match=f"(?s){message}"):
        load_model(address)


@pytest.mark.parametrize("status", [429, 503])
def test_a_busy_hub_is_no_bad_input(hub, monkeypatch, status):
    hub.refusal = status, {}
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # between the client's own attempts
    with pytest.raises(PassingError, match=f"init_from: .* answered {status}"), about("init_from"):
        load_model("hf:makers/faces")
    with pytest.raises(PassingError, match=f"answered {status}"):
        PinnedFile("makers/faces", "w/faces.pt", COMMIT, "", "a detector").fetch("--detector FILE")


def test_a_gated_model_gives_the_hubs_reason(hub):
    reason = (
        "Access to model makers/faces is restricted. You must have access to it and be "
        "authenticated to access it. Please log in."
    )
    request = "Root=1-67a0c1de-0123456789abcdef01234567;01234567-89ab-cdef-0123-456789abcdef"
    headers = {"X-Error-Code": "GatedRepo", "X-Error-Message": reason, "X-Request-Id": request}
    hub.refusal = 401, headers
    with pytest.raises(InputError, match=f"(?s){reason}.*HF_TOKEN") as caught:
        load_model("hf:makers/faces")
    assert not isinstance(caught.value, PassingError)


def test_a_pinned_file_is_fetched_once_and_checked(hub):
    digest = hashlib.sha256(hub.files["w/faces.pt"]).hexdigest()
    pinned = PinnedFile("makers/faces", "w/faces.pt", COMMIT, digest, "a detector")
    assert pinned.cached() is None
    path = pinned.fetch("--detector FILE")
    assert set(hub.asked) == {f"/makers/faces/resolve/{COMMIT}/w/faces.pt"}
    hub.asked.clear()
    assert pinned.fetch("--detector FILE") == path
    assert not hub.asked
    path.write_bytes(b"changed")
    with pytest.raises(InputError, match="wrong checksum"):
        pinned.fetch("--detector FILE")


def test_a_packs_other_files_are_never_offered(hub):
    hub.files = dict.fromkeys(
        ["1k3d68.onnx", "2d106det.onnx", "det_10g.onnx", "genderage.onnx"], b""
    )
    hub.files |= {"w600k_r50.onnx": b"", "w600k_mbf.onnx": b""}
    with pytest.raises(InputError, match=r"files: w600k_mbf\.onnx, w600k_r50\.onnx\. Name one"):
        load_model("hf:makers/faces")


def test_an_address_is_looked_up_in_a_process_that_has_imported_nothing_else(tmp_path):
    command = [sys.executable, "-m", "recognition", "compare", "hf:some/face", "a.png", "b.png"]
    environment = os.environ | {"HF_HUB_CACHE": str(tmp_path)}
    said = subprocess.run(command, env=environment, capture_output=True, text=True).stderr
    assert "from the Hub's cache.\nerror: hf:some/face could not be fetched" in said
