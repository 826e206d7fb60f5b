"""Script-independent term extraction for TF-IDF."""

import re
import unicodedata
from functools import cache
from itertools import pairwise

from w2s_torch.data.text_rows import TextRow, get_text_parts
from w2s_torch.encoders.row_tokenization import MAX_CHARACTERS

_UNSEGMENTED = (
    "\u0e00-\u0eff"  # Thai, Lao
    "\u1000-\u109f\u1780-\u17ff"  # Myanmar, Khmer
    "\u3005-\u3007\u3041-\u30fa\u30fc-\u30ff\uff66-\uff9f"  # kana
    "\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U000323af"  # Han
    "\uac00-\ud7af"  # Hangul, which joins particles to the word
)
"""Scripts in which spaces do not delimit words."""

_FIRST_UNCASED_LETTER = "\u05d0"
"""From Hebrew on, one letter is often a word, such as the negation न in Hindi."""


@cache
def _compile_patterns() -> tuple[re.Pattern[str], re.Pattern[str]]:
    r"""Return the patterns of a word or an unsegmented run, and of one character with its marks.

    Python's `\w` excludes combining marks and joiners, which are part of the word in Indic scripts.
    """
    characters = map(chr, range(0x20000))
    marks = "".join(c for c in characters if unicodedata.category(c)[0] == "M") + "\u200c\u200d"
    character = rf"(?=\w)[{_UNSEGMENTED}][{marks}]*"
    letter = rf"[^\W{_UNSEGMENTED}]"
    word = rf"{letter}(?:{letter}|[{marks}])*+"
    return re.compile(rf"({word})|((?:{character})++)"), re.compile(character)


def split_row_terms(row: TextRow) -> list[str]:
    """Return the terms of a row. Those of an answer get a prefix, and so features of their own."""
    text, *answer = get_text_parts(row)
    return split_terms(text) + [f"answer:{term}" for part in answer for term in split_terms(part)]


def split_terms(text: str) -> list[str]:
    """Split the first `MAX_CHARACTERS` characters of `text` into terms.

    A term is a word. As in scikit-learn, words of one Latin, Greek or Cyrillic letter are dropped.
    In a script without spaces, the terms are character unigrams and bigrams.

    Args:
        text: Any string.

    Returns:
        The lowercase, NFC-normalized terms, including repetitions.
    """
    run_pattern, character_pattern = _compile_patterns()
    text = unicodedata.normalize("NFC", text[:MAX_CHARACTERS].lower())
    terms = []
    for word, unsegmented in run_pattern.findall(text):
        if unsegmented:
            characters = character_pattern.findall(unsegmented)
            terms += [*characters, *map("".join, pairwise(characters))]
        elif len(word) > 1 or word >= _FIRST_UNCASED_LETTER:
            terms.append(word)
    return terms
