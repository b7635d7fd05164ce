"""The guard on the answer. It holds each sentence until that has passed."""

import time
from contextlib import aclosing
from dataclasses import replace

from knowsteer_server.generation.answer import Answer
from knowsteer_server.generation.engine import Branch
from knowsteer_server.generation.events import Delta, Events, Start, joined, merged
from knowsteer_server.generation.guard_settings import DECLINE, RETRIES
from knowsteer_server.generation.planning import PromptPlan
from knowsteer_server.generation.stream import generate
from knowsteer_server.guard.sentences import Review
from knowsteer_server.service import Service

_FENCE = "```"


async def flagged(plan: PromptPlan) -> Events:
    """The prompt's events as they come, with a verdict at the end of each choice."""
    reviews = [Review(plan.request) for _ in range(plan.prompt.n)]
    async with aclosing(generate(plan)) as events:
        async for event in events:
            if isinstance(event, Delta):
                review, finished = reviews[event.choice], event.finish_reason is not None
                assert event.answer
                review.judge_all(event.answer)
                if finished:
                    event.closing["guard"] = review.verdict(event.answer)
            yield event


async def held(plan: PromptPlan, service: Service) -> Events:
    """The prompt's events. Each choice runs alone, so that it can be stopped and sent back."""
    choices = [_HeldChoice(plan, service, index).events() for index in range(plan.prompt.n)]
    started = False
    async with aclosing(merged(choices)) as events:
        async for _, event in events:
            if not (started and isinstance(event, Start)):
                yield event
            started = True


class _HeldChoice:
    """It takes several runs of the engine, if a sentence fails. Each continues what has left."""

    # The first run gives these.
    _start: Start
    _answer: Answer

    def __init__(self, plan: PromptPlan, service: Service, index: int) -> None:
        assert plan.request.guard
        self._plan, self._service, self._index = plan, service, index
        self._request, self._guard = plan.request, plan.request.guard
        self._review = Review(plan.request)
        self._held: list[Delta] = []
        self._held_since = 0.0
        self._n_sent = 0  # Steps that have left.
        self._steered = False
        self._retries = 0  # Of all sentences.
        self._failures, self._failed_at = 0, 0  # Of the sentence at this offset.

    async def events(self) -> Events:
        branch = Branch(self._index)
        while True:
            resumes = self._answer if branch.run else None
            async with aclosing(generate(self._plan.on(branch), resumes=resumes)) as events:
                async for event in events:
                    if isinstance(event, Start):
                        self._start = event
                        yield event
                        continue
                    self._hold(event)
                    passes = self._judge(one=branch.varied)
                    if passes and event.finish_reason and self._all_passed():
                        yield self._close(self._take_held())
                        return
                    released = self._release(retrying=branch.varied)
                    if released:
                        yield released
                    # After a retry that passes, the request's own sampling takes over again.
                    if not passes or (branch.varied and released):
                        break
            rest = self._go_back()
            if not passes and not await self._try_again():
                yield self._abstain(rest)
                return
            branch = self._after(branch, varied=not passes and self._guard.action == "retry")

    def _after(self, branch: Branch, *, varied: bool) -> Branch:
        said = self._answer.steps
        length = sum(len(step.text) for step in said)
        return Branch(self._index, [step.token for step in said], length, branch.run + 1, varied)

    def _hold(self, delta: Delta) -> None:
        assert delta.answer
        self._answer, delta.choice = delta.answer, self._index
        self._held_since = self._held_since if self._held else time.perf_counter()
        self._held.append(delta)

    @property
    def _passed(self) -> int:
        """The answer's characters before this offset have passed."""
        n_passed = self._review.n_passed
        return self._answer.sentences[n_passed - 1].end if n_passed else 0

    def _judge(self, *, one: bool) -> bool:
        """Whether the sentences that are now complete pass. `one` stops after the first."""
        review, answer = self._review, self._answer
        if answer.finished and review.fired and not any(step.text.strip() for step in answer.steps):
            return False  # Saying nothing at all mends no answer.
        one = one and not (self._request.held_whole or (answer.finished and answer.in_calls))
        while passes := review.judge_next(answer):
            if one and self._cut(trailing=False) > self._n_sent:
                break
        if passes is None:  # Unless the guard drops calls, a claim in one is only reported.
            return review.judge_calls(answer) or not self._guard.drop_calls
        return passes

    def _all_passed(self) -> bool:
        return not self._answer.text[max(self._passed, -self._answer.offset) :].strip()

    def _cut(self, *, trailing: bool) -> int:
        """How many steps may have left: those that passed, and any `trailing` with no new word."""
        text, passed, cut = self._answer.text, self._passed, self._n_sent
        passed += text.startswith("\n", passed)  # Or the next run could add to a line that passed.
        for count, end in enumerate(self._answer.ends[cut:], cut + 1):
            if end is None:
                continue
            if text[passed:end].strip():
                break
            cut = count
            if end >= passed and not trailing:
                break
        return cut

    def _release(self, *, retrying: bool) -> Delta | None:
        """What may leave now. Nothing of a retry may, until it has passed."""
        if self._request.held_whole:
            return None
        if not self._answer.text and self._answer.ends[-1:] == [None]:  # As in long reasoning.
            return None
        cut = self._cut(trailing=not retrying)
        if cut == self._n_sent or (retrying and self._passed <= self._failed_at):
            return None
        head, tail = self._take_held().split(cut - self._n_sent)
        self._held, self._n_sent = [tail], cut
        if self._request.spec.claims:
            sent = self._answer.ends[cut - 1] or 0
            head.sentences, head.claims = self._answer.take(min(sent, self._passed))
        return head

    def _take_held(self) -> Delta:
        now = time.perf_counter()
        self._service.metrics.hold_seconds.observe(now - self._held_since)
        self._held_since = now
        return joined(self._held)

    def _go_back(self) -> Delta:
        """Drop what is held. Returns an empty delta, with what passed but shared a held token."""
        whole, review = self._answer, self._review
        self._service.metrics.discarded.inc(len(whole.steps) - self._n_sent)
        review.n_passed *= not self._request.held_whole
        passed, fresh = self._passed, self._plan.answer(whole.judge)
        self._answer = whole.go_back(self._n_sent, review.n_passed, fresh)
        empty, _ = self._held[-1].split(0)
        empty.answer, empty.words = self._answer, whole.text[len(self._answer.text) : passed]
        self._held = []
        return empty

    async def _try_again(self) -> bool:
        """Prepare the next run after a sentence has failed, if the action allows one."""
        if self._guard.action == "steer" and not self._steered:
            declining = replace(self._request, items=[*self._request.items, DECLINE])
            self._plan = await self._plan.again(self._service, declining, self._start)
            self._steered = True
            return True
        if self._passed > self._failed_at:
            self._failures, self._failed_at = 0, self._passed
        self._failures += 1
        if self._guard.action != "retry" or self._failures > (self._guard.retries or RETRIES):
            return False
        self._retries += 1
        return True

    def _abstain(self, last: Delta) -> Delta:
        said, message = self._answer.text + last.words, str(self._guard.message)
        if self._request.structured:
            last.refusal = message
        elif said.count(_FENCE) % 2:  # The message is no part of the code.
            last.words += ("" if said.endswith("\n") else "\n") + f"{_FENCE}\n{message}"
        else:
            last.words += (" " if said[-1:].strip() else "") + message
        last.finish_reason, last.abstains = "stop", True
        return self._close(last)

    def _close(self, last: Delta) -> Delta:
        answer = self._answer
        if self._request.spec.claims:
            last.sentences, last.claims = answer.take()
            risk = answer.risk()
            last.closing["answer_risk"] = 0.0 if risk is None and last.abstains else risk
        verdict = self._review.verdict(answer, retries=self._retries, abstained=last.abstains)
        last.closing["guard"] = verdict
        if self._plan.programs:
            last.closing["steered"] = True
        if self._steered:
            last.receipt = self._plan.receipt
        return last
