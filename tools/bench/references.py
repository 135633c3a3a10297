"""Hand-written CuTe schedules as contenders, through the `launch.py` and `schedules.py` of their built folder."""

import importlib
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from turnout.tools.bench.contenders import Contender
from turnout.tools.bench.problems import Attention, Gemm, Problem
from turnout.tools.bench.training import Backward


class References:
    def __init__(self, folder: Path, branches: Sequence[str]) -> None:
        sys.path.append(str(folder))
        self.launch, self.schedules = map(importlib.import_module, ("launch", "schedules"))
        self.branches = branches

    def contenders(self, problem: Problem) -> list[Contender]:
        if type(problem) is Gemm:
            return self._gemm(problem)
        if isinstance(problem, Backward):
            return self._backward(problem)
        return self._attention(problem) if type(problem) is Attention else []

    def _wanted(self, *rivals: str) -> tuple[str, ...]:
        return tuple(branch for branch in self.branches if branch in rivals)

    def _gemm(self, problem: Gemm) -> list[Contender]:
        tensors, found = (problem.a, problem.b, problem.c), []
        for cluster in (1, 2):
            if rivals := self._wanted("sm90"):
                found.append(Contender(f"cluster{cluster}", self.launch.gemm(*tensors, cluster), rivals=rivals))
        for plan in self.schedules.AMPERE_GEMM:
            if rivals := self._wanted("sm80" if plan.bn == 256 else "sm86"):  # The wide tile does not fit sm86.
                found.append(Contender(_short(plan.name), self.launch.ampere_gemm(plan, *tensors), rivals=rivals))
        return found

    def _backward(self, problem: Backward) -> list[Contender]:
        forward, rivals = problem.forward, self._wanted("sm90")
        if forward.d != 128 or not rivals:
            return []
        q, k, v, out, *rest = (
            x.transpose(1, 2) for x in (*problem.inputs, forward.out, problem.dout, *problem.outputs)
        )
        name = "backward_causal" if forward.causal else "backward_full"
        return [Contender("128x64", self.launch.backward(name, q, k, v, out, forward.lse, *rest), rivals=rivals)]

    def _attention(self, problem: Attention) -> list[Contender]:
        self.counter = torch.zeros(1, dtype=torch.int32, device="cuda")  # A bound call keeps only its address.
        views = [tensor.transpose(1, 2) for tensor in (problem.q, problem.k, problem.v, problem.out)]
        hopper, ampere = (
            [plan for plan in plans if (plan.d, plan.causal) == (problem.d, problem.causal)]
            for plans in (self.schedules.ATTENTION, self.schedules.AMPERE)
        )
        entries = [(plan, self.launch.attention, self._wanted("sm90")) for plan in hopper]
        for plan in ampere:  # sm80 runs two blocks of few warps, and sm86 has room for one, of many.
            warps = [other.warps for other in ampere]
            suited = [branch for branch, pick in (("sm80", min), ("sm86", max)) if plan.warps == pick(warps)]
            entries.append((plan, self.launch.ampere_attention, self._wanted(*suited)))
        return [
            Contender(_short(plan.name), bind(plan, *views, problem.lse, self.counter), rivals=rivals)
            for plan, bind, rivals in entries
            if rivals
        ]


def _short(name: str) -> str:
    return name.rpartition("_")[2]
