"""The playground as its user works it, and a model that says what a test needs it to."""

import threading

from playwright.sync_api import expect

from knowsteer_server.engines.transformers import engine
from support import tiny

PHONE = {"width": 320, "height": 640}


class Playground:
    def __init__(self, page):
        self.page, self.requests = page, []
        self.alert, self.answers = page.get_by_role("alert"), page.locator("article section")
        page.on("request", lambda r: r.post_data and self.requests.append(r.post_data_json))

    def control(self, label):
        return self.page.get_by_label(label, exact=True)

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def click(self, name):
        self.button(name).click()

    def set(self, **values):
        """Each keyword is a control's label, as in `max_risk` for "Max risk"."""
        for name, value in values.items():
            control = self.control(name.replace("_", " ").capitalize())
            if isinstance(value, bool):
                control.set_checked(value)
            elif control.evaluate("control => control.tagName") == "SELECT":
                control.select_option(label=value)
            else:
                control.fill(str(value))

    def choices(self, label):
        return self.control(label).locator("option:not([disabled])").all_text_contents()

    def send(self, message):
        self.control("Message").fill(message)
        self.control("Message").press("Enter")

    def ask(self, message):
        self.send(message)
        return self.finished()

    def again(self, **values):
        self.set(**values)
        self.click("Ask again")
        return self.finished()

    def finished(self):
        """The texts of the last turn's answers, once the page is idle."""
        expect(self.button("Send")).to_be_visible()
        return self.page.locator("article:last-child .text").all_text_contents()

    def titles(self):
        return self.page.locator("article:last-child h2").all_text_contents()

    def tags(self):
        """What stands at the end of each sentence."""
        sentences = self.page.locator("article:last-child .sentence")
        return sentences.evaluate_all("all => all.map(sentence => sentence.dataset.standing)")

    def claims(self, answer):
        marks = answer.locator("mark")
        return marks.evaluate_all("all => all.map(mark => [mark.textContent, mark.dataset.risk])")


class Script:
    """It picks the embedded engine's tokens. All else, with every score, is as it really is."""

    def __init__(self, monkeypatch):
        self.greedy = self.sampled = ""
        self.pause_after = self.fail_after = None
        self.resume = threading.Event()
        self._tokenizer, self._extend = tiny.tokenizer(), engine._extend
        (self._start,) = self._tokenizer.encode("<start>")
        monkeypatch.setattr(engine, "_extend", self._pick)

    def _pick(self, sequence, logits):
        opened = len(sequence.tokens) - sequence.tokens[::-1].index(self._start)
        answer = sequence.tokens[opened + len(self._tokenizer.encode("assistant\n")) :]
        said = self._tokenizer.decode(answer)
        if self.pause_after and self.pause_after in said:
            assert self.resume.wait(120)
        if self.fail_after and self.fail_after in said:
            raise RuntimeError("no luck")
        sampler = sequence.sampler
        # A run that follows a retry is greedy again, and must go on from what the retry said.
        retried = sampler.temperature or not self.greedy.startswith(said.rstrip("\ufffd"))
        tokens = self._tokenizer.encode((self.sampled if retried else self.greedy) + tiny.EOS)
        sequence.sampler = lambda _: tokens[len(answer)]
        self._extend(sequence, logits)
        sequence.sampler = sampler
