"""A model hub on the loopback interface, with one repository, so that a name can be served from a cold cache."""

import contextlib
import hashlib
import json
import threading
from collections.abc import Iterator
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

NAME = "moe-quant-tests/tiny"
COMMIT = "0123456789" * 4


class _Repository(BaseHTTPRequestHandler):
    def __init__(self, files: dict[str, bytes], *arguments) -> None:
        self._files = files
        super().__init__(*arguments)

    def do_GET(self) -> None:
        path = urlsplit(self.path).path
        name = path.rpartition("/")[2]
        if path.startswith(f"/api/models/{NAME}/tree/") and name in ("main", COMMIT):
            entries = [{"path": name, "size": len(data), "oid": _digest(data)} for name, data in self._files.items()]
            self._reply(200, json.dumps([entry | {"type": "file"} for entry in entries]).encode())
        elif path.startswith(f"/api/models/{NAME}") and "/tree/" not in path:
            siblings = [{"rfilename": name} for name in self._files]
            self._reply(200, json.dumps({"id": NAME, "sha": COMMIT, "siblings": siblings}).encode())
        elif path.startswith(f"/{NAME}/resolve/") and name in self._files:
            self._send_file(self._files[name])
        else:
            self._reply(404, b"", {"X-Error-Code": "EntryNotFound"})

    do_HEAD = do_GET

    def _send_file(self, data: bytes) -> None:
        """A client reads the headers of safetensors files by range, before it downloads any weights."""
        headers = {"ETag": f'"{_digest(data)}"'}
        if "Range" not in self.headers:
            return self._reply(200, data, headers)
        first, last = self.headers["Range"].removeprefix("bytes=").split("-")
        part = data[int(first) : int(last or len(data)) + 1]
        headers["Content-Range"] = f"bytes {first}-{int(first) + len(part) - 1}/{len(data)}"
        return self._reply(206, part, headers)

    def _reply(self, status: int, body: bytes, headers: dict[str, str] | None = None) -> None:
        self.send_response(status)
        for key, value in ({"X-Repo-Commit": COMMIT, "Content-Length": str(len(body))} | (headers or {})).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)


def _digest(data: bytes) -> str:
    return hashlib.sha1(data).hexdigest()


@contextlib.contextmanager
def publishing(folder: Path) -> Iterator[dict[str, str]]:
    """Offers the folder's files as the repository NAME, and yields the environment that points a client here."""
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(_Repository, files)) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        try:
            yield {
                "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
                "HF_HUB_OFFLINE": "0",
                "TRANSFORMERS_OFFLINE": "0",
                "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
                "HF_HUB_DISABLE_TELEMETRY": "1",
                "no_proxy": "127.0.0.1",
            }
        finally:
            hub.shutdown()
