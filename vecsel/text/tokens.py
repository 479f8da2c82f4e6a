"""An exported model's tokenizer, and the laying of short texts end to end."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer


class Tokenizing:
    def __init__(self, folder: Path) -> None:
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.tokenizer.no_padding()
        self.tokenizer.no_truncation()
        self._counted: dict[Any, Any] = {}

    def _tokenize(self, inputs: list[Any]) -> list[Any]:
        if len(inputs) > 16:  # for fewer, waking a pool of threads costs more than it saves
            return list(self.tokenizer.encode_batch_fast(inputs))
        encode = self.tokenizer.encode
        return [encode(item) if isinstance(item, str) else encode(*item) for item in inputs]

    def _encodings(self, inputs: list[Any]) -> list[Any]:
        known, self._counted = self._counted, {}
        fresh = iter(self._tokenize([item for item in inputs if item not in known]))
        return [known[item] if item in known else next(fresh) for item in inputs]

    def count(self, inputs: list[Any]) -> list[int]:
        """The tokens are kept for the next call, which most often runs the model on them."""
        encodings = self._encodings(inputs)
        self._counted = dict(zip(inputs, encodings, strict=True))
        return list(map(len, encodings))


def packs(encodings: list[Any], places: Iterable[int], tokens: int) -> Iterator[list[int]]:
    """Group places in order, so that only a text that is alone has more than so many tokens."""
    pack: list[int] = []
    size = 0
    for place in places:
        if size and size + len(encodings[place]) > tokens:
            yield pack
            pack, size = [], 0
        pack.append(place)
        size += len(encodings[place])
    if pack:
        yield pack
