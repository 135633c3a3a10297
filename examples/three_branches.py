"""The whole job: compile GEMM and attention for sm80, sm86 and sm90, then run each branch from torch.

A card runs the branches that it can, and the simulator runs the rest: python three_branches.py [DIR]
"""

import os
import subprocess
import sys
import warnings

import torch

from turnout import ops

BUILDS = {
    "gemm": ["--only=dtype=bf16,a_major=k,b_major=n,size=large"],
    "attention": [
        "--only=dtype=bf16,head_dim=128,mask=causal",
        "--disable=softcap,varlen,paged_kv,append_kv,pack_gqa,split,short,v_head_dim,has_qv,dropout",
    ],
}


def errors(device: str) -> dict[str, float]:
    torch.manual_seed(0)
    a = torch.randn(300, 200, device=device, dtype=torch.bfloat16)
    b = torch.randn(200, 520, device=device, dtype=torch.bfloat16)
    q, k, v = torch.randn(3, 1, 256, 2, 128, device=device, dtype=torch.bfloat16)
    heads_first = (x.double().transpose(1, 2) for x in (q, k, v))
    exact = torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=True).transpose(1, 2)
    pairs = {
        "matmul": (ops.matmul(a, b), a.double() @ b.double()),
        "attention": (ops.flash_attn_func(q, k, v, causal=True), exact),
    }
    return {name: float((got - want).norm() / want.norm()) for name, (got, want) in pairs.items()}


def main(folder: str) -> None:
    for kernel, options in BUILDS.items():
        subprocess.run([sys.executable, "-m", "turnout", "compile", kernel, "-o", folder, *options], check=True)

    os.environ["TURNOUT_BUNDLE"] = folder
    warnings.filterwarnings("ignore", "Turnout runs CPU tensors")  # Each line below says so.
    major, minor = torch.cuda.get_device_capability() if torch.cuda.is_available() else (0, 0)
    print("\nRelative errors against float64:")
    for arch in (80, 86, 90):
        os.environ["TURNOUT_ARCH"] = str(arch)
        on_card = arch <= 10 * major + minor <= 90 and (arch != 80 or minor == 0)
        found = errors("cuda" if on_card else "cpu")
        listed = ", ".join(f"{name} {error:.1e}" for name, error in found.items())
        print(f"  sm{arch} on the {'card' if on_card else 'simulator'}: {listed}")
        if not all(error < 5e-3 for error in found.values()):
            raise SystemExit("that is more than bfloat16's rounding explains")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "build/demo")
