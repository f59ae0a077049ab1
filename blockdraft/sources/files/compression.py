"""A file's bytes, unpacked by xopen if its content is gzip, bzip2, xz or Zstandard."""

import io
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

from xopen import xopen

from blockdraft.errors import first_line

COMPRESSED_NAME = re.compile(r"\.(gz|bz2|xz|zstd?)$", re.IGNORECASE)


def unpacked_name(name: str) -> str:
    """The name without its suffix of compression: "a.jsonl" for "a.jsonl.zst"."""
    return COMPRESSED_NAME.sub("", name)


class Unpacked(io.RawIOBase):
    """Compressed data that is cut, as in a log still being written, ends here and sets `is_cut`."""

    def __init__(self, path: Path) -> None:
        self.opened = ExitStack()
        # Opened without its name, which xopen would trust over its content.
        file = self.opened.enter_context(os.fdopen(os.open(path, os.O_RDONLY), "rb"))
        self.stream: Any = self.opened.enter_context(xopen(file, "rb", threads=0))
        self.position = 0
        self.is_cut = False

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            data = self.read_some(len(buffer))
        except Exception as error:  # the decompressors' errors share no base class
            raise OSError(first_line(error)) from error
        buffer[: len(data)] = data
        self.position += len(data)
        return len(data)

    def read_some(self, size: int) -> bytes:
        try:
            return self.stream.read1(1 if self.is_cut else size)
        except EOFError:
            if self.is_cut:
                return b""
        # The read that met the cut has dropped what it unpacked. Single bytes lose nothing.
        self.is_cut = True
        self.stream.seek(0)
        self.stream.seek(self.position)
        return self.read_some(size)

    def close(self) -> None:
        self.opened.close()
        super().close()


@contextmanager
def open_seekable(path: Path) -> Iterator[IO[bytes]]:
    """For the formats that keep an index at their end. A compressed file is unpacked to disk."""
    if not COMPRESSED_NAME.search(path.name):
        with path.open("rb") as file:
            yield file
        return
    with tempfile.NamedTemporaryFile() as copy, Unpacked(path) as unpacked:
        shutil.copyfileobj(unpacked, copy)
        copy.seek(0)
        yield copy
