"""Two drafts on the same answers: the results of `compare`, and their table."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypedDict

from rich import box
from rich.table import Table
from rich.text import Text

from blockdraft.console import printable
from blockdraft.eval.answered import Answered
from blockdraft.eval.figures import mean_length, paired_ratio
from blockdraft.eval.results import SCHEMA_VERSION, Interval
from blockdraft.eval.table import cell, print_rows, with_margin

FEWEST_PAIRS = 10


class Matched(NamedTuple):
    """One answer, replayed with each draft."""

    draft: Answered
    against: Answered


class Length(TypedDict):
    acceptance_length: float | None
    acceptance_length_interval: Interval


class Compared(TypedDict):
    prompts: int
    draft: Length
    against: Length
    lookup: Length
    ratio: float | None  # of the draft's acceptance length to the other's
    ratio_interval: Interval
    winner: str | None


class ComparedDomain(Compared):
    traffic_share: float
    seen_prompts: int  # which are left out
    looping_answers: int


class Comparison(TypedDict):
    schema_version: int
    settings: dict[str, Any]
    domains: dict[str, ComparedDomain]
    overall: Compared
    winner: str | None


def compared(pairs: Sequence[Matched], weights: Sequence[float]) -> Compared:
    def length(passes: list[list[int]]) -> Length:
        mean, bounds = mean_length(passes, weights)
        return {"acceptance_length": mean, "acceptance_length_interval": bounds}

    own = [pair.draft.answer.produced for pair in pairs]
    other = [pair.against.answer.produced for pair in pairs]
    ratio, bounds = paired_ratio(own, other, weights)
    winner = None
    if bounds and len(pairs) >= FEWEST_PAIRS and not bounds[0] <= 1 <= bounds[1]:
        winner = "draft" if bounds[0] > 1 else "against"
    return {
        "prompts": len(pairs),
        "draft": length(own),
        "against": length(other),
        "lookup": length([pair.draft.baselines["lookup"] for pair in pairs]),
        "ratio": ratio,
        "ratio_interval": bounds,
        "winner": winner,
    }


def comparison(
    domains: dict[str, list[Matched]],
    traffic: dict[str, int],
    seen: dict[str, int],
    settings: dict[str, Any],
) -> Comparison:
    """Answers that loop are left out, unless that leaves too few. They flatter both drafts."""
    clean = {name: [p for p in pairs if not p.draft.loops] for name, pairs in domains.items()}
    has_enough = sum(map(len, clean.values())) >= FEWEST_PAIRS
    total = sum(traffic[name] for name in domains)
    entries: dict[str, ComparedDomain] = {}
    all_pairs = []
    weights = []
    for name, pairs in (clean if has_enough else domains).items():
        entries[name] = {
            **compared(pairs, [1.0] * len(pairs)),
            "traffic_share": traffic[name] / total,
            "seen_prompts": seen[name],
            "looping_answers": len(domains[name]) - len(clean[name]),
        }
        all_pairs += pairs
        weights += [traffic[name] / max(1, len(pairs))] * len(pairs)
    overall = compared(all_pairs, weights)
    return {
        "schema_version": SCHEMA_VERSION,
        "settings": settings | {"with_loops": not has_enough},
        "domains": entries,
        "overall": overall,
        "winner": overall["winner"],
    }


def print_comparison(results: Comparison) -> None:
    table = Table("domain", box=box.SIMPLE_HEAD, show_edge=False)
    for title in ("traffic", "prompts", "draft", "against", "n-gram lookup", "ratio", "winner"):
        table.add_column(title, justify="right")

    def add(name: str, share: float, row: Compared) -> None:
        lengths = (row["draft"], row["against"], row["lookup"])
        table.add_row(
            Text(printable(name)),
            f"{share:.0%}",
            str(row["prompts"]),
            *(cell(each["acceptance_length"], ".2f") for each in lengths),
            with_margin(row, "ratio", ".2f"),
            row["winner"] or "-",
        )

    for name, domain in results["domains"].items():
        add(name, domain["traffic_share"], domain)
    add("weighted by traffic", 1, results["overall"])
    print_rows(table)
    print(printable("\n".join(conclusions(results))))


def conclusions(results: Comparison) -> list[str]:
    overall = results["overall"]
    winner = results["winner"]
    lines = []
    for name, domain in results["domains"].items():
        if domain["seen_prompts"]:
            lines.append(
                f"{name}: {domain['seen_prompts']:,} prompts that a draft trained on are left out."
            )
        if winner and domain["winner"] not in (None, winner):
            lines.append(f"{name}: the winner is worse on this domain.")
    lengths = [overall["draft"]["acceptance_length"], overall["against"]["acceptance_length"]]
    if (overall["lookup"]["acceptance_length"] or 0) > max(each or 0 for each in lengths):
        lines.append("N-gram lookup accepts more than either draft.")
    if winner:
        lines.append(f"Winner: --{winner} {results['settings'][winner]}")
    elif overall["prompts"] < FEWEST_PAIRS:
        lines.append(f"No winner: that takes {FEWEST_PAIRS} prompts that neither draft trained on.")
    else:
        lines.append("No winner: the interval of the ratio holds 1. More prompts would narrow it.")
    return lines
