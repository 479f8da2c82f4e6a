"""The errors that vecsel raises. Each also derives from the fitting built-in."""

# A note on an error from the caller's own code, which must reach the caller as it is.
CALLERS_OWN = "raised while reading the documents passed to add(); nothing was stored"


class VecselError(Exception):
    """Base of every error that vecsel raises."""


class InputError(VecselError, ValueError):
    """An argument or a row has a value that cannot be used. Nothing was written."""


class InputTypeError(InputError, TypeError):
    """An argument or a column has the wrong type. Nothing was written."""


class UnknownDocumentError(VecselError, KeyError):
    """No document has this id."""

    def __str__(self) -> str:
        return f"this index has no document with the id {self.args[0]!r}"


class ModelError(VecselError, ValueError):
    """The model is absent, cannot be loaded, or is not the one that filled the index."""


class NotFittedError(ModelError, AttributeError):
    """An encoder or a classifier was used before `fit`."""


class StorageError(VecselError, OSError):
    """A file cannot be read or written. The index stays at its last commit."""


class NotFoundError(StorageError, FileNotFoundError):
    """An index or an input file does not exist."""


class ReadOnlyError(StorageError, PermissionError):
    """A write was asked of an index that was opened read-only."""


class ShardError(VecselError, ConnectionError):
    """A shard's actor or a worker failed. No partial result is returned, or published."""


class FormatError(StorageError, ValueError):
    """A folder is not an index, is damaged, or was written by a newer release.

    Where the damage lies within some documents, `documents` has their ids.
    """

    documents: tuple[str, ...] = ()
