"""A torch model as the plain function of token numbers that gets exported."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn


class Unpadded(nn.Module):
    """All of a model's modules, its pooling too, on texts of one length."""

    def __init__(self, model: Any, inputs: Sequence[str], output: str) -> None:
        super().__init__()
        self.model, self._inputs, self._output = model, inputs, output

    def example(self, text: str) -> tuple[Tensor, ...]:
        tokens = self.model.tokenizer([text] * 2, return_token_type_ids=True)
        return tuple(torch.tensor(tokens[name]) for name in self._inputs)

    def program(self, text: str) -> Any:
        """Trace it on a text, leaving the number and the length of the texts open."""
        example, free, fixed = self.example(text), torch.export.Dim.AUTO, torch.export.Dim.STATIC
        shapes = tuple((free if len(tensor) > 1 else fixed, free) for tensor in example)
        return torch.export.export(self, example, dynamic_shapes=(shapes,))

    def _run(self, tensors: Sequence[Tensor], **features: Tensor) -> Tensor:
        features |= dict(zip(self._inputs, tensors, strict=True))
        return self.model(features | {"modality": "text"})[self._output]

    def forward(self, *tensors: Tensor) -> Tensor:
        return self._run(tensors, attention_mask=torch.ones_like(tensors[0]))


class Packed(Unpadded):
    """A cross-encoder on pairs laid end to end in one row, where each attends only to itself.

    Two more inputs follow the model's own: each token's place in its pair, and each pair's start.
    """

    def example(self, text: str) -> tuple[Tensor, ...]:
        tensors = super().example(text)
        length = tensors[0].shape[1]
        layout = torch.arange(length).repeat(2), torch.tensor([0, length])
        return tuple(tensor.reshape(1, -1) for tensor in (*tensors, *layout))

    def forward(self, *tensors: Tensor) -> Tensor:
        *own, places, starts = tensors
        pairs, base = (places == 0).long().cumsum(1), self.model.model.base_model
        mask = (pairs[:, None, :, None] != pairs[:, None, None, :]).float() * -1e9

        def unpack(module: Any, inputs: Any, output: Any) -> None:
            # The head reads the first token of each row.
            output.last_hidden_state = output.last_hidden_state[0, starts[0], None]

        first = getattr(base.embeddings, "padding_idx", -1) + 1  # RoBERTa counts on from there
        with base.encoder.register_forward_hook(unpack):
            return self._run(own, attention_mask=mask, position_ids=places + first)
