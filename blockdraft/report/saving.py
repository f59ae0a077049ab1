"""Eval results on disk: the JSON, the page beside it, and pages that compare several."""

from pathlib import Path

from jinja2 import TemplateError

from blockdraft.console import note
from blockdraft.draft.network import Draft
from blockdraft.errors import InputError, first_line
from blockdraft.eval.results import EvalResults, read_results
from blockdraft.files import claim_output, remove_scratch, tensor_checksum, write_json
from blockdraft.formats.dflash import stored_tensors
from blockdraft.report.curves import training_curves
from blockdraft.report.page import is_replaceable, render, write_page


def claim_page(option: str) -> Path:
    path = Path(option).expanduser()
    claim_output(path, "--html", is_replaceable, "report")
    return path


def draft_settings(name: str, draft: Draft) -> dict[str, str]:
    """How results name a draft. The checksum tells apart those that one folder has held in turn."""
    return {"draft": name, "draft_checksum": tensor_checksum(stored_tensors(draft))}


def add_curves(results: EvalResults, run: Path) -> None:
    """From the run's metrics, unless the results have theirs."""
    if curves := results.get("training") or training_curves(run):
        results["training"] = curves


def save_results(
    results: EvalResults, name: str, json: Path | None, page: Path | None = None
) -> None:
    """By default the page goes beside the JSON."""
    if json is not None:
        write_json(json, results)
        if page is None and json.suffix == ".html":
            page = json.with_name(f"{json.name}.html")
        page = page or json.with_suffix(".html")
    if page is None:
        return
    if not is_replaceable(page):
        note(f"Warning: {page} is not an earlier report, so it stays. See `blockdraft report`.")
        return
    remove_scratch(page.parent, page.name)
    write_page(page, {name: dict(results)})
    note(f"The report is in {page}.")


def read_drawable(path: Path) -> EvalResults:
    advice = "Name a finished run, or a file of `eval --json`."
    if not path.is_file():
        raise InputError(f"{path} does not exist. {advice}")
    results = read_results(path)
    try:
        render({"": dict(results)})
    except (
        TemplateError,
        LookupError,
        TypeError,
        AttributeError,
        ValueError,
        ArithmeticError,
    ) as error:
        raise InputError(f"{path} is damaged ({first_line(error)}). {advice}") from error
    return results
