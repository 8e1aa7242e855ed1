"""The Hub of `hub.py`, with what uploading through Git LFS takes."""

import base64
import hashlib
import json
from urllib.parse import unquote

from tests.support.hub import Handler, Hub

TOKEN = "dummy-hub-token"


def is_large(name):
    return name.endswith(".safetensors")


class WritableHub(Hub):
    """`fault` is told each write's kind before it is done, and may give a status in its place."""

    def __init__(self):
        super().__init__(Writes)
        self.created, self.blobs, self.commits, self.fault = [], {}, 0, lambda kind: None

    def files(self, repo, revision="main"):
        return self.revisions[repo][revision][1]


class Writes(Handler):
    def entry(self, name, data):
        lfs = {"oid": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 134}
        return super().entry(name, data) | ({"lfs": lfs} if is_large(name) else {})

    def do_POST(self):  # noqa: N802
        body = self.rfile.read(int(self.headers["Content-Length"]))
        words = [*map(unquote, self.path.split("/"))]
        kinds = ("create", "validate-yaml", "preupload", "batch", "blob", "commit")
        [kind] = (word for word in words if word in kinds)
        allowed = kind == "blob" or self.headers["Authorization"] == f"Bearer {TOKEN}"
        status, answer = self.server.fault(kind) if allowed else 401, {"error": "refused"}
        if not status:
            status, answer = getattr(self, kind.replace("-", "_"))(self.server, words, body)
        self.answer(status, json.dumps(answer).encode(), {"Content-Type": "application/json"})

    do_PUT = do_POST  # noqa: N815

    def create(self, hub, words, body):
        hub.created.append(asked := json.loads(body))
        repo = f"{asked['organization']}/{asked['name']}"
        hub.add_commit(repo, "main", {".gitattributes": b"*.safetensors filter=lfs"})
        return 200, {"url": f"{hub.url}/{repo}"}

    def validate_yaml(self, hub, words, body):
        if "base_model: /" in json.loads(body)["content"]:  # as PEFT writes for a local base
            return 400, {"errors": [{"message": '"base_model" is not valid'}]}
        return 200, {}

    def preupload(self, hub, words, body):
        names = (file["path"] for file in json.loads(body)["files"])
        modes = {name: "lfs" if is_large(name) else "regular" for name in names}
        files = [{"path": n, "uploadMode": m, "shouldIgnore": False} for n, m in modes.items()]
        return 200, {"files": files}

    def batch(self, hub, words, body):
        objects = json.loads(body)["objects"]
        for each in (each for each in objects if each["oid"] not in hub.blobs):
            each["actions"] = {"upload": {"href": f"{hub.url}/blob/{each['oid']}?sig={TOKEN}"}}
        return 200, {"objects": objects}

    def blob(self, hub, words, body):
        hub.blobs[hashlib.sha256(body).hexdigest()] = body
        return 200, {}

    def commit(self, hub, words, body):
        repo, revision = "/".join(words[3:5]), words[-1]
        (parent, old), (header, *lines) = hub.revisions[repo][revision], body.splitlines()
        if json.loads(header)["value"].get("parentCommit", parent) != parent:
            return 412, {"error": "A commit has happened since"}
        files = dict(old)
        for key, value in (line.values() for line in map(json.loads, lines)):
            if key == "deletedFile":
                del files[value["path"]]
            elif key == "lfsFile":
                files[value["path"]] = hub.blobs[value["oid"]]
            else:
                files[value["path"]] = base64.b64decode(value["content"])
        hub.commits += 1
        commit = hub.add_commit(repo, revision, files)
        return 200, {"commitOid": commit, "commitUrl": f"{hub.url}/{repo}/commit/{commit}"}
