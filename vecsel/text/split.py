"""Sentences and paragraphs, as offsets. Only white space falls between two passages."""

import itertools
import re
from collections.abc import Callable, Iterator

import sentencex

from vecsel.records import Span, Split

_LINE_BREAKS = "\n\r\v\f\x85\u2028\u2029"
_LINE = re.compile(f"[^{_LINE_BREAKS}]+")
# A bullet; "1.", "(a)", "iv." or "2.1)"; or "2.1".
_MARKER = (
    r"(?:[-*+•◦▪‣–—]"
    r"|\(?(?:\d{1,3}(?:\.\d{1,3})*|[a-zA-Z]|[ivxIVX]{1,5})[.)]"
    r"|\d{1,3}(?:\.\d{1,3})+)"
)
_ITEM = re.compile(rf"\s*(?:{_MARKER}\s|[•◦▪‣|]|#{{1,6}}\s)")
_HEADING = re.compile(r"\s*#{1,6}\s")
_ONLY_MARKER = re.compile(rf"(?:#+\s+)?{_MARKER}")
_EMOTICON = re.compile(r"(?<!\S)[:;]-?[()](?!\w)")
_OPENING_QUOTE = re.compile(r'(?<!\w)"\w')
_INCHES = re.compile(r'(?<=\d)"')
_WORD = re.compile(r"[^\W_]")
_SENTENCE_END = re.compile(r"[.!?。！？؟।][\"'”’»)\]]*$")
CHARACTERS_A_TOKEN = 64  # no text has more; a longer one is cut before its tokens are counted
_COUNTED = 512  # texts that are tokenized at once; a token takes about 100 bytes
_NARROWEST_WRAP = 40  # characters; a block of shorter lines is a list or an address
_WIDEST_WRAP = 132  # a longer line was never wrapped


def _trim(text: str, start: int, end: int) -> Span:
    piece = text[start:end]
    return end - len(piece.lstrip()), start + len(piece.rstrip())


def _blocks(text: str) -> Iterator[list[Span]]:
    """Yield the lines of each paragraph, without their trailing space."""
    lines: list[Span] = []
    after = 0
    for match in _LINE.finditer(text):
        start, end = match.start(), match.start() + len(match[0].rstrip())
        if start == end:
            continue
        if lines:
            last = text[slice(*lines[-1])]
            unwrapped = len(last) > _WIDEST_WRAP and _SENTENCE_END.search(last[-8:])
            if unwrapped or text[after:start] not in ("\n", "\r\n", "\r", "\v", "\x85", "\u2028"):
                yield lines
                lines = []
        lines.append((start, end))
        after = match.end()
    if lines:
        yield lines


def _runs_on(line: str, following: str, width: int) -> bool:
    """Tell whether the break between two lines is only a wrap."""
    if _ITEM.match(following) or _HEADING.match(line) or not _WORD.search(line):
        return False
    word = following.split(None, 1)[0]
    if word[0].islower() or line.endswith(","):
        return True
    if following.isupper() and not line.isupper() and following[-1].isalpha():
        return False  # a heading in capitals
    # A wrapped line is nearly full. Scripts with no spaces wrap anywhere, at half the characters.
    wide = ord(line[-1]) >= 0x2E80
    full = len(line) + 1 + (1 if wide else len(word)) > 0.85 * width
    return full and width * (2 if wide else 1) >= _NARROWEST_WRAP and len(line) <= _WIDEST_WRAP


def _without_false_pairs(text: str) -> str:
    """Hide emoticons and inch marks: nothing is split between two brackets or quotation marks."""
    text = _EMOTICON.sub(lambda face: "~" * len(face[0]), text)
    return text if _OPENING_QUOTE.search(text) else _INCHES.sub("″", text)


def _sentences(text: str, lines: list[Span], language: str) -> Iterator[Span]:
    width = max(end - start for start, end in lines)
    starts, ends = [lines[0][0]], []
    for line, following in itertools.pairwise(lines):
        if not _runs_on(text[slice(*line)], text[slice(*following)], width):
            ends.append(line[1])
            starts.append(following[0])
    for start, end in zip(starts, [*ends, lines[-1][1]], strict=True):
        # Same length, so the offsets hold; and cutting only at starts can lose no character.
        flat = re.sub(f"[{_LINE_BREAKS}]", " ", text[start:end])
        found = sentencex.get_sentence_boundaries(language, _without_false_pairs(flat))
        cuts = sorted({0, len(flat), *(sentence["start_index"] for sentence in found)})
        for low, high in itertools.pairwise(cuts):
            if not flat[low:high].isspace():
                yield _trim(text, start + low, start + high)


def _join_fragments(text: str, spans: Iterator[Span]) -> list[Span]:
    """Join a lone list marker to what follows, and a piece with no word to what precedes."""
    joined: list[Span] = []
    waiting: Span | None = None
    for start, end in spans:
        wordless = not _WORD.search(text, start, end)
        if _ONLY_MARKER.fullmatch(text, start, end) or (wordless and (waiting or not joined)):
            waiting = (waiting[0] if waiting else start, end)
        elif wordless:
            joined[-1] = (joined[-1][0], end)
        else:
            joined.append((waiting[0] if waiting else start, end))
            waiting = None
    if waiting:
        joined.append(waiting)
    return joined


def split_text(text: str, split: Split, language: str) -> list[Span]:
    """Return the passages of a text that is not blank. `"none"` keeps it whole."""
    if split == "none":
        return [(0, len(text))]
    if split == "paragraph":
        spans = (_trim(text, lines[0][0], lines[-1][1]) for lines in _blocks(text))
    else:
        spans = (span for lines in _blocks(text) for span in _sentences(text, lines, language))
    return _join_fragments(text, spans)


def cut_evenly(text: str, span: Span, pieces: int) -> list[Span]:
    """Cut a span into about equal pieces, after a sentence, a clause or a word if one is near."""
    start, end = span
    size = (end - start) / pieces
    cuts = [start]
    for number in range(1, pieces):
        aim = start + round(number * size)
        low = max(cuts[-1] + 1, aim - int(size / 4))
        for marks in ((". ", "? ", "! ", "。", "\n"), ("; ", ", ", "，"), (" ",)):
            if (place := max(text.rfind(mark, low, aim + 1) for mark in marks)) >= 0:
                aim = place + 1
                break
        cuts.append(aim)
    trimmed = (_trim(text, low, high) for low, high in itertools.pairwise([*cuts, end]))
    return [(low, high) for low, high in trimmed if low < high]


def pieces_needed(
    texts: list[str], lead: str, limit: int, count: Callable[[list[str]], list[int]]
) -> list[int]:
    """Return about how many pieces of `limit` tokens each text makes, and 1 only if it fits.

    `count` includes the tokens of `lead`. It gets many texts at once, so that all cores tokenize.
    """
    pieces, doubtful = [1] * len(texts), []
    for place, text in enumerate(texts):
        if len(text) > CHARACTERS_A_TOKEN * limit:
            pieces[place] = len(text) // (CHARACTERS_A_TOKEN * limit // 2)
        elif not (text.isascii() and lead.isascii() and len(lead) + len(text) + 8 <= limit):
            doubtful.append(place)
    for start in range(0, len(doubtful), _COUNTED):
        places = doubtful[start : start + _COUNTED]
        for place, tokens in zip(places, count([texts[at] for at in places]), strict=True):
            pieces[place] = 1 if tokens <= limit else tokens * 5 // (4 * limit) + 1
    return pieces


def fit_spans(text: str, spans: list[Span], needed: Callable[[list[str]], list[int]]) -> list[Span]:
    """Cut spans until each makes one piece. `needed` is `pieces_needed` for some model."""
    fitted, counts = [], needed([text[start:end] for start, end in spans])
    for (start, end), pieces in zip(spans, counts, strict=True):
        if pieces == 1 or end - start <= 1:
            fitted.append((start, end))
        else:
            fitted += fit_spans(
                text, cut_evenly(text, (start, end), min(pieces, end - start)), needed
            )
    return fitted


def paragraph_around(before: str, passage: str, after: str) -> str:
    """Return a passage with the rest of its paragraph, given the text on either side."""
    text, start, end = before + passage + after, len(before), len(before) + len(passage)
    for lines in _blocks(text):
        low, high = _trim(text, lines[0][0], lines[-1][1])
        if low < end and high > start:
            start, end = min(start, low), max(end, high)
    return text[start:end]


def is_heading(passage: str) -> bool:
    """Tell whether a passage is a few words that state nothing: no figure and no sentence's end."""
    return (
        len(passage) <= _NARROWEST_WRAP
        and len(passage.split()) <= 5
        and not _SENTENCE_END.search(passage.rstrip())
        and not re.search(r"\d|:\s*\w", _ITEM.sub("", passage, 1))
    )
