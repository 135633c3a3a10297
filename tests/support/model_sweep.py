"""Compares `attn_implementation="turnout"` with eager attention, for every text model type that transformers has.

    python tests/support/model_sweep.py [TYPE ...]

Each type is built at a tiny size with random weights, as its causal, masked and sequence-to-sequence language model and
as its base model. Nothing is downloaded. Each must match eager attention or raise an error of Turnout's: with no mask,
with padding on either side, and in a step of decoding. In a packed row, a change to one document must leave the other
as it was. The command exits with 1 if any model does otherwise.
"""

import collections
import inspect
import math
import os
import sys
import warnings
from typing import NamedTuple

if __name__ == "__main__":
    os.environ["HF_HUB_OFFLINE"] = "1"
    os.environ.setdefault("TURNOUT_BACKEND", "reference")

import torch
import transformers
from models.tiny import build, in_dtype, tiny_configs
from transformers.models.auto import modeling_auto

import turnout as tn
from turnout import ops

HEADS = {
    "causal": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "masked": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "seq2seq": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "base": modeling_auto.MODEL_MAPPING_NAMES,
}
LENGTH, SPLIT = 16, 7  # A packed row has a second document from SPLIT on.
TOKENS = torch.randint(5, 60, (2, LENGTH), generator=torch.Generator().manual_seed(0))
PLACES = torch.arange(LENGTH)
PADDINGS = {
    "no mask": None,
    "left padding": (torch.tensor([[0], [5]]) <= PLACES).long(),
    "right padding": (torch.tensor([[11], [LENGTH]]) > PLACES).long(),
}
OFFSETS = torch.tensor([0, SPLIT, LENGTH], dtype=torch.int32)
PACKINGS = {
    "position_ids": {"position_ids": torch.where(PLACES < SPLIT, PLACES, PLACES - SPLIT)[None]},
    "cu_seq_lens": {"cu_seq_lens_q": OFFSETS, "cu_seq_lens_k": OFFSETS},
    "document numbers": {"attention_mask": 1 + (PLACES[None] >= SPLIT).long()},
}
# The shapes of a row of the other inputs that a type cannot do without.
OTHER_INPUTS = {
    "bros": {"bbox": (LENGTH, 4)},
    "idefics": {"image_encoder_embeddings": (1, 4, 32), "image_attention_mask": (LENGTH, 1)},
    "lxmert": {"visual_feats": (4, 2048), "visual_pos": (4, 4)},
    "udop": {"bbox": (LENGTH, 4)},
}
# These take tokens, but do not run without an image, a sound or another model's states.
NEED_MORE_THAN_TEXT = """
    bridgetower gemma4_assistant gemma4_unified_assistant grounding-dino instructblip instructblipvideo kosmos-2
    kyutai_speech_to_text layoutlmv2 mm-grounding-dino pe_audio pe_audio_video pe_video pi0 pi05 tvp vilt
    voxtral_realtime
"""
LEAST_TOLERANCE = 0.01
NOISE_FACTOR = 3  # Turnout may be this many times further from float32 than eager attention is in 16 bits.

# The verdicts, from the best to the worst.
MATCHES, OWN, REFUSED, NOT_TEXT, BLIND, NOT_BUILT, WRONG = VERDICTS = (
    "matches",
    "matches with its own attention",
    "refused",
    "needs more than text",
    "cannot show a wrong mask",
    "not built",
    "WRONG",
)


class Result(NamedTuple):
    verdict: str
    detail: str = ""
    packing: str = ""  # "kept apart" or "refused", if the model matches


def model_classes(kind):
    """The classes of a model type that take tokens, by their head."""
    classes = {}
    for head, names in HEADS.items():
        name = names.get(kind)
        model_class = getattr(transformers, name if isinstance(name, str) else name[0], None) if name else None
        is_model = isinstance(model_class, type) and issubclass(model_class, transformers.PreTrainedModel)
        parameters = inspect.signature(model_class.forward).parameters if is_model else ()
        if "input_ids" in parameters and model_class not in classes.values():
            classes[head] = model_class
    return classes


def all_types():
    return sorted({kind for names in HEADS.values() for kind in names})


def sweep(kind, heads=tuple(HEADS)):
    """The result for each head of a model type. There is none if the type takes no tokens."""
    ops.register_with_transformers()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return {head: check_model(kind, head, each) for head, each in model_classes(kind).items() if head in heads}


@torch.no_grad()
def check_model(kind, head, model_class, implementation="turnout"):
    """The result for one class of a model type."""
    try:
        config, eager = first_that_runs(kind, head, model_class)
    except Exception as error:
        return Result(NOT_TEXT if kind in NEED_MORE_THAN_TEXT.split() else NOT_BUILT, describe(error))
    cases = cases_for(head)
    exact = {name: attempt(case, eager) for name, case in cases.items()}
    for dtype in (torch.float16, torch.bfloat16, torch.float32):  # A few models have no 16-bit form on a CPU.
        eager = in_dtype(build(model_class, config, "eager"), dtype)
        rounded = {name: attempt(case, eager) for name, case in cases.items() if exact[name] is not None}
        if rounded["no mask"] is not None:
            break
    else:
        return Result(NOT_BUILT, "eager attention gives no finite result")
    try:
        return compare(in_dtype(build(model_class, config, implementation), dtype), cases, exact, rounded)
    except tn.Error as error:
        return Result(REFUSED, describe(error))
    except Exception as error:
        return Result(WRONG, describe(error))


def first_that_runs(kind, head, model_class):
    """The first tiny config with which the model runs, and that model with eager attention."""
    errors = []
    for make_config in tiny_configs(kind):
        try:
            config = make_config()
            if head == "causal" and hasattr(config, "is_decoder"):
                config.is_decoder = True
            eager = build(model_class, config, "eager")
            run(eager, TOKENS)
            return config, eager
        except Exception as error:
            errors.append(error)
    raise errors[0]


def cases_for(head):
    """Functions of a model, by name. Each gives the outputs to compare, those of the padding included."""
    cases = {name: lambda model, mask=mask: run(model, TOKENS, attention_mask=mask) for name, mask in PADDINGS.items()}
    if head in ("causal", "seq2seq"):
        cases["decoding"] = lambda model: decode(model, None)
        cases["padded decoding"] = lambda model: decode(model, PADDINGS["left padding"])
    return cases


def compare(ours, cases, exact, rounded):
    """A case in which eager attention itself fails, in either dtype, is left out."""
    tolerances = {}
    for name, case in cases.items():
        if rounded.get(name) is not None:
            got = case(ours)
            stock = rounded[name]
            noise = 0 if torch.equal(got, stock) else distance(stock, exact[name])
            tolerances[name] = max(LEAST_TOLERANCE, NOISE_FACTOR * noise)
            error = min(distance(got, exact[name]), distance(got, stock))
            if not error < tolerances[name]:
                return Result(WRONG, f"{name}: off by {error:.3f}, where {tolerances[name]:.3f} is allowed")
    plain = run(ours, TOKENS)
    # The control: a mask that lets tokens see what they should not must move the result by more than the tolerance.
    changed = run(ours, torch.cat([TOKENS[:, :SPLIT] + 1, TOKENS[:, SPLIT:]], dim=1))
    effect = distance(later_tokens(changed), later_tokens(plain))
    if not effect > 2 * tolerances["no mask"]:
        return Result(
            BLIND, f"other tokens move a result by {effect:.3f}, for a tolerance of {tolerances['no mask']:.3f}"
        )
    # With attention of its own, a model gives the very bits that it gives under "eager".
    return check_packing(ours, OWN if torch.equal(plain, rounded["no mask"]) else MATCHES)


def check_packing(ours, verdict):
    """`verdict`, unless a change to the first of two packed documents moves the second."""
    outcomes = set()
    for name, packing in PACKINGS.items():
        row = TOKENS[:1]
        try:
            out, changed = (run(ours, tokens, **packing) for tokens in (row, row + (PLACES < SPLIT)))
        except tn.Error:
            outcomes.add("refused")
            continue
        leak = distance(later_tokens(changed), later_tokens(out))
        if out.shape[1] != LENGTH:  # A pooled output is that of a token in one document or the other.
            leak = min(leak, distance(run(ours, row + (PLACES >= SPLIT), **packing), out))
        if not leak < 2e-3:
            return Result(WRONG, f"packed by {name}: one document moves the other by {leak:.3f}")
        outcomes.add("kept apart")
    return Result(verdict, packing="refused" if "refused" in outcomes else "kept apart")


def run(model, tokens, **inputs):
    """The model's first output for these tokens."""
    torch.manual_seed(0)  # Some models draw random numbers even in evaluation mode.
    parameters = inspect.signature(model.forward).parameters
    if "decoder_input_ids" in parameters:
        inputs = {"decoder_input_ids": TOKENS[: len(tokens)].flip(1)} | inputs
    for name, shape in OTHER_INPUTS.get(model.config.model_type, {}).items():
        inputs[name] = torch.randint(0, 2, (len(tokens), *shape)).to(model.dtype)
    if hasattr(model, "get_text_features"):  # Its forward pass compares text with images or sound.
        out = model.get_text_features(input_ids=tokens, **inputs)
    else:
        out = model(input_ids=tokens, **inputs)
    while not isinstance(out, torch.Tensor):
        out = out[0]
    return out.float()


def later_tokens(out):
    return out[:, SPLIT:] if out.shape[1] == LENGTH else out


def decode(model, mask):
    """The logits of a second generated token. The first is fixed, so that rounding cannot choose another."""
    torch.manual_seed(0)
    made = model.generate(
        input_ids=TOKENS,
        attention_mask=torch.ones_like(TOKENS) if mask is None else mask,
        max_new_tokens=2,
        do_sample=False,
        num_beams=1,
        prefix_allowed_tokens_fn=lambda row, tokens: [7],
        forced_eos_token_id=None,
        decoder_start_token_id=4,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return made.logits[1].float()


def attempt(case, model):
    """The case's result, or None if it raises or is not finite."""
    try:
        result = case(model)
    except Exception:
        return None
    return result if result.isfinite().all() else None


def distance(got, want):
    """Relative to `want`. A model of speech predicts how long its output is, so even the shapes may differ."""
    return float((got - want).norm() / want.norm()) if got.shape == want.shape else math.inf


def describe(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def main(kinds):
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    by_verdict, packings = collections.defaultdict(list), collections.Counter()
    for kind in kinds or all_types():
        results = sweep(kind)
        for head, result in results.items():
            note = f"packing {result.packing}" if result.packing else result.detail
            print(f"{kind} ({head}): {result.verdict}; {note}", flush=True)
        if results:
            worst = max(results.values(), key=lambda result: VERDICTS.index(result.verdict))
            by_verdict[worst.verdict].append(kind)
            packings[worst.packing] += 1
    print(f"\n{sum(map(len, by_verdict.values()))} model types take tokens. By the worst of each one's heads:")
    for verdict in VERDICTS:
        names = "" if verdict in (MATCHES, OWN) else " ".join(by_verdict[verdict])
        print(f"{len(by_verdict[verdict]):4} {verdict}  {names}")
    print(
        f"Of those that match, {packings['kept apart']} keep packed rows apart and {packings['refused']} refuse them."
    )
    return 1 if by_verdict[WRONG] else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
