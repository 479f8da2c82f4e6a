import itertools
import random
import textwrap

import pytest

from vecsel.text.split import pieces_needed, split_text


def passages(text, split="sentence", language="en"):
    return [text[start:end] for start, end in split_text(text, split, language)]


@pytest.mark.parametrize(
    ("language", "sentences", "joint"),
    [
        (
            "en",
            ["Dr. Rossi arrives at 3 p.m. on Friday.", "It costs $5.50, e.g. by card!", "Why?"],
            " ",
        ),
        ("en", ['The 12" pizza is good.', "The pool is warm.", 'A 16" one is better.'], " "),
        ("en", ["Too bad :( we left.", "The pool is warm.", "Come again :) soon."], " "),
        ("de", ["Am 3. Oktober ist z. B. geschlossen.", "Die Straße ist gesperrt."], " "),
        ("tr", ["Çıkış saati on ikidir.", "Kahvaltı dahil mi?"], " "),
        ("zh", ["早餐七点开始。", "可以带狗吗？"], ""),
        ("xx", ["An unknown language 🙂 still splits.", "It does."], " "),
    ],
)
def test_sentences_split_by_the_rules_of_their_language(language, sentences, joint):
    assert passages(joint.join(sentences), language=language) == sentences


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("width", [45, 60, 72, 80])
def test_hard_wrapped_lines_split_as_unwrapped_ones(width, newline):
    sentences = [
        "Guests of the Grand Hotel Aurelia who arrive from Fiumicino are met by Mr. Rossi.",
        "Rooms are released at midnight unless the Front Desk Manager has been told.",
        "Breakfast starts at 7.",
    ]
    text = newline.join(textwrap.wrap(" ".join(sentences), width))
    assert [" ".join(passage.split()) for passage in passages(text)] == sentences


def test_headings_and_list_items_stand_alone():
    expected = [
        "# House rules",
        "these rules apply to every guest of the hotel and to their visitors",
        "PETS\n====",
        "We accept:",
        "- dogs under 10 kg, if they are\n  kept on a lead",
        "- cats",
        "1. Register at the desk.",
        "2) Pay the fee",
    ]
    assert passages("\n".join(expected)) == expected


def test_paragraphs_end_at_blank_lines_and_after_unwrapped_lines():
    long = "A line that was never wrapped. " * 6 + "It ends."
    assert passages(f"One.\nTwo.\r\n \r\n{long}\nThree.", "paragraph") == [
        "One.\nTwo.",
        long,
        "Three.",
    ]


@pytest.mark.parametrize("split", ["sentence", "paragraph", "none"])
def test_only_white_space_is_left_out(split):
    rng = random.Random(0)
    parts = [
        "Word",
        "a",
        "1.",
        "- ",
        ".",
        "?!",
        '"',
        "(",
        ")",
        " ",
        " ",
        "\n",
        "\n\n",
        "\r\n",
        "\t",
        "\x0c",
        "\x1c",
        "\xa0",
        "\0",
        "。",
        "字",
        "🙂",
        "# ",
        "***",
    ]
    for _ in range(3000):
        text = "".join(rng.choices(parts, k=rng.randrange(1, 40)))
        if text.strip():
            spans = split_text(text, split, "en")
            assert all(first[1] <= second[0] for first, second in itertools.pairwise(spans))
            assert all(text[start:end].strip() for start, end in spans)
            assert "".join("".join(text[start:end] for start, end in spans).split()) == "".join(
                text.split()
            )


def test_a_long_document_is_tokenized_a_bounded_part_at_a_time():
    texts, sizes = ["é" * (1 + n % 20) for n in range(5000)], []

    def count(some):
        sizes.append(len(some))
        return list(map(len, some))

    needed = pieces_needed(texts, "", 10, count)
    assert [pieces == 1 for pieces in needed] == [len(text) <= 10 for text in texts]
    assert max(sizes) <= 512
