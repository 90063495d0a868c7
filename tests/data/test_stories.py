import re

from ruqlm_hf import train_tokenizer
from ruqlm_hf.data.stories import sample_stories

STORIES = sample_stories(400)


def test_the_seed_decides_the_stories():
    assert sample_stories(5) == STORIES[:5] != sample_stories(5, seed=1)


def test_stories_are_distinct_plain_arabic_with_an_ending():
    assert len(set(STORIES)) == len(STORIES)
    assert all(re.fullmatch(r"[ء-ي ،.:!«»]+ النهاية\.", story) for story in STORIES)
    assert not any(re.search(r"ة[ء-ي]", story) for story in STORIES)
    assert sum(story.startswith("كان يا ما كان") for story in STORIES) > len(STORIES) / 2


def test_stories_have_60_to_120_tokens():
    assert all(60 <= len(ids) <= 120 for ids in train_tokenizer(STORIES)(STORIES).input_ids)


def test_verbs_agree_with_the_hero():
    for story in STORIES:
        trait, suffix, name = re.search(r"(\w+) اسم(ها|ه) (\w+)\.", story).groups()
        feminine = suffix == "ها"
        assert trait.endswith("ة") == feminine
        assert (f"كانت {name} تعيش" if feminine else f"كان {name} يعيش") in story
        assert (f"وتعلمت {name}" if feminine else f"وتعلم {name}") in story
