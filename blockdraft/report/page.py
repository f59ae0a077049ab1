"""Results to HTML.

The page has no script and loads nothing, so the charts' coordinates are worked out here, and
page.html draws them as SVG.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader

from blockdraft.console import printable
from blockdraft.eval.table import NO_VERDICT, minor_rows
from blockdraft.eval.weak import fair_figures, weak_domains
from blockdraft.files import atomic
from blockdraft.formats.verdict import Verdict

Results = dict[str, Any]
Point = tuple[float, float]

MARK = b'<meta name="generator" content="blockdraft">'
COLOURS = 6
LEFT, RIGHT, TOP, BOTTOM = 38, 346, 10, 168  # of the plot, in a view of 360 by 206
MOST_TICKS = 5
MARKED = 20  # points; a longer line gets no dots
FEWEST_PASSES = 10  # for a point of acceptance by context length
# Results that differ in one of these settings do not compare their drafts alone.
UNLIKE = ("target", "temperature", "max_new_tokens", "engine", "estimate", "device", "server")


@dataclass(frozen=True)
class Line:
    name: str
    colour: int
    points: list[Point]

    @property
    def path(self) -> str:
        return " ".join(f"{x:.1f},{y:.1f}" for x, y in self.points)

    @property
    def dots(self) -> list[Point]:
        return self.points if len(self.points) <= MARKED else []


@dataclass(frozen=True)
class Chart:
    title: str
    axis: str
    lines: list[Line]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def ticks(low: float, high: float, least: float = 1e-3) -> list[float]:
    """Round values that cover the range, at least `least` apart."""
    rough = max((high - low) / MOST_TICKS, least)
    unit = 10 ** math.floor(math.log10(rough))
    step = next(n * unit for n in (1, 2, 5, 10) if n * unit >= rough)
    first = math.floor(low / step)
    last = max(first + 1, math.ceil(high / step))
    return [n * step for n in range(first, last + 1)]


def label(value: float) -> str:
    return f"{value / 1000:g}k" if value >= 10_000 else f"{value:g}"


def line_chart(
    title: str, axis: str, lines: Sequence[Line], floor: float | None = None, doubling: bool = False
) -> Chart | None:
    """The values start at `floor`. With `doubling`, each step to the right doubles."""
    lines = [line for line in lines if line.points]
    if not lines:
        return None
    axis_value = math.log2 if doubling else float
    xs = [axis_value(x) for line in lines for x, _ in line.points]
    ys = [y for line in lines for _, y in line.points]
    x_ticks = ticks(min(xs), max(xs), least=1)
    y_ticks = ticks(min(ys) if floor is None else floor, max(ys))

    def x_of(value: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * (value - x_ticks[0]) / (x_ticks[-1] - x_ticks[0]), 1)

    def y_of(value: float) -> float:
        return round(BOTTOM + (TOP - BOTTOM) * (value - y_ticks[0]) / (y_ticks[-1] - y_ticks[0]), 1)

    placed = []
    for line in lines:
        points = [(x_of(axis_value(x)), y_of(y)) for x, y in line.points]
        placed.append(Line(line.name, line.colour, points))
    return Chart(
        title=title,
        axis=axis,
        lines=placed,
        x_ticks=[(x_of(x), f"{2**x:,.0f}" if doubling else label(x)) for x in x_ticks],
        y_ticks=[(y_of(y), label(round(y, 6))) for y in y_ticks],
    )


@dataclass(frozen=True)
class DomainResult:
    """One draft on one domain."""

    draft: str
    domain: str
    colour: int
    figures: dict[str, Any]
    has_corpus: bool  # in its baselines

    @property
    def clean(self) -> Mapping[str, Any]:
        return fair_figures(self.figures)

    @property
    def minor(self) -> Mapping[str, Any]:
        return minor_rows(self.figures, self.has_corpus)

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


def verdict_of(results: Results) -> Verdict | None:
    return Verdict.from_json(results["verdict"]) if "verdict" in results else None


def unlike_prompts(drafts: dict[str, Results]) -> str | None:
    """A warning, unless all results are known to be on the same prompts."""
    differing = []
    unknown = []
    for name in dict.fromkeys(name for each in drafts.values() for name in each["domains"]):
        entries = [each["domains"].get(name, {}) for each in drafts.values()]
        digests = {entry.get("prompts_digest") for entry in entries}
        if len({entry.get("prompts") for entry in entries}) > 1 or len(digests - {None}) > 1:
            differing.append(name)
        elif None in digests and len(drafts) > 1:
            unknown.append(name)
    if not (differing or unknown):
        return None
    verb = "differ" if differing else "are not recorded, and may differ"
    return (
        f"The prompts of {', '.join(differing or unknown)} {verb} between these results. "
        "`blockdraft compare` measures two drafts on the same answers."
    )


def render(drafts: dict[str, Results]) -> str:
    """One draft's domains share their charts. With several drafts, each domain has its own."""
    names = list(dict.fromkeys(name for each in drafts.values() for name in each["domains"]))
    is_comparison = len(drafts) > 1
    rows = []
    for domain_number, name in enumerate(names):
        for draft_number, (draft, results) in enumerate(drafts.items()):
            if name in results["domains"]:
                number = draft_number if is_comparison else domain_number
                has_corpus = bool(results["settings"].get("baseline_corpus_tokens"))
                figures = results["domains"][name]
                rows.append(DomainResult(draft, name, number % COLOURS, figures, has_corpus))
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
        verdicts={name: verdict_of(each) for name, each in drafts.items()},
        no_verdict=NO_VERDICT,
        unlike_prompts=unlike_prompts(drafts),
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
