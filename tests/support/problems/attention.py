"""A random call that needs a given variant of attention, checked sequence by sequence.

Memory that the call must not read holds NaN, and the caches must end up as they were but for the new tokens.
"""

import itertools
import math
import random

import torch
from listening import variants_that_run
from oracles import exact_attention, relative_error, rotated, torch_attention
from problems.attention_by_hand import call_by_hand

import turnout as tn
from turnout import ops

FP8 = torch.float8_e4m3fn
TORCH = {tn.f16: torch.float16, tn.bf16: torch.bfloat16, tn.e4m3: FP8}
FP8_TOLERANCE = 0.03  # A weight keeps four bits.


def bits(tensor):
    return tensor.view(torch.uint8 if tensor.dtype is FP8 else torch.int16)


class Problem:
    def __init__(self, choice, seed=0, device="cpu", scale=1):
        """`scale` stretches every length."""
        self.choice, self.random, self.device = choice, random.Random(seed), device
        self.generator, self.dtype = torch.Generator().manual_seed(seed), TORCH[choice["dtype"]]
        pick, between = self.random.choice, self.random.randint
        self.d = choice["head_dim"] - pick([0, 16])
        self.dv = choice["v_head_dim"] - pick([0, 16]) if choice["v_head_dim"] else self.d
        self.kv_heads, group = pick([(1, 3), (2, 2)] if choice["pack_gqa"] else [(1, 2), (2, 1)])
        self.heads = self.kv_heads * group
        self.page = {False: 0, "boxes": pick([128, 256]), "rows": pick([1, 16, 37])}[choice["paged_kv"]]
        longest = between(130, 140) // (group if choice["pack_gqa"] else 1)
        if choice["varlen"]:
            sizes = [(longest, between(260, 400)), (0, 9), (between(1, 9), between(1, 300)), (3, 0), (20, 7)]
            self.random.shuffle(sizes)
        else:
            unit = self.page or (16 if choice["v_colmajor"] else 1)
            sizes = [(longest, -(-between(260, 400) // unit) * unit)] * 2
        self.queries = [self.randn(n * scale, self.heads, self.d) for n, _ in sizes]
        self.keys = [self.randn(n * scale, self.kv_heads, self.d) for _, n in sizes]
        self.values = [self.randn(n * scale, self.kv_heads, self.dv) for _, n in sizes]
        self.value_queries = [self.randn(n * scale, self.heads, self.dv) for n, _ in sizes if choice["has_qv"]]
        local = [
            {"window_size": (between(0, 150), between(0, 90))},
            {"window_size": (between(130, 200), -1), "causal": True},
            {"attention_chunk": between(20, 200), "causal": pick([False, True])},
            {"attention_chunk": between(100, 200), "window_size": (between(0, 99), between(1, 50))},
        ]
        self.mask = {"none": {}, "causal": {"causal": True}, "local": pick(local)}[choice["mask"]]
        self.softcap = pick([2.0, 15.0]) * choice["softcap"]
        self.descales = [torch.rand(self.kv_heads, len(sizes), generator=self.generator).T + 0.5 for _ in "qkv"]

    def randn(self, *shape):
        return torch.randn(shape, generator=self.generator).to(self.dtype)

    def nans(self, *shape):
        return torch.full(shape, math.nan).to(self.dtype)

    def check(self):
        """Makes the call, sees that the right variant ran, and compares. Returns each sequence's output."""
        with variants_that_run() as variants:
            outs, levels = self.run()
        assert variants == [("attention", self.choice)]
        self.compare(outs, levels)
        return outs

    def run(self):
        """Each sequence's output and log-sum-exp. With nothing listening, a call like earlier ones is a warm one."""
        choice = self.choice
        options = dict(self.mask)
        if self.dtype is FP8:
            options |= zip(("q_descale", "k_descale", "v_descale"), self.descales)
        options |= {"softcap": self.softcap, "pack_gqa": choice["pack_gqa"]}
        options["num_splits"] = self.random.choice([2, 3, 19]) if choice["split"] else 1
        run = self.cached if self.page or choice["append_kv"] else self.packed if choice["varlen"] else self.dense
        return run(options)

    def call(self, function, *arguments, **options):
        """On the problem's device. Tensors that the call changes are copied back."""
        given = [*arguments, *options.values()]
        moved = [self.moved(x) if isinstance(x, torch.Tensor) else x for x in given]
        positional, keywords = moved[: len(arguments)], dict(zip(options, moved[len(arguments) :]))
        # No torch function asks for a cluster, and at head size 64 the count of queries would decide on `short`.
        # A number of splits sets `split` to true.
        if self.choice["cluster"] or self.choice["head_dim"] == 64 or self.choice["split"] == "tall":
            axes = {axis: self.choice[axis] for axis in ("cluster", "short", "split")}
            results = call_by_hand(function, positional, keywords, axes)
        else:
            results = function(*positional, **keywords)
        for original, copy in zip(arguments[1:3], moved[1:3]):
            original.copy_(copy)
        return [result.cpu() for result in results[:2]]

    def moved(self, tensor):
        if self.device == "cpu":
            return tensor
        memory = torch.empty(
            tensor.untyped_storage().nbytes() // tensor.itemsize, dtype=tensor.dtype, device=self.device
        )
        return memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).copy_(tensor)

    def compare(self, outs, levels):
        got, want, torchs = [], [], []
        for b, (out, lse, *inputs) in enumerate(zip(outs, levels, self.queries, self.keys, self.values, strict=True)):
            if self.value_queries:  # qv . v is what more channels of the queries and keys would add.
                q, k, v = inputs
                inputs = [torch.cat([q, self.value_queries[b]], -1), torch.cat([k, v], -1), v]
            inputs = [x[None] for x in inputs]
            if self.dtype is FP8:
                units = [
                    u[b].repeat_interleave(x.shape[2] // self.kv_heads)[:, None] for u, x in zip(self.descales, inputs)
                ]
                inputs = [x.double() * unit for x, unit in zip(inputs, units)]
            exact, exact_lse = exact_attention(*inputs, softcap=self.softcap, **self.mask)
            # A card's tanh is good to 2^-11, and FP8 products are summed in 13 bits.
            slack = 2e-2 if self.softcap and self.device != "cpu" else 1e-2 if self.dtype is FP8 else 2e-4
            torch.testing.assert_close(lse.double(), exact_lse[0], atol=slack, rtol=1e-5)
            assert out.dtype is (torch.bfloat16 if self.dtype is FP8 else self.dtype)
            got.append(out), want.append(exact[0])
            torchs.append(torch_attention(*inputs, softcap=self.softcap, **self.mask)[0])
        got, want, torchs = (torch.cat(parts).double() for parts in (got, want, torchs))
        if self.dtype is FP8:
            assert relative_error(got, want) < FP8_TOLERANCE
            assert (got - want).abs().max() < 0.2
        else:
            assert relative_error(got, want) <= 2 * relative_error(torchs, want)
            assert (got - want).abs().max() <= 2 * (torchs - want).abs().max()

    def dense(self, options):
        q, k, v = map(torch.stack, (self.queries, self.keys, self.values))
        if self.choice["v_colmajor"]:
            v = v.transpose(1, 3).contiguous().transpose(1, 3)
        return self.call(ops.flash_attn_func, q, k, v, return_attn_probs=True, **options, **self.qv_like(q))

    def qv_like(self, q, starts=None):
        """The keyword `qv`, if the call has one, laid out as `q` is."""
        if not self.value_queries:
            return {}
        if starts is None:
            return {"qv": torch.stack(self.value_queries)}
        qv = self.nans(*q.shape[:-1], self.dv)
        for start, own in zip(starts, self.value_queries):
            qv[start : start + len(own)] = own
        return {"qv": qv}

    def end_to_end(self, sequences, gaps=False):
        """The tensor, where each sequence starts, and how much of each is used."""
        pieces = [torch.cat([x, self.nans(self.random.randint(0, 5) * gaps, *x.shape[1:])]) for x in sequences]
        return torch.cat(pieces), ints(itertools.accumulate(map(len, pieces), initial=0)), ints(map(len, sequences))

    def apart(self, out, lse, starts):
        rows = [slice(start, start + len(x)) for start, x in zip(starts, self.queries)]
        return [out[part] for part in rows], [lse[:, part] for part in rows]

    def packed(self, options):
        gaps = self.random.random() < 0.5
        q, cu_q, used_q = self.end_to_end(self.queries, gaps)
        pairs = [torch.cat(pair, -1) for pair in zip(self.keys, self.values)]
        kv, cu_k, used_k = self.end_to_end(pairs, gaps)
        lengths = (cu_q, cu_k, int(used_q.max()), int(used_k.max()), *(used_q, used_k) * gaps)
        k, v = kv.split([self.d, self.dv], -1)
        options |= self.qv_like(q, cu_q)
        results = self.call(ops.flash_attn_varlen_func, q, k, v, *lengths, return_attn_probs=True, **options)
        return self.apart(*results, cu_q)

    def cached(self, options):
        varlen, batch, chance = self.choice["varlen"], len(self.keys), self.random.random
        q = torch.stack(self.queries) if not varlen else None
        pads = (
            [self.random.randint(0, 70) for _ in range(batch)]
            if varlen and self.page < 128 and chance() < 0.5
            else None
        )
        rows = self.random.sample(range(batch + 2), batch) if varlen and chance() < 0.5 else None
        added = [min(len(k), self.random.choice([0, 1, 1, 30])) * self.choice["append_kv"] for k in self.keys]
        firsts = pads or [0] * batch
        filled = [first + len(k) - n for first, k, n in zip(firsts, self.keys, added)]
        room = max(first + len(k) for first, k in zip(firsts, self.keys)) + 11 * varlen
        if varlen:
            q, cu_q, _ = self.end_to_end(self.queries)
            options |= {"cu_seqlens_q": cu_q, "cache_seqlens": ints(filled)}
            options |= {"cache_leftpad": pads and ints(pads), "cache_batch_idx": rows and ints(rows)}
        options |= self.qv_like(q, cu_q if varlen else None)
        if self.choice["append_kv"]:
            options |= self.appended(added, filled, room)

        count, size = batch + 2 * bool(rows), self.page or room
        table = torch.randperm(count * -(-room // size), generator=self.generator).view(count, -1)
        table = table if self.page else torch.arange(count)[:, None]
        before, after = (self.empty_caches(table.numel(), size) for _ in range(2))
        for b, row in enumerate(rows or range(batch)):
            at = firsts[b] + torch.arange(len(self.keys[b]))
            for caches, kept in ((before, len(at) - added[b]), (after, len(at))):
                for cache, tokens in zip(caches, (self.keys[b], self.values[b])):
                    bits(cache)[table[row, at[:kept] // size], at[:kept] % size] = bits(tokens[:kept])
            if self.page:  # Entries that no token needs may hold anything.
                table[row, -(-(firsts[b] + len(at)) // size) :] = self.random.choice([-1, 0, 2**31 - 1])
        options["page_table"] = table.int() if self.page else None
        out, lse = self.call(ops.flash_attn_with_kvcache, q, *before, return_softmax_lse=True, **options)
        for got, want in zip(before, after):  # A rotation may round the other way.
            torch.testing.assert_close(
                got.float(), want.float(), rtol=torch.finfo(self.dtype).eps, atol=1e-6, equal_nan=True
            )
        return self.apart(out, lse, cu_q) if varlen else (out, lse)

    def empty_caches(self, rows, size):
        """With `qv` they are two views of one latent cache, as in MLA."""
        if not self.value_queries:
            return [self.nans(rows, size, self.kv_heads, channels) for channels in (self.d, self.dv)]
        v, k = self.nans(rows, size, self.kv_heads, self.dv + self.d).split([self.dv, self.d], -1)
        return [k, v]

    def appended(self, added, filled, room):
        """The new tokens are each sequence's last. The sequences become what rotary embedding makes them."""
        (k, starts, _), (v, _, _) = (
            self.end_to_end([x[len(x) - n :] for x, n in zip(sequences, added)])
            for sequences in (self.keys, self.values)
        )
        options = {"k": k, "v": v, "cu_seqlens_k_new": starts}
        if self.random.random() < 0.2:
            return options
        interleaved, half = self.random.random() < 0.5, self.random.choice([8, self.d // 16 * 8])
        angles = 6.3 * torch.rand(room + max(map(len, self.queries)) + 50, half, generator=self.generator)
        cos, sin = angles.cos().to(self.dtype), angles.sin().to(self.dtype)
        if self.random.random() < 0.3:
            options["rotary_seqlens"] = ints(filled := [self.random.randint(0, 50) for _ in filled])
        for b, (n, origin) in enumerate(zip(added, filled)):
            steps = torch.arange(len(self.queries[b])) * bool(self.mask)
            self.queries[b] = rotated(self.queries[b], cos, sin, origin + steps, interleaved)
            old, new = self.keys[b].split([len(self.keys[b]) - n, n])
            self.keys[b] = torch.cat([old, rotated(new, cos, sin, origin + torch.arange(n), interleaved)])
        return options | {"rotary_cos": cos, "rotary_sin": sin, "rotary_interleaved": interleaved}


def ints(values):
    return torch.tensor(list(values), dtype=torch.int32)
