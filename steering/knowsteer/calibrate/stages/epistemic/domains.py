"""The tokens on which the model's doubt is set against a larger model's."""

import random
from dataclasses import replace

from knowsteer.calibrate import exam
from knowsteer.calibrate.activations import Activations, on_documents, read
from knowsteer.calibrate.calibration import Calibration
from knowsteer.calibrate.engine.batch import Snippet
from knowsteer.calibrate.replies import prompt_of
from knowsteer.calibrate.sources import python_code
from knowsteer_common.splits import split_of

REPLY_TOKENS = 64
_TRANSFER_SHARE = 8  # Each other domain gets an eighth as many documents as the main text.


def with_reference(run: Calibration) -> dict[str, list[Activations]]:
    """The answers, the text and each other domain. The two models are never in memory together."""
    model, reference, effort, dealt = run.model, run.reference, run.effort, set(run.texts)
    assert reference
    # The reference is too dear to spend on a larger test.
    further = run.data.texts(effort.max_documents + effort.extra_documents * 4 // 3)
    extra = [text for text in further if text not in dealt and split_of(text) != "test"]
    domains = {"answers": _chats(run), "text": on_documents(model, run.texts + extra)}
    if effort.thorough:
        count = max(effort.max_documents // _TRANSFER_SHARE, 1)
        if code := python_code(count):
            domains["python_code"] = on_documents(model, code)
        for path in run.config.transfer:
            name = str(path) if path.stem in domains else path.stem
            domains[name] = on_documents(model, run.data.documents([path], count))
    model.unload()
    for name, own in domains.items():
        snippets = [each.snippet for each in own]
        found = reference.capture(f"The reference on {name}", snippets, [], predictions=True)
        domains[name] = [replace(a, reference=c) for a, c in zip(own, found, strict=True)]
    reference.unload()
    run.provenance["extra_documents"] = len(extra)
    run.provenance["reference"] = {"model": reference.name, "revision": reference.revision}
    return domains


def _chats(run: Calibration) -> list[Activations]:
    """The model's greedy replies to everyday requests, descriptions and questions, a third each."""
    count, rng = max(run.effort.max_documents // 6, 1), random.Random(0)
    entities = run.data.entities(run.effort.max_entities)
    kinds = (
        exam.everyday_requests(),
        [exam.description(each.type, each.name) for each in entities],
        [exam.on_attribute(each, rng.choice(sorted(each.attributes))) for each in entities],
    )
    tasks = [task for own in kinds for task in rng.sample(own, min(count, len(own)))]
    prompts = [Snippet(prompt_of(run.model, task).tokens) for task in tasks]
    snippets = [
        Snippet.read_from([*prompt.tokens, *reply.reasoning, *reply.tokens], -len(reply.tokens) - 1)
        for prompt, reply in zip(
            prompts, run.model.generate("Chatting", prompts, REPLY_TOKENS), strict=True
        )
    ]
    return read(run.model, "Reading replies", snippets, [t.fold for t in tasks], predictions=True)
