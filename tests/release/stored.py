"""Read stored files without blockdraft, and unpack those of the release."""

import json
import tarfile
from pathlib import Path

import pyarrow as pa
from safetensors import safe_open
from safetensors.torch import load_file, save_file

HERE = Path(__file__).parent
ARCHIVE = HERE / "files.tar.xz"
WRITTEN_IN = Path("/tmp/release")


def read_json(path):
    return json.loads(path.read_text(encoding="utf-8"))


def read_lines(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def read_metadata(path):
    with safe_open(path, "pt") as file:
        return file.metadata() or {}


def read_rows(run):
    """A run's prepared samples, in order."""
    rows = []
    for name in read_json(run / "data/manifest.json")["shards"]:
        with pa.memory_map(str(run / "data" / name)) as file:
            table = pa.ipc.open_file(file).read_all()
            rows += table.select(["input_ids", "loss_mask", "held_out", "cut"]).to_pylist()
    return rows


def last_checkpoint(run):
    return max(run.glob("checkpoints/step-*.safetensors"))


def read_weights(run):
    tensors = load_file(last_checkpoint(run))
    return {name: tensor for name, tensor in tensors.items() if name.startswith("model/")}


def leaves(value, path=()):
    """Each value that is no list and no dict, under the keys and indices that lead to it."""
    if isinstance(value, dict):
        children = value.items()
    elif isinstance(value, list):
        children = enumerate(value)
    else:
        return {path: value}
    found = {}
    for key, child in children:
        found |= leaves(child, (*path, key))
    return found


def key_paths(value, prefix=""):
    """The keys at every depth, such as `domains/a/tokens`. A list's items share their keys."""
    found = set()
    if isinstance(value, dict):
        for key, child in value.items():
            found.add(prefix + key)
            found |= key_paths(child, f"{prefix}{key}/")
    elif isinstance(value, list):
        for child in value:
            found |= key_paths(child, prefix)
    return found


def unpack(root):
    """The release's files, as if it had written them in `root`. GGUF files keep the old path."""
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(root, filter="data")
    old = str(WRITTEN_IN)
    new = str(root)
    for path in root.rglob("*.json"):
        text = path.read_text(encoding="utf-8")
        path.write_text(text.replace(old, new), encoding="utf-8")
    for path in root.glob("*/checkpoints/*.safetensors"):
        metadata = read_metadata(path)
        metadata["state"] = metadata["state"].replace(old, new)
        moved = path.with_name("moved")
        save_file(load_file(path), moved, metadata)
        moved.replace(path)
    return root
