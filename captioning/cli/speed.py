"""Times one op on the fused backends and on the reference, for `bench` and `demo`."""

import functools
from collections.abc import Sequence

import torch

from gridlstm._diagnostics import (
    PREFERRED,
    TOLERANCE,
    Workload,
    compare_with_reference,
    dtype_of,
    is_out_of_memory,
    matmul_precision,
    median_seconds,
    sample_call,
    sample_names,
    why_unusable,
)
from gridlstm.captioning.errors import UserError
from gridlstm.captioning.progress import logger

Times = dict[str, dict[str, float]]  # for each measure, each backend's seconds


def usable_backends(device: torch.device) -> list[str]:
    """Lists the fused backends that can run on the device, and warns of the others."""
    reasons = {name: why_unusable(name, device) for name in PREFERRED.get(device.type, ())}
    for name, reason in reasons.items():
        if reason:
            logger.warning(f"The {name} backend cannot run: {reason}")
    if all(reasons.values()):
        raise UserError(f"no fused backend runs on {device}, so there is none to time")
    return [name for name, reason in reasons.items() if not reason]


def time_op(
    op: str, sizes: Workload, precision: str, device: torch.device, backends: Sequence[str]
) -> Times:
    """Times the op on these backends and on the reference, once their results are right."""
    for flag, value, choices in (("op", op, sample_names()), ("precision", precision, TOLERANCE)):
        if value not in choices:
            raise UserError(f"--{flag} must be one of {', '.join(choices)}; got {value!r}")
    try:
        sample = sample_call(op, sizes, device, dtype_of(precision))
        widest = sample.call.widest_sample
        if widest and (sizes.input_size > widest[0] or sizes.hidden_size > widest[1]):
            raise UserError(
                f"--op {op} takes an --input-size up to {widest[0]}, and a --hidden-size up to "
                f"{widest[1]}; got {sizes.input_size} and {sizes.hidden_size}"
            )
        with matmul_precision(precision):
            for backend in backends:
                if failure := compare_with_reference(backend, [sample]):
                    raise UserError(
                        f"the {backend} backend failed: {failure}. See `gridlstm doctor`"
                    )
            measures = {"forward": sample.forward, "with backward": sample.with_backward}
            return {
                measure: median_seconds(
                    {name: functools.partial(run, name) for name in (*backends, "reference")},
                    device,
                )
                for measure, run in measures.items()
            }
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise UserError(f"these sizes do not fit in the memory of {device}") from error


def describe(times: Times) -> str:
    return "\n".join(
        f"  {measure:<14} {name} {seconds * 1e3:7.2f} ms   reference "
        f"{took['reference'] * 1e3:7.2f} ms   {took['reference'] / seconds:.1f}x"
        for measure, took in times.items()
        for name, seconds in took.items()
        if name != "reference"
    )
