"""Tiny Mamba models of transformers on our kernels in float16, against transformers' own torch code in float32."""

import copy
import subprocess
import sys

import pytest
import torch
import transformers
from listening import variants_that_run
from models.pairs import PADDINGS, TOKENS
from oracles import relative_error

import turnout as tn
from turnout import ops

pytestmark = pytest.mark.usefixtures("reference")

BASE = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 1, "initializer_range": 0.2}
BASE |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
HYBRID = BASE | {"num_hidden_layers": 2, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
MIXER = {"mamba_n_heads": 4, "mamba_d_head": 8, "mamba_n_groups": 2, "mamba_d_state": 8, "mamba_chunk_size": 8}
CONFIGS = {
    "mamba2": BASE | {"num_heads": 4, "head_dim": 8, "n_groups": 2, "state_size": 8, "chunk_size": 8},
    "bamba": HYBRID | MIXER | {"attn_layer_indices": [1]},
    "mamba": BASE | {"hidden_size": 4, "state_size": 4},
    "falcon_mamba": BASE | {"hidden_size": 4, "state_size": 4},
    "jamba": HYBRID | {"mamba_d_state": 4, "attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1},
    "falcon_h1": HYBRID
    | MIXER
    | {"num_hidden_layers": 1, "mamba_d_ssm": 32, "mamba_rms_norm": True, "mamba_norm_before_gate": True},
    "granitemoehybrid": HYBRID
    | MIXER
    | {"layer_types": ["mamba", "attention"], "num_local_experts": 0, "shared_intermediate_size": 16},
    "nemotron_h": HYBRID
    | {"hybrid_override_pattern": "M*", "head_dim": 8, "mamba_num_heads": 4, "mamba_head_dim": 8}
    | {"n_groups": 2, "ssm_state_size": 8, "chunk_size": 8},
    "zamba2": HYBRID
    | {"layers_block_type": ["mamba", "hybrid"], "n_mamba_heads": 4, "mamba_d_state": 8, "chunk_size": 8},
}
MAMBA_1 = ("mamba", "falcon_mamba", "jamba")
KINDS = [pytest.param(kind, marks=() if kind == "mamba2" else pytest.mark.long) for kind in CONFIGS]


def pair(kind, **changes):
    """A hybrid's attention is ours too."""
    ops.register_with_transformers()
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **CONFIGS[kind] | changes)
    attention = "turnout" if "num_attention_heads" in CONFIGS[kind] else "eager"
    make = transformers.AutoModelForCausalLM.from_config
    ours, eager = (make(copy.deepcopy(config), attn_implementation=name) for name in (attention, "eager"))
    for module in ours.modules():
        if isinstance(module, torch.nn.Conv1d):
            torch.nn.init.normal_(module.bias)  # It starts at zero, which would hide what padding adds.
    eager.load_state_dict(ours.half().state_dict())
    return ops.patch_mamba_layers(ours), eager


def loss_of(model, tokens=TOKENS):
    return model.train()(tokens, labels=tokens, use_cache=False).loss


@pytest.mark.parametrize("kind", KINDS)
def test_a_step_of_training(kind):
    ours, eager = pair(kind)
    with variants_that_run() as variants:
        loss = loss_of(ours)
        (loss * 64).backward()  # Scaled, as training in float16 is, so that small gradients keep their bits.
    scan = "selective_scan" if kind in MAMBA_1 else "mamba_chunk_scan"
    assert {"causal_conv1d", "causal_conv1d_backward", scan, f"{scan}_backward"} <= dict(variants).keys()

    with variants_that_run() as variants:
        wanted = loss_of(eager)
        (wanted * 64).backward()
    assert not variants
    assert loss.item() == pytest.approx(wanted.item(), rel=1e-3)
    for (name, got), want in zip(ours.named_parameters(), eager.parameters(), strict=True):
        assert relative_error(got.grad, want.grad.double()) < 2e-2, name


@pytest.mark.parametrize("kind", KINDS)
def test_generation_after_padding(kind):
    options = {"attention_mask": PADDINGS["left"].long(), "max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    with variants_that_run() as variants:
        got, want = (model.eval().generate(TOKENS, **options) for model in pair(kind))
    assert {"causal_conv1d", "causal_conv1d_update", "selective_state_update"} <= dict(variants).keys()
    assert ("gated_norm" in dict(variants)) == (kind not in MAMBA_1)
    assert torch.equal(got.sequences, want.sequences)
    assert relative_error(torch.stack(got.logits), torch.stack(want.logits).double()) < 5e-3


@pytest.mark.parametrize("case", ["plain", "padded", "adapted", pytest.param("no norm", marks=pytest.mark.long)])
def test_the_whole_layer_is_one_operator_only_where_that_changes_nothing(case):
    models = pair("falcon_h1", mamba_rms_norm=False) if case == "no norm" else pair("mamba2")
    mask = PADDINGS["left"].long() if case == "padded" else None
    results = []
    for model in models:
        if case == "adapted":
            model.backbone.layers[0].mixer.out_proj.register_forward_hook(lambda module, inputs, output: -output)
        with torch.profiler.profile() as profile:
            logits = model.train()(TOKENS, attention_mask=mask, use_cache=False).logits
        is_one_operator = "turnout::mamba_layer" in {event.name for event in profile.events()}
        assert is_one_operator == (model is models[0] and case in ("plain", "no norm"))
        results.append(logits)
    assert relative_error(results[0], results[1].double()) < 5e-3


@pytest.mark.parametrize("training", [False, True])
def test_seq_idx_keeps_packed_sequences_apart(training):
    ours, eager = pair("mamba2")
    seq_idx = (torch.arange(20) >= 7).int()[None]
    got = ours.train(training)(TOKENS[:1], seq_idx=seq_idx, use_cache=False).logits
    want = torch.cat([eager(sequence, use_cache=False).logits for sequence in TOKENS[:1].split([7, 13], 1)], 1)
    assert relative_error(got, want.double()) < 5e-3


def test_a_copy_is_patched_and_an_error_leaves_other_models_alone():
    ours, eager = pair("mamba2")
    with pytest.raises(tn.UnsupportedError, match="zxbcdt is float32"):
        loss_of(copy.deepcopy(ours).float())
    with variants_that_run() as variants:
        loss_of(eager)
    assert not variants


@pytest.mark.long
def test_a_model_is_still_patched_in_another_process(tmp_path):
    torch.save(pair("mamba2")[0].float(), tmp_path / "model.pt")
    script = "import torch; torch.load('model.pt', weights_only=False)(torch.ones(1, 3, dtype=torch.long))"
    ended = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert "mamba_chunk_scan_combined: x is float32" in ended.stderr  # Only our scan says so.


def test_what_is_refused():
    with pytest.raises(tn.ArgumentError, match="Linear has no Mamba layer of transformers"):
        ops.patch_mamba_layers(torch.nn.Linear(2, 2))
    with pytest.raises(tn.ArgumentError, match="would mix the packed sequences"):
        pair("mamba2")[0](TOKENS[:1], cu_seqlens=torch.tensor([0, 7, 20]), use_cache=False)


@pytest.mark.long
def test_compiled_and_checkpointed_layers():
    ours, _ = pair("mamba2")
    want = torch.autograd.grad(loss_of(ours), list(ours.parameters()))
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(torch.autograd.grad(loss_of(compiled), list(ours.parameters())), want)
    ours.activation_checkpointing_enable()
    torch.testing.assert_close(torch.autograd.grad(loss_of(ours), list(ours.parameters())), want)


@pytest.mark.long
def test_fifty_steps_follow_torch_s_loss_curve():
    """Both have float32 weights, and ours computes under autocast. The task is to count in steps of three."""
    ours, eager = pair("mamba2")
    curves = []
    for model in (ours.float(), eager):
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
        generator = torch.Generator().manual_seed(1)
        curves.append([])
        for _ in range(50):
            tokens = (torch.randint(50, (2, 1), generator=generator) + 3 * torch.arange(24)) % 50
            with torch.autocast("cpu", torch.bfloat16, enabled=model is ours):
                loss = loss_of(model, tokens)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            curves[-1].append(loss.item())
    got, want = torch.tensor(curves)
    assert want[-1] < want[0] / 4
    torch.testing.assert_close(got, want, rtol=0.02, atol=0)
