"""Servers whose answers have sentences and claims, and what those claims should be."""

import json
from functools import partial
from itertools import accumulate, pairwise

from knowsteer.scoring.evidence import Evidence
from knowsteer.scoring.features import Probed, Token
from knowsteer.scoring.sentences import Judge
from knowsteer_common.sentences import sentences
from support import tiny
from support.served import MODEL, QUESTION

CHAT = "/v1/chat/completions"
WORDS = [" Jaws", " France", " the", " is", " city", "7", ".", "\n"]
_LISTS = ("sentences", "claims", "token_scores")


def vllm_talker(served):
    return Talker(served, {"allowed_token_ids": served.tokenizer.encode("".join(WORDS))})


class Talker:
    def __init__(self, served, fields):
        self.served = served
        self.fields = {"temperature": 1, "seed": 1, "max_tokens": 24, **fields}

    def chat(self, **fields):
        return ask(self.served, **self.fields | fields)

    def sentences(self, **fields):
        """Each choice's sentences with no guard, as (text, risk)."""
        reply = self.chat(**fields, scores=[])
        return [judged(self.served, choice).sentences() for choice in reply["choices"]]


def ask(served, path=CHAT, **fields):
    """The response as a dict. A stream's chunks are joined, and kept under "chunks"."""
    given = {"messages": QUESTION} if path == CHAT else {}
    if fields.get("stream"):
        given["stream_options"] = {"include_usage": True}
    response = served.post(path, **given | fields)
    assert response.status_code == 200, response.text
    if not fields.get("stream"):
        return response.json()
    *chunks, done = (line[6:] for line in response.text.splitlines() if line.startswith("data: "))
    assert done == "[DONE]"
    whole, choices = {"chunks": [*map(json.loads, chunks)]}, {}
    for chunk in whole["chunks"]:
        assert "error" not in chunk, chunk
        whole |= chunk
        for part in chunk["choices"]:
            _join(choices.setdefault(part["index"], {}), part)
    return whole | {"choices": [choices[index] for index in sorted(choices)]}


def _join(whole, part):
    for name, value in part.items():
        name = "message" if name == "delta" else name
        if isinstance(value, dict) and name != "guard":
            whole[name] = whole.get(name) or {}
            _join(whole[name], value)
        elif isinstance(value, list | str) and whole.get(name) is not None:
            whole[name] = whole[name] + value
        elif value is not None or name not in whole:
            whole[name] = value


def said(reply):
    """What a response says, without the empty fields that only an engine or a stream has."""
    return [
        {name: value for name, value in choice["message"].items() if value or name in _LISTS}
        | {"finish_reason": choice["finish_reason"]}
        for choice in reply["choices"]
    ]


def saying(served, text, messages=QUESTION):
    """Fields that steer a model into this text, of up to 16 tokens. No reading is moved."""
    model, first = served.reference.model, len(served.chat_tokens(messages)) - 1
    tokens = served.tokenizer.encode(text)
    items = [
        {
            "vector": (model.lm_head.weight[token] / model.model.norm.weight).tolist(),
            "alpha": 1e4,
            "layers": [tiny.N_LAYERS - 1],
            "at": {"start": at, "end": at + 1},
        }
        for at, token in enumerate(tokens, first)
    ]
    return {"steering": items, "max_tokens": len(tokens), "temperature": 0, "model": MODEL}


class Judged:
    """An answer of whole tokens, read by the reference model in one pass."""

    def __init__(
        self,
        served,
        pieces,
        messages=QUESTION,
        *,
        last_is_read=True,
        steps=(),
        documents=(),
        written=None,
    ):
        """`written` is the chat with its documents written in."""
        reference, prompt = served.reference, served.chat_tokens(written or messages)
        encode = partial(served.tokenizer.encode, add_special_tokens=False)
        answer = [token for piece in pieces for token in encode(piece)]
        assert len(answer) == len(pieces)
        run = reference.run(prompt + answer, steps)
        manifest = reference.profile.manifest
        probes = [*map(manifest.judging_probes().get, Probed._fields[:-1])]
        read = [
            Probed(
                *(reference.logit(probe, run, at) for probe in probes),
                entropy=reference.score("entropy", run, at + 1),
            )
            for at in range(len(prompt) - 1, len(prompt) + len(answer))
        ]
        if not last_is_read:
            read[-1] = None
        whole = "".join(pieces)
        self.text, self.judge = (
            whole.lstrip(),
            Judge(manifest, Evidence.of_chat(messages, documents), read[0]),
        )
        self.offset = len(whole) - len(self.text)
        spans = pairwise(accumulate(map(len, pieces), initial=-self.offset))
        surprises = [-float(run.logprobs[len(prompt) - 1 + i, t]) for i, t in enumerate(answer)]
        self.tokens = [
            Token(max(start, 0), end, surprises[index], read[index], read[index + 1])
            for index, (start, end) in enumerate(spans)
            if end > 0
        ]

    def _judged(self):
        whole = (each for each in sentences(self.text) if self.text[slice(*each)].strip())
        return [self.judge.sentence(self.text, self.tokens, *each) for each in whole]

    def shown(self):
        return [{"index": i, **each.shown(self.offset)} for i, each in enumerate(self._judged())]

    def claims(self):
        return [
            {"index": index, **claim._asdict()}
            | {"start": claim.start + self.offset, "end": claim.end + self.offset}
            for index, claim in enumerate(c for each in self._judged() for c in each.claims)
        ]

    def answer_risk(self):
        return self.judge.answer_risk(self.text, self.tokens, self._judged())

    def sentences(self):
        """Each one's text, with the white space before it, and its risk."""
        judged = self._judged()
        starts = [0, *(each.end for each in judged)]
        return [(self.text[at : s.end], s.risk) for at, s in zip(starts, judged, strict=False)]


def judged(served, choice, messages=QUESTION):
    """For a choice that has `token_scores`."""
    pieces = [entry["token"] for entry in choice["message"]["token_scores"]]
    is_read = choice["finish_reason"] != "length"
    return Judged(served, pieces, messages, last_is_read=is_read, steps=served.edits)
