"""TF-IDF encoding of a free-text column."""

import re
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
from scipy import sparse

from widemargin.core.arrays import Array, Matrix
from widemargin.io.dataset import Dataset
from widemargin.workbench.preprocessing.encoders.cells import Cells
from widemargin.workbench.preprocessing.encoders.vocabulary import encode_one_hot, select_frequent

WORD = r"\w\w+"  # Matched in lower-cased text.
MAX_VOCABULARY_SIZE = 100_000
# The letters of scripts that put no space between words: Thai, Lao, Burmese, Khmer, kana and Han.
UNSPACED_LETTER = re.compile(
    r"(?=\w)[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uff66-\uff9f]"
)
NGRAM_PREFIX = "*"  # It is in no word, so an n-gram and a word never share a vocabulary entry.
_WORD_PATTERN = re.compile(WORD)
_BIGRAM_PATTERN = re.compile(f"(?=((?:{UNSPACED_LETTER.pattern}){{2}}))")


def _tokenize(text: str) -> list[str]:
    text = text.lower()
    tokens = _WORD_PATTERN.findall(text)
    if not text.isascii() and (letters := UNSPACED_LETTER.findall(text)):
        tokens += [NGRAM_PREFIX + ngram for ngram in letters + _BIGRAM_PATTERN.findall(text)]
    return tokens


def _is_unsegmented(token: str) -> bool:
    """Return whether `token` is a whole run of unspaced letters, which its n-grams stand for."""
    return not token.startswith(NGRAM_PREFIX) and bool(UNSPACED_LETTER.search(token))


@dataclass(frozen=True)
class Words:
    """TF-IDF: (1 + log(count)) * idf for each word of `vocabulary`, in rows of unit length.

    A word is a match of `WORD` in the lower-cased text. An entry that starts with `NGRAM_PREFIX`
    is one or two unspaced letters, which match anywhere. A missing text gives zeros.
    """

    columns: tuple[str, ...]
    vocabulary: tuple[str, ...]
    idf: Array

    @staticmethod
    def parse(data: Dataset, columns: tuple[str, ...]) -> Cells:
        from sklearn.feature_extraction.text import CountVectorizer

        vectorizer = CountVectorizer(analyzer=_tokenize, dtype=np.float64)
        texts = data.table[columns[0]].astype("string").fillna("").tolist()
        # CountVectorizer rejects an empty vocabulary, so a dummy row is appended and then removed.
        counts = sparse.csr_array(vectorizer.fit_transform([*texts, "aa"]))[:-1]
        return Cells(counts, vectorizer.get_feature_names_out())

    @classmethod
    def fit(cls, columns: tuple[str, ...], cells: Cells, weights: Array, is_scaled: bool) -> Self:
        row_count, word_count = cells.values.shape
        counts = np.bincount(cells.values.indices, minlength=word_count)
        counts[[not name.isascii() and _is_unsegmented(name) for name in cells.names]] = 0
        kept = select_frequent(counts, MAX_VOCABULARY_SIZE, row_count)
        idf = 1 + np.log((1 + row_count) / (1 + counts[kept]))
        return cls(columns, tuple(np.asarray(cells.names)[kept]), idf)

    @property
    def width(self) -> int:
        return len(self.vocabulary)

    def encode(self, cells: Cells) -> Matrix:
        indices = pd.Index(self.vocabulary, object).get_indexer(pd.Index(cells.names, object))
        matrix = cells.values @ encode_one_hot(indices, self.width)
        matrix.sort_indices()
        values = (1 + np.log(matrix.data)) * self.idf[matrix.indices]
        rows = np.arange(matrix.shape[0]).repeat(np.diff(matrix.indptr))
        matrix.data = values / np.sqrt(np.bincount(rows, values**2))[rows]
        return matrix
