"""Tiny random models with `attn_implementation="turnout"`, against eager attention in float32."""

import copy
import runpy
from pathlib import Path
from unittest import mock

import pytest
import torch
from oracles import relative_error

import turnout as tn
from turnout import ops
from turnout.ops import _transformers
from turnout.ops._transformers_masks import find_runs

SMALL = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 16}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2, "pad_token_id": 0}
MODELS = {
    "llama": SMALL,
    "mistral": SMALL | {"sliding_window": 5},
    "gemma2": SMALL | {"sliding_window": 7, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 4},
    "gpt_oss": SMALL | {"sliding_window": 6, "num_local_experts": 1, "num_experts_per_tok": 1},  # sinks
    "llama4_text": SMALL | {"attention_chunk_size": 6, "moe_layers": [], "intermediate_size_mlp": 32},
    "gpt2": {"vocab_size": 50, "n_embd": 32, "n_layer": 2, "n_head": 2, "bos_token_id": 1, "eos_token_id": 1},
    "bert": SMALL | {"attention_probs_dropout_prob": 0.0},
    "t5": {"vocab_size": 50, "d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 1, "num_heads": 2},
}
TOKENS = torch.randint(2, 50, (2, 20), generator=torch.Generator().manual_seed(0))
PADDINGS = {
    "none": torch.ones(2, 20),
    "left": torch.arange(20) >= torch.tensor([[0], [7]]),
    "right": torch.arange(20) < torch.tensor([[13], [20]]),
    "holes": (torch.arange(20) % torch.tensor([[7], [30]])) != 3,
}
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


@pytest.fixture(autouse=True)
def reference(monkeypatch):
    monkeypatch.setenv("TURNOUT_BACKEND", "reference")


def pair(kind):
    """Ours in float16, and the same weights with eager attention."""
    import transformers

    ops.register_with_transformers()
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **MODELS[kind])
    auto = transformers.AutoModel if kind in ("bert", "t5") else transformers.AutoModelForCausalLM
    ours, eager = (auto.from_config(copy.deepcopy(config), attn_implementation=name) for name in ("turnout", "eager"))
    eager.load_state_dict(ours.half().state_dict())
    return ours.eval(), eager.eval()


def compare(kind, real=None, trains=True, **inputs):
    """The outputs at real tokens, and the gradient of the embeddings. A mask in memory has no backward pass."""
    found = []
    for model in pair(kind):
        with mock.patch.object(_transformers, "biased", side_effect=_transformers.biased) as biased:
            out = model(**{"input_ids": TOKENS} | inputs)[0][... if real is None else real.bool()].float()
        assert not (trains and biased.called)
        pull = torch.randn(out.shape, generator=torch.Generator().manual_seed(1))
        found.append((out, *(torch.autograd.grad(out, model.get_input_embeddings().weight, pull) if trains else ())))
    for got, want in zip(*found):
        assert relative_error(got, want.double()) < 1.5e-2


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("kind", list(MODELS)[:-1])
def test_padded_batches_windows_chunks_caps_and_sinks(kind, padding):
    compare(kind, PADDINGS[padding], trains=padding != "holes", attention_mask=PADDINGS[padding].long())


def test_a_position_bias_and_cross_attention():
    compare("t5", trains=False, attention_mask=PADDINGS["right"].long(), decoder_input_ids=TOKENS[:, :6])


@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_packed_rows(kind):
    places = torch.cat([torch.arange(n) for n in (9, 1, 10, 4, 16)]).view(2, 20)
    compare(kind, position_ids=places, use_cache=False)


def test_packed_rows_that_come_only_with_their_starts():
    (ours, eager), starts = pair("llama"), torch.tensor([0, 8, 20])
    got = ours(TOKENS[:1], cu_seq_lens_q=starts, cu_seq_lens_k=starts).logits
    want = torch.cat([eager(part).logits for part in TOKENS[:1].split([8, 12], dim=1)], dim=1)
    assert relative_error(got, want.double()) < 1e-2


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize(("kind", "padding"), [("llama", "none"), ("llama", "left"), ("gpt_oss", "left")])
def test_cached_generation(kind, padding, cache):
    (ours, eager), mask = pair(kind), PADDINGS[padding].long()
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True, "eos_token_id": None}
    made = ours.generate(TOKENS, attention_mask=mask, max_new_tokens=4, cache_implementation=cache, **options)
    mask = torch.nn.functional.pad(mask, (0, 4), value=1)
    want = eager(made.sequences, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0)).logits
    assert relative_error(torch.stack(made.logits, 1), want[:, 19:23].double()) < 1e-2


def test_dropout_and_float32_are_refused_by_name():
    with pytest.raises(tn.Error, match=r"has no dropout, and the model asks for 0\.1"):
        pair("gpt2")[0].train()(TOKENS)
    with pytest.raises(tn.Error, match="the model is in float32"):
        pair("llama")[0].float()(TOKENS)


def test_runs_are_found_only_where_they_give_back_the_mask():
    generator, found = torch.Generator().manual_seed(0), 0
    for _ in range(300):
        own, key, real = torch.arange(4) + 2, torch.arange(7), torch.rand((2, 4), generator=generator) < 0.9
        first = torch.minimum((torch.randint(-4, 4, (2, 4), generator=generator)).clamp(min=0).cumsum(1), own)
        seen = (key >= first[..., None]) & (key <= own[:, None])
        if runs := find_runs(seen, own, real):
            rebuilt, found = torch.zeros(8, 14, dtype=torch.bool), found + 1
            for q, k, queries, keys in zip(*(each.tolist() for each in runs[:4])):
                band = torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries)
                rebuilt[q : q + queries, k : k + keys] = band.triu(keys - queries - runs.left if runs.left >= 0 else -9)
            assert torch.equal(rebuilt, torch.block_diag(*(seen & real[..., None])))
    assert 10 < found < 290


def test_the_gpt2_example_s_swap_on_the_simulator(monkeypatch):
    monkeypatch.delenv("TURNOUT_BACKEND")
    model = pair("gpt2")[1]
    want = model(TOKENS).logits
    runpy.run_path(str(Path(__file__).parents[2] / "examples/gpt2.py"))["use_turnout"](model.half())
    with mock.patch.object(tn.Kernel, "__call__", autospec=True, side_effect=tn.Kernel.__call__) as launch:
        got = model(TOKENS).logits
    assert sorted(call.args[0].__name__ for call in launch.call_args_list) == ["attention"] * 2 + ["layer_norm"] * 5
    assert relative_error(got, want.double()) < 3e-3
