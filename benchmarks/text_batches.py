"""Batches of random tokens, as a collator hands them to a language model."""

import tokenizers
import torch
import transformers

VOCABULARY = 96


def ids(rows, length):
    return torch.randint(4, VOCABULARY, (rows, length))


def collated(tokens):
    """Rows of different lengths, padded and labelled by transformers' own collator."""
    vocabulary = tokenizers.Tokenizer(tokenizers.models.WordLevel({"pad": 0}, "pad"))
    collate = transformers.DataCollatorForLanguageModeling(
        transformers.PreTrainedTokenizerFast(tokenizer_object=vocabulary, pad_token="pad"), mlm=False
    )
    return dict(collate([{"input_ids": row[: len(row) - 13 * i].tolist()} for i, row in enumerate(tokens)]))


def language(rows, length):
    return collated(ids(rows, length))
