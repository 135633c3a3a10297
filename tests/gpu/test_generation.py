"""The job of examples/generate.py, with random weights, since a kit's machine may have no network."""

import pytest
import torch
from models.llama import Llama
from on_card.inputs import DEVICE
from oracles import exact_attention, relative_error

from turnout import ops

pytestmark = [pytest.mark.gpu, pytest.mark.first]


def through_turnout(q, k, v):
    return ops.flash_attn_func(q, k, v, causal=True, num_splits=0)


def eager(q, k, v):
    return exact_attention(q, k, v, causal=True, dtype=q.dtype)[0]


def test_a_model_s_logits_match_its_eager_form_s(size):
    layers, vocabulary, prompt, new_tokens = size((30, 49152, 380, 8), (3, 512, 20, 2))
    model = Llama(layers, vocabulary, DEVICE)
    tokens, logits = model.generate(torch.randint(vocabulary, [prompt], device=DEVICE), new_tokens, through_turnout)
    exact, stock = (model.logits(tokens, eager, dtype, {}) for dtype in (torch.float32, torch.bfloat16))
    # Apart, since the many logits of the prompt would hide a fault in decoding.
    for part in (slice(prompt), slice(prompt, None)):
        assert relative_error(logits[part], exact[part]) < 1.5 * relative_error(stock[part], exact[part])
