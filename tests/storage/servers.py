"""An S3 server on loopback, and a proxy before it that misbehaves."""

import http.client
import random
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.training.runs import wait_until


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def is_listening(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True
    return False


def environment_for(port):
    """With these, a client has no reason to contact anything else."""
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ENDPOINT_URL_S3": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": "made-up-key",
        "AWS_SECRET_ACCESS_KEY": "made-up-secret",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": "/dev/null",
        "AWS_SHARED_CREDENTIALS_FILE": "/dev/null",
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }


@contextmanager
def moto_server():
    port = free_port()
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            wait_until(lambda: is_listening(port))
            yield port
        finally:
            server.kill()


class Proxy(ThreadingHTTPServer):
    """`fault(method, path)` gives None, "503", "403", "drop", "lose answer", "cut" or "stall"."""

    daemon_threads, request_queue_size = True, 128

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Forwarder)
        self.upstream, self.port = upstream, self.server_address[1]
        self.fault, self.requests, self.stall_seconds = lambda method, path: None, [], 0.2
        self.before_upload = lambda size: None
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def fail_at_random(self, share=0.2, seed=0):
        draw, faults = random.Random(seed), ["503", "503", "drop", "lose answer", "cut", "stall"]
        self.fault = lambda *_: draw.choice(faults) if draw.random() < share else None

    def handle_error(self, *_):
        """Clients hang up."""

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Forwarder(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def forward(self):
        size = int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(size)
        self.server.before_upload(size)
        self.server.requests.append((self.command, self.path))
        fault = self.server.fault(self.command, self.path)
        self.close_connection = fault is not None or len(body) < size
        if fault == "stall":
            time.sleep(self.server.stall_seconds)
        if fault in ("drop", "stall") or len(body) < size:
            return
        if fault in ("503", "403"):
            code = "SlowDown" if fault == "503" else "InvalidAccessKeyId"
            return self.answer(int(fault), [], f"<Error><Code>{code}</Code></Error>".encode())
        upstream = http.client.HTTPConnection("127.0.0.1", self.server.upstream)
        headers = {key: value for key, value in self.headers.items() if key != "Expect"}
        upstream.request(self.command, self.path, body, headers)
        response = upstream.getresponse()
        content = response.read()
        upstream.close()
        if fault != "lose answer":
            self.answer(response.status, response.getheaders(), content, is_cut=fault == "cut")

    def answer(self, status, headers, content, is_cut=False):
        self.send_response_only(status)
        for key, value in headers:
            if key.lower() not in ("content-length", "transfer-encoding", "connection"):
                self.send_header(key, value)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content[: len(content) // 2] if is_cut else content)

    do_GET = do_PUT = do_POST = do_DELETE = forward

    def log_message(self, *_):
        pass


class Bucket:
    """As another program sees it."""

    def __init__(self, port, name):
        import boto3

        self.name, self.url = name, f"s3://{name}"
        self.client = boto3.Session().client("s3", endpoint_url=f"http://127.0.0.1:{port}")
        self.client.create_bucket(Bucket=name)

    def put(self, key, content):
        self.client.put_object(Bucket=self.name, Key=key, Body=content)

    def get(self, key):
        return self.client.get_object(Bucket=self.name, Key=key)["Body"].read()

    def delete(self, key):
        self.client.delete_object(Bucket=self.name, Key=key)

    def upload(self, folder, key):
        for path in folder.rglob("*"):
            if path.is_file():
                self.put(f"{key}/{path.relative_to(folder)}", path.read_bytes())
        return f"{self.url}/{key}"

    def names(self, prefix=""):
        pages = self.client.get_paginator("list_objects_v2").paginate(
            Bucket=self.name, Prefix=prefix
        )
        return [
            item["Key"].removeprefix(prefix) for page in pages for item in page.get("Contents", ())
        ]

    def contents(self, prefix):
        return {name: self.get(prefix + name) for name in self.names(prefix)}
