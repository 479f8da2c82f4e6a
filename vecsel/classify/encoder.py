"""`NetVLADEncoder`: one vector for a whole document."""

from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import TransformerMixin

from vecsel.classify.estimator import Estimator, read_examples
from vecsel.classify.inputs import check_documents
from vecsel.records import Floats


class NetVLADEncoder(TransformerMixin, Estimator):
    """Sums a document's word vectors by NetVLAD, each with a weight learned from labelled texts."""

    def fit(self, X: Any, y: Any = None) -> Self:
        """Train on texts `X` and their labels `y`. Blank texts are left out."""
        self.model_ = self._train(read_examples(X, y), self._seed()).model
        return self

    def transform(self, X: Any) -> Floats:
        """Return (texts, dimension) unit vectors; zeros for a text with no known word."""
        return self.fitted().embed(check_documents(X))

    def get_feature_names_out(self, input_features: Any = None) -> NDArray[Any]:
        return np.array([f"netvlad{place}" for place in range(self.fitted().dimension)], object)
