"""Batches whose rows begin alike, and a check that they are computed once."""

import torch
from oracle import assert_close, results
from ranks import group

import cp_compile
from cp_compile.compat.dynamo import uncompiled


def rollouts(rows, prompt, completion, vocabulary=24, left=0, right=0):
    """One prompt, padded on the left, with completions of which the first is padded on the right."""
    ids = torch.cat(
        [torch.randint(vocabulary, (1, prompt)).expand(rows, -1), torch.randint(vocabulary, (rows, completion))], 1
    )
    mask = torch.ones_like(ids)
    mask[:, :left] = 0
    mask[0, ids.shape[1] - right :] = 0
    labels = ids.masked_fill(mask == 0, -100)
    labels[:, :prompt] = -100
    return {"input_ids": ids * mask, "attention_mask": mask, "labels": labels}


def compare(compiled, model, args=(), kwargs=None, tolerance=1e-5):
    """Asserts that all outputs and gradients match, and returns the measurement."""
    expected = results(model, args, kwargs, dict(model.named_parameters()))
    parameters = dict(uncompiled(compiled).named_parameters())
    with cp_compile.measure() as measured:
        actual = results(compiled, args, kwargs, parameters)
    assert_close(actual, expected, tolerance)
    return measured


def assert_shared(measured, most=0.85):
    assert measured.prefixes and all(x.computed <= most * x.tokens for x in measured.prefixes), str(measured)
    assert measured.sharded_share > 0.95 or group().size() == 1, str(measured)
