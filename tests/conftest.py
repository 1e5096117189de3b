import os
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

# Triton reads this when it decorates the kernels, which happens on their first use.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
for variable in ("GRIDLSTM_BACKEND", "GRIDLSTM_CPU_ISA", "GRIDLSTM_GPU_FUSED_LAYER"):
    os.environ.pop(variable, None)
# TORCH_ALLOW_TF32_CUBLAS_OVERRIDE=1 starts a process in TF32. This sets both of torch's switches.
torch.backends.cuda.matmul.allow_tf32 = False
os.environ.pop("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", None)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

pytest.register_assert_rewrite("support")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _without_first_use_checks(monkeypatch):
    """The tests make their own comparisons, and forbid the reference while a backend runs."""
    monkeypatch.setattr("gridlstm._ops.core.first_use.CHECKED_DEVICES", ())


@pytest.fixture
def gloo_store(tmp_path, monkeypatch):
    """The `init_method` of a process group that stays on this machine."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    return (tmp_path / "store").as_uri()


@pytest.fixture(scope="session")
def real_data():
    """The folder that holds flickr8k/ and coco-sample/."""
    if not os.environ.get("GRIDLSTM_TEST_DATA"):
        pytest.skip("GRIDLSTM_TEST_DATA is not set")
    return Path(os.environ["GRIDLSTM_TEST_DATA"])


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
