"""Write files.tar.xz. It was run once, on commit 8866076, and later code must not replace it.

With this folder copied into a checkout of that commit:

    OMP_NUM_THREADS=1 python -m tests.release.write_files
"""

import json
import os
import shutil
import signal
import tarfile
import threading
import time

from safetensors.torch import save_file

from blockdraft import Speculator
from blockdraft.cli import main
from tests import tiny
from tests.release import commands, stored

ROOT = stored.WRITTEN_IN
STOP_AFTER = 10  # steps
FUNCTION = '''def scale_{n}(values):
    """Multiply each of the values by {n}, and keep their order."""
    scaled = []
    for value in values:
        scaled.append(value * {n})
    return scaled
'''
OTHER_LANGUAGES = {
    "web/sum.js": "function sum{n}(a, b) {{\n  const c = a + b;\n  return c * {n};\n}}\n",
    "core/sum.rs": "fn sum{n}(a: i32) -> i32 {{\n    let c = a + 1;\n    c * {n}\n}}\n",
    "core/sum.c": "int sum{n}(int a) {{\n    int c = a + 2;\n    return c * {n};\n}}\n",
    "cmd/sum.go": "func sum{n}(a int) int {{\n\tc := a + 3\n\treturn c * {n}\n}}\n",
}


def cli(*arguments, status=0):
    assert main([str(argument) for argument in arguments]) == status


def write_inputs():
    tiny.save_target(ROOT / "target")
    files = {}
    for first in (2, 5, 8):
        functions = [FUNCTION.format(n=n) for n in range(first, first + 3)]
        files[f"app/scale_{first}.py"] = "\n\n".join(functions)
    for name, function in OTHER_LANGUAGES.items():
        files[name] = "\n".join(function.format(n=n) for n in range(4))
    for name, text in files.items():
        path = ROOT / "inputs/repository" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    counting = [{"prompt": f"Count to {n}" + "!" * (n % 7)} for n in range(24)]
    tiny.write_jsonl(ROOT / "inputs/counting.jsonl", counting)
    chats = [tiny.chat(f"Spell {n}", "abcdefgh" * 3, "Again", "ijkl" * 3) for n in range(12)]
    tiny.write_jsonl(ROOT / "inputs/chats.jsonl", chats)


def interrupt(run, *arguments):
    """Stop a command in mid-run, as a scheduler does."""

    def watch():
        metrics = run / "metrics.jsonl"
        while not metrics.exists() or metrics.read_text().count("\n") < STOP_AFTER:
            time.sleep(0.001)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch, daemon=True).start()
    cli(*arguments, "--out", run, status=1)
    assert len(stored.read_lines(run / "metrics.jsonl")) < commands.STEPS


def keep_outcome(run, name):
    """Of a run that reached its end, keep only what the tests compare with."""
    folder = ROOT / "expected" / name
    folder.mkdir(parents=True)
    save_file(stored.read_weights(run), folder / "weights.safetensors")
    shutil.copy(run / "metrics.jsonl", folder)
    shutil.copy(run / "run.json", folder)
    shutil.rmtree(run)


def write_unfinished():
    for source in commands.SOURCES:
        cli(*commands.prepare(ROOT, source, 5), "--out", ROOT / f"unfinished-{source}")
        cli(*commands.prepare(ROOT, source, 20), "--out", ROOT / f"expected/whole-{source}")
    for name, flags in commands.SAMPLINGS.items():
        cli(*commands.prepare(ROOT, "prompts", 8, *flags), "--out", ROOT / "expected" / name)

    keep_outcome(ROOT / "adapted", "adapted")
    interrupt(ROOT / "adapted", *commands.adapt(ROOT))

    whole = shutil.copytree(ROOT / "expected/whole-prompts", ROOT / "whole")
    stopped = shutil.copytree(whole, ROOT / "stopped")
    cli(*commands.train(*commands.LIVE), "--out", whole)
    keep_outcome(whole, "stopped")
    interrupt(stopped, *commands.train(*commands.LIVE))

    for name in ("domains", "cached"):
        run = shutil.copytree(ROOT / name, ROOT / "whole")
        cli(*commands.train(), "--out", run)
        shutil.copy(run / "metrics.jsonl", ROOT / f"expected/{name}.jsonl")
        shutil.rmtree(run)


def write_answers():
    greedy = {}
    for name in [*commands.DRAFTS.values(), *commands.EXPORTS]:
        greedy[name] = commands.answers(Speculator.from_pretrained(ROOT / name, precision="fp32"))
    seeded = {}
    for architecture, draft in commands.DRAFTS.items():
        speculator = Speculator.from_pretrained(ROOT / draft, precision="fp32")
        for rule in commands.RULES:
            for name, options in commands.OPTIONS.items():
                found = commands.answers(speculator, verify=rule, **options)
                seeded[f"{architecture}, {rule}, {name}"] = found
    (ROOT / "expected/greedy.json").write_text(json.dumps(greedy))
    (ROOT / "expected/seeded.json").write_text(json.dumps(seeded))


def drop_spare_files():
    shutil.rmtree(ROOT / "dflash/checkpoints")
    for folder in ROOT.glob("*/checkpoints"):
        for path in sorted(folder.iterdir())[:-1]:
            path.unlink()
    for path in list(ROOT.rglob("*.html")):
        path.unlink()


def pack():
    # Sorted by name, so that files with the same weights meet in the compressor's window.
    files = sorted((path for path in ROOT.rglob("*") if path.is_file()), key=lambda path: path.name)
    with tarfile.open(stored.ARCHIVE, "w:xz", preset=9) as archive:
        for path in files:
            entry = tarfile.TarInfo(str(path.relative_to(ROOT)))  # with no owner and no time
            entry.size = path.stat().st_size
            with path.open("rb") as file:
                archive.addfile(entry, file)


if __name__ == "__main__":
    ROOT.mkdir()
    write_inputs()
    commands.write_runs(cli, ROOT)
    commands.write_exports(cli, ROOT)
    commands.write_results(cli, ROOT)
    write_unfinished()
    write_answers()
    drop_spare_files()
    pack()
