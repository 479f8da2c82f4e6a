"""The names of models and devices, checked."""

import os
import re

from vecsel.errors import InputTypeError, ModelError
from vecsel.store.snapshot import HUB_NAME

DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL_MODEL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"


def model_name(model: object, role: str = "model") -> str | None:
    """Return the name to store: a folder by its absolute path, to be found from anywhere."""
    if model is None:
        return None
    if not isinstance(model, str | os.PathLike) or not os.fspath(model):
        raise InputTypeError(
            f"got {role}={model!r}, expected a sentence-transformers name or folder"
        )
    name = os.path.expanduser(os.fspath(model))
    if os.path.isdir(name):
        return os.path.realpath(name)
    if not re.fullmatch(HUB_NAME, name):
        raise ModelError(f"there is no {role} folder at {name}")
    return name
