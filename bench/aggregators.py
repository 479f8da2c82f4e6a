"""The paper's Tables 5 and 7: aggregators by word vectors, and the losses. No lexical evidence."""

import vecsel
from bench.classed import ClassedSet, classed_parser, remember_word_vectors
from bench.harness import Row, report

_AGGREGATORS = {
    "Fisher": {"aggregator": "fisher"},
    "VLAD": {"aggregator": "vlad"},
    "NetVLAD": {"term_weights": "none"},
    "NetVLAD + TTW": {},
    "NetVLAD + TTW, Eq. 1 as printed": {"term_weights": "vector"},
}


def _judge(data: ClassedSet, **options: str) -> Row:
    classifier = vecsel.PrototypeClassifier(lexical=False, **options).fit(data.texts, data.labels)
    return data.judge(classifier.predict(data.test_texts))


def main() -> None:
    parser = classed_parser(__doc__)
    parser.add_argument(
        "--word-vectors", nargs="*", default=["cbow", "skipgram", "sbert"], help="or a GloVe file"
    )
    parser.add_argument("--losses", nargs="*", default=["plain", "balanced", "adjusted"])
    parser.add_argument("--recipe", default="laptop")
    arguments = parser.parse_args()
    remember_word_vectors()
    for data in arguments.sets:
        aggregators = [
            {"aggregator": name, "word vectors": words}
            | _judge(data, recipe=arguments.recipe, word_vectors=words, **options)
            for words in arguments.word_vectors
            for name, options in _AGGREGATORS.items()
        ]
        losses = [
            {"loss": loss} | _judge(data, recipe=arguments.recipe, loss=loss)
            for loss in arguments.losses
        ]
        settings = {"set": data.name, "recipe": arguments.recipe}
        report(f"aggregators-{data.name}", settings, aggregators=aggregators, losses=losses)


if __name__ == "__main__":
    main()
