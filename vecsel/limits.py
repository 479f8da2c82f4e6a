"""The most that vecsel takes. docs/limits.md lists them for users."""

from vecsel.errors import InputError

MOST_DIMENSIONS = 16_384
MOST_CHARACTERS = 100_000_000  # of a document, a query or a line of a file
MOST_PASSAGES = 1_000_000  # of a document
MOST_ID_CHARACTERS = 65_536
MOST_METADATA_BYTES = 10_000_000  # of a passage, as JSON
MOST_COLUMNS = 10_000
MOST_FILTER_DEPTH = 32
MOST_FILTER_CONDITIONS = 10_000
MOST_FILTER_VALUES = 1_000_000
MOST_HITS = 50_000_000  # of one call


def past_limit(what: str, unit: str, most: int, way_out: str) -> InputError:
    return InputError(f"{what} has more than the limit of {most:,} {unit}; {way_out}")


def check_document_size(id: str, characters: int, passages: int) -> None:
    for size, most, unit in (
        (characters, MOST_CHARACTERS, "characters"),
        (passages, MOST_PASSAGES, "passages"),
    ):
        if size > most:
            raise past_limit(f"document {id!r}", unit, most, "store it as several documents")


def check_id_length(id: str, what: str) -> None:
    if len(id) > MOST_ID_CHARACTERS:
        raise past_limit(what, "characters", MOST_ID_CHARACTERS, "use a shorter one")
