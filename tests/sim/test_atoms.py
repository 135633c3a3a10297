"""Fragments and swizzles against data/atoms.jsonl, which holds layouts printed by CuTe's C++ headers."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn
from simulator.harness import Boxes, aligned, run

ATOMS = [json.loads(line) for line in (Path(__file__).parent / "data" / "atoms.jsonl").read_text().splitlines()]
TYPES = {"f32": np.float32, "f16": np.float16, "bf16": bfloat16, "e4m3": float8_e4m3fn}


def atoms(kind, prefix=""):
    rows = [row for row in ATOMS if row["kind"] == kind and row["name"].startswith(prefix)]
    return pytest.mark.parametrize("atom", rows, ids=[row["name"] for row in rows])


def numbers(text):
    return [int(n) for n in re.findall(r"\d+", text)]


def table(layout, rows):
    """A layout's values by (first mode, second mode)."""
    shape, stride = map(numbers, layout.split(":"))
    return np.dot(stride, np.unravel_index(np.arange(np.prod(shape)), shape, order="F")).reshape(-1, rows).T


def vector(first, count):
    return "{" + ", ".join(f"r{first + i}" for i in range(count)) + "}"


def transfer(opcode, first, count, argument):
    """Moves each thread's own row of an array to or from registers."""
    operands = [(f"r{first + i}", f"[d0+{4 * i}]")[:: 1 if opcode == "ld" else -1] for i in range(count)]
    return f"mad.wide.u32 d0, tid, {4 * count}, {argument};" + "".join(f"{opcode}.b32 {a}, {b};" for a, b in operands)


def problem(atom, threads):
    """A, B and C of small integers, their types, and the fragments of A, C and A @ B.T + C."""
    m, n, k = numbers(atom["Shape_MNK"])
    result, source = (name.lower() for name in re.findall(r"BF16|F16|F32|E4M3", atom["name"])[:2])
    a, b, c = (np.random.default_rng(i).integers(-4, 5, shape) for i, shape in enumerate([(m, k), (n, k), (m, n)]))

    def fragment(matrix, layout, name):
        return aligned(matrix.ravel("F")[table(atom[layout], threads)], TYPES[name])

    return a, b, c, result, source, fragment


@atoms("mma", "SM80")
def test_mma(atom):
    a, b, c, result, source, fragment = problem(atom, 32)
    count, out = 4 if result == "f32" else 2, fragment(c, "CLayout", result)
    body = f"""{transfer("ld", 0, 4, "arg0")} {transfer("ld", 4, 2, "arg1")} {transfer("ld", 6, count, "arg2")}
        mma.sync.aligned.m16n8k16.row.col.{result}.{source}.{source}.{result}
            {vector(10, count)}, {vector(0, 4)}, {vector(4, 2)}, {vector(6, count)};
        {transfer("st", 10, count, "arg2")}"""
    run(body, fragment(a, "ALayout", source), fragment(b, "BLayout", source), out)
    assert out.tolist() == fragment(a @ b.T + c, "CLayout", result).tolist()


def test_mma_of_depth_8_is_half_of_one_of_depth_16():
    a, b, c, _, _, fragment = problem(ATOMS[1], 32)
    out, half = fragment(c, "CLayout", "f32"), "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32"
    body = f"""{transfer("ld", 0, 4, "arg0")} {transfer("ld", 4, 2, "arg1")} {transfer("ld", 6, 4, "arg2")}
        {half} {vector(6, 4)}, {vector(2, 2)}, {{r5}}, {vector(6, 4)}; {transfer("st", 6, 4, "arg2")}"""
    run(body, fragment(a, "ALayout", "f16"), fragment(b, "BLayout", "f16"), out)
    assert out.tolist() == fragment(a[:, 8:] @ b[:, 8:].T + c, "CLayout", "f32").tolist()


@atoms("mma", "SM90")
def test_wgmma(atom):
    a, b, c, _, source, fragment = problem(atom, 128)
    (n, k), out = b.shape, fragment(c, "CLayout", "f32")
    # With no swizzle, B is tiles of 8 rows by 16 bytes: 128 bytes apart along K, and 256 along N.
    tiles = aligned(b.reshape(n // 8, 8, 2, k // 2).swapaxes(1, 2), TYPES[source])
    body = f"""setp.lt.u32 p0, tid, {2 * n}; mad.wide.u32 d1, tid, 16, arg1; mad.lo.u32 r38, tid, 16, base;
        @p0 cp.async.cg.shared.global [r38], [d1], 16; cp.async.wait_all; fence.proxy.async; bar.sync 0;
        {transfer("ld", 0, 4, "arg0")} {transfer("ld", 4, n // 2, "arg2")}
        shr.u32 r38, base, 4; or.b32 r38, r38, {8 << 16}; mov.b64 d1, {{r38, 16}};
        wgmma.fence.sync.aligned;
        wgmma.mma_async.sync.aligned.m64n{n}k{k}.f32.{source}.{source}
            {vector(4, n // 2)}, {vector(0, 4)}, d1, 1, -1, 1{", 0" if k == 16 else ""};
        wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;
        {transfer("st", 4, n // 2, "arg2")}"""
    run(body, fragment(a, "ALayout", source), tiles, out, threads=128, shared=2048)
    assert out.tolist() == fragment(c - a @ b.T, "CLayout", "f32").tolist()


@pytest.mark.parametrize("count", [1, 2, 4])
@atoms("copy")
def test_matrix_moves(atom, count):
    """x1 and x2 move the first tiles of x4. Lanes past those may hold any address."""
    source, target = (aligned(table(atom[side], 32), np.uint16) for side in ("ValLayoutSrc", "ValLayoutDst"))
    out = aligned(np.zeros_like(source))
    opcode = atom["instruction"].replace(".x4", f".sync.aligned.m8n8.x{count}") + ".shared.b16"
    body = f"""{transfer("ld", 0, 4, "arg0")} mad.lo.u32 r9, tid, 16, base;
        setp.lt.u32 p0, tid, {8 * count}; selp.b32 r8, r9, 3, p0;"""
    if opcode.startswith("ld"):
        body += f"st.shared.v4.b32 [r9], {vector(0, 4)}; bar.sync 0; {opcode} {vector(4, count)}, [r8];"
    else:
        body += f"{opcode} [r8], {vector(0, count)}; bar.sync 0; ld.shared.v4.b32 {vector(4, 4)}, [r9];"
    run(body + transfer("st", 4, 4, "arg1"), source, out)
    moved = target < 64 * count
    assert out[moved].tolist() == target[moved].tolist()
    assert (out[~moved] == 0x7FFF).all()


@atoms("smem")
def test_tma_swizzles(atom):
    """A box is loaded through the map and stored as plain bytes, and then stored through the map."""
    bits, low, shift = numbers(atom["swizzle"])
    offsets = 2 * table(atom["layout"], 8)
    offsets = np.concatenate([offsets, offsets + 2 * offsets.size])
    offsets ^= offsets >> shift & (1 << bits) - 1 << low
    source = aligned(np.arange(offsets.size).reshape(offsets.shape), np.float16)
    raw, back, size = aligned(np.zeros(source.size), np.float16), aligned(np.zeros_like(source)), source.nbytes
    body = f"""mbarrier.init.shared.b64 [smem+2048], 1; mbarrier.arrive.expect_tx.shared.b64 _, [smem+2048], {size};
        cp.async.bulk.tensor.2d.shared::cta.global.mbarrier::complete_tx::bytes [smem], [arg0, {{0, 0}}], [smem+2048];
        WAIT: mbarrier.try_wait.parity.shared.b64 p0, [smem+2048], 0; @!p0 bra WAIT;
        cp.async.bulk.global.shared::cta.bulk_group [arg1], [smem], {size};
        cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [arg2, {{0, 0}}], [smem];
        cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"""
    first, last = (Boxes(x, source.shape[::-1], 16 << bits if bits else 0) for x in (source, back))
    run(body, first, raw, last, threads=1, shared=2056)
    assert raw[offsets // 2].tolist() == back.tolist() == source.tolist()
