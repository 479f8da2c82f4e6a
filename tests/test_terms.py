import pytest

import vecsel
from vecsel import Document


def matches(language, query, passages):
    index = vecsel.Index(language=language)
    index.add(Document("a", passages=passages, vectors=[[1.0]] * len(passages)))
    return [hit.text for hit in index.search(query, mode="keyword")]


@pytest.mark.parametrize(
    ("language", "query", "wanted", "other"),
    [
        ("en", "Running DOGS", "A dog runs.", "A dogma of runways."),
        ("en", "guest", "The guest’s key", "A guess"),
        ("en", "cafe", "Our CAFÉ", "Our cafeteria"),
        ("en", "café", "Our cafe\u0301", "Our cafeteria"),
        ("en", "wifi 5", "ＷｉＦｉ in room ５", "Room 55"),
        ("en", "Internet", "inter\xadnet access", "inter net"),
        ("en", "finance", "ﬁnance—quoted “here”", "fine"),
        ("en", "istanbul", "İSTANBUL", "stanbul"),
        ("en", "What's the vitamin?", "vitamin C", "What's the time?"),
        ("en", "who is it", "It is late.", "Dogs bark."),
        ("en", '"pool" AND (spa* OR -gym:) \\', "A gym", "Nothing here"),
        ("tr", "ışık", "IŞIK yanıyor", "işik"),
        ("tr", "ILIK", "ılık su", "ilik"),
        ("tr", "istanbul", "İSTANBUL’DA", "Ankara'da"),
        ("tr", "kitap", "Kitapları okudum", "Kapı"),
        ("de", "STRASSE", "Die Straße", "Der Strauß"),
        ("de", "Haus", "Alte HÄUSER", "Alte Hasen"),
        ("de", "Muenchen", "München", "Mönche"),
        ("fr", "hôtels", "l'hôtel", "l'hôpital"),
        ("ru", "собака", "СОБАКАМИ", "собор"),
        ("el", "οδος", "ΟΔΟΣ", "νερό"),
        ("hi", "किताब", "यह किताबें हैं", "वह कुत्ता"),
        ("zh", "早餐", "酒店的早餐七点开始。", "可以带宠物。"),
        ("zh", "狗", "可以带狗吗", "可以带猫吗"),
        ("zh", "wifi", "免费WiFi服务", "免费停车"),
        ("en", "東京", "私は東京に住んでいます", "大阪です"),
        ("ja", "ホテル", "このﾎﾃﾙは静かです", "このタオルは白い"),
        ("ko", "호텔", "호텔에서 만나요", "학교에서 만나요"),
        ("th", "อาหาร", "มีอาหารเช้าฟรี", "ที่จอดรถ"),
        ("sw", "MBWA", "mbwa wangu", "paka wangu"),
    ],
)
def test_a_query_matches_the_forms_of_its_words(language, query, wanted, other):
    assert matches(language, query, [other, wanted]) == [wanted]


@pytest.mark.parametrize("query", ["?!", "''", "🙂", "\x00", "absent"])
def test_a_query_with_no_known_word_matches_nothing(query):
    assert matches("en", query, ["Some text."]) == []
