"""Putting every question under every condition, and grading the answers."""

from collections.abc import Callable

from knowsteer_client.client import AsyncClient
from knowsteer_client.evaluation.judge import Judge, by_rule
from knowsteer_client.evaluation.questions import Snapshot
from knowsteer_client.evaluation.sending import Sender, Task
from knowsteer_client.evaluation.store import Result
from knowsteer_client.replies import Reply

Scores = Callable[[Reply], dict[str, float | None]]


async def ask_all(
    sender: Sender, questions: Snapshot, judge: Judge | None, scores: Scores = lambda _: {}
) -> None:
    """Question by question, so that a run cut short is still balanced across conditions."""
    config = sender.run.config

    async def perform(sender: Sender, client: AsyncClient, task: Task) -> Result:
        messages, fields = task.request(config)
        reply = await sender.request(task, lambda sent: client.chat(messages, extra=sent), fields)
        if judge:
            verdict = await sender.with_retries(task, lambda: judge.verdict(task.question, reply))
        else:
            verdict = by_rule(task.question, reply)
        return task.result(
            reply=reply.text or reply.refusal,
            reasoning=reply.reasoning,
            finish_reason=reply.finish_reason,
            tokens=reply.completion_tokens,
            verdict=verdict,
            steering=[item.model_dump(exclude_unset=True) for item in reply.steering],
            scores=scores(reply),
        )

    tasks = (
        Task(condition, index, question)
        for index, question in enumerate(questions)
        for condition in config.conditions
    )
    await sender.send(tasks, config.questions.count * len(config.conditions), perform)
