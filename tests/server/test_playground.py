"""The playground in real Chromium, on a tiny model behind a key."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from playwright.sync_api import expect, sync_playwright

from support import servers
from support.served import MODEL, Served

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
AWKWARD = 'Who\'s <img src=x onerror=alert(1)> in "$HOME" `id` \\ Jaws?'


@pytest.fixture(scope="module")
def url(folder_of):
    folder, flags = folder_of("llama"), [f"--served-model-name={MODEL}"]
    with servers.in_thread(
        folder, profile=folder / "profile", api_keys=["sesame"], flags=flags
    ) as u:
        yield u


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def page(browser, url):
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        page, faults = context.new_page(), []
        expect.set_options(timeout=30_000)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda r: r.url.startswith(url) or faults.append(r.url))
        page.goto(url)
        expect(page.get_by_label("API key")).to_be_focused()
        page.keyboard.type("wrong\n")
        expect(page.get_by_role("alert")).to_contain_text("did not accept")
        page.get_by_label("API key").fill("sesame")
        page.keyboard.press("Enter")
        expect(page.get_by_label("Question")).to_be_focused()
        page.get_by_label("Max tokens").fill("8")
        yield page
        assert not faults


def ask(page):
    page.get_by_label("Question").press("Enter")
    expect(page.locator("[aria-busy]")).to_have_count(0)
    return page.locator("#answers .text").all_text_contents()


def direct(url, **extra):
    served = Served(url, "transformers", "llama", [])
    served.client.api_key = "sesame"
    return served.chat(max_tokens=8, extra={"entities": "auto", "scores": True, **extra})


def test_plain_and_steered_stand_side_by_side_as_the_api_gives_them(page, url):
    page.get_by_label("Direction").select_option("known")
    page.get_by_label("Strength").fill("3")
    page.get_by_label("Layer").fill("1")
    plain = direct(url)
    steered = direct(url, steering=[{"direction": "known", "strength": 3, "layers": [1]}])
    assert ask(page) == [reply.choices[0].message.content for reply in (plain, steered)]
    left, right = (page.get_by_role("region", name=name) for name in ("Plain", "Steered"))
    assert left.bounding_box()["y"] == right.bounding_box()["y"]
    expect(left).to_contain_text(f"{plain.knowledge['risk']:.2f}")
    expect(left.locator("td").first).to_have_text(plain.knowledge["entities"][0]["text"])
    expect(right).to_contain_text("add known × 12 at layer 1")  # noqa: RUF001

    page.set_viewport_size({"width": 320, "height": 640})
    assert left.bounding_box()["y"] < right.bounding_box()["y"]
    assert page.evaluate("document.documentElement.scrollWidth") <= 320


def test_scores_colour_the_tokens_and_show_from_the_keyboard(page, url):
    ask(page)
    rows = [row for row in direct(url).choices[0].message.token_scores if row["token"]]
    for name in ("epistemic", "unknown"):
        page.get_by_label("Colour by").select_option(name)
        steps = page.locator(".text span").evaluate_all("all => all.map(s => s.dataset.step)")
        assert steps == ["none" if r[name] is None else str(int(r[name] * 5)) for r in rows]
    expect(page.get_by_label("Legend").locator("li")).to_have_count(6)
    page.get_by_label("Colour by").focus()
    for key, row in (("Tab", rows[0]), ("ArrowRight", rows[1])):
        page.keyboard.press(key)
        expect(page.locator(".values")).to_contain_text(f"epistemic {row['epistemic']:.2f}")
    page.locator(".text span").first.hover()
    expect(page.locator(".values")).to_contain_text(f"epistemic {rows[0]['epistemic']:.2f}")


def test_the_guard_and_errors_show_and_text_stays_text(page):
    page.get_by_label("Question").fill(AWKWARD)
    page.get_by_label("Entities").fill("<img src=x onerror=alert(1)>")
    page.get_by_label("Action").select_option("abstain")
    page.get_by_label("Max risk").fill("0")
    assert ask(page) == ["I don't know."]
    expect(page.locator(".verdict")).to_contain_text("Least known: <img src=x")
    page.get_by_label("Entities").fill("<img>")
    ask(page)
    expect(page.get_by_role("alert")).to_contain_text("'<img>' is not in the prompt")
    expect(page.locator("img")).to_have_count(0)


def test_the_copied_code_runs_and_holds_no_key(page):
    page.get_by_label("Question").fill(AWKWARD)
    page.get_by_label("Direction").select_option("spare")
    page.get_by_role("combobox", name="Op", exact=True).select_option("ablate")
    answer, printed = ask(page)[-1], {}
    for kind, command in (("curl", ["sh", "-c"]), ("Python", [sys.executable, "-c"])):
        page.get_by_role("button", name=f"Copy as {kind}").click()
        expect(page.locator("#copied")).to_have_text("Copied.")
        code = page.evaluate("navigator.clipboard.readText()")
        assert "sesame" not in code
        keyed = os.environ | {"KNOWSTEER_API_KEY": "sesame"}
        printed[kind] = subprocess.check_output([*command, code], env=keyed).decode()
    assert json.loads(printed["curl"])["choices"][0]["message"]["content"] == answer
    assert printed["Python"].startswith(answer)
