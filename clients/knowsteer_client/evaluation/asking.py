"""Putting every question under every condition, and grading the replies."""

from functools import partial

from knowsteer_client.client import AsyncClient
from knowsteer_client.evaluation import scores
from knowsteer_client.evaluation.agreement import agreement
from knowsteer_client.evaluation.judge import Judge, JudgeError, by_rule, needs_no_judge
from knowsteer_client.evaluation.logs import Logged
from knowsteer_client.evaluation.measuring import Measurer, mean_of
from knowsteer_client.evaluation.questions import Snapshot
from knowsteer_client.evaluation.sending import HOPELESS, Job, Sender
from knowsteer_client.evaluation.store import Result, RunConfig
from knowsteer_client.replies import PLACE, Json, Reply


async def ask_all(sender: Sender, questions: Snapshot, judge: Judge | None) -> None:
    """Question by question, so that a run cut short is still balanced across conditions."""
    run, config = sender.run, sender.run.config
    kept = {each.key: each for each in run.replies() if each.provisional}
    graded: dict[tuple[str, int], Result] = {}
    measurer = Measurer(sender, judge) if config.compares else None
    # A judge that has a question of the user's answers only that.
    finish = partial(_finish, None if config.behaviour.kind == "judge" else judge, measurer, sender)

    async def perform(client: AsyncClient, job: Job) -> None:
        if result := kept.get((job.condition, job.index)):
            graded[result.key] = await finish(client, job, result)
            return
        result = await _ask(sender, client, job)
        try:
            result = await finish(client, job, result)
        finally:  # The reply is paid for, whatever becomes of the further requests.
            run.add(result)

    jobs = (
        Job(condition, index, question)
        for index, question in enumerate(questions)
        for condition in config.conditions
    )
    try:
        await sender.send(jobs, config.planned, perform, trial=HOPELESS[JudgeError] if judge else 0)
    finally:
        if graded:
            run.replace(graded)


async def _ask(sender: Sender, client: AsyncClient, job: Job) -> Result:
    config, question, logged = sender.run.config, job.question, None
    messages, fields = job.request(config)
    if isinstance(question, Logged):
        reply = await sender.with_retries(job, _read, client, question, messages, fields)
        logged = question.verdict
    else:
        reply = await sender.request(job, partial(_chat, client, messages), fields)
    return sender.result(
        job,
        reply.system_fingerprint,
        reply=reply.text or reply.refusal,
        reasoning=reply.reasoning,
        finish_reason=reply.finish_reason,
        tokens=reply.completion_tokens,
        provisional=logged or by_rule(question, reply, messages),
        verdict_from_log=bool(logged),
        steering=[item.model_dump(exclude_unset=True) for item in reply.steering],
        claims=reply.claims,
        **_scores_of(reply, config),
    )


def _scores_of(reply: Reply, config: RunConfig) -> Json:
    if config.evaluation == "detect":
        return {"scores": scores.of_reply(reply, config.profile)}
    tokens = [*map(dict, reply.token_scores)]
    names = {name: None for token in tokens for name in token if name not in PLACE}
    found = {name: mean for name in names if (mean := mean_of(tokens, name)) is not None}
    for token, logprob in zip(tokens, reply.logprobs, strict=False):
        token["logprob"] = logprob
    if reply.knowledge and reply.knowledge.risk is not None:
        found[scores.RISK] = reply.knowledge.risk
    if reply.answer_risk is not None:
        found[scores.ANSWER_RISK] = reply.answer_risk
    knowledge = reply.knowledge and reply.knowledge.model_dump(exclude_unset=True)
    whole = {"token_scores": tokens, "knowledge": knowledge, "sentences": reply.sentences}
    return {"scores": found, "guard": reply.guard, **whole}


async def _finish(
    judge: Judge | None,
    measurer: Measurer | None,
    sender: Sender,
    client: AsyncClient,
    job: Job,
    result: Result,
) -> Result:
    verdict, done = result.provisional, result.model_copy(update={"provisional": None})
    if judge and not needs_no_judge(result):
        verdict = await sender.with_retries(job, judge.verdict, result)
    if measurer:
        done.behaviour, done.perplexity = await measurer.measure(client, job, result)
    if (count := sender.run.config.samples) and verdict in ("correct", "wrong") and not result.made:
        samples = [await _sample(sender, client, job, seed) for seed in range(count)]
        agreed = agreement(result.question, result.reply, [sample.text for sample in samples])
        done.scores = result.scores | {scores.AGREEMENT: agreed}
        done.sampled_tokens = sum(sample.completion_tokens or 0 for sample in samples)
    done.verdict, done.retries = verdict, job.retries
    return done


async def _chat(client: AsyncClient, messages: list[Json], fields: Json) -> Reply:
    return await client.chat(messages, extra=fields)


async def _sample(sender: Sender, client: AsyncClient, job: Job, seed: int) -> Reply:
    messages, usual = job.request(sender.run.config)
    fields = _only(usual, "max_tokens", "documents") | {"temperature": 1, "seed": seed}
    if (sender.run.config.profile or {}).get("guard"):  # It must not replace a sample.
        fields |= _only(usual, "guard")
    sample = await sender.request(job, partial(_chat, client, messages), fields)
    sender.weights.check(sample.system_fingerprint)
    return sample


async def _read(client: AsyncClient, row: Logged, messages: list[Json], fields: Json) -> Reply:
    """A logged reply, with the scores that it would have had from this server."""
    extra = _only(fields, "entities", "scores", "logprobs", "documents")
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
