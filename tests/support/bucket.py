"""A test's own prefix in SeaweedFS. The tool reaches it through a proxy, and the test directly."""

import hashlib
import os

from normalize_ckpt.dtypes import DType
from normalize_ckpt.formats.safetensors import header_bytes
from normalize_ckpt.layout import Slot
from tests.support import s3

BUCKET = {"Bucket": "models"}


class Bucket:
    def __init__(self, endpoint, proxy):
        self.client, self.proxy, self.prefix = s3.client_of(endpoint), proxy, os.urandom(4).hex()

    def url(self, name):
        return f"s3://models/{self.prefix}/{name}"

    def put(self, name, data):
        self.client.put_object(**BUCKET, Key=f"{self.prefix}/{name}", Body=data)

    def get(self, name):
        return self.client.get_object(**BUCKET, Key=f"{self.prefix}/{name}")["Body"].read()

    def upload(self, path, name=None):
        """A file or a folder. Gives its URL."""
        name = name or path.name
        for file in filter(os.path.isfile, [path, *path.rglob("*")]):
            self.put(name + str(file).removeprefix(str(path)), file.read_bytes())
        return self.url(name)

    def names(self, folder):
        prefix = f"{self.prefix}/{folder}/"
        found = self.client.list_objects_v2(**BUCKET, Prefix=prefix).get("Contents", [])
        return {entry["Key"].removeprefix(prefix) for entry in found}

    def hashes(self, folder):
        """Of what a loader sees."""
        visible = (name for name in self.names(folder) if "/." not in f"/{name}")
        return {name: hashlib.sha256(self.get(f"{folder}/{name}")).hexdigest() for name in visible}

    def unfinished_uploads(self):
        found = self.client.list_multipart_uploads(**BUCKET).get("Uploads", [])
        return [upload["Key"] for upload in found if self.prefix in upload["Key"]]


def save_noise(folder, tensors, nbytes):
    """A model of no known architecture, for `--target hf`, in which no two stretches are alike."""
    folder.mkdir()
    (folder / "config.json").write_text("{}")
    header = header_bytes({f"w{i}": Slot(DType.U8, (nbytes,)) for i in range(tensors)})
    (folder / "model.safetensors").write_bytes(header + os.urandom(tensors * nbytes))
    return folder
