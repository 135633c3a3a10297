"""A sample of `python tests/support/model_sweep.py`: the types that have gone wrong before, and a few others."""

import random

import model_sweep
import pytest
import torch
import transformers

pytestmark = pytest.mark.usefixtures("reference")
OFFENDERS = {
    "bloom": model_sweep.OWN,  # These add the mask to scores of their own.
    "xglm": model_sweep.OWN,
    "mpt": model_sweep.OWN,
    "mpnet": model_sweep.OWN,
    "longformer": model_sweep.OWN,
    "roformer": model_sweep.OWN,
    "gpt_neo": model_sweep.OWN,  # It picks its attention class from a table.
    "splinter": model_sweep.MATCHES,  # These misstate whether they are causal.
    "pegasus_x": model_sweep.MATCHES,
    "nllb-moe": model_sweep.MATCHES,
    "recurrent_gemma": model_sweep.MATCHES,  # Its recurrence carries the padding's outputs on to real tokens.
    "diffusion_gemma": model_sweep.MATCHES,  # It names a window that it does not mean.
    "afmoe": model_sweep.MATCHES,  # It needs a contiguous output.
    "mobilebert": model_sweep.MATCHES,  # Its embedding mixes neighbouring documents.
    "inkling2_text": model_sweep.MATCHES,  # Its residual connections call attention, in float32.
    "minimax_m3_vl_text": model_sweep.MATCHES,  # It makes a mask only for the implementations that it knows.
}
LANGUAGE_MODELS = sorted(
    {kind for head in ("causal", "masked", "seq2seq") for kind in model_sweep.HEADS[head]}
    & {*model_sweep.HEADS["base"]}
)


def check_base_model(kind):
    return model_sweep.sweep(kind, heads=["base"])["base"]


@pytest.mark.parametrize("kind", OFFENDERS)
@pytest.mark.long(but="splinter")
def test_a_type_that_went_wrong_before(kind):
    result = check_base_model(kind)
    assert result.verdict == OFFENDERS[kind], result.detail


@pytest.mark.parametrize("kind", random.Random(1).sample(LANGUAGE_MODELS, 4))
def test_a_seeded_sample(kind):
    result = check_base_model(kind)
    assert result.verdict in (model_sweep.MATCHES, model_sweep.OWN, model_sweep.REFUSED), result.detail


def test_the_sweep_sees_attention_that_ignores_the_padding():
    def unpadded(module, query, key, value, attention_mask, **keywords):
        out = torch.nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
        return out.transpose(1, 2), None

    transformers.AttentionInterface.register("unpadded", unpadded)
    result = model_sweep.check_model("llama", "base", transformers.LlamaModel, "unpadded")
    assert result.verdict == model_sweep.WRONG
    assert result.detail.startswith("left padding: off by")
