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
UNLIKE = ("target", "temperature", "max_new_tokens", "engine", "estimate", "device", "server")


@dataclass(frozen=True)
class Row:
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
        found = self.clean.get("acceptance_by_context", [])
        found = [each for each in found if each["target_passes"] >= FEWEST_PASSES]
        return Line(name, self.colour, [(n["up_to"], n["acceptance_length"]) for n in found])


def acceptance_charts(named: dict[str, Row]) -> list[Chart]:
    positions = [row.by_position(name) for name, row in named.items()]
    contexts = [row.by_context(name) for name, row in named.items()]
    charts = (
        line_chart("Share of passes that keep a guess", "position in the block", positions, 0),
        line_chart("Acceptance length by context", "tokens of context, up to", contexts, 1, True),
    )
    return [chart for chart in charts if chart]


def training_charts(drafts: dict[str, Results]) -> list[Chart]:
    losses, lengths = [], []
    for number, (name, results) in enumerate(drafts.items()):
        curves, prefix = results.get("training", {}), f"{name}, " * (len(drafts) > 1)
        losses.append(Line(name, number % COLOURS, curves.get("loss", [])))
        kinds = ["validation"] if len(drafts) > 1 else ["training", "validation"]
        for shift, kind in enumerate(kinds):
            lengths.append(Line(prefix + kind, (number + shift) % COLOURS, curves.get(kind, [])))
    charts = line_chart("Loss", "step", losses), line_chart("Acceptance length", "step", lengths, 1)
    return [chart for chart in charts if chart]


def as_text(value: Any) -> Any:
    """Control characters are spelled out, and half of a surrogate pair cannot be saved."""
    if type(value) is str:
        return printable(value).encode(errors="replace").decode()
    return value


def render(drafts: dict[str, Results]) -> str:
    """One draft's domains share their charts. With several drafts, each domain has its own."""
    names = list(dict.fromkeys(name for each in drafts.values() for name in each["domains"]))
    is_comparison = len(drafts) > 1
    rows = [
        Row(draft, name, (d if is_comparison else n) % COLOURS, results["domains"][name])
        for n, name in enumerate(names)
        for d, (draft, results) in enumerate(drafts.items())
        if name in results["domains"]
    ]
    if is_comparison:
        panels = [(name, {r.draft: r for r in rows if r.domain == name}) for name in names]
    else:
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
    """A page of the user's own stays."""
    if not path.is_file():
        return not path.exists()
    with path.open("rb") as file:
        start = file.read(1024)
    return not start or MARK in start


def write_page(path: Path, drafts: dict[str, Results]) -> None:
    page = render(drafts)
    with atomic(path) as scratch:
        scratch.write_text(page, encoding="utf-8")
