"""One training step of a transformers model under each library. A step returns the loss and every gradient."""

import copy
import importlib.util

import harness
import peers
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, MistralConfig, MistralForCausalLM
from transformers.models.mistral.modeling_mistral import repeat_kv


def llama(device, layers=2, vocabulary=8192, window=None):
    """Mistral is Llama with an optional window."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 688, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = MistralConfig(
        vocab_size=vocabulary, num_hidden_layers=layers, sliding_window=window, use_cache=False, **sizes
    )
    return MistralForCausalLM(config).to(device, torch.bfloat16 if device.type == "cuda" else torch.float32)


def batch(length, device, is_packed=False, rows=1):
    """Token ids and positions. Positions that restart make transformers mask by document."""
    index = torch.arange(length)
    document = harness.documents(length, length // 16) if is_packed else torch.zeros_like(index)
    ids = torch.randint(8192, (rows, length), generator=torch.Generator().manual_seed(length))
    return ids.to(device), (index - torch.searchsorted(document, document))[None].to(device)


def results(model, loss):
    return [loss.detach(), *torch.autograd.grad(loss, [x for x in model.parameters() if x.requires_grad])]


def _summed(tensors):
    flat = torch.cat([x.flatten().float() for x in tensors])
    dist.all_reduce(flat)
    return [part.view(x.shape) for part, x in zip(flat.split([x.numel() for x in tensors]), tensors)]


def whole_batch(model):
    """For one device, and for us."""
    return lambda ids, positions: results(model, model(input_ids=ids, labels=ids, position_ids=positions).loss)


def ours(model, **options):
    return whole_batch(torch.compile(model, backend="cp", dynamic=True, options={"strict": True} | options))


def one_rank(model):
    """Our backend on a group of one. It returns the loss alone, so that its head is chunked too."""

    @torch.compile(backend="cp", dynamic=True, options={"mesh": dist.new_subgroups(1)[0]})
    def loss(ids, positions):
        return model(input_ids=ids, labels=ids, position_ids=positions).loss

    return lambda ids, positions: results(model, loss(ids, positions))


_attention = {}


@torch.compiler.disable
def _attend(module, q, k, v, mask, **_):
    return _attention["current"](q, k, v).transpose(1, 2), None


def _ring(q, k, v):
    return peers.Ring.apply(q, *(repeat_kv(x, q.shape[1] // x.shape[1]) for x in (k, v)))


def pytorch(model, attention=_ring, compiles=False, checkpoints=False):
    """PyTorch's recipe: shard ids, positions and shifted labels, patch attention, and sum the gradients.

    With `checkpoints`, each layer is under one, and so is each chunk of 256 tokens of the head and its loss.
    """
    AttentionInterface.register("sharded", _attend)
    model = copy.deepcopy(model)
    model.set_attn_implementation("sharded")
    for layer in model.model.layers if compiles else ():
        layer.forward = torch.compile(layer.forward, dynamic=True)
    if checkpoints:
        model.train().gradient_checkpointing_enable()

    def head(hidden, labels):
        return F.cross_entropy(model.lm_head(hidden).flatten(0, 1).float(), labels.flatten(), reduction="sum")

    head = torch.compile(head, dynamic=True) if compiles else head

    def total(hidden, labels):
        if not checkpoints:
            return head(hidden, labels)
        chunks = zip(hidden.split(256, 1), labels.split(256, 1))
        return sum(checkpoint(head, *chunk, use_reentrant=False) for chunk in chunks)

    def step(ids, positions, labels=None):
        _attention["current"] = attention
        mine = peers.positions(ids.shape[1], dist.get_rank(), ids.device)
        labels = F.pad((ids if labels is None else labels)[:, 1:], (0, 1), value=-100)
        hidden = model.model(input_ids=ids[:, mine], position_ids=positions[:, mine]).last_hidden_state
        return _summed(results(model, total(hidden, labels[:, mine]) / (labels >= 0).sum()))

    return step


class _ForAutoSP(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, labels, positions, padding):
        return self.model(input_ids=ids, labels=labels, position_ids=positions, attention_mask=padding).loss


def autosp(model):
    """DeepSpeed's backend, as its engine would call it. None if DeepSpeed is not installed."""
    if not importlib.util.find_spec("deepspeed"):
        return None
    import deepspeed
    from deepspeed.compile.passes.sp_compile import apply_autosp, prepare_autosp_inputs

    deepspeed.init_distributed(dist.get_backend(), verbose=False)

    def backend(module, inputs):
        apply_autosp(module, inputs, sp_size=dist.get_world_size(), dp_size=1)
        return torch._inductor.compile(module, inputs)

    model = _ForAutoSP(copy.deepcopy(model))
    compiled = torch.compile(model, backend=backend, fullgraph=True)

    def step(ids, positions):
        inputs = prepare_autosp_inputs(ids.clone(), ids.clone(), positions.clone(), torch.ones_like(ids))
        loss, *grads = results(model, compiled(*inputs))
        return [loss, *_summed(grads)]

    return step
