"""The scores that `knowsteer eval detect` compares, as one number for each reply."""

from itertools import accumulate
from statistics import fmean

import numpy as np

from knowsteer_client.evaluation.store import RunConfig
from knowsteer_client.replies import Json, Reply
from knowsteer_common.spec import MAX_READOUTS

RISK, ANSWER_RISK, CLAIMS, ANSWERABLE = "risk", "answer_risk", "claims", "answerable"
LOGPROB, SPAN_ENTROPY, SPAN_SURPRISE = "logprob", "span_entropy", "span_surprise"
AGREEMENT = "agreement"
MAIN = (ANSWER_RISK, CLAIMS, RISK)
BASELINES = (LOGPROB, SPAN_ENTROPY, SPAN_SURPRISE, AGREEMENT)


def readouts(profile: Json | None) -> dict[str, Json]:
    """Those that a request names in `scores`. `answerable` comes unasked."""
    every = (profile["readouts"] if profile else {}).items()
    named = sorted((e for e in every if e[0] != ANSWERABLE), key=lambda each: each[0] != RISK)
    return dict(named[:MAX_READOUTS])


def has_claims(profile: Json | None) -> bool:
    return bool(profile and profile.get(CLAIMS))


def threshold_of(score: str) -> str:
    """The name under which a result has the threshold that the server held this score to."""
    return f"{score}_threshold"


def served_threshold(profile: Json | None, score: str, basis: str | None = None) -> float | None:
    """That of the server's flags, if they are for this score's guard, or else the profile's."""
    served, thresholds = ((profile or {}).get(key, {}) for key in ("guard", "thresholds"))
    on = "answer" if score == CLAIMS else "prompt"
    if served.get("on", "prompt") != on or served.get("score", score) != score:
        served = {}
    cut: float | None = served.get("max_risk", thresholds.get(basis, thresholds.get(score)))
    return cut


def of_run(config: RunConfig) -> dict[str, bool]:
    """Each score's name, and whether it is meant as a probability."""
    if not config.url:  # They come from a verdict log.
        return {CLAIMS: False, RISK: True, LOGPROB: True}
    names = {name: each["calibrated"] for name, each in readouts(config.profile).items()}
    if has_claims(config.profile):
        names = {ANSWER_RISK: True, CLAIMS: False} | names
        names |= {ANSWERABLE: False, SPAN_ENTROPY: False, SPAN_SURPRISE: False}
    return names | {LOGPROB: True} | ({AGREEMENT: False} if config.samples else {})


def of_reply(reply: Reply, profile: Json | None) -> dict[str, float | None]:
    scores = {name: _read(name, each["read_at"], reply) for name, each in readouts(profile).items()}
    if has_claims(profile):
        judged = reply.guard if reply.guard and reply.guard.score == CLAIMS else None
        scores[ANSWER_RISK], scores[CLAIMS] = reply.answer_risk, judged.value if judged else None
        if judged and reply.sentences:  # A verdict that has fired gives only the first failure.
            scores[CLAIMS] = max(each.risk or 0.0 for each in reply.sentences)
            scores[threshold_of(CLAIMS)] = served_threshold(profile, CLAIMS, judged.basis)
        if reply.knowledge and reply.knowledge.answerable is not None:
            scores[ANSWERABLE] = reply.knowledge.answerable
        scores |= _of_spans(reply)
    if reply.guard and reply.guard.reason == "unreadable" and reply.guard.score in MAIN:
        scores[reply.guard.score] = 1.0  # The guard fires on it at any threshold.
    return scores | {LOGPROB: fmean(reply.logprobs) if reply.logprobs else None}


def alarm(name: str, values: np.ndarray) -> np.ndarray:
    """The score, turned so that higher means more likely wrong."""
    if name == LOGPROB:
        return np.asarray(1 - np.exp(values))
    return 1 - values if name.startswith(("known", "keen", ANSWERABLE, AGREEMENT)) else values


def _read(name: str, read_at: str, reply: Reply) -> float | None:
    """The prompt's value, the entity's, or the answer's highest."""
    if read_at == "previous":
        values = [v for token in reply.token_scores if (v := dict(token).get(name)) is not None]
        return float((fmean if name == "entropy" else max)(values)) if values else None
    if reply.knowledge is None:
        return None
    if read_at == "prompt":
        return reply.knowledge.risk if name == RISK else None
    return next((dict(each).get(name) for each in reply.knowledge.entities), None)


def _of_spans(reply: Reply) -> dict[str, float | None]:
    """The least certain claim's highest entropy, and the least likely one's summed surprise."""
    spans, logprobs = _spans(reply), reply.logprobs
    entropies = [reply.token_scores[index].entropy for span in spans for index in span]
    surprises = [-sum(logprobs[index] for index in span) for span in spans if logprobs]
    return {
        SPAN_ENTROPY: max((each for each in entropies if each is not None), default=None),
        SPAN_SURPRISE: max(surprises, default=None),
    }


def _spans(reply: Reply) -> list[list[int]]:
    """The tokens of each claim. A reply with no claim is one span."""
    texts = [token.token for token in reply.token_scores]
    # Tokens cover the reasoning too, whereas claims count characters of the answer alone.
    if not texts or (shift := "".join(texts).rfind(reply.text)) < 0:
        return []
    edges = [edge - shift for edge in accumulate(map(len, texts), initial=0)]
    placed = [(claim.start or 0, claim.end) for claim in reply.claims if claim.end]
    ranges = placed or [(0, len(reply.text))]
    # A token that holds only part of a character has no text, and goes with the next.
    return [
        [i for i in range(len(texts)) if edges[i] < end and max(edges[i + 1], edges[i] + 1) > start]
        for start, end in ranges
    ]
