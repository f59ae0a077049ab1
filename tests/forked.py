"""Real processes that skip ten seconds of imports, as a server that has made them forks each."""

import multiprocessing
import os
import runpy
import sys
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["tests.preloaded"])


@dataclass
class Job:
    process: multiprocessing.Process
    logs: Path

    @property
    def out(self):
        return (self.logs / "out").read_text()

    @property
    def err(self):
        return (self.logs / "err").read_text()

    def wait(self, seconds=240):
        """Returns the exit status."""
        self.process.join(seconds)
        assert not self.process.is_alive(), self.err
        return self.process.exitcode


@contextmanager
def python(*arguments, environment=None, cwd=".", fresh=False):
    """Start `python SCRIPT ...` or `python -m MODULE ...`. A fresh one makes its own imports."""
    words = [str(word) for word in arguments]
    environment = os.environ | (environment or {})
    with TemporaryDirectory() as folder:
        logs = Path(folder)
        details = words, environment, Path(cwd).absolute(), logs, fresh
        process = PROCESSES.Process(target=become_python, args=details)
        process.start()
        try:
            yield Job(process, logs)
        finally:
            if process.is_alive():
                kill_with_children(psutil.Process(process.pid))
            process.join()


def become_python(words, environment, cwd, logs, fresh):
    for stream, name in ((sys.stdout, "out"), (sys.stderr, "err")):
        with (logs / name).open("w") as log:
            os.dup2(log.fileno(), stream.fileno())
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(cwd)
    if fresh:
        os.execv(sys.executable, [sys.executable, *words])
    import_module("tests.preloaded")  # the server finds it only from the repository's root
    if words[0] == "-m":
        sys.argv = words[1:]
        sys.modules.pop(words[1], None)
        runpy.run_module(words[1], run_name="__main__")
    else:
        sys.argv = words
        sys.path.insert(0, str(Path(words[0]).parent))
        runpy.run_path(words[0], run_name="__main__")


def kill_with_children(process):
    for each in (*process.children(recursive=True), process):
        with suppress(psutil.NoSuchProcess):
            each.kill()
