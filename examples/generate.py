"""A pretrained model generates through Turnout's compiled attention, which a bundle serves with no compiler.

Its logits are then compared with those of the model's own eager attention, on the same tokens. With no card, the sm90
code runs on the simulator, at some seconds a token. It needs `transformers`, and downloads the model on first use.
"""

import argparse
import os
import subprocess
import sys
import warnings

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from turnout import ops

PROMPT = "A railway switch, also called a turnout, lets a train"


def build_bundle(folder: str, arch: str, head_size: int) -> None:
    """In a process of its own, as it might be on another machine."""
    selection = [
        f"--arch={arch}",
        f"--only=dtype=bf16,head_dim={head_size},mask=causal",
        "--enable=pack_gqa,split",  # for heads that share their keys, and for decoding from a long cache
        "--disable=softcap,varlen,paged_kv,append_kv,v_head_dim,has_qv,dropout",
    ]
    subprocess.run([sys.executable, "-m", "turnout", "compile", "attention", "-o", folder, *selection], check=True)


def own_branch() -> str:
    """The card's, or the simulator's."""
    capability = torch.cuda.get_device_capability() if torch.cuda.is_available() else (9, 0)
    return {(9, 0): "sm90", (8, 0): "sm80", (8, 7): "sm80"}.get(capability, "sm86")


def relative_error(got: torch.Tensor, want: torch.Tensor) -> float:
    return float((got.float() - want).norm() / want.norm())


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name on the hub, or a folder")
    parser.add_argument("--tokens", type=int, default=4, help="how many to generate")
    parser.add_argument("--bundle", default="build/generate", help="the folder to build the bundle in")
    arguments = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.bfloat16).to(device)
    config = model.config
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    build_bundle(arguments.bundle, own_branch(), head_size)
    os.environ["TURNOUT_BUNDLE"] = arguments.bundle
    warnings.filterwarnings("ignore", "Turnout runs CPU tensors")  # A line below says so.

    ops.register_with_transformers()
    model.set_attn_implementation("turnout")
    prompt = tokenizer(PROMPT, return_tensors="pt").to(device)
    generated = model.generate(
        **prompt,
        max_new_tokens=arguments.tokens,
        do_sample=False,
        pad_token_id=tokenizer.eos_token_id,
        return_dict_in_generate=True,
        output_logits=True,
    )
    logits = torch.cat([model(**prompt).logits[0, :-1], *generated.logits])  # After each token, in both passes.
    print(f"\nThrough the {own_branch()} attention, on the {'card' if device == 'cuda' else 'simulator'}:")
    print(f"  {tokenizer.decode(generated.sequences[0])}")

    model.set_attn_implementation("eager")
    fed = generated.sequences[:, :-1]
    stock = model(fed).logits[0]
    exact = model.float()(fed).logits[0]
    ours, theirs = relative_error(logits, exact), relative_error(stock, exact)
    print(f"Against float32, the error of the bfloat16 logits: {ours:.1e} with Turnout, {theirs:.1e} in eager form")
    print(f"The compiler was loaded: {'turnout.lowering' in sys.modules}")
    if not ours < 2 * theirs:
        raise SystemExit("that is more than bfloat16's rounding explains")


if __name__ == "__main__":
    main()
