"""Builds the peers' indexes of a corpus, and keeps them beside it."""

import shutil
from functools import partial
from pathlib import Path

from bench.corpus import Corpus, corpus_parser
from bench.harness import timed
from bench.libraries import LIBRARIES, Library
from bench.stores import STORES, Store

PEERS: dict[str, Library | Store] = LIBRARIES | STORES


def place_of(corpus: Corpus, name: str) -> Path:
    return corpus.folder / "peers" / name.replace(",", "").replace(" ", "-") / "index"


def build(corpus: Corpus, name: str) -> float:
    """Build a peer's index afresh, and return the seconds that it took."""
    place, peer = place_of(corpus, name), PEERS[name]
    shutil.rmtree(place.parent, ignore_errors=True)
    place.parent.mkdir(parents=True)
    source = corpus.vectors if isinstance(peer, Library) else corpus.parquet
    seconds, _ = timed(partial(peer.build, source, place))
    place.with_name("complete").touch()
    return seconds


def ensure(corpus: Corpus, name: str) -> Path:
    if not place_of(corpus, name).with_name("complete").exists():
        print(f"built {name} in {build(corpus, name):.1f} s", flush=True)
    return place_of(corpus, name)


def load(corpus: Corpus, name: str) -> Library | Store:
    peer, place = PEERS[name], ensure(corpus, name)
    if isinstance(peer, Library):
        peer.load(corpus.vectors, place)
    else:
        peer.load(place)
    return peer


def peers_parser(description: str | None):
    parser = corpus_parser(description)
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS), metavar="NAME")
    return parser


def main() -> None:
    arguments = peers_parser(__doc__).parse_args()
    for name in arguments.peers:
        ensure(arguments.corpus, name)


if __name__ == "__main__":
    main()
