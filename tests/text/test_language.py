import pytest

from askwhy_server.text.language import is_english


@pytest.mark.parametrize(
    "text",
    [
        *("Was Voss an engineer?", "WHO BUILT IT?", "What does 桥梁 mean?", "refund policy"),
        *("was ulm or unterwalden founded in 1115?", "Is acetaminophen an analgesic?"),
        *("Do I get a refund?", "Who wrote Das Boot?", "2+2?", ""),
    ],
)
def test_english_is_recognized(text):
    assert is_english(text)


@pytest.mark.parametrize(
    "text",
    [
        *("Was kostet der Pro-Tarif?", "Was ist das?", "Will er kommen?", "Is de brug open?"),
        *("¿Quién escribió The Wall?", "Comment annuler mon abonnement ?", "Hvad koster det?"),
        *("Ile kosztuje plan Pro?", "Berapa harga paket Pro?", "Сколько стоит тариф Pro?"),
        *("Proプランはいくらですか?", "كم سعر خطة Pro؟", "桥是谁建的"),
    ],
)
def test_other_languages_are_recognized(text):
    assert not is_english(text)
