"""The rules by which captions become words."""

import dataclasses
from pathlib import Path

import pytest

from gridlstm.captioning import Run
from gridlstm.captioning.data.vocabulary import (
    SCORING_RULES,
    Vocabulary,
    separate_characters,
    tokenize,
)
from gridlstm.models import PRESETS
from gridlstm.models.config import TextConfig
from gridlstm.models.tokens import RESERVED_WORDS, UNKNOWN


def test_words_are_lower_case_letters_and_numbers_in_any_script():
    assert tokenize("A dog's  2 T-shirts,\n<end> .") == ["a", "dogs", "2", "tshirts", "end"]
    assert tokenize("Cafe\u0301 हिन्दी") == ["café", "हिन्दी"]


@pytest.mark.parametrize(
    ("rules", "words"),
    [
        (TextConfig(lower_case=False), "A Tshirt end"),
        (TextConfig(punctuation="space"), "a t shirt end"),
        (TextConfig(punctuation="keep"), "a t - shirt ! < end >"),
    ],
)
def test_case_and_punctuation(rules, words):
    assert tokenize("A T-sh\xadirt! <end>", rules) == words.split()


def test_scripts_without_spaces_split_by_character():
    words = ["两", "只", "dog", "在", "ソ", "フ", "ァ"]
    assert tokenize("两只dog在ソファ。", SCORING_RULES) == words
    assert tokenize("วิ่ง 개가 뛴다", SCORING_RULES) == ["วิ่", "ง", "개가", "뛴다"]
    assert separate_characters("A 狗!").split() == ["A", "狗", "!"]


def test_every_preset_splits_them():
    assert [name for name, recipe in PRESETS.items() if not recipe.text.split_unspaced] == []


def test_a_vocabulary_from_before_that_rule_keeps_them_whole():
    vocabulary = Vocabulary([*RESERVED_WORDS, "两只", "狗"])
    assert vocabulary.encode("两只 狗 两只狗") == [3, 4, UNKNOWN]
    assert vocabulary.decode([3, 4]) == "两只 狗"


@pytest.mark.parametrize("caption", ["两只狗在跑。", "Two dogs, running!", "一只 dog 在跑"])
def test_decoding_gives_the_text_back(caption):
    rules = TextConfig(min_count=1, lower_case=False, punctuation="keep", split_unspaced=True)
    vocabulary = Vocabulary.build([caption], rules=rules)
    assert vocabulary.decode(vocabulary.encode(caption)) == caption


def test_rare_words_are_unknown():
    vocabulary = Vocabulary.build(["a dog", "A cat", "a dog"], TextConfig(min_count=2))
    assert vocabulary.encode("A cat dog") == [3, UNKNOWN, 4]
    assert vocabulary.decode([3, 4]) == "a dog"


def test_only_the_most_common_words_are_kept():
    rules = TextConfig(min_count=1, max_vocabulary=2)
    assert Vocabulary.build(["the dog, the Dog. The ant"], rules=rules).words[3:] == ["the", "dog"]


JOINED = ["می\u200cدود", "ශ්\u200dරී", "അവന്\u200d"]  # Persian, Sinhala, Malayalam


@pytest.mark.parametrize("preset", ["bigrid", "adaptive", "cnn-lstm"])
def test_words_keep_the_joiners_that_they_are_spelled_with(preset):
    rules = PRESETS[preset].text
    assert tokenize("، ".join(JOINED), rules) == JOINED
    assert tokenize("Auf\u200clage 👨\u200d👧 ❤️\u200d🔥 سگ،\u200c", rules) == tokenize(
        "Auflage ❤️ سگ"
    )


def test_a_turkish_word_is_the_same_with_a_capital():
    assert tokenize("İki I\u0307KI\u0307 i\u0307ki iki") == ["iki"] * 4
    assert tokenize("İki", TextConfig(lower_case=False)) == ["İki"]


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_stored_vocabulary_cuts_words_as_it_did(version, tmp_path):
    run = Run.open(Path(__file__).parents[1] / "fixtures" / f"run-v{version}")
    dataclasses.replace(run, folder=tmp_path).save()
    for rules in (run.vocabulary.rules, Run.open(tmp_path).vocabulary.rules):
        assert tokenize(f"{JOINED[0]} İki", rules) == ["میدود", "i\u0307ki"]
