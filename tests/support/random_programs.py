"""Draws small programs from a seed, as source text, and shrinks those that fail.

Each line makes activations of shape ``(batch, length, WIDTH)`` from earlier ones, a weight `w` and token `ids`.
"""

import dataclasses
import random

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

WIDTH = 8

#: `h` is the new value, `a` the one before it, `b` any earlier one, and `n` a number from 1 to 3.
SHARDED = [
    "{h} = sdpa({a}, {b}, {b})",
    "{h} = sdpa({a}, {a}, {b}, is_causal=True)",
    "d = (ids == {n}).cumsum(1); {h} = sdpa({a}, {b}, {a}, d[:, :, None] == d[:, None])",
    "i = torch.arange(ids.shape[1]); {h} = sdpa({a}, {a}, {b}, (i[:, None] - i).abs() <= {n})",
    "{h} = ({a} @ {b}.mT / 3).masked_fill((ids == {n})[:, None], -1e9).softmax(-1) @ {a}",
    "q = {a}.unflatten(2, (2, -1)).transpose(1, 2); {h} = sdpa(q, q, q).transpose(1, 2).flatten(2)",
    "{h} = sdpa({a}, {b}[:, {n}:], {b}[:, {n}:])",
    "{h} = checkpoint(lambda t: sdpa(t @ w, t, t).tanh(), {a}, use_reentrant=False)",
    "{h} = ({a} @ w).tanh() + {b}",
    "{h} = ({a}.flatten(0, 1) @ w).view({a}.shape)",
    "{h} = F.linear({a}.transpose(0, 1), w, w[{n}]).transpose(0, 1)",
    "{h} = {a} @ ({b}.mT @ {a}).tanh() / 3",
    "{h} = F.layer_norm({a}, (WIDTH,), w[0], w[{n}])",
    "{h} = F.silu({a}) * {b}.sigmoid()",
    "{h} = torch.where((ids > {n})[..., None], {a}, {b})",
    "{h} = {a} - {b}.mean(1, keepdim=True)",
    "{h} = {a} / (1 + {b}.var((0, 1)))",
    "{h} = {a} * {b}.amax(1, True).tanh()",
    "{h} = {a}.softmax(1) * 9",
    "{h} = {a} + {b}[:, -{n}, None]",
    "{h} = {a} + w[ids]",
    "{h} = {a} * {b}.gather(-1, ids[..., None]).cos()",
    "{h} = {a} + F.cross_entropy({b}.flatten(0, 1), ids.flatten(), ignore_index={n})",
    "{h} = {a} + {b}[:, :-1].log_softmax(-1).gather(-1, ids[:, 1:, None]).mean()",
    "{h} = {a} + torch.arange(ids.shape[1], dtype=w.dtype)[:, None].sin()",
    "{h} = F.pad({a}[:, :-{n}], (0, 0, {n}, 0)) + {b}",
    "{h} = torch.cat([{a}[:, {n}:], {b}[:, :{n}]], 1)",
    "{h} = torch.cat([w[:{n}].expand(len(ids), -1, -1), {a}], 1).cos()[:, {n}:]",
    "{h} = torch.cat({a}.chunk(2, -1)[::-1], -1)",
    "{h} = {a}.cumsum(1) / 4",
    "{h} = {a}.flip(1) + {b}",
    "{h} = {a}.roll({n}, 1)",
    "{h} = F.conv1d({a}.mT, w[:, None, :3], padding=1, groups=WIDTH).mT",
    "{h} = F.pad({a}, (0, 0, 0, -ids.shape[1] % 4)).unflatten(1, (-1, 4)).softmax(2).flatten(1, 2)[:, : ids.shape[1]]",
    "{h} = {a}.clone(); {h}[:, {n}:-1, :3] *= 2",
    "{h} = {a}.clone(); {h}[:, :{n}] = {b}[:, -{n}:]",
    "{h} = {a} * 2; {h}.mT.add_({b}.mT).clamp_(min=-1)",
    "{h} = {a} * 2; {h}.masked_fill_((ids == {n})[..., None], 0)",
    "state.add_({b}.detach().mean((0, 1))); {h} = {a} + state.clone()",
]
#: They end a graph, or gather.
DISRUPTIVE = [
    "torch._dynamo.graph_break(); {h} = {a}",
    "t = {a} * 2; torch._dynamo.graph_break(); t[:, {n}].zero_(); {h} = t + {b}",
    "{h} = {a}.sin() if {b}.sum() > 0 else {a}.cos()",
    "{h} = {a} * int(ids.max()) / WIDTH",
    "{h} = {a} + {b}[:, int(ids[0, 0])].unsqueeze(1)",
    "{h} = {a} + {b}[ids != {n}].mean(0)",
    "{h} = eagerly(torch.lerp, {a}, {b}, 0.25)",
    "{h} = {a} * 2; eagerly(lambda t: t[:, :{n}].mul_(3), {h})",
    "{h} = {a}.sort(1).values",
]
OUTPUTS = [
    "{}",
    "{}",
    "{}.square().mean()",
    "{}[:, -1]",
    "{}[:, 1:]",
    "{}.mT",
    "{}.flatten(0, 1)",
    "{}.sum(1)",
    "{} > 0.1",
]


def _definition(name, lines):
    return "\n    ".join([f"def {name}(x, w, ids, state):", *lines]) + "\n"


@dataclasses.dataclass(frozen=True)
class Program:
    steps: tuple  # (template, b, n), where b counts back from the line before
    outputs: tuple  # (template, b)
    shapes: tuple  # (batch, length) of each call. Dynamo makes those that change symbolic
    ranks: int

    @staticmethod
    def draw(seed):
        """One in eight has changing sizes, since those take ten times as long to compile."""
        rng = random.Random(seed)
        steps = rng.choices(SHARDED, k=rng.randint(2, 4))
        for step in rng.choices(DISRUPTIVE, k=rng.choice([0, 0, 1, 1, 2])):
            steps.insert(rng.randint(0, len(steps)), step)
        steps = tuple((step, rng.randrange(4), rng.randint(1, 3)) for step in steps)
        outputs = tuple((rng.choice(OUTPUTS), b) for b in (0, *rng.choices(range(4), k=rng.randrange(3))))
        shapes = tuple((rng.randint(1, 3), rng.randint(24, 60)) for _ in range(2 if seed % 8 == 0 else 1))
        return Program(steps, outputs, shapes, 3 if seed % 16 == 1 else 2)

    @property
    def is_disrupted(self):
        return any(step in DISRUPTIVE for step, *_ in self.steps)

    @property
    def source(self):
        return self._source(len(self.steps))

    def _source(self, cut):
        """The lines after step `cut` follow a call of the others."""
        lines = ["h0 = sdpa(x @ w, x, x)"]
        for number, (step, b, n) in enumerate(self.steps):
            lines.append(step.format(h=f"h{number + 1}", a=f"h{number}", b=f"h{max(number - b, 0)}", n=n))
        outputs = (form.format(f"h{max(len(self.steps) - b, 0)}") for form, b in self.outputs)
        lines.append(f"return {', '.join(outputs)}, state")
        if cut == len(self.steps):
            return _definition("program", lines)
        values = "".join(f"h{number}, " for number in range(cut + 1))
        head = _definition("head", [*lines[: cut + 1], f"return {values}"])
        return head + _definition("program", [f"{values}= head(x, w, ids, state)", *lines[cut + 1 :]])

    def with_eager_tail(self, compile_head, cut):
        function = self.function(cut)
        function.__globals__["head"] = compile_head(function.__globals__["head"])
        return function

    def function(self, cut=None):
        scope = {"torch": torch, "F": F, "sdpa": F.scaled_dot_product_attention, "checkpoint": checkpoint}
        scope |= {"eagerly": torch.compiler.disable(lambda f, *args: f(*args)), "WIDTH": WIDTH, "__name__": __name__}
        exec(self.source if cut is None else self._source(cut), scope)
        return scope["program"]

    def calls(self):
        for batch, length in self.shapes:
            x, w = torch.randn(batch, length, WIDTH).double(), torch.randn(WIDTH, WIDTH).double() / 3
            yield x.requires_grad_(), w.requires_grad_(), torch.randint(WIDTH, (batch, length)), w.detach()[0].clone()

    def _smaller(self):
        for field, fewest in (("shapes", 1), ("steps", 0), ("outputs", 1)):
            items = getattr(self, field)
            for i in range(len(items) if len(items) > fewest else 0):
                yield dataclasses.replace(self, **{field: items[:i] + items[i + 1 :]})

    def shrunk(self, fails):
        """A program that still `fails`, from which no one line, output or call can go."""
        smaller = next(filter(fails, self._smaller()), None)
        return smaller.shrunk(fails) if smaller else self
