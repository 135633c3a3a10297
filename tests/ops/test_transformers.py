"""Tiny random models with `attn_implementation="turnout"`, against eager attention in float32."""

import runpy
from unittest import mock

import pytest
import torch
from checkout import ROOT
from models.pairs import MODELS, PADDINGS, TOKENS, assert_close, pair, with_gradient
from oracles import relative_error

import turnout as tn

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


@pytest.fixture(autouse=True)
def reference(monkeypatch):
    monkeypatch.setenv("TURNOUT_BACKEND", "reference")


def compare(kind, real=..., trains=True, **inputs):
    """The outputs at the tokens `real`, and the gradient of the embeddings."""
    found = []
    for model in pair(kind):
        out = model(**{"input_ids": TOKENS} | inputs)[0][real]
        found.append(with_gradient(model, out) if trains else [out])
    assert_close(*found)


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("kind", list(MODELS)[:-1])
@pytest.mark.long(but="left")
def test_padded_batches_windows_chunks_caps_and_sinks(kind, padding):
    mask = PADDINGS[padding]
    trains = padding != "holes" or kind == "gpt_oss"  # Under holes, every model runs the same kernel with a bias.
    compare(kind, mask.bool(), trains=trains, attention_mask=mask.long())


@pytest.mark.parametrize("kind", ["llama", "gpt_oss"])
def test_padding_that_sees_no_key_gets_what_eager_attention_gives(kind):
    compare(kind, ~PADDINGS["left"], trains=False, attention_mask=PADDINGS["left"].long())


@pytest.mark.parametrize("kind", ["llama", "mistral", "bert"])
def test_padding_on_the_right_sees_the_tokens_before_it(kind):
    """A loss may cover it, and `generate` reads its logits."""
    compare(kind, attention_mask=(torch.arange(20) < torch.tensor([[17], [18]])).long())


@pytest.mark.parametrize("least", [-torch.inf, torch.finfo(torch.float32).min])
def test_a_caller_s_own_mask_trains(least):
    """A prefix that sees itself whole, and then causal tokens. Positions that restart are no packing beside it."""
    seen = (torch.arange(20) <= torch.arange(20)[:, None]) | (torch.arange(20) < 6)
    compare("llama", attention_mask=torch.where(seen, 0.0, least)[None, None], position_ids=torch.arange(20)[None] % 9)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_mask_that_is_written_between_layers_is_read_again(mode):
    def hide_a_key(layer, args, keywords):
        keywords["attention_mask"][..., 9:, 8] = -torch.inf

    mask, found = PADDINGS["right"].long(), []
    for model in pair("llama"):
        model.model.layers[1].register_forward_pre_hook(hide_a_key, with_kwargs=True)
        with mode():
            found.append([model(TOKENS, attention_mask=mask).logits])
    assert_close(*found)


def test_a_position_bias_and_cross_attention():
    compare("t5", attention_mask=PADDINGS["right"].long(), decoder_input_ids=TOKENS[:, :6])


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize(("kind", "padding"), [("llama", "none"), ("llama", "left"), ("gpt_oss", "left")])
def test_cached_generation(kind, padding, cache):
    (ours, eager), mask = pair(kind), PADDINGS[padding].long()
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True, "eos_token_id": None}
    made = ours.generate(TOKENS, attention_mask=mask, max_new_tokens=4, cache_implementation=cache, **options)
    mask = torch.nn.functional.pad(mask, (0, 4), value=1)
    want = eager(made.sequences, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0)).logits
    assert relative_error(torch.stack(made.logits, 1), want[:, 19:23].double()) < 1e-2


def test_float32_is_refused_by_name():
    with pytest.raises(tn.Error, match="the model is in float32"):
        pair("llama")[0].float()(TOKENS)


def test_the_gpt2_example_s_swap_on_the_simulator(monkeypatch):
    monkeypatch.delenv("TURNOUT_BACKEND")
    model = pair("gpt2")[1]
    want = model(TOKENS).logits
    runpy.run_path(str(ROOT / "examples/gpt2.py"))["use_turnout"](model.half())
    with mock.patch.object(tn.Kernel, "__call__", autospec=True, side_effect=tn.Kernel.__call__) as launch:
        got = model(TOKENS).logits
    assert sorted(call.args[0].__name__ for call in launch.call_args_list) == ["attention"] * 2 + ["layer_norm"] * 5
    assert relative_error(got, want.double()) < 3e-3
