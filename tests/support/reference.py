"""The plain, slow truth: one Transformers forward pass with hooks, in float32, with no cache.

It shares no arithmetic with the product. Orthogonalization really edits a copy of the weights,
and latents come from sae-lens.
"""

import copy
import itertools
from dataclasses import dataclass

import numpy as np
import torch

from support import tiny

SAE_LAYERS = {"jump": 1, "topk": 0, "profile:1": 1}


def _sae(name):
    return tiny.saes()["jump" if name == "profile:1" else name]


@dataclass
class Pass:
    logprobs: torch.Tensor  # [tokens, vocabulary]
    streams: list[torch.Tensor]  # Each block's output before it is steered, [tokens, d_model].


_BLOCKS = {
    "gpt2": "transformer.h",
    "bloom": "transformer.h",
    "gemma3": "model.language_model.layers",
    "gpt_neox": "gpt_neox.layers",
    "mamba": "backbone.layers",
    "opt": "model.decoder.layers",
}


def blocks(model):
    return model.get_submodule(_BLOCKS.get(model.config.model_type, "model.layers"))


def _projector(vectors):
    matrix = torch.stack(vectors).double()
    return (torch.linalg.pinv(matrix, rtol=1e-5) @ matrix).float()


def edited(model, removals, as_published=False):
    """A copy of the model, with each (vector, layers) removed from what those layers write."""
    model = copy.deepcopy(model)
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone(), False)
    family = model.config.model_type
    for layer, block in enumerate(blocks(model)):
        if not (vectors := [vector for vector, layers in removals if layer in layers]):
            continue
        if family == "gpt2":
            written = [*block.attn.c_proj.parameters(), *block.mlp.c_proj.parameters()]
            embeddings = [model.transformer.wte.weight, model.transformer.wpe.weight]
            for weight in written + (embeddings if layer == 0 else []):
                weight -= weight @ _projector(vectors)
            continue
        gains = [1, 1]
        if family.startswith(("gemma", "olmo")) and not as_published:
            norms = (block.post_attention_layernorm, block.post_feedforward_layernorm)
            gains = [family.startswith("gemma") + norm.weight for norm in norms]
        attention, mlp = (_projector([vector * gain for vector in vectors]) for gain in gains)
        block.self_attn.o_proj.weight -= attention @ block.self_attn.o_proj.weight
        if family == "gpt_oss":
            block.self_attn.o_proj.bias -= attention @ block.self_attn.o_proj.bias
            for weight in (block.mlp.experts.down_proj, block.mlp.experts.down_proj_bias):
                weight -= weight @ mlp
        else:
            experts = getattr(block.mlp, "experts", None)
            down = block.mlp.down_proj.weight if experts is None else experts.down_proj
            down -= mlp @ down
        if layer == 0:
            embedding = model.get_input_embeddings().weight
            embedding -= embedding @ _projector(vectors)
    return model


class Reference:
    """Steps are receipt items, with the numbers of any raw `vector` put back in."""

    def __init__(self, model, profile):
        self.model, self.profile = model, profile

    def vector(self, step):
        if "direction" in step and (of := self.profile.manifest.directions[step["direction"]].of):
            rows = self.profile.manifest.saes[of.sae].latents
            raw = self.profile.tensors[f"sae.{of.sae}.decoder"][rows.index(of.latent)]
        elif "direction" in step:
            raw = self.profile.vector(step["direction"])
        elif "random" in step:
            raw = np.random.RandomState(step["random"]).randn(
                self.model.config.get_text_config().hidden_size
            )
        elif "sae" in step:
            raw = _sae(step["sae"]).W_dec[step["latent"]].numpy()
        else:
            raw = step["vector"]
        return torch.nn.functional.normalize(torch.tensor(raw, dtype=torch.float32), dim=0)

    def run(self, tokens, steps=()):
        model = self.model
        for at_load in (True, False):
            group = [s for s in steps if s["op"] == "orthogonalize" and ("at_load" in s) == at_load]
            if group:
                model = edited(model, [(self.vector(s), s["layers"]) for s in group])
        streams = []

        def hook(_module, _inputs, output):
            layer, output = len(streams), output[0] if isinstance(output, tuple) else output
            streams.append(output[0].clone())
            here = [s for s in steps if s["op"] != "orthogonalize" and layer in s["layers"]]

            def active(position):
                return [s for s in here if s["start"] <= position < (s["end"] or len(tokens))]

            for applied, positions in itertools.groupby(range(len(tokens)), active):
                rows = list(positions)
                output[0, rows] = self._apply(output[0, rows], applied)

        handles = [block.register_forward_hook(hook) for block in blocks(model)]
        try:
            logits = model(torch.tensor([tokens]), use_cache=False).logits[0]
        finally:
            for handle in handles:
                handle.remove()
        return Pass(logits.log_softmax(-1), streams)

    def _apply(self, x, steps):
        for op, group in itertools.groupby(steps, lambda step: step["op"]):
            if op == "ablate":
                x = x - x @ _projector([self.vector(step) for step in group])
                continue
            for step in group:
                if op == "add":
                    x = x + step["alpha"] * self.vector(step)
                elif "sae" in step:
                    sae, latent = _sae(step["sae"]), step["latent"]
                    x = x + (step["value"] - sae.encode(x)[:, [latent]]) * sae.W_dec[latent]
                else:
                    x = x + (step["value"] - x @ self.vector(step))[:, None] * self.vector(step)
        return x

    def score(self, name, run, position):
        """What `name` should be for the token at this position."""
        readout = self.profile.manifest.readouts.get(name)
        position -= name == "entropy" or bool(readout and readout.read_at == "previous")
        if position < 0 or position >= len(run.logprobs):
            return None
        if name == "entropy":
            return float(-(run.logprobs[position].exp() * run.logprobs[position]).sum())
        if readout and readout.of:
            return self._activation(readout.of, run, position)
        if readout:
            logits = torch.tensor([self.logit(p, run, position) for p in readout.probes])
            return float(logits.sigmoid().prod()) if position else None
        sae, what = name.split("/")
        latents = _sae(sae).encode(run.streams[SAE_LAYERS[sae]][position])
        if what.isdigit():
            return float(latents[int(what)])
        values, ids = latents.topk(int(what.removeprefix("top:")))
        pairs = zip(ids.tolist(), values.tolist(), strict=True)
        return [{"latent": latent, "activation": value} for latent, value in pairs if value > 0]

    def _activation(self, of, run, position):
        rows = self.profile.manifest.saes[of.sae]
        encoder, bias, threshold = (
            self.profile.tensors[f"sae.{of.sae}.{part}"][rows.latents.index(of.latent)]
            for part in ("encoder", "bias", "threshold")
        )
        value = float(run.streams[rows.layer][position].numpy() @ encoder + bias)
        return value if value > threshold else 0.0

    def logit(self, probe, run, position):
        if hasattr(probe, "of"):
            return probe.scale * self._activation(probe.of, run, position) + probe.bias
        logprobs = run.logprobs[position]
        entropy = float(-(logprobs.exp() * logprobs).sum())
        if hasattr(probe, "scale"):
            return probe.scale * entropy + probe.bias
        return (
            probe.bias
            + (probe.entropy or 0) * entropy
            + sum(
                float(run.streams[term.layer][position].numpy() @ self.profile.tensors[term.weight])
                for term in (probe, *(probe.plus or []))
            )
        )

    def greedy(self, tokens, steps, count):
        tokens = list(tokens)
        for _ in range(count):
            tokens.append(int(self.run(tokens, steps).logprobs[-1].argmax()))
        return tokens[-count:]
