"""Eval results as a table on standard output."""

import sys
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from blockdraft.console import printable

COLUMNS = {
    "prompts": ("prompts", "d"),
    "acceptance_length": ("acceptance length", ".2f"),
    "tokens_per_second": ("tokens/s", ".1f"),
    "plain_tokens_per_second": ("plain tokens/s", ".1f"),
    "speedup": ("speed-up", ".2f"),
}


def cell(value: float | None, style: str) -> str:
    return "-" if value is None else format(value, style)


def print_table(domains: dict[str, dict[str, Any]]) -> None:
    table, below = Table("domain", box=box.SIMPLE_HEAD, show_edge=False), []
    for title, _ in COLUMNS.values():
        table.add_column(title, justify="right")
    for name, domain in domains.items():
        rows = {name: domain}
        if domain.get("looping_answers"):
            rows["  without loops"] = domain["without_loops"]
        if tuned := domain.get("tuned"):
            rows["  tree and copying"] = tuned
        if batched := domain.get("batched"):
            rows[f"  {batched['batch_size']} at once"] = batched
        if "rounds" in domain:
            rows = {f"{name}, {each['concurrency']} at once": each for each in domain["rounds"]}
        for label, row in rows.items():
            cells = (cell(row.get(key), style) for key, (_, style) in COLUMNS.items())
            table.add_row(Text(printable(label)), *cells)
        shares = " ".join(cell(share, ".2f") for share in domain["acceptance_by_position"])
        below += [f"{name}: acceptance by position {shares}"] if shares else []
        below += [
            f"{name}: prompt {d['prompt']} differs from plain decoding at token {d['position']}, "
            f"where the top two logits are {d['logit_gap']:.3g} apart"
            for row in (domain, tuned or {})
            for d in row.get("differences", [])
        ]
    Console(width=None if sys.stdout.isatty() else 200).print(table)
    print(printable("\n".join(below)))
