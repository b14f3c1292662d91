"""Every Python snippet of the manual runs, and every link leads somewhere."""

import re
import types
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from models import Block, causal_lm, tokens
from oracle import recording
from ranks import launched
from torch import nn
from trainer import make_trainer

import cp_compile
from cp_compile.passes.sharding.rule import RULES
from cp_compile.passes.sharding.rules.custom import EQUATIONS

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
SNIPPETS = {
    f"{page.stem} {number}": code
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL), 1)
}


class LanguageModel(nn.Module):
    """It is called like a transformers model, but compiles in a fraction of the time."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head, self.model = nn.Embedding(24, 8), nn.Linear(8, 24), nn.Module()
        self.model.layers = nn.ModuleList([Block(8, 2)])

    def forward(self, input_ids, labels=None):
        logits = self.head(self.model.layers[0](self.embedding(input_ids)))
        loss = None if labels is None else F.cross_entropy(logits.flatten(0, 1), labels.flatten())
        return types.SimpleNamespace(logits=logits, loss=loss)


def _snippet(code, folder):
    """A snippet that shows a call on a compiled model gets one. Afterwards, the model is called once more."""
    model, ids = causal_lm(num_hidden_layers=1).eval() if "generate" in code else LanguageModel(), tokens(37, batch=1)
    is_given = not any(word in code for word in ("compile(", "explain", "prepare("))
    names = {"torch": torch, "nn": nn, "cp_compile": cp_compile, "device": "cpu", "rank": dist.get_rank()}
    names |= {
        "ids": ids,
        "x": ids,
        "dataset": tokens(23),
        "model": torch.compile(model, backend="cp") if is_given else model,
    }
    with (
        cp_compile.config.patch(compiler="eager"),
        mock.patch.dict(RULES),
        mock.patch.dict(EQUATIONS),
        pytest.MonkeyPatch.context() as patch,
        recording() as record,
    ):
        patch.chdir(folder)
        if "trainer" in code:
            with launched():
                exec(code, names | {"trainer": make_trainer(folder, length=40, batch_size=3)})
            return [plan.call.group.size for plan in record.attention]
        exec(code, names)
        if "report" in names:
            return [call.plan.call.group.size for call in names["report"].attention]
        if not record.attention:
            names["model"](ids)
    return [plan.call.group.size for plan in record.attention]


@pytest.mark.parametrize("name", SNIPPETS)
def test_a_snippet_runs_sharded(pool, world, name, tmp_path):
    code = SNIPPETS[name]
    run = world if re.search("[dD]istributed|prepare", code) else lambda *args: pool.run(2, *args)
    sizes = run(_snippet, code, tmp_path)[0]
    assert sizes and min(sizes) > 1


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings], anchor
