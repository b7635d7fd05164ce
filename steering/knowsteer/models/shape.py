"""A model's dimensions, and the numbering of the places where it can be tapped."""

from knowsteer.models.families import FAMILIES, Family
from knowsteer_common.spec import Closed


class ModelShape(Closed):
    """Layer L is the output of block L, counted from 0, before any final norm."""

    model_type: str
    n_layers: int
    d_model: int

    @property
    def family(self) -> Family | None:
        return FAMILIES.get(self.model_type)

    # Taps are numbered: each block's output, then the embedding, then each attention and MLP.

    @property
    def n_taps(self) -> int:
        return 3 * self.n_layers + 1

    @property
    def embedding_tap(self) -> int:
        return self.n_layers

    def sublayer_taps(self, layer: int) -> tuple[int, int]:
        attention = self.embedding_tap + 1 + 2 * layer
        return attention, attention + 1

    def __str__(self) -> str:
        return f"{self.model_type} with {self.n_layers} layers of width {self.d_model}"
