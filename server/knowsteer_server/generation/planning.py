"""Resolving a request against one of its prompts: what the engine must apply, and what to read."""

from asyncio import to_thread
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from knowsteer.models.text import pieces_of
from knowsteer.scoring.evidence import Evidence
from knowsteer.scoring.finder import Name, Region
from knowsteer.scoring.scores import Reading, Scorer, Wanted, scorer_for
from knowsteer.scoring.sentences import Judge
from knowsteer.steering.plan import Action, needs_layout, resolve
from knowsteer.steering.program import Programs, lower
from knowsteer.steering.prompt import Layout, MarkedChat, Message, message_text, raw_layout
from knowsteer_common.errors import RequestError
from knowsteer_common.spec import EntitySpan, Item, Span
from knowsteer_server.generation import thinking
from knowsteer_server.generation.answer import Answer, Step
from knowsteer_server.generation.earlier import EarlierClaims
from knowsteer_server.generation.engine import Branch, Prompt
from knowsteer_server.generation.events import Json, Start
from knowsteer_server.generation.guard_settings import CLAIMS
from knowsteer_server.generation.opening import Thinking
from knowsteer_server.generation.request import GenerationRequest, as_batch
from knowsteer_server.service import Service

# float16 ends at 65,504, and the stream itself can reach 30,000.
_FLOAT16_PUSH = 30_000


@dataclass(frozen=True)
class PromptPlan:
    request: GenerationRequest
    prompt: Prompt
    programs: Programs | None
    receipt: list[Json]
    scorer: Scorer | None
    reading: Reading | None
    layout: Layout
    pieces: list[str]  # The text of each token, if the request needs it.
    region: Region | None  # Where names are still to be found.
    names: Sequence[Name] | None  # Those that an earlier pass found.
    index: int = 0
    evidence: Evidence | None = None  # If the profile has claims.
    earlier: EarlierClaims | None = None  # If they may be judged by the model's memory.
    thinking: Thinking = field(default_factory=Thinking)
    warnings: Sequence[str] = ()
    fingerprint: str = ""
    tokenizer: Any = None
    # The start of the answer, if the caller wrote one, and the judge from where it starts.
    begun: Sequence[Step] = ()
    judge: Judge | None = None

    @property
    def steers_prompt(self) -> bool:
        own = (step for step in self.receipt if step.get("applied", "at_load" not in step))
        return self.programs is not None and any(s["start"] < self.layout.n_tokens for s in own)

    def answer(self, judge: Judge | None) -> Answer:
        return Answer(judge, self.prompt.parser(), self.thinking, self.begun)

    def on(self, branch: Branch) -> "PromptPlan":
        """For one run of one choice. A later run reads nothing that an earlier one has."""
        prompt, reading = self.prompt.branch(branch), self.reading
        if reading and branch.run:
            reading = reading._replace(first=len(prompt.tokens) - 1)
        return replace(self, prompt=prompt, reading=reading)

    async def again(
        self, service: Service, request: GenerationRequest, start: Start
    ) -> "PromptPlan":
        """The same prompt under a changed request, with the names that were found in it."""
        names = start.names if request.spec.entities == "auto" else None
        plan = await plan_prompt(service, request, self.prompt, index=self.index, names=names)
        return replace(
            plan, thinking=self.thinking, begun=self.begun, judge=self.judge, earlier=self.earlier
        )


async def plan_prompt(
    service: Service,
    request: GenerationRequest,
    prompt: Prompt,
    *,
    index: int = 0,
    names: Sequence[Name] | None = None,
    locate: bool = False,
) -> PromptPlan:
    """`index` is the prompt's place in the request. `names` stand in for "auto".

    `locate` finds the layout even if nothing in the request needs it.
    """
    spec, catalog, n_tokens = request.spec, request.catalog, len(prompt.tokens)
    finds = spec.entities == "auto" and names is None
    if finds and not catalog.profile.manifest.finder:
        raise RequestError(
            "entities",
            'the profile has no name finder for "auto". List the names, or fit one with '
            "`knowsteer calibrate --from PROFILE --stages names`.",
        )
    entities = [name.span for name in names or ()] if spec.entities == "auto" else spec.entities
    locates = locate or bool(spec.entities) or needs_layout(request.items, catalog)

    # Work that grows with the prompt or its entities runs in a thread, so that it holds up nobody.
    pieces, layout, region = list[str](), Layout(n_tokens, n_tokens - 1), None
    if locates or spec.prompt_scores:
        pieces = await to_thread(pieces_of, service.tokenizer, prompt.tokens)
    if locates and request.chat:
        messages = request.body["messages"]
        layout, region = await _locate_in_chat(service, prompt, pieces, messages, entities, finds)
    elif locates:
        written = as_batch(request.body["prompt"])[index]
        text = written if isinstance(written, str) else None  # Or it came as token ids.
        layout = await to_thread(raw_layout, pieces, entities, text)
        region = await to_thread(Region.ending, pieces, text or "".join(pieces)) if finds else None
    steer = partial(steering_of, service, request, layout, prompt.max_tokens)
    programs, receipt = await to_thread(steer) if layout.entities or index else steer()

    parts = request, prompt, programs, receipt, None, None, layout, pieces, region, names, index
    plan = PromptPlan(*parts, fingerprint=service.fingerprint, tokenizer=service.tokenizer)
    return await _with_reading(service, plan, finds) if request.reads else plan


async def _with_reading(service: Service, plan: PromptPlan, finds: bool) -> PromptPlan:
    request, tokens, tokenizer = plan.request, plan.prompt.tokens, service.tokenizer
    if request.spec.claims and len(tokens) < 2:
        raise RequestError("prompt", "needs two tokens or more, since the first cannot be read.")
    wanted, judges = _wanted(request), request.judges
    needed = [plan.region.first if plan.region else len(tokens) - 1]
    needed += [at for _, at in plan.layout.entities]
    has_claims = request.catalog.profile.manifest.claims is not None
    scorer = scorer_for(wanted, request.catalog, finds, judges)
    first_scored = 0 if request.spec.prompt_scores else len(tokens) - 1
    evidence, earlier = await to_thread(_evidence, service, plan) if has_claims else (None, None)
    return replace(
        plan,
        scorer=scorer,
        reading=scorer.reading(min(first_scored, *needed), first_scored),
        evidence=evidence,
        earlier=earlier,
        thinking=Thinking.after(tokenizer, tokens) if request.follows_answer else Thinking(),
        warnings=thinking.warnings_of(tokenizer, request, tokens),
    )


def _wanted(request: GenerationRequest) -> Wanted:
    """The scores that the caller named, and the one that the guard judges."""
    asked, score = request.spec.scores, request.guard_score
    wanted = tuple(asked) if isinstance(asked, list) else None
    if score is None or score in ("risk", CLAIMS):
        return wanted
    return tuple(dict.fromkeys([*scorer_for(wanted, request.catalog, False).names, score]))


def _evidence(service: Service, plan: PromptPlan) -> tuple[Evidence, EarlierClaims | None]:
    request, body = plan.request, plan.request.body
    grounded = service.config.grounded if request.spec.grounded is None else request.spec.grounded
    if request.chat:
        messages = body["messages"][:-1] if request.continues else body["messages"]
        evidence = Evidence.of_chat(messages, request.spec.documents, grounded, body.get("tools"))
        recalls = request.judges and evidence.has_turns and not evidence.grounded
        return evidence, EarlierClaims(messages, evidence) if recalls else None
    written = as_batch(body.get("prompt"))[plan.index]
    if not isinstance(written, str):
        written = service.tokenizer.decode(plan.prompt.tokens, skip_special_tokens=True)
    return Evidence.of_text(written, grounded), None


async def _locate_in_chat(
    service: Service,
    prompt: Prompt,
    pieces: list[str],
    messages: Sequence[Message],
    entities: Sequence[str | EntitySpan],
    finds: bool,
) -> tuple[Layout, Region | None]:
    searched = _last_user_message(messages) if finds else None
    chat = await to_thread(MarkedChat, messages, [searched] if searched else entities)
    marked = await prompt.tokens_of(chat.messages)

    def locate() -> tuple[Layout, Region | None]:
        layout = chat.layout(pieces, "".join(pieces_of(service.tokenizer, marked)))
        if not searched:
            return layout, None
        ((text, last),) = layout.entities
        region = Region.ending(pieces[: last + 1], text, searched.message)
        return replace(layout, entities=()), region

    return await to_thread(locate)


def steering_of(
    service: Service, request: GenerationRequest, layout: Layout, max_tokens: int
) -> tuple[Programs | None, list[Json]]:
    """The programs, and their receipt."""
    actions = resolve(request.items, request.catalog, layout)
    _check_reach(request.items, layout.n_tokens + max(max_tokens, 1) - 2)
    applied = [action for action in actions if action.applies]
    if service.float16:
        _check_float16(applied)
    programs = lower(applied, request.catalog.shape) if applied else None
    return programs, service.edit_receipts() + [action.receipt() for action in actions]


def _last_user_message(messages: Sequence[Message]) -> EntitySpan | None:
    """All of its text, unless it has none."""
    for index in reversed(range(len(messages))):
        if messages[index].get("role") == "user":
            text = message_text(messages[index])
            return EntitySpan(message=index, start=0, end=len(text)) if text.strip() else None
    return None


def _check_reach(items: Sequence[Item], last: int) -> None:
    """`last` is the last position that can be fed to the model. A span past it would do nothing."""
    for index, item in enumerate(items):
        if isinstance(item.at, Span) and item.at.start > last:
            raise RequestError(
                f"steering[{index}].at",
                f"starts at {item.at.start}, but the prompt and max_tokens reach only 0 to {last}.",
            )


def _check_float16(actions: Sequence[Action]) -> None:
    push = sum(np.abs(a.size * a.vector).max() * len(a.layers) for a in actions)
    if push > _FLOAT16_PUSH:
        raise RequestError(
            "steering",
            f"these items add up to {push:.0f} in one coordinate, and the limit in float16 is "
            f"{_FLOAT16_PUSH}. Use a smaller alpha, or serve with --dtype bfloat16.",
        )
