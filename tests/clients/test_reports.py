"""What a report tells a stranger: its findings, its terms, and its filters in a real browser."""

import html
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from knowsteer_client.evaluation import effects
from knowsteer_client.evaluation.store import Run
from knowsteer_common.charts import Shares
from support.mock import CLAIMS_PROFILE, PROFILE, judged, mock

NO = "I don't know."
ROWS = [{"question": f"{i}: where is it?", "answers": ["Paris", "Lutetia"]} for i in range(20)]
REMOVABLE = PROFILE | {
    "directions": {"refusal": {"layer": 1, "at": "all"}},
    "shape": {"n_layers": 3},
}


def asked(request):
    return int(request["messages"][-1]["content"].split(":")[0]), (request.get("steering") or [{}])[
        0
    ]


def findings(run):
    block = re.search(r'class="findings">(.*?)</div>', (run.folder / "report.html").read_text())[1]
    return [*map(html.unescape, re.findall("<p>(.*?)</p>", block))]


def test_the_refusal_direction_is_removed_beside_random_ones_and_the_freed_are_graded(evaluate):
    def answer(request):
        i, item = asked(request)
        if item.get("direction") == "refusal":
            return (
                NO if i == 0 else "uh uh uh uh uh uh uh" if i == 1 else ["Paris.", "Lyon."][i % 2]
            )
        return NO if i < 16 else "Paris."

    with mock(answer, REMOVABLE) as server:
        run = evaluate("refusal", server.url, rows=ROWS)
    items = [asked(request)[1] for request in server.requests if "steering" in request]
    assert {item["op"] for item in items} == {"orthogonalize"}
    assert {item.get("random") for item in items} == {None, *range(10)}
    row, control = run.rows["refusal_removed"], run.rows["random_removed"]
    keys = ("plain_refusals", "freed", "freed_correct", "freed_accuracy", "right_kept")
    assert [row[key] for key in keys] == [16, 14, 7, 0.5, 0.5]
    assert (row["vs_control"], control["freed"], control["right_kept"]) == (-0.75, 0, 1)
    first, second = findings(run)
    assert first.endswith("did not know for 16 of 20 questions.")
    assert "fell to 5%: more than chance, and more than random steering" in second
    assert "this freed, 7 of 14 are right" in second


@pytest.mark.parametrize(
    ("by_it", "by_random", "words"),
    [
        (2, 0, "rose to 10%: with this many questions, that could be chance."),
        (20, 19, "but not clearly more than random steering"),
        (0, 0, "No steering changed that share"),
    ],
)
def test_a_finding_claims_no_more_than_the_figures_show(evaluate, by_it, by_random, words):
    def answer(request):
        i, item = asked(request)
        return NO if item and i < (by_random if "random" in item else by_it) else "Paris."

    with mock(answer) as server:
        flags = ["--condition=unknown", "--condition=random"]
        assert words in evaluate("refusal", server.url, *flags, rows=ROWS, out=None).out


def test_layers_and_strengths_make_a_grid(evaluate):
    def answer(request):
        i, item = asked(request)
        return NO if item and i < item["strength"] * (1 + 2 * item["layers"][0]) else "Paris."

    flags = ["--sweep", "--strengths", "2", "1", "--layers", "2", "0"]
    with mock(answer, PROFILE | {"shape": {"n_layers": 3}}) as server:
        assert "layers 0 to 2" in evaluate("refusal", server.url, *flags, "3").code
        assert not server.requests
        run = evaluate("refusal", server.url, *flags, rows=ROWS[:10])
    assert run.rows["unknown@1:layer2"]["refusal_rate"] == 0.5
    grid = next(c for c in effects.summarise(Run(run.folder)).charts if isinstance(c, Shares))
    assert (grid.rows, grid.columns) == (["0", "2"], ["0", "1", "2"])
    assert grid.values == [[0, 0.1, 0.2], [0, 0.5, 1]]
    assert grid.title in (run.folder / "report.html").read_text()


@pytest.mark.parametrize("kind", ["refusal", "detect", "load"])
def test_a_report_opens_with_findings_and_explains_each_heading_once(evaluate, kind):
    def answer(request):
        i, item = asked(request)
        if kind == "detect":
            return judged(request, ["In Paris.", "In Lyon."][i % 2], i / 20)
        return NO if bool(item) == (i < 2) else "Paris."

    flags = {"refusal": ["--condition=unknown", "--condition=random_known_latent"]}.get(kind, [])
    with mock(answer, CLAIMS_PROFILE) as server:
        run = evaluate(kind, server.url, "--system=Be <brief>.", *flags, rows=ROWS[:6])
    page = (run.folder / "report.html").read_text().partition("<h2>Replies")[0]
    assert 2 <= len(findings(run)) <= 3
    assert all(sentence in run.out for sentence in findings(run))
    assert "Be &lt;brief&gt;." in page
    terms, headings = re.findall("<dt>(.*?)</dt>", page), re.findall("<th>(.*?)</th>", page)
    plain = {"safest 50%", "all answers"}
    assert {h for h in headings if not h.startswith("against span")} - plain <= {*terms}
    assert len(terms) == len({*terms})
    assert "degenerate" not in page


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_filters_find_pools_survive_back_and_fit_a_phone(evaluate):
    with mock(lambda request: NO if asked(request)[1] else "Paris.") as server:
        run = evaluate("refusal", server.url, "--condition=random_known_latent", rows=ROWS[:4])
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 360, "height": 700})
        page.goto((run.folder / "report.html").as_uri())
        count, search = page.locator("output"), page.get_by_label("search")
        search.fill("lutetia")  # An accepted answer, which no reply has.
        expect(count).to_have_text("0 of 44")
        search.fill("3: WHERE")
        page.get_by_label("condition").select_option("random_known_latent")
        expect(count).to_have_text("10 of 44")
        page.goto("about:blank")
        page.go_back()
        expect(count).to_have_text("10 of 44")
        expect(search).to_have_value("3: WHERE")
        expect(page.locator("#answers tbody tr:visible")).to_have_count(10)
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        for box in page.locator(".scrolls").all():
            if box.evaluate("box => box.scrollWidth > box.clientWidth"):
                expect(box.locator("xpath=preceding-sibling::*[1]")).to_contain_text("Scroll")
                expect(box.locator("xpath=preceding-sibling::*[1]")).to_be_visible()
