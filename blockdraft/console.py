"""Notes and progress on standard error, so that standard output holds results alone."""

import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.text import Text

LOG_SECONDS = 20
REDRAW_SECONDS = 0.5
CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Spell out control characters, which a terminal would otherwise obey, and what UTF-8 cannot
    hold: half an emoji, or a byte of a file name in another encoding."""
    spelt = CONTROL_CHARACTERS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)
    return spelt.encode(errors="backslashreplace").decode()


def is_main_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def note(message: str) -> None:
    if is_main_process():
        print(printable(message), file=sys.stderr, flush=True)


def duration(seconds: float) -> str:
    minutes, rest = divmod(max(0, round(seconds)), 60)
    return f"{minutes}:{rest:02d}"


@contextmanager
def progress(label: str) -> Iterator[Callable[[float, str], None]]:
    """Yield `show(share done, detail)`: a bar on a terminal, an occasional line in a log."""
    console = Console(stderr=True)
    live = console.is_terminal and is_main_process()
    bar = Progress(
        label,
        BarColumn(),
        TextColumn("{task.description}", markup=False),
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=not live,
    )
    task = bar.add_task("", total=1.0)
    start = logged = time.monotonic()

    def show(share: float, detail: str) -> None:
        nonlocal logged
        now, share = time.monotonic(), min(share, 1.0)
        left = duration((now - start) * (1 - share) / share) if share > 0 else "?"
        text = f"{share:.0%}, {left} left, {detail}"
        bar.update(task, completed=share, description=printable(text))
        if not live and now - logged >= LOG_SECONDS:
            logged = now
            note(f"{label} {text}")

    if live:
        bar.start()
    try:
        yield show
    finally:
        if live:
            bar.stop()


@contextmanager
def working(label: str, detail: Callable[[], str] = str) -> Iterator[None]:
    """For work of unknown length: its label at once, and then the time so far with `detail`."""
    note(label)
    console = Console(stderr=True)
    live = console.is_terminal and is_main_process()
    status = console.status("")
    start = time.monotonic()
    ended = threading.Event()

    def tick() -> None:
        while not ended.wait(REDRAW_SECONDS if live else LOG_SECONDS):
            text = f"{label}: {duration(time.monotonic() - start)} so far. {detail()}".rstrip()
            if live:
                status.update(Text(printable(text)))
            else:
                note(text)

    ticker = threading.Thread(target=tick, daemon=True)
    with status if live else nullcontext():
        ticker.start()
        try:
            yield
        finally:
            ended.set()
            ticker.join()
