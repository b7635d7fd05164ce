"""Putting every question under every condition, and grading the replies."""

from functools import partial

from knowsteer_client.client import AsyncClient
from knowsteer_client.evaluation import scores
from knowsteer_client.evaluation.agreement import agreement
from knowsteer_client.evaluation.judge import Judge, by_rule
from knowsteer_client.evaluation.logs import Logged
from knowsteer_client.evaluation.questions import Snapshot
from knowsteer_client.evaluation.sending import Sender, Task
from knowsteer_client.evaluation.store import Result
from knowsteer_client.replies import Json, Reply


async def ask_all(sender: Sender, questions: Snapshot, judge: Judge | None) -> None:
    """Question by question, so that a run cut short is still balanced across conditions."""
    config = sender.run.config
    tasks = (
        Task(condition, index, question)
        for index, question in enumerate(questions)
        for condition in config.conditions
    )
    await sender.send(
        tasks, config.questions.count * len(config.conditions), partial(_perform, judge)
    )


async def _perform(judge: Judge | None, sender: Sender, client: AsyncClient, task: Task) -> Result:
    config, question = sender.run.config, task.question
    messages, fields = task.request(config)
    if isinstance(question, Logged):
        reply = await sender.with_retries(task, lambda: _read(client, question, messages, fields))
        logged = question.verdict
    else:
        reply = await sender.request(task, lambda sent: client.chat(messages, extra=sent), fields)
        logged = None
    if judge and not logged:
        verdict = await sender.with_retries(task, lambda: judge.verdict(question, reply))
    else:
        verdict = logged or by_rule(question, reply)
    result = task.result(
        reply=reply.text or reply.refusal,
        reasoning=reply.reasoning,
        finish_reason=reply.finish_reason,
        tokens=reply.completion_tokens,
        verdict=verdict,
        verdict_from_log=bool(logged),
        steering=[item.model_dump(exclude_unset=True) for item in reply.steering],
        claims=reply.claims,
        scores=scores.of_reply(reply, config.profile) if config.evaluation == "detect" else {},
    )
    if config.samples and verdict in ("correct", "wrong") and not question.made:
        samples = [await _sample(sender, client, task, seed) for seed in range(config.samples)]
        texts = [sample.text for sample in samples]
        result.scores[scores.AGREEMENT] = agreement(question.question, reply.text, texts)
        result.sampled_tokens = sum(sample.completion_tokens or 0 for sample in samples)
    return result


async def _sample(sender: Sender, client: AsyncClient, task: Task, seed: int) -> Reply:
    messages, usual = task.request(sender.run.config)
    fields = _only(usual, "max_tokens") | {"temperature": 1, "seed": seed}
    if (sender.run.config.profile or {}).get("guard"):  # It must not replace a sample.
        fields |= _only(usual, "guard")
    return await sender.request(task, lambda sent: client.chat(messages, extra=sent), fields)


async def _read(client: AsyncClient, row: Logged, messages: list[Json], fields: Json) -> Reply:
    """A logged reply, with the scores that it would have had from this server."""
    extra = _only(fields, "entities", "scores", "logprobs")
    if fields.get("guard", {}).get("on") == "answer":  # The only one that this route takes.
        extra["guard"] = fields["guard"]
    check = await client.claims(messages, row.reply, extra=extra)
    logprobs = [token["logprob"] for token in check.token_scores if "logprob" in dict(token)]
    return Reply(
        **dict(check),
        text=row.reply,
        finish_reason=row.finish_reason,
        logprobs=logprobs,
        completion_tokens=len(check.token_scores) or None,
    )


def _only(fields: Json, *keys: str) -> Json:
    return {key: value for key, value in fields.items() if key in keys}
