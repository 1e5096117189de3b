"""The part of the Hugging Face hub that uploads and downloads models, on the loopback address."""

import base64
import contextlib
import dataclasses
import hashlib
import http.server
import json
import os
import re
import threading

import huggingface_hub


@dataclasses.dataclass
class Repository:
    private: bool = False
    commits: dict = dataclasses.field(default_factory=lambda: {"0" * 40: {}})

    @property
    def main(self):
        return list(self.commits)[-1]

    @property
    def files(self):
        return self.commits[self.main]

    def commit(self, files):
        """`files` has all that the repository holds from now on."""
        name = hashlib.sha1(repr((self.main, files)).encode()).hexdigest()
        self.commits[name] = dict(files)
        return name


class _Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _answer(self, content, status=200, commit=None, error=None):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.send_header("ETag", f'"{hashlib.sha1(content).hexdigest()}"')
        for name, value in {"X-Repo-Commit": commit, "X-Error-Code": error}.items():
            if value:
                self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def do_POST(self):
        hub, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        if self.headers["Authorization"] != f"Bearer {hub.token}":
            self._answer({"error": "Invalid credentials"}, 401)
        elif self.path == "/api/repos/create":
            asked = json.loads(body)
            name = f"{asked['organization']}/{asked['name']}"
            private = bool(asked.get("private") or asked.get("visibility") == "private")
            status = 409 if name in hub.models else 200
            hub.models.setdefault(name, Repository(private))
            self._answer({"url": f"{hub.url}/{name}"}, status)
        elif "/preupload/" in self.path:
            plain = {"uploadMode": "regular", "shouldIgnore": False}
            self._answer({"files": [file | plain for file in json.loads(body)["files"]]})
        elif pushed := re.match("/api/models/(.*)/commit/", self.path):
            files = dict(hub.models[pushed[1]].files)
            for line in map(json.loads, body.splitlines()[1:]):
                files[line["value"]["path"]] = base64.b64decode(line["value"].get("content", ""))
                if line["key"] == "deletedFile":
                    del files[line["value"]["path"]]
            commit = hub.models[pushed[1]].commit(files)
            url = f"{hub.url}/{pushed[1]}/commit/{commit}"
            self._answer({"commitUrl": url, "commitOid": commit})
        else:
            self._answer({})

    def do_GET(self):
        pattern = r"(?:/api/models)?/([^/]+/[^/]+)(?:/(resolve|tree|revision)/(\w+)/?(.*))?"
        asked = re.fullmatch(pattern, self.path.partition("?")[0])
        if not (model := asked and self.server.models.get(asked[1])):
            return self._answer({"error": "Not found"}, 404, error="RepoNotFound")
        name, what, revision, file = asked.groups()
        commit = model.main if revision in (None, "main") else revision
        if (files := model.commits.get(commit)) is None:
            return self._answer({"error": "No such revision"}, 404, error="RevisionNotFound")
        if what == "resolve" and file not in files:
            return self._answer({"error": "No such file"}, 404, commit, "EntryNotFound")
        if what == "resolve":
            self.server.downloaded.add(file)
            return self._answer(files[file], commit=commit)
        if what == "tree":
            entries = ({"path": path, "size": len(own)} for path, own in files.items())
            return self._answer([entry | {"type": "file", "oid": commit} for entry in entries])
        siblings = [{"rfilename": path} for path in files]
        facts = {"id": name, "sha": commit, "private": model.private, "siblings": siblings}
        return self._answer(facts)

    do_HEAD = do_GET


@contextlib.contextmanager
def mock_hub(home):
    """Yields the server. A process with its `environment` talks to it alone, with no real token."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as hub:
        hub.url, hub.token = f"http://127.0.0.1:{hub.server_port}", "made-up"
        hub.models, hub.downloaded = {}, set()
        foreign = re.compile("HF_|HUGGING|.*_PROXY", re.IGNORECASE)
        hub.environment = {k: v for k, v in os.environ.items() if not foreign.match(k)} | {
            "HF_ENDPOINT": hub.url,
            "HF_HOME": str(home),
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()


def point_at(hub, cache, monkeypatch):
    """Makes this process's client talk to the mock alone, with no real token."""
    settings = {
        "ENDPOINT": hub.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(cache),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_XET": True,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }
    for name, value in settings.items():
        monkeypatch.setattr(huggingface_hub.constants, name, value)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    assert huggingface_hub.HfApi().endpoint == hub.url
    assert huggingface_hub.hf_hub_url("a/b", "c").startswith(hub.url)


def publish(hub, name, folder):
    """Commits a folder's files, and returns the commit."""
    files = {file.name: file.read_bytes() for file in folder.iterdir()}
    return hub.models.setdefault(name, Repository()).commit(files)
