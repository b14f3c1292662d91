"""Compares many models with one device, each on 2 processes, and writes the totals and the misses into the docs.

    PYTHONPATH=tests/support python benchmarks/zoo.py [PART ...] [--only MODEL ...] [--docs]

Each result is kept in build/zoo.json, so a run that is stopped goes on where it was. Delete that file to start anew.
"""

import argparse
import collections
import functools
import json
import time
import warnings
from pathlib import Path
from typing import NamedTuple

import families
import harness
import torch
import transformers
from architectures import ARCHITECTURES
from diffusion_models import TRANSFORMERS, VAES
from epochs import MOST_ERROR, TRAINING, epoch, in_float64, step
from ranks import Pool, group

import cp_compile

RESULTS = Path(__file__).parent.parent / "build" / "zoo.json"
TWO_SHAPES = [(2, 521), (3, 700)]
#: Dynamo unrolls these families' loops over tokens, which at those shapes takes many minutes to compile.
LOOPED, SHORT_SHAPES = ("recurrent_gemma", "rwkv", "xlstm"), [(2, 37), (2, 44)]
#: Of the families that are neither hybrid nor sparse, every so many in the alphabet.
STRIDE = 3
WITH_PICTURES = (
    *("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "glm4v", "llava", "qwen3_vl_moe", "paligemma", "gemma3"),
    *("internvl", "aya_vision"),
)
UNDER_INDUCTOR = ["Llama", "Mistral", "Qwen2", "SmolLM3", "Granite", "Mixtral", "GPT-2", "BERT", "ViT", "Flux"]
LEAST_SHARE = 0.95


class Part(NamedTuple):
    title: str
    models: dict
    is_epoch: bool = False
    compiler: str = "eager"


@functools.cache
def parts():
    def built(names, build=families.language_model):
        return {name: functools.partial(build, name) for name in names}

    special = list(filter(families.is_hybrid_or_sparse, families.language_families()))
    plain = [name for name in families.language_families() if name not in special]
    return {
        "hybrid": Part("Hybrid and sparse language models", built(special)),
        "language": Part("Other language models", built(plain[::STRIDE])),
        "pictures": Part("Vision-language models", built(WITH_PICTURES, families.vision_language_model)),
        "diffusion": Part("Diffusion transformers, and a VAE", TRANSFORMERS | VAES),
        "epochs": Part("An epoch of any kind", ARCHITECTURES, is_epoch=True),
        "inductor": Part("An epoch under Inductor", {x: ARCHITECTURES[x] for x in UNDER_INDUCTOR}, True, "inductor"),
    }


def _shapes(part, name):
    return TRAINING if parts()[part].is_epoch else SHORT_SHAPES if name in LOOPED else TWO_SHAPES


def _quiet():
    warnings.simplefilter("ignore", cp_compile.ShardingWarning)
    transformers.logging.set_verbosity_error()


def _ours(part, name):
    _quiet()
    _, models, is_epoch, compiler = parts()[part]
    return epoch(models[name], group(), compiler, _shapes(part, name), is_epoch)._asdict()


def _ours_in_float64(part, name):
    _quiet()
    build = functools.partial(in_float64, parts()[part].models[name])
    return {"error_in_float64": epoch(build, group(), sizes=_shapes(part, name), evaluates=False).error}


def _check_recipe(part, name):
    _quiet()
    build = parts()[part].models[name]
    with torch.device("meta"):
        assert sum(x.numel() for x in build()[0].parameters()) < 1e7, "it is too large"
    model, make_batch = build()
    assert step(model.eval(), make_batch(*_shapes(part, name)[0]))[1].isfinite().all()


def _plain_compile(part, name):
    _quiet()
    model, make_batch = parts()[part].models[name]()
    for size in _shapes(part, name):
        step(torch.compile(model.eval(), backend="aot_eager"), make_batch(*size))


def run(pool, part, name):
    """The outcome, or else who failed: the recipe, plain torch.compile, or we."""

    def attempt(who, ranks, function, *args):
        try:
            return pool.run(ranks, function, part, name, *args, timeout=240)[0]
        except (AssertionError, EOFError) as error:
            return {"failed": who, "message": str(error)[-3000:]}

    outcome = attempt("recipe", 1, _check_recipe) or attempt("ours", 2, _ours)
    if "failed" not in outcome and not _matches(outcome):
        outcome |= attempt("ours", 2, _ours_in_float64)
    return (outcome.get("failed") == "ours" and attempt("torch.compile", 1, _plain_compile)) or outcome


def _matches(outcome):
    return (outcome["error"] < MOST_ERROR or outcome["rounding"] < 2) and not outcome["bfloat16_error"] > 2


def write_docs(results):
    table = harness.Table("zoo", "Models", "Run", "Match", "At least 95% sharded", "Largest error", "Least sharded")
    misses = collections.defaultdict(list)
    for part, found in ((part, results[part]) for part in parts() if part in results):
        ran = {name: x for name, x in found.items() if x.get("failed") in (None, "ours")}
        done = [x for x in ran.values() if "failed" not in x]
        matching = sum(map(_matches, done))
        extremes = f"{max(x['error'] for x in done):.0e}", f"{min(x['share'] for x in done):.1%}"
        table.row(parts()[part].title, len(ran), matching, sum(x["share"] >= LEAST_SHARE for x in done), *extremes)
        for name, x in found.items():
            if "failed" in x:
                misses[_FAILURES[x["failed"]]].append(name)
                continue
            if not _matches(x):
                errors = f"{x['error']:.0e}, and {x['error_in_float64']:.0e} in float64"
                misses["No match in float32"].append(f"{name} ({errors})")
            if x["share"] < LEAST_SHARE:
                misses["Less than 95% sharded"].append(f"{name} ({x['share']:.0%})")
    table.lines += ["", *(f"- {kind}: {', '.join(names)}." for kind, names in sorted(misses.items()))]
    table.finish(machine=f"torch {torch.__version__}, transformers {transformers.__version__}, 2 CPU ranks.")


_FAILURES = {
    "ours": "Crash, or take over 4 minutes",
    "recipe": "Left out, since the recipe gives no working model",
    "torch.compile": "Left out, since plain `torch.compile` fails too, or takes as long",
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts()), help=", ".join(parts()))
    parser.add_argument("--only", nargs="*", help="run just these, even if they have a result")
    parser.add_argument("--docs", action="store_true", help="write the results into the docs")
    options, pool = (
        parser.parse_args(namespace=harness.options),
        Pool(2, preloaded=["families", "ranks", "cp_compile.backend"]),
    )
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    RESULTS.parent.mkdir(exist_ok=True)
    for part in options.parts:
        for name in parts()[part].models:
            if name not in results.get(part, {}) if options.only is None else name in options.only:
                begin, outcome = time.monotonic(), run(pool, part, name)
                results.setdefault(part, {})[name] = outcome
                RESULTS.write_text(json.dumps(results, indent=1))
                print(f"{name} ({time.monotonic() - begin:.0f} s): {outcome}", flush=True)
    pool.close()
    write_docs(results)


if __name__ == "__main__":
    main()
