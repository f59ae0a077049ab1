"""Results to HTML. The page has no script and loads nothing."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader

from blockdraft.console import printable
from blockdraft.eval.weak import weak_domains
from blockdraft.files import atomic
from blockdraft.report.charts import Chart, Line, line_chart

Results = dict[str, Any]

MARK = b'<meta name="generator" content="blockdraft">'
COLOURS = 6
FEWEST_PASSES = 10  # for a point of acceptance by context length
# Results that differ in one of these settings do not compare their drafts alone.
UNLIKE = ("target", "temperature", "max_new_tokens", "engine", "estimate", "device", "server")


@dataclass(frozen=True)
class DomainResult:
    """One draft on one domain."""

    draft: str
    domain: str
    colour: int
    figures: dict[str, Any]

    @property
    def clean(self) -> dict[str, Any]:
        """Without the answers that loop, unless all do."""
        found = self.figures.get("without_loops", {})
        return found if found.get("acceptance_length") else self.figures

    def by_position(self, name: str) -> Line:
        shares = enumerate(self.clean["acceptance_by_position"], 1)
        return Line(name, self.colour, [(n, share) for n, share in shares if share is not None])

    def by_context(self, name: str) -> Line:
        points = [
            (bucket["up_to"], bucket["acceptance_length"])
            for bucket in self.clean.get("acceptance_by_context", [])
            if bucket["target_passes"] >= FEWEST_PASSES
        ]
        return Line(name, self.colour, points)


def acceptance_charts(named: dict[str, DomainResult]) -> list[Chart]:
    positions = [row.by_position(name) for name, row in named.items()]
    contexts = [row.by_context(name) for name, row in named.items()]
    by_position = line_chart(
        "Share of passes that keep a guess", "position in the block", positions, floor=0
    )
    by_context = line_chart(
        "Acceptance length by context", "tokens of context, up to", contexts, floor=1, doubling=True
    )
    return [chart for chart in (by_position, by_context) if chart]


def training_charts(drafts: dict[str, Results]) -> list[Chart]:
    losses = []
    lengths = []
    for number, (name, results) in enumerate(drafts.items()):
        curves = results.get("training", {})
        colour = number % COLOURS
        losses.append(Line(name, colour, curves.get("loss", [])))
        if len(drafts) > 1:
            lengths.append(Line(f"{name}, validation", colour, curves.get("validation", [])))
        else:
            lengths.append(Line("training", 0, curves.get("training", [])))
            lengths.append(Line("validation", 1, curves.get("validation", [])))
    loss = line_chart("Loss", "step", losses)
    length = line_chart("Acceptance length", "step", lengths, floor=1)
    return [chart for chart in (loss, length) if chart]


def as_text(value: Any) -> Any:
    """Spell out control characters, and replace the lone surrogates that UTF-8 cannot hold."""
    if type(value) is str:
        return printable(value).encode(errors="replace").decode()
    return value


def render(drafts: dict[str, Results]) -> str:
    """One draft's domains share their charts. With several drafts, each domain has its own."""
    names = list(dict.fromkeys(name for each in drafts.values() for name in each["domains"]))
    is_comparison = len(drafts) > 1
    rows = []
    for domain_number, name in enumerate(names):
        for draft_number, (draft, results) in enumerate(drafts.items()):
            if name in results["domains"]:
                number = draft_number if is_comparison else domain_number
                rows.append(DomainResult(draft, name, number % COLOURS, results["domains"][name]))
    if is_comparison:
        panels = [(name, {row.draft: row for row in rows if row.domain == name}) for name in names]
    else:  # no chart has more lines than there are colours
        groups = (rows[start : start + COLOURS] for start in range(0, len(rows), COLOURS))
        panels = [("", {row.domain: row for row in group}) for group in groups]
    settings = [each["settings"] for each in drafts.values()]
    templates = Environment(
        loader=PackageLoader(__package__, ""),
        autoescape=True,
        finalize=as_text,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return templates.get_template("page.html").render(
        drafts=drafts,
        rows=rows,
        is_comparison=is_comparison,
        weak={name: weak_domains(each["domains"]) for name, each in drafts.items()},
        panels=[(title, acceptance_charts(named)) for title, named in panels],
        training=training_charts(drafts),
        unlike=[key for key in UNLIKE if len({str(each.get(key)) for each in settings}) > 1],
    )


def is_replaceable(path: Path) -> bool:
    """Whether the path is free, or holds an empty file or an earlier report."""
    if not path.is_file():
        return not path.exists()
    with path.open("rb") as file:
        start = file.read(1024)
    return not start or MARK in start


def write_page(path: Path, drafts: dict[str, Results]) -> None:
    page = render(drafts)
    with atomic(path) as scratch:
        scratch.write_text(page, encoding="utf-8")
