"""Calibration's two verbs, generate and capture, through a running server."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import datetime, timedelta
from functools import partial
from typing import Any

import torch
from pydantic import BaseModel
from safetensors.torch import load
from torch import Tensor

from knowsteer.calibrate.engine.batch import Snippet
from knowsteer.calibrate.engine.cache import batches, digest
from knowsteer.calibrate.engine.local import Captured, Completion, Keep
from knowsteer.calibrate.engine.template import ANY_CHAT, Template
from knowsteer.models.loading import load_tokenizer
from knowsteer.models.shape import ModelShape
from knowsteer.steering.plan import Action
from knowsteer_client import Client, ServerError
from knowsteer_common.errors import KnowsteerError

PATIENCE, _LONGEST_REQUEST = 900, 3600  # Seconds.
_RESTRICTIONS = {
    "strength": "--max-strength",
    "no_removals": "--no-removals",
    "no_vectors": "--no-vectors",
    "presets_only": "--presets-only",
}
_GUESSES = 20  # The most that OpenAI's API lists.
_ROUND = 64  # Tokens that are generated before `keep` is asked.
# vLLM would otherwise apply the model's own sampling defaults.
_PLAIN = {
    **{"top_p": 1, "top_k": -1, "min_p": 0, "repetition_penalty": 1},
    **{"frequency_penalty": 0, "presence_penalty": 0, "return_tokens_as_token_ids": True},
}


class Served(BaseModel):
    """All that a server's activations depend on."""

    model: str
    revision: str | None = None
    shape: ModelShape
    engine: str
    dtype: str
    quantization: str | None = None
    edits: list[dict[str, Any]]


class RemoteEngine:
    """Like `LocalEngine`, with fewer guesses. A first entropy is NaN if no layer is read."""

    def __init__(self, url: str, api_key: str | None, at_once: int) -> None:
        self._client = Client(url, api_key=api_key, timeout=_LONGEST_REQUEST)
        self.url, self._at_once = self._client.url, at_once
        try:
            self.served, profile = self._usable(patience=0)
        except ServerError as error:
            if error.status != 401:
                raise
            raise KnowsteerError(
                "Give the server's key with --api-key or $KNOWSTEER_API_KEY."
            ) from None
        self.context: int = profile["served"]["context"]
        self.limits: dict[str, int] = profile["research"]

    def _usable(self, patience: float) -> tuple[Served, dict[str, Any]]:
        """What is served, and the body of /v1/profile, if calibration can work through it."""
        try:
            profile = json.loads(self._client.request("GET", "profile", patience=patience))
            if not profile.get("research"):
                raise KnowsteerError(f"Start the server at {self.url} with --enable-research-api.")
            served = Served.model_validate({**profile["served"], "edits": profile["edits"]})
        except (ValueError, KeyError, AttributeError):
            raise KnowsteerError(f"{self.url} is not a knowsteer server of this version.") from None
        flags = [flag for key, flag in _RESTRICTIONS.items() if profile["limits"][key]]
        if profile["guard"] and profile["guard"]["action"] != "flag":
            flags.append("--guard")
        if flags:
            raise KnowsteerError(
                f"Calibration must steer freely and see the model's own answers. Start the server "
                f"at {self.url} without {' and '.join(flags)}."
            )
        return served, profile

    def post(self, path: str, bodies: Sequence[dict[str, Any]]) -> list[bytes]:
        with ThreadPoolExecutor(self._at_once) as pool:
            send = partial(self._client.request, "POST", path, patience=PATIENCE)
            answers = list(pool.map(send, bodies))
        # Another model may have taken its place, with no request failing.
        served, _ = self._usable(PATIENCE)
        if changed := [f"its {k} is now {x}" for k, x in served if x != getattr(self.served, k)]:
            raise KnowsteerError(
                f"{self.url} has changed: {', and '.join(changed)}. Start it as before, and run "
                "this command again."
            )
        return answers

    def tokenizer(self, name: str) -> Any:
        """From the hub or from a folder on this machine, since a server sends only numbers."""
        try:
            return load_tokenizer(name, self.served.revision if name == self.served.model else None)
        except KnowsteerError as error:
            raise KnowsteerError(
                f"{error} Only its tokenizer is needed here, and --tokenizer can name a copy."
            ) from None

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
        (response,) = self.post("activations", [body])
        if (theirs := load(response)["0.tokens"].tolist()) not in own:
            raise KnowsteerError(
                f"The server's prompt is {tokenizer.decode(theirs)!r}, and here it would be "
                f"{tokenizer.decode(own[0])!r}. Give its tokenizer and chat template with "
                "--tokenizer, and any default variables with --chat-template-kwargs."
            )

    def capture(
        self, snippets: Sequence[Snippet], layers: Sequence[int], *, predictions: bool = False
    ) -> list[Captured]:
        captures = self._read(snippets, layers, entropy=predictions)
        if not predictions:
            return captures
        bodies = [
            _request(each, 1) | {"logprobs": _GUESSES, "echo": True, "ignore_eos": True}
            for each in snippets
        ]
        echoes = [json.loads(r)["choices"][0]["logprobs"] for r in self.post("completions", bodies)]
        return list(map(_with_guesses, captures, snippets, echoes))

    def generate(
        self,
        prompts: Sequence[Snippet],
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
                for parent, response in zip(live, self.post("completions", bodies), strict=True)
                for choice in json.loads(response)["choices"]
            ]
            live = [each for each, goes_on in grown if goes_on]
            done += [each for each, goes_on in grown if not goes_on]
        done.sort(key=lambda each: each.prompt)
        return self._with_streams(prompts, done, layers, trace=trace) if layers else done

    def _with_streams(
        self,
        prompts: Sequence[Snippet],
        done: list[Completion],
        layers: Sequence[int],
        *,
        trace: bool,
    ) -> list[Completion]:
        """One more pass reads each prompt's positions, its last token, and any traced tokens."""
        snippets, read = [], []
        for each in done:
            prompt, fed = (
                prompts[each.prompt],
                each.tokens[: len(each.logprobs) - 1] if trace else [],
            )
            tokens = prompt.tokens + fed
            positions = [*prompt.positions, *range(len(prompt.tokens) - 1, len(tokens))]
            snippets.append(Snippet(tokens, positions, prompt.steering))
        for each, capture in zip(done, self._read(snippets, layers, entropy=True), strict=True):
            last = len(prompts[each.prompt].positions)
            first, *later = capture.entropy[last:].tolist()
            each = replace(each, stream=capture.stream[:last].clone(), first_entropy=first)
            if later:
                each = replace(each, trace=capture.stream[last + 1 :].bfloat16(), entropies=later)
            read.append(each)
        return read

    def _read(
        self, snippets: Sequence[Snippet], layers: Sequence[int], *, entropy: bool
    ) -> list[Captured]:
        asked = list(layers) or [0]  # The route needs one.
        groups = list(self._groups(snippets, len(asked)))
        bodies = [
            {
                "prompt": [snippets[index].tokens for index in group],
                "at": [list(snippets[index].positions) for index in group],
                "steering": [*map(_item, snippets[group[0]].steering)],
                "layers": asked,
                "include": ["entropy"] if entropy else [],
            }
            for group in groups
        ]
        captures = {}
        for group, response in zip(groups, self.post("activations", bodies), strict=True):
            tensors = load(response)
            for row, index in enumerate(group):
                stream = torch.stack([tensors[f"{row}.{layer}"] for layer in asked], 1)
                entropies = [tensors[f"{row}.entropy"]] if entropy else []
                captures[index] = Captured(stream[:, : len(layers)].clone(), *entropies)
        return [captures[index] for index in range(len(snippets))]

    def _groups(self, snippets: Sequence[Snippet], n_layers: int) -> Iterator[list[int]]:
        """The snippets of each request. They are steered alike, and within the server's limits."""
        limits, width = self.limits, 4 * n_layers * self.served.shape.d_model
        least = math.ceil(limits["activation_bytes"] / limits["batch"])
        sizes: dict[str, dict[int, int]] = defaultdict(dict)
        for index, each in enumerate(snippets):
            sizes[digest(each.steering)][index] = max(width * len(each.positions), least)
        for alike in sizes.values():
            yield from batches(alike, limits["activation_bytes"])


def _request(snippet: Snippet, max_tokens: int) -> dict[str, Any]:
    """For a greedy completion."""
    own = {"prompt": snippet.tokens, "steering": [*map(_item, snippet.steering)]}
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


def _with_guesses(capture: Captured, snippet: Snippet, echo: dict[str, Any]) -> Captured:
    """`echo` lists each of the snippet's tokens, and one more."""
    top: list[list[tuple[str, float]]] = [
        sorted(echo["top_logprobs"][at + 1].items(), key=lambda pair: -pair[1])[:_GUESSES]
        for at in snippet.positions
    ]
    following: Tensor = torch.tensor([*echo["token_logprobs"][1 : len(snippet.tokens)], math.nan])
    return replace(
        capture,
        top_tokens=torch.tensor([[_token(spelt) for spelt, _ in row] for row in top]),
        top_chances=torch.tensor([[logprob for _, logprob in row] for row in top]).exp(),
        logprobs=following[list(snippet.positions)],
    )
