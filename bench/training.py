"""The default fit's time and memory, a step beside a plain one, and `predict` beside SBERT."""

import resource
import tempfile

import numpy as np
import torch
from sentence_transformers import SentenceTransformer
from sklearn.linear_model import LogisticRegression
from torch import nn
from torch.nn import functional

import vecsel
from bench.class_peers import sbert_model, sbert_vectors
from bench.classed import ClassedSet, classed_parser
from bench.harness import SEED, Row, in_new_process, race, report, timed
from vecsel.classify.model import DocumentModel
from vecsel.classify.network import Head, balanced_loss
from vecsel.classify.recipes import RECIPES
from vecsel.classify.spool import Spool
from vecsel.classify.training import SCALE, Trainer


class Padded(nn.Module):
    """The same network as it is usually written: float32, a batch padded to its longest."""

    def __init__(self, clusters: int, width: int, classes: int) -> None:
        super().__init__()
        shapes = ((1, 128), (3, 64), (5, 32))
        self.convolutions = nn.ModuleList(
            nn.Conv1d(width, out, size, padding="same") for size, out in shapes
        )
        self.scorer = nn.Sequential(nn.LayerNorm(224), nn.ReLU(), nn.Linear(224, 1))
        self.batch_norm, self.assignment = nn.BatchNorm1d(1), nn.Linear(width, clusters, bias=False)
        self.centres = nn.Parameter(torch.randn(clusters, width))
        self.head = Head(classes, clusters, width)
        self.optimizer = torch.optim.Adam(self.parameters())

    def step(self, documents: list[torch.Tensor], labels: np.ndarray) -> None:
        words = nn.utils.rnn.pad_sequence(documents, batch_first=True)
        real = torch.arange(words.shape[1]) < torch.tensor(list(map(len, documents)))[:, None]
        hidden = torch.cat([layer(words.mT) for layer in self.convolutions], 1).mT
        weights = torch.zeros(*real.shape, 1)
        weights[real] = (self.batch_norm(self.scorer(hidden)[real]).tanh() + 1) / 2
        shares = weights * self.assignment(words).softmax(2)
        sums = shares.mT @ words - shares.sum(1)[:, :, None] * self.centres
        vectors = functional.normalize(functional.normalize(sums, dim=2).flatten(1))
        logits = SCALE * self.head(vectors)
        self.optimizer.zero_grad()
        balanced_loss(logits, torch.from_numpy(labels)).backward()
        self.optimizer.step()


def _steps(data: ClassedSet, model: DocumentModel) -> Row:
    """Both get the same 20 batches, cropped and thinned as in training."""
    random, labels = np.random.default_rng(SEED), np.unique(data.labels, return_inverse=True)[1]
    rows = random.integers(len(labels), size=(20, 32))
    with tempfile.TemporaryFile() as file:
        spool = Spool(file, model.words.width)
        for words in model.documents(list(data.texts[rows.ravel()])):
            spool.append(words)
        ours = Trainer(model.network, spool, labels, RECIPES["laptop"], random)
        batches = [
            list(map(ours._view, batch)) for batch in np.arange(rows.size).reshape(rows.shape)
        ]
    floats = [[torch.from_numpy(words).float() for words in batch] for batch in batches]
    plain = Padded(model.network.shape.clusters, model.words.width, labels.max() + 1)
    seconds = race(
        {
            "step, ms": lambda: [
                ours.step(*both, 0.1) for both in zip(batches, labels[rows], strict=True)
            ],
            "padded, ms": lambda: list(map(plain.step, floats, labels[rows])),
        }
    )
    return {name: 1000 * took / len(rows) for name, took in seconds.items()}


def _predictions(data: ClassedSet, classifier: vecsel.PrototypeClassifier) -> Row:
    """The peer is set up as usual: float32, and each text cut off at the model's window."""
    encoder, texts = SentenceTransformer(sbert_model(data), device="cpu"), list(data.test_texts)
    regression = LogisticRegression(max_iter=1000).fit(sbert_vectors(data)[0], data.labels)
    some = texts[:: -(-len(texts) // 120)]
    seconds = race(
        {
            "predict, ms": lambda: classifier.predict(some),
            "SBERT, ms": lambda: regression.predict(encoder.encode(some)),
        },
        rounds=2,
    )
    accuracy = data.judge(classifier.predict(texts))
    del accuracy["range"]
    return {name: 1000 * took / len(some) for name, took in seconds.items()} | accuracy


def _fit(folder: str, copies: int) -> Row:
    data = ClassedSet(folder)
    texts = [f"{text} {copy}" if copy else text for copy in range(copies) for text in data.texts]
    seconds, classifier = timed(
        lambda: vecsel.PrototypeClassifier().fit(texts, np.tile(data.labels, copies))
    )
    return {
        "set": data.name,
        "documents": len(texts),
        "steps": classifier.summary_["steps"],
        "fit, s": seconds,
        "peak, GB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9,
        **_steps(data, classifier.fitted()),
        **(_predictions(data, classifier) if copies == 1 else {}),
    }


def main() -> None:
    parser = classed_parser(__doc__)
    parser.add_argument("--copies", type=int, default=1, help="train on this many of each text")
    arguments = parser.parse_args()
    rows = [in_new_process(_fit, data.folder, arguments.copies) for data in arguments.sets]
    report("training", {"copies": arguments.copies}, training=rows)


if __name__ == "__main__":
    main()
