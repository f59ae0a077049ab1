"""Results on disk: the JSON, the page beside it, and pages that compare several."""

from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from blockdraft.console import note
from blockdraft.errors import InputError, first_line
from blockdraft.files import check_version, check_writable, read_json, write_json
from blockdraft.report.curves import training_curves
from blockdraft.report.page import Results, is_replaceable, render, write_page
from blockdraft.run.evaluate import SCHEMA_VERSION


def check_page(option: str) -> Path:
    check_writable(path := Path(option).expanduser(), "--html")
    if not is_replaceable(path):
        raise InputError(f"{path} is not an earlier report. Give --html another file.")
    return path


def with_curves(results: Results, run: Path) -> Results:
    curves = results.get("training") or training_curves(run)
    return results | {"training": curves} if curves else results


def save_results(results: Results, name: str, json: Path | None, page: Path | None = None) -> None:
    if json:
        write_json(json, results)
        is_taken = json.suffix == ".html"
        page = page or (
            json.with_name(f"{json.name}.html") if is_taken else json.with_suffix(".html")
        )
    if page and not is_replaceable(page):
        note(f"Warning: {page} is not an earlier report, so it stays. See `blockdraft report`.")
    elif page:
        write_page(page, {name: results})
        note(f"The report is in {page}.")


def read_results(path: Path) -> dict[str, Any]:
    file = path / "report.json" if path.is_dir() else path
    if not file.is_file():
        raise InputError(f"{file} does not exist. Name a finished run, or a file of `eval --json`.")
    results, advice = read_json(file), "Name a finished run, or a file of `eval --json`."
    if "domains" not in results:
        raise InputError(f"{file} holds no eval results. {advice}")
    check_version(results.get("schema_version"), SCHEMA_VERSION, file)
    results = with_curves(results, file.parent) if file.name == "report.json" else results
    try:
        render({"": results})
    except (
        TemplateError,
        LookupError,
        TypeError,
        AttributeError,
        ValueError,
        ArithmeticError,
    ) as error:
        raise InputError(f"{file} is damaged ({first_line(error)}). {advice}") from error
    return results


def compare(entries: list[str], page: Path) -> None:
    """Each entry is [NAME=]PATH."""
    drafts: dict[str, Results] = {}
    for entry in entries:
        name, named, source = entry.partition("=")
        if not named or Path(entry).exists():
            name, source = entry.removesuffix(".json"), entry
        if name in drafts:
            raise InputError(f"Two results are named {name}. Name one as NAME={source}.")
        drafts[name] = read_results(Path(source).expanduser())
    write_page(page, drafts)
