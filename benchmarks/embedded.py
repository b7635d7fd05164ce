"""The embedded engine's baseline: Transformers' own `generate`, on the same batch."""

import time
from collections.abc import Sequence
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.generation.streamers import BaseStreamer

from benchmarks.models import Model
from benchmarks.waves import Body, Wave


class _Clock(BaseStreamer):
    def __init__(self) -> None:
        self.ticks: list[float] = []  # The prompt, then each step.

    def put(self, value: Any) -> None:
        self.ticks.append(time.perf_counter())

    def end(self) -> None:
        pass


class Generate:
    def __init__(self, model: Model) -> None:
        """Also writes the random weights into the model's folder, for the server to load."""
        torch.manual_seed(0)
        self._model = AutoModelForCausalLM.from_config(  # type: ignore[no-untyped-call]
            model.config, dtype=torch.float32
        ).eval()
        self._model.save_pretrained(model.folder)
        self._tokenizer: Any = AutoTokenizer.from_pretrained(model.folder)

    async def __call__(self, bodies: Sequence[Body]) -> Wave:
        clock, count, start = _Clock(), bodies[0]["max_tokens"], time.perf_counter()
        chats = [body["messages"] for body in bodies]
        inputs = self._tokenizer.apply_chat_template(chats, return_tensors="pt")
        self._model.generate(
            **inputs, do_sample=False, min_new_tokens=count, max_new_tokens=count, streamer=clock
        )
        return Wave.of([(clock.ticks[1] - start, clock.ticks[-1] - start)] * len(bodies), count)
