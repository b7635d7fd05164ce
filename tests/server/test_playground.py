"""The playground in real Chromium, on real servers of a tiny model."""

import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from support import servers
from support.answers import ask
from support.playground import PHONE, Playground, Script
from support.served import MODEL, QUESTION
from support.setups import served_by

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
JAWS = QUESTION[0]["content"]
AWKWARD = 'Who\'s <img src=x onerror=alert(1)> in "$HOME" `id` \\ Jaws?'
SAFE, RISKY, MENDED = "It is 7.", " It is in Qzx Wvk.", " It is a city."


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        expect.set_options(timeout=60_000)
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def visit(browser):
    """No script may fail, and the page may fetch nothing from elsewhere."""
    faults = []

    def visit(url):
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda r: r.url.startswith(url) or faults.append(r.url))
        page.goto(url)
        return Playground(page)

    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        yield visit
    assert not faults


@pytest.fixture
def ui(visit, embedded):
    ui = visit(embedded.url)
    ui.set(max_tokens=8)
    return ui


@pytest.fixture
def script(ui, monkeypatch):
    ui.set(max_tokens=60)
    script = Script(monkeypatch)
    yield script
    script.resume.set()


@pytest.fixture
def start(folder_of):
    """A server with settings of its own."""
    folder, flags = folder_of("llama"), [f"--served-model-name={MODEL}"]

    def start(**settings):
        settings = {"profile": folder / "profile"} | settings
        return stack.enter_context(servers.in_thread(folder, flags=flags, **settings))

    with ExitStack() as stack:
        yield start


def direct(served, **fields):
    usual = {"max_tokens": 8, "temperature": 0, "entities": "auto", "scores": True, "claims": True}
    return ask(served, **usual | fields)


def message_of(reply):
    return reply["choices"][0]["message"]


def claims_of(reply):
    return [[claim["text"], f"{claim['risk']:.2f}"] for claim in message_of(reply)["claims"]]


def risks_of(reply):
    return [sentence["risk"] for sentence in message_of(reply)["sentences"]]


def chat_of(*contents):
    return [{"role": ("user", "assistant")[i % 2], "content": c} for i, c in enumerate(contents)]


@served_by("llama", engines=["transformers", "vllm"])
def test_the_page_shows_what_either_engine_gives(visit, served):
    ui = visit(served.url)
    ui.set(max_tokens=8, steer_with="known", strength=3, layers="0-1")
    steering = [{"direction": "known", "strength": 3, "layers": [0, 1]}]
    replies = [direct(served), direct(served, steering=steering)]
    texts = [message_of(reply)["content"] for reply in replies]
    assert ui.ask(JAWS) == texts
    assert texts[0] != texts[1]
    assert ui.titles() == ["Plain", "Steered"]
    for answer, reply in zip(ui.answers.all(), replies, strict=True):
        shown = float(answer.locator(".risk strong").text_content())
        assert shown == pytest.approx(max(risks_of(reply)), abs=0.01)
        assert [text for text, _ in ui.claims(answer)] == [text for text, _ in claims_of(reply)]
        expect(answer.locator("td").first).to_have_text(reply["knowledge"]["entities"][0]["text"])
        expect(answer).to_contain_text("Cut off")
    assert ui.answers.first.bounding_box()["y"] == ui.answers.last.bounding_box()["y"]
    expect(ui.answers.last).to_contain_text(re.compile(r"layers 0, 1.*12 \(strength 3 . dose 4\)"))
    expect(ui.control("Strength")).to_have_accessible_description(re.compile("3 . 4 = 12"))

    ui.set(steer_with="nothing", action="retry", max_risk=0, retries=1, say_instead="Pass.")
    guard = {"on": "answer", "action": "retry", "max_risk": 0, "retries": 1, "message": "Pass."}
    retried = direct(served, guard=guard)
    assert retried["guard"]["retries"] == 1
    said = ui.again()[1] + ui.answers.last.locator(".instead").text_content()
    assert said == message_of(retried)["content"]
    expect(ui.answers.last).to_contain_text("written again 1 time")

    ui.set(document="a city " * 400)
    ui.ask("Where?")
    expect(ui.alert).to_contain_text("Document: the chat is too long")


def test_a_chat_keeps_its_turns_its_system_prompt_and_its_document(ui):
    ui.set(system_prompt="Be brief.", document="Jaws is a movie.", steer_with="unknown", strength=9)
    first = ui.ask(JAWS)
    assert first[0] != first[1]
    ui.ask("When was he born?")
    system = {"role": "system", "content": "Be brief."}
    sent = sorted(ui.requests[-2:], key=lambda request: "steering" in request)
    for request, own in zip(sent, first, strict=True):  # Each column goes on from its own answer.
        assert request["messages"] == [system, *chat_of(JAWS, own, "When was he born?")]
        assert request["documents"] == [{"text": "Jaws is a movie."}]

    ui.again(compare_with_plain=False)
    assert ui.requests[-1]["messages"] == sent[1]["messages"]
    expect(ui.page.locator(".question")).to_have_text([JAWS, "When was he born?"])
    assert ui.titles() == ["Steered"]


def test_a_new_document_applies_from_now_on(ui, script):
    script.greedy = SAFE
    for question, document in (("One?", "Old."), ("Two?", "New."), ("Three?", "New.")):
        ui.set(document=document)
        ui.ask(question)
        assert ui.requests[-1]["documents"] == [{"text": document}]
    assert ui.requests[-1]["messages"] == chat_of("One?", SAFE, "Two?", SAFE, "Three?")
    ui.set(document="", system_prompt="Be brief.")
    ui.ask("Four?")
    assert "documents" not in ui.requests[-1]
    expect(ui.page.locator(".passages:visible")).to_have_text(["Old.", "New.", "New."])
    notes = ["", "From here on, the model has a new document.", ""]
    last = "From here on, the model has a new system prompt and no document."
    expect(ui.page.locator("article > .note")).to_have_text([*notes, last])


def test_a_sentence_is_marked_as_supported_or_not_and_shows_its_passage(ui, script, embedded):
    passage, other = "France is the <b>city.", "Jaws is a movie."
    document = f"{other}\n" + "A \N{SHARK} song.\n" * 12 + passage
    script.greedy = f"France is the city.{RISKY} {other}"
    risks = risks_of(direct(embedded, max_tokens=60, documents=[{"text": document}]))
    ui.set(document=document)
    assert ui.ask(JAWS) == [script.greedy]
    sentences, best = ui.page.locator(".sentence"), ui.page.locator(".passages .best")
    tags = zip(("supported", "not supported", "supported"), risks, strict=True)
    expected = [f"{word} · risk {risk:.2f}" for word, risk in tags]
    assert ui.tags() == expected
    expect(ui.answers.locator(".risk")).to_contain_text(f"being unsupported {max(risks):.2f}")
    assert not re.search("wrong|being false", ui.answers.inner_html())

    sentences.first.hover()
    ui.control("Message").hover()
    expect(ui.page.locator(".told")).to_have_text("France is the city.")
    expect(best).to_have_text(passage)
    expect(best).to_be_in_viewport(ratio=1)
    expect(ui.page.locator(".passages")).to_have_text(document)
    ui.page.locator(".passages").focus()
    for key, shown in (("Tab", [passage]), ("ArrowRight", []), ("End", [other])):
        ui.page.keyboard.press(key)
        expect(best).to_have_text(shown)
    expect(best).to_be_in_viewport(ratio=1)

    ui.control("Mark").focus()
    ui.set(mark="tokens, by entropy")
    expect(ui.answers.locator(".values")).to_be_empty()

    ui.again(mark="sentences, by risk", action="flag", max_risk=1)
    assert ui.tags() == expected
    ui.page.get_by_text("More settings").click()
    ui.again(document="", system_prompt=document, check_against="the given text")
    ui.control("Message").hover()
    sentences.first.focus()
    expect(ui.answers).to_contain_text(f"From the system prompt: “{passage}”")
    ui.again(check_against="the model's memory")
    assert not any("supported" in tag for tag in ui.tags())


def test_an_answer_shows_the_one_risk_that_the_guard_judged(ui, script, embedded):
    script.greedy, risk = SAFE + RISKY, ui.answers.last.locator(".risk")
    ui.set(document="It is 7.", action="flag")
    expect(ui.control("Max risk")).to_have_attribute("placeholder", "0.60 or 0.50")
    ui.ask(JAWS)
    expect(risk).to_contain_text("over the limit of 0.60")
    for judge, on in (("each sentence", "answer"), ("the question alone", "prompt")):
        guard = {"on": on, "action": "flag", "max_risk": 1}
        value = direct(embedded, max_tokens=60, guard=guard)["guard"]["value"]
        ui.again(document="", judge=judge, max_risk=1)
        expect(risk).to_contain_text(f"{value:.2f} within the limit of 1.00")
    ui.again(max_risk=value - 1e-4)
    shown, limit = map(float, re.findall(r"\d\.\d+", risk.text_content()))
    assert shown > limit


def test_a_plain_answer_has_a_plain_history_or_says_that_it_has_not(ui):
    note = ui.page.locator("article:last-child section .note")
    ui.set(steer_with="unknown", strength=9)
    plain, steered = ui.ask("One?")
    assert plain != steered
    ui.set(steer_with="nothing")
    ui.ask("Two?")
    assert ui.requests[-1]["messages"] == chat_of("One?", plain, "Two?")
    expect(note).to_be_hidden()

    ui.again(steer_with="unknown", compare_with_plain=False)
    assert ui.requests[-1]["messages"] == chat_of("One?", steered, "Two?")
    ui.set(compare_with_plain=True)
    ui.ask("Three?")
    expect(note).to_have_text([re.compile("earlier answers that were steered"), ""])

    ui.click("New chat")
    ui.set(steer_with="nothing", action="abstain", max_risk=0, compare_with_plain=False)
    ui.ask("One?")
    ui.set(action="off")
    ui.ask("Two?")
    expect(note).to_contain_text("earlier answers that were guarded")


def test_an_example_sets_everything_and_gives_written_text_back(ui, script):
    script.greedy, example = SAFE, ui.page.get_by_role("button", name="Steer it to forget")
    ui.page.reload()
    example.click()
    ui.finished()
    ui.set(mark="tokens, by entropy")
    ui.click("New chat")
    ui.page.get_by_text("More settings").click()
    ui.set(operation="add", strength=5, layers="0", max_tokens=3, temperature=1, names="Qzx")
    ui.set(operation="ablate", action="flag", compare_with_plain=False, read_claims=False)
    ui.set(system_prompt="Be brief.", document="Jaws is a movie.")
    example.dblclick()
    assert ui.finished() == [SAFE, SAFE]
    assert sorted(ui.requests[2:], key=len) == sorted(ui.requests[:2], key=len)
    assert ui.page.evaluate("document.activeElement.id") == "chat"
    expect(ui.control("Mark")).to_have_value("")
    ui.click("Put it back")
    expect(ui.control("Document")).to_have_value("Jaws is a movie.")
    expect(ui.control("System prompt")).to_have_value("Be brief.")


def test_a_double_click_is_one_click(ui, script):
    script.greedy, script.pause_after = "It is the city of the book.", "city of"
    ui.control("Message").fill(JAWS)
    ui.button("Send").dblclick()
    expect(ui.answers).to_contain_text("It is the")
    expect(ui.control("Message")).to_be_focused()
    script.resume.set()
    assert ui.finished() == [script.greedy]

    script.resume.clear()
    ui.send("Two?")
    ui.control("Message").fill("A draft")
    ui.button("Stop").dblclick(delay=100)
    ui.finished()
    expect(ui.control("Message")).to_have_value("A draft")
    expect(ui.page.locator(".question")).to_have_text([JAWS, "Two?"])


def test_stopping_a_second_try_keeps_the_first_answer_and_the_focus(ui, script, embedded):
    script.greedy = SAFE
    ui.ask("One?")
    script.greedy, script.pause_after = "It is the city of the book.", "city of"
    ui.click("Ask again")
    expect(ui.answers).to_contain_text("It is the")
    expect(ui.button("Ask again")).to_be_focused()
    ui.page.keyboard.press("Enter")
    ui.click("Stop")
    ui.finished()
    expect(ui.page.locator(".text")).to_have_text([SAFE, re.compile("^It is the")])
    expect(ui.answers.first).to_be_in_viewport()
    expect(ui.button("Ask again")).to_be_focused()
    script.resume.set()
    servers.eventually(embedded.is_idle)

    script.resume.clear()
    ui.set(mark="tokens, by entropy")
    ui.send("Two?")
    expect(ui.answers.last).to_contain_text("It is the")
    token = ui.answers.last.locator(".text span").nth(1)
    token.focus()
    script.resume.set()
    ui.finished()
    expect(token).to_be_focused()
    expect(ui.page.locator(".text")).to_have_text([SAFE, script.greedy])
    assert [request["messages"] for request in ui.requests[2:]] == [chat_of("One?", SAFE, "Two?")]


def test_claims_are_marked_where_they_stand_and_tokens_by_a_score(ui, script, embedded):
    script.greedy = "It is \N{SHARK} in France, in 1975."
    reply = direct(embedded, max_tokens=60)
    assert ui.ask(JAWS) == [script.greedy]
    assert ui.claims(ui.answers) == claims_of(reply)
    assert [text for text, _ in claims_of(reply)] == ["France", "1975"]
    expect(ui.answers.locator(".state")).to_be_empty()

    rows = [row for row in message_of(reply)["token_scores"] if row["token"]]
    tokens, values = ui.page.locator(".text span"), ui.page.locator(".values")
    for name in ("epistemic", "unknown"):
        ui.set(mark=f"tokens, by {name}")
        steps = tokens.evaluate_all("all => all.map(span => span.dataset.step)")
        assert steps == [str(int(row[name] * 5)) for row in rows]
    tokens.first.focus()
    ui.page.keyboard.press("ArrowRight")
    expect(values).to_contain_text(f'"{rows[1]["token"]}": known {rows[1]["known"]:.2f}')
    tokens.last.hover()
    expect(values).to_contain_text(f"epistemic {rows[-1]['epistemic']:.2f}")


def test_the_guard_holds_drops_and_retries_a_sentence_in_view(ui, script, embedded):
    script.greedy, script.sampled = SAFE + RISKY, SAFE + MENDED
    safe, risky = (claim["risk"] for claim in message_of(direct(embedded, max_tokens=60))["claims"])
    assert safe + 0.01 < risky
    ui.set(action="abstain", max_risk=(safe + risky) / 2, compare_with_plain=False)
    guarded, script.pause_after = ui.answers.last, "Wvk"
    ui.send(JAWS)
    expect(guarded.locator(".text")).to_have_text(SAFE)
    expect(guarded.locator(".state")).to_contain_text("holds each sentence")
    script.resume.set()
    assert [text.strip() for text in ui.finished()] == [SAFE]
    expect(guarded.locator(".dropped")).to_have_text("Dropped a sentence that said Qzx Wvk")
    expect(guarded.locator(".instead")).to_have_text("I don't know.")
    expect(guarded.locator(".risk")).to_contain_text(f"{risky:.2f} over the limit")

    assert ui.again(action="retry", compare_with_plain=True) == [SAFE + RISKY, SAFE + MENDED]
    assert ui.titles() == ["Plain", "Guarded"]
    expect(guarded.locator(".dropped")).to_have_text("Replaced a sentence that said Qzx Wvk")
    expect(guarded.locator(".verdict")).to_contain_text("again 1 time, until all had passed")

    script.sampled = script.greedy
    assert ui.again(retries=2, say_instead="Pass.")[1].strip() == SAFE
    expect(guarded.locator(".instead")).to_have_text("Pass.")
    expect(guarded.locator(".dropped")).to_have_text("Dropped a sentence that said Qzx Wvk")
    expect(guarded.locator(".verdict")).to_contain_text("again 2 times and never passed")

    script.sampled = SAFE + MENDED + RISKY
    assert ui.again(retries=3)[1].strip() == SAFE + MENDED
    expect(guarded.locator(".dropped")).to_have_text("Dropped a sentence")
    story = "again 1 time, and that passed. A later sentence was written again 3 times and never"
    expect(guarded.locator(".verdict")).to_contain_text(story)

    assert ui.again(action="flag") == [SAFE + RISKY]
    expect(guarded.locator(".verdict")).to_contain_text("changed nothing")
    expect(guarded.locator(".dropped")).to_be_empty()


def test_an_answer_that_the_guard_steered_is_headed_so(ui):
    ui.set(action="steer", max_risk=0)
    ui.ask(JAWS)
    assert ui.titles() == ["Plain", "Steered by the guard"]
    ui.again(judge="the question alone")
    assert ui.titles() == ["Plain", "Steered by the guard"]
    expect(ui.answers.last).to_contain_text("Added “unknown”")
    assert "retry" not in ui.choices("Action")
    ui.again(max_risk=1)
    assert ui.titles() == ["Plain", "Guarded"]
    expect(ui.answers.last).to_contain_text("The guard passed this.")


def test_an_answer_that_is_empty_stopped_or_failed_is_marked(ui, script, embedded):
    state = ui.answers.last.locator(".state")
    assert ui.ask("One?") == [""]
    expect(state).to_contain_text("Empty")

    script.greedy, script.pause_after = "It is the city of the book.", "city of"
    ui.send("Two?")
    expect(ui.answers.last).to_contain_text("It is the")
    ui.click("Stop")
    ui.finished()
    expect(state).to_contain_text("Stopped")
    expect(ui.alert).to_be_hidden()
    assert ui.requests[-1]["messages"] == chat_of("Two?")
    script.resume.set()
    servers.eventually(embedded.is_idle)

    script.fail_after = "city of"
    (part,) = ui.again()
    assert part.startswith("It is the")
    expect(state).to_contain_text("Failed")
    expect(ui.alert).to_have_text("The engine failed: no luck")

    script.fail_after = None
    assert ui.again() == [script.greedy]
    expect(ui.alert).to_be_hidden()


def test_a_latent_is_found_and_steered_with(ui, embedded):
    theme = "the movie Jaws"
    found = httpx.get(f"{embedded.url}/v1/latents", params={"q": theme}).json()["data"][0]
    ui.page.get_by_text("Find a latent").click()
    ui.click("Search")
    expect(ui.alert).to_contain_text("Theme: write a few words")
    ui.set(theme=theme)
    ui.control("Theme").press("Enter")
    first = ui.control("Latents found").get_by_role("button").first
    expect(first).to_contain_text(f"fires on “{found['word']}”")
    first.click()
    ui.set(strength=2, layers="0, 2")
    item = {"sae": found["sae"], "latent": found["latent"], "alpha": 2 * found["dose"]}
    steered = direct(embedded, steering=[item | {"layers": [0, 2]}])
    assert ui.ask(JAWS)[1] == message_of(steered)["content"]
    expect(ui.answers.last).to_contain_text(f"“{found['sae']}/{found['latent']}” at layers 0, 2")
    expect(ui.answers.last).to_contain_text("(strength 2 ")
    ui.again(operation="orthogonalize", layers="all")
    expect(ui.answers.last).to_contain_text("from the weights of layers 0 to 2")

    ui.set(theme="profile:1/20")
    ui.click("Search")
    expect(ui.control("Latents found").get_by_role("button")).to_have_text(["profile:1/20"])
    ui.set(theme="profile:1/999")
    ui.click("Search")
    expect(ui.alert).to_contain_text("Theme: ")
    expect(ui.button("Search")).to_be_focused()


def test_a_latents_examples_and_dose_and_a_presets_condition(visit, start, folder_of, tmp_path):
    profile = shutil.copytree(folder_of("llama") / "profile", tmp_path / "profile")
    manifest = json.loads((profile / "profile.json").read_text())
    rows = manifest["saes"]["profile:1"]
    examples = [["<img src=x> in the «harbour» now"]] * len(rows["latents"])
    rows |= {"dose": 3.0, "examples": examples}
    when = {"score": "known", "above": 1}
    manifest["presets"] = {"never": [{"direction": "unknown", "when": when}]}
    (profile / "profile.json").write_text(json.dumps(manifest))
    ui = visit(start(profile=profile))
    ui.set(max_tokens=8, steer_with="never")
    ui.ask(JAWS)
    expect(ui.answers.last).to_contain_text("Did not apply “unknown”. The score known had to be")
    assert ui.titles() == ["Plain", "Not steered"]

    ui.page.get_by_text("Find a latent").click()
    ui.set(theme="20")
    ui.click("Search")
    expect(ui.page.locator("#found q")).to_have_text("<img src=x> in the harbour now")
    ui.page.locator("#found mark", has_text=re.compile("^harbour$")).click()
    ui.again(compare_with_plain=False)
    item = {"sae": "profile:1", "latent": 20, "op": "add", "strength": 1}
    assert ui.requests[-1]["steering"] == [item]
    expect(ui.answers).to_contain_text("length of 3 (strength 1 ")


def test_bad_input_names_its_control_and_loses_nothing(ui):
    ui.set(steer_with="known", action="flag")
    ui.page.get_by_text("More settings").click()
    kept = ui.ask("One?")
    for label, value, words in [
        ("Layers", "1-3", "there is no layer 3"),
        ("Layers", "first", "“first” is not a layer"),
        ("Strength", "900000", "gives a length of"),
        ("Strength", "", ""),
        ("Max risk", "2", ""),
        ("Max tokens", "9999", "at most"),
        ("Names", "<img>", "'<img>' is not in the prompt"),
    ]:
        before = ui.control(label).input_value()
        ui.control(label).fill(value)
        assert ui.ask(AWKWARD) == kept
        expect(ui.alert).to_contain_text(f"{label}: {words}")
        expect(ui.control("Message")).to_have_value(AWKWARD)
        expect(ui.control(label)).to_have_value(value)
        ui.control(label).fill(before)
    ui.ask(" ")
    expect(ui.alert).to_contain_text("Message: write something")


def test_text_stays_text_and_runs_in_its_own_direction(ui, script):
    script.greedy = "<img src=x>"
    ui.page.get_by_text("More settings").click()
    ui.set(names="<img src=x onerror=alert(1)>", action="flag", judge="the question alone")
    ui.set(max_risk=0)
    assert ui.ask(AWKWARD) == [script.greedy]
    expect(ui.answers).to_contain_text("least known name is “<img src=x onerror")
    expect(ui.page.locator("img")).to_have_count(0)
    script.greedy = "שלום."
    ui.ask("מי ביים?")
    for kind in (".question", ".text"):
        expect(ui.page.locator(kind).first).to_have_css("direction", "ltr")
        expect(ui.page.locator(kind).last).to_have_css("direction", "rtl")


def test_on_a_phone_the_answer_and_any_error_are_in_view(ui):
    ui.page.set_viewport_size(PHONE)
    for question in (JAWS, "And " * 30 + "when?"):
        ui.click("Settings")
        ui.set(steer_with="known")
        ui.ask(question)
        expect(ui.page.locator("article:last-child .text").last).to_be_in_viewport(ratio=1)
        expect(ui.control("Layers")).to_be_hidden()
    assert ui.page.evaluate("chat.scrollWidth <= 320 && document.body.scrollWidth <= 320")
    ui.click("Settings")
    ui.set(layers="7")
    ui.ask("Where?")
    expect(ui.alert).to_be_in_viewport(ratio=1)
    ui.click("Go to Layers")
    expect(ui.control("Layers")).to_be_focused()
    expect(ui.control("Layers")).to_be_in_viewport()


def test_a_server_with_a_key_and_only_presets_and_the_code_for_it(visit, start):
    ui = visit(start(api_keys=["sesame"], presets_only=True, guard="abstain", max_risk=1))
    expect(ui.control("API key")).to_be_focused()
    ui.page.keyboard.type("wröng\N{SHARK}\n")
    expect(ui.alert).to_have_text("API key: the server did not accept that key.")
    ui.control("API key").fill("sesame")
    ui.click("Connect")
    expect(ui.control("Message")).to_be_focused()
    assert ui.choices("Steer with") == ["nothing", "cautious"]
    assert "off" not in ui.choices("Action")
    expect(ui.page.get_by_text("Find a latent")).to_be_hidden()
    ui.set(steer_with="cautious", max_tokens=8)
    answer, printed = ui.ask(AWKWARD)[1], {}
    assert ui.titles() == ["Plain", "Steered and guarded"]
    assert {r["model"]: r["guard"]["action"] for r in ui.requests} == {
        MODEL: "flag",
        f"{MODEL}:cautious": "abstain",
    }
    expect(ui.answers.last).to_contain_text("Added “unknown” at layer 1")

    for kind, command in (("curl", ["sh", "-c"]), ("Python", [sys.executable, "-c"])):
        ui.click(f"Copy as {kind}")
        expect(ui.page.locator("#copied")).to_have_text("Copied.")
        code = ui.page.evaluate("navigator.clipboard.readText()")
        assert "sesame" not in code
        keyed = os.environ | {"KNOWSTEER_API_KEY": "sesame"}
        printed[kind] = subprocess.check_output([*command, code], env=keyed).decode()
    assert message_of(json.loads(printed["curl"]))["content"] == answer
    assert printed["Python"].startswith(answer)


def test_a_locked_guard_is_shown_and_cannot_be_changed(visit, start):
    guard = {"guard": "abstain", "guard_on": "answer", "max_risk": 0, "guard_message": "Ask Ops."}
    ui = visit(start(**guard, lock_guard=True))
    ui.set(max_tokens=8)
    expect(ui.control("Action")).to_have_value("abstain")
    for label in ("Action", "Max risk", "Steer with"):
        expect(ui.control(label)).to_be_disabled()
    expect(ui.page.get_by_text("guard is locked")).to_be_visible()
    assert [text.strip() for text in ui.ask(JAWS)] == [""]
    assert ui.titles() == ["Guarded"]
    expect(ui.answers.locator(".instead")).to_have_text("Ask Ops.")
    expect(ui.answers.locator(".dropped")).to_have_text("Dropped a sentence")


def test_a_server_with_no_profile_still_chats_until_it_goes_away(visit, folder_of):
    with servers.in_thread(folder_of("llama")) as url:
        ui = visit(url)
        ui.set(max_tokens=8)
        assert all(kept := ui.ask(JAWS))
        assert ui.choices("Mark") == ["tokens, by entropy"]
        expect(ui.control("Action")).to_be_disabled()
    assert ui.ask("When?") == kept
    expect(ui.alert).to_contain_text("cannot be reached")
    expect(ui.control("Message")).to_have_value("When?")
