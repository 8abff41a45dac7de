"""`hf://` weights, with the real Hub client and a fake Hub on the loopback interface."""

import functools
import hashlib
import http.server
import json
import os
import shutil
import subprocess
import sys
import threading
from urllib.parse import unquote, urlsplit

import pytest

from awr_jax.serialization.weights import load_weights

COMMIT = "1" * 40

# The client reads its endpoint on import, so it needs a new process.
LOAD_WEIGHTS = """
from awr_jax.errors import UserError
from awr_jax.serialization.weights import load_weights
for uri in ("hf://user/model", "hf://user/model@v1", "hf://user/model@v2", "hf://user/absent"):
    try:
        print(load_weights(uri).digest)
    except UserError as error:
        print(error)
"""


class FakeHubHandler(http.server.BaseHTTPRequestHandler):
    """Serves `responses`, a mapping from URL path to body."""

    def __init__(self, responses, *arguments):
        self.responses_by_path = responses
        super().__init__(*arguments)

    def do_GET(self):
        body = self.responses_by_path.get(unquote(urlsplit(self.path).path))
        self.send_response(404 if body is None else 200)
        body = body or b""
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET


@pytest.fixture
def hub_endpoint(export, tmp_path):
    """Serves `export`, and a Python file, as the repository user/model with the tag v1."""
    repository = shutil.copytree(export, tmp_path / "repository")
    (repository / "backbone.py").write_text("raise SystemExit")
    files = {
        path.relative_to(repository).as_posix(): path.read_bytes()
        for path in repository.rglob("*")
        if path.is_file()
    }
    tree = [
        {"type": "file", "path": name, "size": len(body), "oid": hashlib.sha1(body).hexdigest()}
        for name, body in files.items()
    ]
    responses = {f"/user/model/resolve/{COMMIT}/{name}": body for name, body in files.items()}
    responses[f"/api/models/user/model/tree/{COMMIT}"] = json.dumps(tree).encode()
    for revision in ("main", "v1"):
        info = json.dumps({"id": "user/model", "sha": COMMIT}).encode()
        responses[f"/api/models/user/model/revision/{revision}"] = info
    handler = functools.partial(FakeHubHandler, responses)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_hub_uri_loads_the_export_and_downloads_no_code(
    hub_endpoint, export, tmp_path, pytestconfig
):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    environment |= {
        "HF_ENDPOINT": hub_endpoint,
        "HF_HOME": str(tmp_path / "cache"),
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
    process = subprocess.run(
        [sys.executable, "-c", LOAD_WEIGHTS],
        capture_output=True,
        text=True,
        cwd=pytestconfig.rootpath,
        env=environment,
    )
    assert process.returncode == 0, process.stderr
    main, tagged, absent_revision, absent_repository = process.stdout.splitlines()
    assert main == tagged == load_weights(export).digest
    assert absent_revision.startswith("Downloading hf://user/model@v2 failed")
    assert absent_repository.startswith("Downloading hf://user/absent failed")
    (snapshot,) = (tmp_path / "cache").rglob(f"snapshots/{COMMIT}")
    assert {path.name for path in snapshot.iterdir()} == {"params", "priors.npz", "weights.json"}
