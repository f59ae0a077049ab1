"""The report in a real browser: the Chromium on the path."""

import json
import shutil

import pytest
from playwright.sync_api import sync_playwright

from blockdraft.eval.weak import weak_domains
from tests import tiny
from tests.conftest import in_process

HOSTILE = "<script>document.title='x'</script><img src=x>{{ 7 * 7 }}\x1b[2J"
TEAM = "<i>[red]team\x1b]0;x\x07"


@pytest.fixture(scope="module")
def browser():
    program = (
        shutil.which("chromium") or shutil.which("google-chrome") or pytest.skip("no Chromium")
    )
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def visit(browser):
    """Open a page with no network. It must ask for nothing and log nothing."""

    def run(path, **options):
        page, events = browser.new_context(offline=True, **options).new_page(), []
        page.on("request", lambda request: events.append(request.url))
        for kind in ("console", "pageerror"):
            page.on(kind, lambda event: events.append(str(event)))
        page.goto(path.as_uri())
        assert events == [path.as_uri()]
        return page

    return run


@pytest.fixture(scope="module")
def decoded(tmp_path_factory, trained):
    path = tmp_path_factory.mktemp("decoded") / "results.json"
    records = [{"prompt": f"Count to {n}"} for n in range(30, 36)]
    prompts = tiny.write_jsonl(path.with_name("counting.jsonl"), records)
    flags = "--limit", 6, "--max-new-tokens", 16, "--tree-nodes", 4, "--show-answers", 6
    assert in_process("eval", "--run", trained, "--prompts", prompts, *flags, "--json", path) == 0
    return path


@pytest.fixture
def log(tmp_path):
    records = [tiny.chat(f"Private {HOSTILE}", HOSTILE) | {"team": TEAM}]
    return tiny.write_jsonl(tmp_path / "log.jsonl", records)


def test_the_page_draws_the_figures_of_its_json(visit, decoded):
    page, domains = visit(decoded.with_suffix(".html")), json.loads(decoded.read_text())["domains"]
    rows = page.locator("figure").first.locator(".row").all()
    scales = []
    for row, (name, domain) in zip(rows, domains.items(), strict=True):
        clean = domain["without_loops"]
        low, high = clean["acceptance_length_interval"]
        assert row.inner_text().split()[:5] == (
            f"{name} {clean['acceptance_length']:.2f} {low:.2f} to {high:.2f}".split()
        )
        scales.append(row.locator("rect").bounding_box()["width"] / clean["acceptance_length"])
    assert scales[0] == pytest.approx(scales[1], rel=0.01)
    assert page.locator("figcaption").count() == 6
    for chart in page.locator(".chart").all():
        assert chart.locator("g").first.bounding_box()["width"] > 0
    answers, counting = page.locator(".answer").all()[-6:], domains["counting"]
    assert sum(each.locator("span").count() for each in answers) == counting["tokens"]
    guessed = sum(each.locator(".guessed").count() for each in answers)
    assert guessed == counting["tokens"] - counting["target_passes"] - counting["prompts"]


def test_it_fits_a_phone_and_follows_dark_mode(visit, decoded):
    def brightness(page, part):
        return int(page.evaluate(f"getComputedStyle(document.body).{part}")[4:].split(",")[0])

    for scheme in ("light", "dark"):
        phone = {"viewport": {"width": 340, "height": 700}, "is_mobile": True}
        page = visit(decoded.with_suffix(".html"), color_scheme=scheme, **phone)
        assert page.evaluate("document.documentElement.scrollWidth") == 340
        contrast = brightness(page, "backgroundColor") - brightness(page, "color")
        assert contrast > 200 if scheme == "light" else contrast < -200


def test_a_logs_text_stays_text_in_the_page_and_the_terminal(visit, cli, trained, log, tmp_path):
    flags = "--prompts", log, "--estimate", "--group-by", "team", "--html", tmp_path / "page.html"
    shown = cli("eval", "--draft", trained / "draft", *flags, "--show-answers", 1)
    page = visit(tmp_path / "page.html")
    assert page.locator(".answer").text_content() == HOSTILE.replace("\x1b", "\\x1b")
    assert HOSTILE[:-4] in page.locator("details pre").text_content()
    assert page.locator("script, img, i").count() == 0
    assert "<i>[red]team\\x1b]0;x\\x07" in page.locator("#weak").inner_text()
    assert "Weak on <i>[red]team\\x1b]0;x\\x07" in shown.out
    assert not {"\x1b", "\x07"} & set(shown.out + shown.err)


def test_a_logs_text_appears_only_when_asked_for(cli, trained, log, tmp_path):
    flags = "--prompts", log, "--estimate", "--json", tmp_path / "out.json"
    shown = cli("eval", "--draft", trained / "draft", *flags)
    written = "".join(path.read_text() for path in tmp_path.glob("out.*"))
    assert "<svg" in written
    assert not any(text in written + shown.out + shown.err for text in ("Private", "document."))


def test_drafts_compare_in_one_page_and_older_results_open(visit, cli, decoded, tmp_path):
    counting = {"prompts": 3, "acceptance_length": 1.2, "acceptance_by_position": [0.2, None]}
    older = {"schema_version": 1, "settings": {"temperature": 1}, "domains": {"counting": counting}}
    (tmp_path / "report.json").write_text(json.dumps(older))
    cli("report", f"new={decoded}", f"old={tmp_path}", "--html", tmp_path / "both.html")
    page = visit(tmp_path / "both.html")
    names = page.locator("figure").first.locator(".name").all_inner_texts()
    assert names == ["held_out new", "counting new", "counting old"]
    assert "counting with old: 1.20 is under 1.5" in page.locator("#weak").inner_text()
    assert "temperature" in page.locator("p.warning").first.inner_text()
    assert "prompts of held_out, counting differ" in page.locator("#prompts").inner_text()
    assert "There is no verdict" in page.locator(".verdict.warning").last.inner_text()


def test_damaged_results_are_named(cli, tmp_path):
    (tmp_path / "a.json").write_text('{"schema_version": 1, "domains": {"a": 5}}')
    shown = cli("report", tmp_path / "a.json", "--html", tmp_path / "a.html", status=2)
    assert "a.json is damaged" in shown.err


def test_a_page_of_the_users_own_beside_the_json_stays(cli, trained, tmp_path):
    (tmp_path / "index.html").write_text("Mine")
    shown = cli("eval", "--run", trained, "--estimate", "--json", tmp_path / "index.json")
    assert (tmp_path / "index.html").read_text() == "Mine"
    assert "index.html is not an earlier report" in shown.err


def test_a_domain_is_weak_when_low_or_surely_far_behind():
    lengths = {
        "best": (3, 0.1),
        "near": (2.7, 0.1),
        "far": (2, 0.1),
        "unsure": (2, 1),
        "low": (1.2, 0.1),
    }
    domains = {
        name: {"acceptance_length": n, "acceptance_length_interval": [n - margin, n + margin]}
        for name, (n, margin) in lengths.items()
    }
    assert weak_domains(domains) == {
        "low": "1.20 is under 1.5, where a draft seldom pays",
        "far": "2.00 is 33% under best",
    }
