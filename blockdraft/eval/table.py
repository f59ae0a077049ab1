"""The results of eval and check on standard output."""

import sys
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from blockdraft.console import printable
from blockdraft.eval.weak import weak_domains

USUAL_AGREEMENT = 0.95
COLUMNS = {
    "prompts": ("prompts", "d"),
    "acceptance_length": ("acceptance length", ".2f"),
    "tokens_per_second": ("tokens/s", ".1f"),
    "plain_tokens_per_second": ("plain tokens/s", ".1f"),
    "speedup": ("speed-up", ".2f"),
}


def cell(value: float | None, style: str) -> str:
    return "-" if value is None else format(value, style)


def with_margin(row: dict[str, Any], key: str, style: str) -> str:
    bounds = row.get(f"{key}_interval")
    return cell(row.get(key), style) + (f" ({bounds[0]:.2f}-{bounds[1]:.2f})" if bounds else "")


def difference(found: dict[str, Any]) -> str:
    cause = "a near tie that rounding decides" if found["near_tie"] else "which is no near tie"
    return (
        f"prompt {found['prompt']} differs from plain decoding at token {found['position']}, "
        f"{cause}; the top two logits are {found['logit_gap']:.3g} apart"
    )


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
            cells = (with_margin(row, key, style) for key, (_, style) in COLUMNS.items())
            table.add_row(Text(printable(label)), *cells)
        shares = " ".join(cell(share, ".2f") for share in domain["acceptance_by_position"])
        below += [f"{name}: acceptance by position {shares}"] if shares else []
        for row in (domain, tuned or {}):
            below += [f"{name}: {difference(found)}" for found in row.get("differences", [])]
        if (share := domain.get("target_agreement", 1)) < USUAL_AGREEMENT:
            below.append(
                f"{name}: only {share:.0%} of the logged tokens are the target's first choice, so "
                "they were sampled, or come from another model or chat template"
            )
    below += [f"Weak on {name}: {reason}." for name, reason in weak_domains(domains).items()]
    Console(width=None if sys.stdout.isatty() else 200).print(table)
    print(printable("\n".join(below)))


def print_checks(results: dict[str, Any]) -> None:
    for name, check in results["checks"].items():
        verdict = "pass" if check["passed"] else "FAIL"
        if name == "distribution":
            detail = f"p = {check['p_value']:.2g} over {check['tokens']:,} sampled tokens"
        else:
            ties = sum(each["near_tie"] for each in check["differences"])
            detail = f"{check['equal']} of {check['answers']} answers equal plain decoding"
            detail += f", and {ties} part at a near tie" if ties else ""
        print(f"{verdict}  {name.replace('_', ' ')}: {detail}")
        for found in check.get("differences", []):
            print(f"        {difference(found)}")
    for name, sides in results["python"].items():
        draft, plain = ("{parse} of {with_code}".format(**sides[way]) for way in ("draft", "plain"))
        print(f"      {name} answers whose Python parses: {draft} with the draft, {plain} without")
