"""A flat GCS bucket on the loopback interface, for the real gcsfs, TensorStore and ArrayRecord."""

import contextlib
import functools
import io
import json
import sys
import threading
from http.server import HTTPServer
from urllib.parse import parse_qsl, unquote, urlencode, urlparse

import fsspec.config
import google.auth
from etils import epath
from gcp_storage_emulator import server
from gcp_storage_emulator.handlers.buckets import create_bucket
from gcp_storage_emulator.storage import Storage
from orbax.checkpoint._src.path import gcs_utils

BUCKET = "bucket"


class Emulator(HTTPServer):
    """`failing_suffix`, if set, makes every upload to a name with that suffix fail."""

    request_queue_size = 256

    def __init__(self):
        self.storage = Storage(use_memory_fs=True)
        self.storage._write_config_to_file = lambda: None  # It would serialize every object.
        create_bucket(BUCKET, self.storage)
        super().__init__(("127.0.0.1", 0), functools.partial(_RequestHandler, self.storage))
        self.address = f"127.0.0.1:{self.server_port}"
        self.failing_suffix, self.failure_count = None, 0

    @property
    def objects(self):
        return self.storage.objects.get(BUCKET, {})

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):  # The tests kill clients.
            super().handle_error(request, client_address)


class _RequestHandler(server.RequestHandler):
    """Adds what gcp-storage-emulator lacks: generation preconditions, moves and atomic uploads."""

    def parse_request(self):
        if not super().parse_request():
            return False
        length = int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(length)
        if len(body) < length:
            return False
        self.rfile = io.BytesIO(body)
        url = urlparse(self.path)
        self._query = dict(parse_qsl(url.query))
        is_upload = url.path.startswith("/upload/")
        object_name = unquote(url.path.partition("/o/")[2])
        self._name = self._get_upload_name(body) if is_upload else object_name
        if is_upload and "upload_id" in self._query:
            self.command = "PUT"  # gcsfs sends POST, which GCS also accepts.
        if status := self._get_error_status(is_upload):
            self.send_response(status)
            self.send_header("Content-Length", "0")
            self.end_headers()
        return not status

    def do_POST(self):
        source, is_move, destination = self._name.partition("/moveTo/o/")
        if not is_move:
            return super().do_POST()
        if source not in self.server.objects:
            return self.send_error(404)
        resource = self.server.objects[source] | {"name": destination}
        self.storage.create_file(
            BUCKET, destination, self.storage.get_file(BUCKET, source), resource
        )
        self.storage.delete_file(BUCKET, source)
        response = server.Response(self)
        response.json(resource)
        return response.close()

    def send_header(self, keyword, value):
        if keyword == "Location":  # A resumable upload checks its precondition when it completes.
            value += "&" + urlencode(self._query | {"name": self._name})
        super().send_header(keyword, value)

    def end_headers(self):
        self.send_header("x-goog-generation", self._get_generation())
        super().end_headers()

    def _get_upload_name(self, body):
        if "name" in self._query:
            return self._query["name"]
        return json.JSONDecoder().raw_decode(body[body.index(b"{") :].decode("latin-1"))[0]["name"]

    def _get_generation(self):
        return self.server.objects.get(self._name, {}).get("generation", "0")

    def _get_error_status(self, is_upload):
        generation, suffix = self._get_generation(), self.server.failing_suffix
        if self.path.startswith("/computeMetadata"):
            return 404
        if is_upload and suffix and self._name.endswith(suffix):
            self.server.failure_count += 1
            return 409  # gcsfs raises `HttpError` for it without retrying.
        if self._query.get("ifGenerationMatch", generation) != generation:
            return 412
        if generation != "0" and self._query.get("ifGenerationNotMatch") == generation:
            return 304
        return None


@contextlib.contextmanager
def run_emulator():
    with Emulator() as emulator:
        threading.Thread(target=emulator.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield emulator
        finally:
            emulator.shutdown()


def redirect_clients(monkeypatch, address):
    """Makes every GCS client that is created from now on anonymous, and points it at `address`."""
    url = f"http://{address}"
    gcsfs_options = {"token": "anon", "endpoint_url": url}
    environment = {
        "TEST_GCS_ADDRESS": address,  # For the trainers that the tests start.
        "FSSPEC_GCS": json.dumps(gcsfs_options),
        "STORAGE_EMULATOR_HOST": url,  # google-cloud-storage
        "TENSORSTORE_GCS_HTTP_URL": url,
        "TENSORSTORE_GCS_BACKEND": "gcs",
        "CLOUD_STORAGE_EMULATOR_ENDPOINT": url,  # ArrayRecord
        # No client finds credentials, or contacts the real metadata server to look for them.
        "CLOUDSDK_CONFIG": "/nonexistent",
        "GCE_METADATA_HOST": address,
        "GCE_METADATA_IP": address,
        "GCE_METADATA_ROOT": address,
        "NO_GCE_CHECK": "true",
        "GCSFS_NO_TELEMETRY": "1",
        "no_proxy": "127.0.0.1",
    }
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("GOOGLE_APPLICATION_CREDENTIALS", raising=False)
    monkeypatch.setitem(fsspec.config.conf, "gcs", gcsfs_options)
    monkeypatch.setattr(google.auth, "default", _raise_missing_credentials)
    # This gRPC client has no emulator setting. Without it, Orbax asks the JSON API.
    monkeypatch.setattr(gcs_utils, "_get_storage_control_client", lambda: None)
    type(epath.backend.fsspec_backend)._get_filesystem.cache_clear()


def upload_directory(directory, destination):
    for file in filter(lambda path: path.is_file(), directory.rglob("*")):
        epath.Path(destination, file.relative_to(directory)).write_bytes(file.read_bytes())
    return epath.Path(destination)


def _raise_missing_credentials(*_, **__):
    raise google.auth.exceptions.DefaultCredentialsError("Tests have no credentials.")
