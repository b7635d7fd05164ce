"""Calibration's two verbs, generate and capture, through a running server."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from typing import Any

import torch
from safetensors.torch import load
from torch import Tensor

from knowsteer.calibrate.collect.batch import Passage
from knowsteer.calibrate.collect.cache import batches, digest
from knowsteer.calibrate.collect.engine import Capture, Completion, Keep
from knowsteer.calibrate.collect.server import Server
from knowsteer.calibrate.collect.template import ANY_CHAT, Template
from knowsteer.steering.plan import Action
from knowsteer_common.errors import KnowsteerError

_ACTIVATIONS, _COMPLETIONS = "/v1/activations", "/v1/completions"
_GUESSES = 20  # The most that OpenAI's API lists.
_ROUND = 64  # Tokens that are generated before `keep` is asked.
# vLLM would otherwise apply the model's own sampling defaults.
_PLAIN = {
    **{"top_p": 1, "top_k": -1, "min_p": 0, "repetition_penalty": 1},
    **{"frequency_penalty": 0, "presence_penalty": 0, "return_tokens_as_token_ids": True},
}


class RemoteEngine:
    """Like `LocalEngine`, with fewer guesses. A first entropy is NaN if no layer is read."""

    def __init__(self, server: Server) -> None:
        self._server = server

    def check(self, template: Template, tokenizer: Any) -> None:
        """Prompts are sent as tokens, so they must be those that the server would make."""
        body: dict[str, Any] = {"layers": [0], "at": "last", "include": ["tokens", "entropy"]}
        if template.source:
            body |= {"messages": ANY_CHAT, "chat_template_kwargs": template.variables}
            days = (datetime.now() + timedelta(days) for days in (0, -1, 1))  # Any time zone's.
            own = [template.render(ANY_CHAT, day) for day in days]
        else:
            body["prompt"] = ANY_CHAT[0]["content"]
            own = [tokenizer.encode(body["prompt"])]
        (response,) = self._server.post(_ACTIVATIONS, [body])
        if (theirs := load(response.content)["0.tokens"].tolist()) not in own:
            raise KnowsteerError(
                f"The server's prompt is {tokenizer.decode(theirs)!r}, and here it would be "
                f"{tokenizer.decode(own[0])!r}. Give its tokenizer and chat template with "
                "--tokenizer, and any default variables with --chat-template-kwargs."
            )

    def capture(
        self, passages: Sequence[Passage], layers: Sequence[int], *, predictions: bool = False
    ) -> list[Capture]:
        captures = self._read(passages, layers, entropy=predictions)
        if not predictions:
            return captures
        bodies = [
            _request(each, 1) | {"logprobs": _GUESSES, "echo": True, "ignore_eos": True}
            for each in passages
        ]
        echoes = [
            r.json()["choices"][0]["logprobs"] for r in self._server.post(_COMPLETIONS, bodies)
        ]
        return list(map(_with_guesses, captures, passages, echoes))

    def generate(
        self,
        prompts: Sequence[Passage],
        max_tokens: int,
        layers: Sequence[int] = (),
        *,
        samples: int = 0,
        trace: bool = False,
        keep: Keep = list,
    ) -> list[Completion]:
        nothing, done = torch.zeros(0, 0, 0), list[Completion]()
        live = [Completion(index, nothing, math.nan, samples or 1) for index in range(len(prompts))]
        while live:
            bodies = []
            for seed, each in enumerate(live):
                prompt = prompts[each.prompt]
                so_far = replace(prompt, tokens=prompt.tokens + each.tokens)
                body = _request(so_far, min(max_tokens - len(each.tokens), _ROUND))
                sampling = {"temperature": 1, "n": each.samples, "seed": seed * samples}
                bodies.append(body | sampling if samples else body)
            grown = [
                _replayed(parent, choice, max_tokens, keep)
                for parent, response in zip(
                    live, self._server.post(_COMPLETIONS, bodies), strict=True
                )
                for choice in response.json()["choices"]
            ]
            live = [each for each, goes_on in grown if goes_on]
            done += [each for each, goes_on in grown if not goes_on]
        done.sort(key=lambda each: each.prompt)
        return self._with_streams(prompts, done, layers, trace=trace) if layers else done

    def _with_streams(
        self,
        prompts: Sequence[Passage],
        done: list[Completion],
        layers: Sequence[int],
        *,
        trace: bool,
    ) -> list[Completion]:
        """One more pass reads each prompt's positions, its last token, and any traced tokens."""
        passages, read = [], []
        for each in done:
            prompt, fed = (
                prompts[each.prompt],
                each.tokens[: len(each.logprobs) - 1] if trace else [],
            )
            tokens = prompt.tokens + fed
            positions = [*prompt.positions, *range(len(prompt.tokens) - 1, len(tokens))]
            passages.append(Passage(tokens, positions, prompt.steering))
        for each, capture in zip(done, self._read(passages, layers, entropy=True), strict=True):
            last = len(prompts[each.prompt].positions)
            first, *later = capture.entropy[last:].tolist()
            each = replace(each, stream=capture.stream[:last].clone(), first_entropy=first)
            if later:
                each = replace(each, trace=capture.stream[last + 1 :].bfloat16(), entropies=later)
            read.append(each)
        return read

    def _read(
        self, passages: Sequence[Passage], layers: Sequence[int], *, entropy: bool
    ) -> list[Capture]:
        asked = list(layers) or [0]  # The route needs one.
        groups = list(self._groups(passages, len(asked)))
        bodies = [
            {
                "prompt": [passages[index].tokens for index in group],
                "at": [list(passages[index].positions) for index in group],
                "steering": [*map(_item, passages[group[0]].steering)],
                "layers": asked,
                "include": ["entropy"] if entropy else [],
            }
            for group in groups
        ]
        captures = {}
        for group, response in zip(groups, self._server.post(_ACTIVATIONS, bodies), strict=True):
            tensors = load(response.content)
            for row, index in enumerate(group):
                stream = torch.stack([tensors[f"{row}.{layer}"] for layer in asked], 1)
                entropies = [tensors[f"{row}.entropy"]] if entropy else []
                captures[index] = Capture(stream[:, : len(layers)].clone(), *entropies)
        return [captures[index] for index in range(len(passages))]

    def _groups(self, passages: Sequence[Passage], n_layers: int) -> Iterator[list[int]]:
        """The passages of each request. They are steered alike, and within the server's limits."""
        limits, width = self._server.limits, 4 * n_layers * self._server.served.shape.d_model
        least = math.ceil(limits["activation_bytes"] / limits["batch"])
        sizes: dict[str, dict[int, int]] = defaultdict(dict)
        for index, each in enumerate(passages):
            sizes[digest(each.steering)][index] = max(width * len(each.positions), least)
        for alike in sizes.values():
            yield from batches(alike, limits["activation_bytes"])


def _request(passage: Passage, max_tokens: int) -> dict[str, Any]:
    """For a greedy completion."""
    own = {"prompt": passage.tokens, "steering": [*map(_item, passage.steering)]}
    return own | _PLAIN | {"max_tokens": max_tokens, "temperature": 0, "logprobs": 0}


def _item(action: Action) -> dict[str, Any]:
    assert action.op != "clamp"
    item = {"vector": action.vector.tolist(), "op": action.op, "layers": list(action.layers)}
    if (action.start, action.end) != (0, None):
        item["at"] = {"start": action.start, "end": action.end}
    return item | {"alpha": action.size} if action.op == "add" else item


def _token(spelt: str) -> int:
    return int(spelt.removeprefix("token_id:"))


def _replayed(
    parent: Completion, choice: dict[str, Any], max_tokens: int, keep: Keep
) -> tuple[Completion, bool]:
    """Show `keep` the choice token by token, as it would have grown. Also whether it goes on."""
    grown, listed = parent, choice["logprobs"]
    drawn = list(zip(map(_token, listed["tokens"]), listed["token_logprobs"], strict=True))
    for count, (token, logprob) in enumerate(drawn, 1):
        ends = choice["finish_reason"] == "stop" and count == len(drawn)
        grown = grown.extended(None if ends else token, logprob, 1, max_tokens)
        if not keep([grown]) or grown.finish:
            return grown, False
    assert drawn
    return grown, True


def _with_guesses(capture: Capture, passage: Passage, echo: dict[str, Any]) -> Capture:
    """`echo` lists each of the passage's tokens, and one more."""
    top: list[list[tuple[str, float]]] = [
        sorted(echo["top_logprobs"][at + 1].items(), key=lambda pair: -pair[1])[:_GUESSES]
        for at in passage.positions
    ]
    following: Tensor = torch.tensor([*echo["token_logprobs"][1 : len(passage.tokens)], math.nan])
    return replace(
        capture,
        top_tokens=torch.tensor([[_token(spelt) for spelt, _ in row] for row in top]),
        top_chances=torch.tensor([[logprob for _, logprob in row] for row in top]).exp(),
        logprobs=following[list(passage.positions)],
    )
