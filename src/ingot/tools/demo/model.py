"""A small GPT over bytes, in plain PyTorch, and text for it that every Python has."""

from dataclasses import dataclass
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from torch.nn import functional

VOCABULARY = 128
HEAD = 32


@dataclass(frozen=True)
class Size:
    layers: int
    width: int
    context: int
    batch: int


def python_reference() -> Tensor:
    """The pages of `help()`, as ASCII codes."""
    text = " ".join("\n".join(topics.values()).split())
    return torch.tensor(list(text.encode("ascii", "ignore")))


class Layer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.query_key_value = nn.Linear(width, 3 * width)
        self.mix = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.query_key_value(self.norm(x)).unflatten(-1, (3, -1, HEAD)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        updated: Tensor = x + self.feed_forward(x)
        return updated


class Gpt(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, size.width)
        self.positions = nn.Parameter(torch.randn(size.context, size.width))
        self.layers = nn.Sequential(*(Layer(size.width) for _ in range(size.layers)))
        self.head = nn.Sequential(nn.LayerNorm(size.width), nn.Linear(size.width, VOCABULARY))

    def forward(self, text: Tensor) -> Tensor:
        """The loss of predicting each byte from those before it. A row of `text` is one longer than the context."""
        with torch.autocast("cuda", torch.bfloat16, enabled=text.is_cuda):
            logits = self.head(self.layers(self.tokens(text[:, :-1]) + self.positions))
            return functional.cross_entropy(logits.flatten(0, 1), text[:, 1:].flatten())
