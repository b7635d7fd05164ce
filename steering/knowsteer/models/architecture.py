"""Finding a model's blocks, and what writes to its stream, in Transformers' and vLLM's classes."""

import re
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from knowsteer.models.families import POST_NORMS, Family
from knowsteer.models.shape import ModelShape
from knowsteer_common.errors import KnowsteerError

_OTHER_TOWER = re.compile("vision|visual|audio")


def shape_of(config: Any) -> ModelShape:
    """The shape of the language model in this Transformers config."""
    text = config.get_text_config()
    sizes = getattr(text, "num_hidden_layers", None), getattr(text, "hidden_size", None)
    if config.is_encoder_decoder or not (sizes[0] and sizes[1]):
        raise KnowsteerError(
            f"Models of type {config.model_type!r} are not supported, since they are not one "
            "stack of decoder blocks."
        )
    return ModelShape(model_type=text.model_type, n_layers=sizes[0], d_model=sizes[1])


@dataclass(frozen=True)
class Sublayer:
    """The attention or the MLP of one block."""

    module: nn.Module
    projection: nn.Module | None  # Its last linear layer. A mixture of experts has no single one.
    post_norm: Any  # Some families normalise the output before adding it to the stream.
    gain_offset: float | None

    def gain(self) -> Tensor | None:
        """[d_model] What the post-norm multiplies the output by."""
        if self.gain_offset is None:
            return None
        gain: Tensor = self.gain_offset + self.post_norm.weight.detach().float()
        return gain


@dataclass(frozen=True)
class Anatomy:
    """The modules that steering attaches to. The last two are empty for an unlisted family.

    A stage of a pipeline holds only some of the layers.
    """

    shape: ModelShape
    blocks: dict[int, nn.Module]  # By layer.
    embeddings: list[nn.Module]  # Tokens first, then any learned positions.
    sublayers: dict[int, tuple[Sublayer, Sublayer]]  # Attention and MLP, by layer.

    @property
    def layers(self) -> range:
        return range(min(self.blocks), max(self.blocks) + 1)


def anatomy_of(model: Any) -> Anatomy:
    """Take a causal language model apart. `steering/check.py` tests that the guess is right."""
    shape = shape_of(model.config)
    lists = [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.ModuleList)
        and len(module) == shape.n_layers
        and not _OTHER_TOWER.search(name)
    ]
    if not lists:
        raise KnowsteerError(f"Cannot find the list of blocks in this {shape}.")
    path = min(lists, key=lambda name: name.count("."))
    listed, body = model.get_submodule(path), model.get_submodule(path.rpartition(".")[0])
    # vLLM puts an identity in the place of a block that another stage holds.
    blocks = {i: block for i, block in enumerate(listed) if not isinstance(block, nn.Identity)}
    if not blocks:
        raise KnowsteerError(f"A stage of the pipeline holds no layer of this {shape}.")
    if not (family := shape.family):
        return Anatomy(shape, blocks, [], {})
    sublayers = {i: (_sublayer(b, family, 0), _sublayer(b, family, 1)) for i, b in blocks.items()}
    embeddings = [getattr(body, name) for name in family.embeddings if hasattr(body, name)]
    return Anatomy(shape, blocks, embeddings if 0 in blocks else [], sublayers)


def _sublayer(block: nn.Module, family: Family, index: int) -> Sublayer:
    names, offset = (family.attention, family.mlp)[index], family.post_norm_offset
    module = next(getattr(block, name) for name in names if hasattr(block, name))
    norm = None if offset is None else getattr(block, POST_NORMS[index])
    return Sublayer(module, getattr(module, family.projections[index], None), norm, offset)
