"""Text to the terms that keyword search matches."""

import functools
import itertools
import string
import threading
import unicodedata

import regex
import Stemmer

# What decides a text's terms. Raise the first number when the rules here change.
RULES = (1, Stemmer.version(), unicodedata.unidata_version)

_UNSPACED = (
    r"[\p{Han}\p{Hiragana}\p{Katakana}ー\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]"
)
_SPACED_WORD = rf"[[\p{{L}}\p{{N}}]--{_UNSPACED}][[\p{{L}}\p{{N}}\p{{M}}]--{_UNSPACED}]*"
_RUN = rf"([{_UNSPACED}&&[\p{{L}}\p{{N}}\p{{M}}]]+)"
# A word, a letter of a script with no spaces, or a mark of punctuation.
WORD_OR_MARK = regex.compile(rf"{_SPACED_WORD}|\S\p{{M}}*", regex.VERSION1)
_CLUSTER = regex.compile(r".\p{M}*")
_HAN = regex.compile(r"\p{Han}")
_LATIN_ACCENTS = regex.compile(r"(?<=[a-z])\p{M}+")
_STEMMER_OF = {"nb": "no", "nn": "no"}
_DOTLESS_I = ("tr", "az")
_SUFFIX_AFTER_APOSTROPHE = ("en", "tr")  # their stemmers remove it
_KEPT = (string.ascii_letters + string.digits + "'").encode()
# Blanks ASCII's punctuation and lowers its letters, all but I, whose small form varies.
COARSE = bytes(
    byte if byte > 127 or byte == ord("I") else bytes([byte]).lower()[0] if byte in _KEPT else 32
    for byte in range(256)
)
_STOP_WORDS = {
    "en": """a about am an and any are as at be been being by can could did do does for from had
    has have how i if in into is it its me my of on or our shall should so some such than that the
    their them then there these they this those to us was we were what when where which who whom
    whose why will with would you your""",
}


def chunks(text: bytes) -> list[bytes]:
    """Cut UTF-8 quickly where no term can cross. Most chunks recur, so their terms can be kept."""
    return text.translate(COARSE).split()


class _OwnStemmer(threading.local):
    """A stemmer has state, so each thread gets its own."""

    def __init__(self, language: str) -> None:
        try:
            self.stem = Stemmer.Stemmer(_STEMMER_OF.get(language, language), 0).stemWord
        except KeyError:
            self.stem = str


class Analyzer:
    """Folds case, finds words and stems them. Scripts with no spaces give pairs of characters."""

    def __init__(self, language: str) -> None:
        self.language = language
        self._stemmer = _OwnStemmer(language)
        word = _SPACED_WORD
        if language in _SUFFIX_AFTER_APOSTROPHE:
            word += f"(?:'{_SPACED_WORD})?"
        self._words = regex.compile(f"({word})|{_RUN}", regex.VERSION1).findall
        self._stop_words = frozenset(_STOP_WORDS.get(language, "").encode().split())
        self._recent = functools.lru_cache(1 << 14)(self.terms)

    def _fold(self, text: str) -> str:
        text = unicodedata.normalize("NFKC", text)
        if self.language in _DOTLESS_I:
            text = text.replace("I", "ı")
        # İ folds to an i with a second dot.
        text = text.casefold().replace("i\u0307", "i").replace("’", "'").replace("\xad", "")
        if self.language == "en" and not text.isascii():
            text = _LATIN_ACCENTS.sub("", unicodedata.normalize("NFD", text))
        return unicodedata.normalize("NFC", text)

    def terms(self, chunk: bytes) -> list[str]:
        if chunk.isalnum() and b"I" not in chunk:
            return [self._stemmer.stem(chunk.decode())]
        terms = []
        for word, run in self._words(self._fold(chunk.decode(errors="replace"))):
            if word:
                terms.append(self._stemmer.stem(word))
            elif len(clusters := _CLUSTER.findall(run)) == 1:
                terms.append(run)
            else:  # a Han character can be a word by itself
                terms += [*map("".join, itertools.pairwise(clusters)), *_HAN.findall(run)]
        return terms

    def telling_terms(self, text: str) -> list[str]:
        """Return a text's terms, without stop words."""
        recent, stop_words = self._recent, self._stop_words
        return [
            term
            for chunk in chunks(text.encode())
            if chunk.lower().removesuffix(b"'s") not in stop_words
            for term in recent(chunk)
        ]

    def query_terms(self, text: str) -> list[str]:
        """The same, but keep the stop words of a query that has no others."""
        return self.telling_terms(text) or [
            term for chunk in chunks(text.encode()) for term in self._recent(chunk)
        ]


@functools.cache
def analyzer_for(language: str) -> Analyzer:
    return Analyzer(language)
