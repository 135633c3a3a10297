"""Runs distilgpt2 with Turnout's attention and layer norms, beside the stock model. It needs `transformers`.

With no GPU the forward pass runs on the simulator, and generation in the reference interpreter.
"""

import os

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from turnout import ops

NAME = "distilbert/distilgpt2"


class LayerNorm(torch.nn.LayerNorm):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return ops.layer_norm(x, self.weight, self.bias, self.eps)


def use_turnout(model: torch.nn.Module) -> None:
    ops.register_with_transformers()
    model.set_attn_implementation("turnout")
    for module in model.modules():
        if type(module) is torch.nn.LayerNorm:
            module.__class__ = LayerNorm


@torch.no_grad()
def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    model = AutoModelForCausalLM.from_pretrained(NAME, attn_implementation="eager").to(device)
    prompt = tokenizer("The railway switch, also called a turnout, lets a train", return_tensors="pt").to(device)
    exact, stock = model(**prompt).logits, model.half()(**prompt).logits
    use_turnout(model)
    ours, theirs = (((logits - exact).norm() / exact.norm()).item() for logits in (model(**prompt).logits, stock))
    print(f"relative error of the float16 logits: {ours:.1e} with Turnout, {theirs:.1e} in the stock model")
    assert ours < 2 * theirs
    os.environ["TURNOUT_BACKEND"] = "reference"  # Only CPU tensors read this.
    tokens = model.generate(**prompt, max_new_tokens=16, do_sample=False, pad_token_id=tokenizer.eos_token_id)
    print(tokenizer.decode(tokens[0]))


if __name__ == "__main__":
    main()
