"""`gridlstm bench`."""

import pytest
import torch

from gridlstm._backends import select
from gridlstm._diagnostics import matmul_precision, sample_names
from gridlstm.captioning.cli import speed
from support.backends import require

SMALL = ("--batch=2", "--rows=2", "--cols=3", "--input-size=5", "--hidden-size=4", "--device=cpu")


@pytest.fixture(autouse=True)
def _needs_the_kernels():
    require("cpu")


@pytest.mark.parametrize("op", sample_names())
def test_both_measures_are_timed_on_both_sides(cli, op):
    times = cli("bench", f"--op={op}", "--precision=bfloat16", *SMALL, "--json").json()
    assert list(times) == ["forward", "with backward"]
    assert all(list(took) == ["cpu", "reference"] for took in times.values())


@pytest.mark.parametrize(("precision", "outside"), [("float32", "tf32"), ("tf32", "ieee")])
def test_it_multiplies_in_the_precision_that_it_judges_by(cli, monkeypatch, precision, outside):
    """TORCH_ALLOW_TF32_CUBLAS_OVERRIDE=1 starts a process in TF32."""
    matmul, seen = torch.backends.cuda.matmul, []
    monkeypatch.setattr(
        speed, "compare_with_reference", lambda *_: seen.append(matmul.fp32_precision)
    )
    with matmul_precision(outside):
        assert cli("bench", *SMALL, f"--precision={precision}").status == 0
        assert matmul.fp32_precision == outside
    assert seen == ["tf32" if precision == "tf32" else "ieee"]


def test_a_wrong_backend_is_not_timed(cli, monkeypatch):
    monkeypatch.setattr(select.KERNELS["cpu"], "matmul", lambda a, b, out: out.zero_())
    cli("bench", *SMALL).assert_refused("the cpu backend failed: in grid_lstm, the output is wrong")


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--op=grid_lstm_2d --hidden-size=65", "and a --hidden-size up to 64; got"),
        ("--op=conv", f"--op must be one of {', '.join(sample_names())}; got 'conv'"),
        ("--precision=int8", "--precision must be one of float32"),
        ("--directions=5", "--directions"),
        (f"--batch={10**15}", "do not fit in the memory"),
    ],
)
def test_a_bad_option(cli, option, message):
    cli("bench", *SMALL, *option.split()).assert_refused(message)
