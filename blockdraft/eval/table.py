"""The results of eval and check on standard output."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from blockdraft.console import printable
from blockdraft.eval.results import CheckResults, Difference, EvalResults
from blockdraft.eval.weak import weak_domains
from blockdraft.formats.verdict import Verdict

Row = Mapping[str, Any]  # any of the results' types that holds figures

USUAL_AGREEMENT = 0.95
NO_VERDICT = (
    "There is no verdict, as these results lack n-gram lookup. `blockdraft eval` gives one."
)
COLUMNS = {
    "prompts": ("prompts", "d"),
    "acceptance_length": ("acceptance length", ".2f"),
    "tokens_per_second": ("tokens/s", ".1f"),
    "plain_tokens_per_second": ("plain tokens/s", ".1f"),
    "speedup": ("speed-up", ".2f"),
}


def cell(value: float | None, style: str) -> str:
    return "-" if value is None else format(value, style)


def with_margin(row: Row, key: str, style: str) -> str:
    bounds = row.get(f"{key}_interval")
    return cell(row.get(key), style) + (f" ({bounds[0]:.2f}-{bounds[1]:.2f})" if bounds else "")


def difference(found: Difference) -> str:
    cause = "a near tie that rounding decides" if found["near_tie"] else "which is no near tie"
    return (
        f"prompt {found['prompt']} differs from plain decoding at token {found['position']}, "
        f"{cause}; the top two logits are {found['logit_gap']:.3g} apart"
    )


def print_rows(table: Table) -> None:
    Console(width=None if sys.stdout.isatty() else 200).print(table)


def print_table(results: EvalResults) -> None:
    domains: Mapping[str, Row] = results["domains"]
    has_corpus = bool(results["settings"].get("baseline_corpus_tokens"))
    table = Table("domain", box=box.SIMPLE_HEAD, show_edge=False)
    for title, _ in COLUMNS.values():
        table.add_column(title, justify="right")
    remarks = []
    for name, domain in domains.items():
        for label, row in rows_of(name, domain, has_corpus).items():
            cells = (with_margin(row, key, style) for key, (_, style) in COLUMNS.items())
            table.add_row(Text(printable(label)), *cells)
        remarks += [f"{name}: {remark}" for remark in remarks_on(domain)]
    remarks += [f"Weak on {name}: {reason}." for name, reason in weak_domains(domains).items()]
    if "verdict" in results:
        remarks += ["", "Verdict", *Verdict.from_json(results["verdict"]).sentences()]
    elif "server" not in results["settings"]:
        remarks.append(NO_VERDICT)
    print_rows(table)
    print(printable("\n".join(remarks)))


def baseline_titles(has_corpus: bool) -> dict[str, str]:
    return {
        "lookup": "n-gram lookup, as in engines",
        "lookup_tree": "tree of lookup and corpus" if has_corpus else "tree of lookup",
        "draft_tree": "tree of draft, lookup and corpus"
        if has_corpus
        else "tree of draft and lookup",
    }


def minor_rows(domain: Row, has_corpus: bool) -> dict[str, Row]:
    """What stands under a domain's own row, here and in the report."""
    rows = {
        title: domain[key] for key, title in baseline_titles(has_corpus).items() if key in domain
    }
    parts = {}
    if domain.get("looping_answers") and "without_loops" in domain:
        parts["without loops"] = domain["without_loops"]
    if domain.get("seen_prompts"):
        parts["not trained on"] = domain["unseen"]
    for title, part in parts.items():
        rows[title] = part
        if "lookup" in part:
            rows[f"{title}, n-gram lookup"] = part["lookup"]
    if tuned := domain.get("tuned"):
        rows["timed: tree and lookup"] = tuned
    if tuned := domain.get("tuned_without_draft"):
        rows["timed: the same without the draft"] = tuned
    if batched := domain.get("batched"):
        rows[f"{batched['batch_size']} at once"] = batched
    return rows


def rows_of(name: str, domain: Row, has_corpus: bool) -> dict[str, Row]:
    rows = {name: domain}
    if "rounds" in domain:
        rows = {f"{name}, {each['concurrency']} at once": each for each in domain["rounds"]}
    return rows | {f"  {title}": row for title, row in minor_rows(domain, has_corpus).items()}


def remarks_on(domain: Row) -> Iterator[str]:
    if seen := domain.get("seen_prompts"):
        yield f"the draft trained on {seen:,} of {domain['prompts']:,} prompts, which flatters it"
    if shares := domain["acceptance_by_position"]:
        yield "acceptance by position " + " ".join(cell(share, ".2f") for share in shares)
    for row in (domain, domain.get("tuned", {})):
        yield from map(difference, row.get("differences", []))
    agreement = domain.get("target_agreement", 1)
    if agreement < USUAL_AGREEMENT:
        yield (
            f"only {agreement:.0%} of the logged tokens are the target's first choice, so "
            "they were sampled, or come from another model or chat template"
        )


def print_checks(results: CheckResults) -> None:
    checks: Mapping[str, Row] = results["checks"]
    for name, check in checks.items():
        verdict = "pass" if check["passed"] else "FAIL"
        differences = check.get("differences", [])
        if name == "distribution":
            detail = f"p = {check['p_value']:.2g} over {check['tokens']:,} sampled tokens"
        else:
            detail = f"{check['equal']} of {check['answers']} answers equal plain decoding"
        if ties := sum(each["near_tie"] for each in differences):
            detail += f", and {ties} part at a near tie"
        print(f"{verdict}  {name.replace('_', ' ')}: {detail}")
        for found in differences:
            print(f"        {difference(found)}")
    for name, sides in results["python"].items():
        draft = "{parse} of {with_code}".format(**sides["draft"])
        plain = "{parse} of {with_code}".format(**sides["plain"])
        print(f"      {name} answers whose Python parses: {draft} with the draft, {plain} without")
