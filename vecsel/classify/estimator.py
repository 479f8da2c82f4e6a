"""What the encoder and the classifier share: their options, training, saving and loading."""

import dataclasses
import os
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator

from vecsel.checks import check_choice, check_path, check_whole
from vecsel.classify.explanation import WordWeights
from vecsel.classify.fitting import Fit, fit_model
from vecsel.classify.inputs import check_class_count, check_document, check_documents, check_labels
from vecsel.classify.model import DocumentModel
from vecsel.classify.recipes import AGGREGATORS, LOSSES, RECIPES, TERM_WEIGHTS, Recipe
from vecsel.classify.saving import State, load_state, save_state
from vecsel.classify.sources import word_vectors
from vecsel.devices import pick_device
from vecsel.errors import InputError, NotFittedError
from vecsel.records import Integers


class Examples(NamedTuple):
    texts: list[str]
    labels: Integers  # places in `classes`
    classes: NDArray[Any]
    skipped: int  # blank texts


def read_examples(texts: Any, labels: Any) -> Examples:
    if labels is None:
        raise InputError(
            "got no labels; training needs one for each text, as in fit(texts, labels)"
        )
    texts = check_documents(texts)
    labels = check_labels(labels, len(texts))
    kept = [row for row, text in enumerate(texts) if text]
    classes, places = np.unique([labels[row] for row in kept], return_inverse=True)
    if lost := set(labels).difference(classes.tolist()):
        raise InputError(f"every text of the class {min(lost)!r} is empty")
    check_class_count(len(classes))
    return Examples([texts[row] for row in kept], places, classes, len(texts) - len(kept))


@dataclass(kw_only=True, eq=False, repr=False)
class Estimator(BaseEstimator):
    """docs/classes.md describes the options. None stands for the recipe's own value."""

    word_vectors: str | os.PathLike[str] = "auto"
    aggregator: str = "netvlad"
    term_weights: str = "term"
    recipe: str = "laptop"
    loss: str | None = None
    clusters: int | None = None
    steps: int | None = None
    dimension: int = 512
    random_state: int | None = 0
    device: str = "auto"

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.string, tags.input_tags.two_d_array = True, False
        tags.target_tags.required = True
        return tags

    def fitted(self) -> DocumentModel:
        """Return the trained network, or raise if there is none."""
        if not hasattr(self, "model_"):
            raise NotFittedError(
                f"this {type(self).__name__} is not fitted; call fit(texts, labels), or load(path)"
            )
        return self.model_

    def _recipe(self) -> Recipe:
        check_choice("recipe", self.recipe, tuple(RECIPES))
        recipe = RECIPES[self.recipe]
        loss = recipe.loss if self.loss is None else self.loss
        check_choice("loss", loss, LOSSES)
        return dataclasses.replace(
            recipe,
            loss=loss,
            clusters=recipe.clusters
            if self.clusters is None
            else check_whole("clusters", self.clusters, 1, 1024),
            steps=recipe.steps
            if self.steps is None
            else check_whole("steps", self.steps, 1, 10**7),
        )

    def _seed(self) -> int:
        if self.random_state is None:
            return int(np.random.default_rng().integers(2**31))
        return check_whole("random_state", self.random_state, 0, 2**32 - 1) % 2**31

    def _train(self, examples: Examples, seed: int) -> Fit:
        check_choice("aggregator", self.aggregator, AGGREGATORS)
        check_choice("term_weights", self.term_weights, TERM_WEIGHTS)
        recipe, device = self._recipe(), pick_device(self.device)
        dimension = check_whole("dimension", self.dimension, 2, 1024)
        return fit_model(
            examples.texts,
            examples.labels,
            word_vectors(self.word_vectors, examples.texts, seed, device),
            recipe=recipe,
            aggregator=self.aggregator,
            term_weights=self.term_weights,
            dimension=dimension,
            seed=seed,
            device=device,
        )

    def explain(self, text: str) -> WordWeights:
        """Return each word of a text with its learned weight."""
        words: WordWeights = self.fitted().explain(check_document(text, "the text"))
        return words

    def _state(self) -> State:
        values, arrays = self.fitted().state()
        options = {
            name: os.fspath(value) if isinstance(value, os.PathLike) else np.asarray(value).item()
            for name, value in self.get_params().items()
            if name != "device"
        }
        return {"options": options, "encoder": values}, arrays

    def _restore(self, state: State) -> None:
        self.model_: DocumentModel = DocumentModel.restore(
            (state[0]["encoder"], state[1]), pick_device(self.device)
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the folder `path`, or replace the model in it, atomically."""
        save_state(check_path(path), self._state())

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, device: str = "auto") -> Self:
        """Read what `save` wrote. Nothing in it is run as code."""
        state, estimator = load_state(check_path(path)), cls(device=device)
        estimator._copy_options(state[0]["options"])
        estimator._restore(state)
        return estimator

    def _copy_options(self, options: dict[str, Any]) -> None:
        self.set_params(**{name: options[name] for name in self.get_params() if name in options})
