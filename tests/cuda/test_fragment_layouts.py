"""The emulator's matrix instructions against an outside source: NVIDIA's CuTe, in CUTLASS 4.2.

A layout misread in both the kernels and the emulator would pass every other test. The strings are
what `cute::print` gives for the members of MMA_Traits and Copy_Traits that they are listed under.
A CuTe layout is shape:stride, and maps (lane, value) to an index into the column-major matrix.
"""

import ast
import ctypes

import pytest

from support import emulation

SIXTEEN_BITS = {
    "A": "((_4,_8),(_2,_2,_2)):((_32,_1),(_16,_8,_128))",
    "B": "((_4,_8),(_2,_2)):((_16,_1),(_8,_64))",
    "C": "((_4,_8),(_2,_2)):((_32,_1),(_16,_8))",
}
TF32 = {
    "A": "((_4,_8),(_2,_2)):((_16,_1),(_8,_64))",
    "B": "((_4,_8),_2):((_8,_1),_32)",
    "C": "((_4,_8),(_2,_2)):((_32,_1),(_16,_8))",
}
# ALayout, BLayout and CLayout, with the elements in a word.
MMA = {
    "SM80_16x8x16_F32F16F16F32_TN": (SIXTEEN_BITS, 2),
    "SM80_16x8x16_F32BF16BF16F32_TN": (SIXTEEN_BITS, 2),
    "SM80_16x8x8_F32TF32TF32F32_TN": (TF32, 1),
}
# SrcLayout and DstLayout of SM75_U32x4_LDSM_N and of SM75_U16x8_LDSM_T, where a value is one bit.
LDMATRIX = {
    "L": ("(_32,_128):(_128,_1)", "(_32,(_32,_4)):(_32,(_1,_1024))"),
    "T": ("(_32,_128):(_128,_1)", "((_4,_8),(_16,_2,_4)):((_256,_16),(_1,_128,_1024))"),
}


def offsets(shape, stride):
    """Of all coordinates in one mode, its first sub-mode running fastest."""
    if isinstance(shape, int):
        return [at * stride for at in range(shape)]
    found = [0]
    for inner in zip(shape, stride, strict=True):
        found = [later + earlier for later in offsets(*inner) for earlier in found]
    return found


def cute_table(layout):
    shape, stride = map(ast.literal_eval, layout.replace("_", "").split(":"))
    lanes, values = map(offsets, shape, stride)
    return {(i, j): lane + value for i, lane in enumerate(lanes) for j, value in enumerate(values)}


class Element(ctypes.Structure):
    _fields_ = (("row", ctypes.c_int), ("col", ctypes.c_int))


def emulated(matrix, lane, value, per_word=1):
    function = emulation.load()[1].fragment_element
    function.restype = Element
    element = function(ctypes.c_char(matrix.encode()), lane, value, per_word)
    return element.row, element.col


@pytest.mark.parametrize(("layouts", "per_word"), MMA.values(), ids=MMA)
@pytest.mark.parametrize("matrix", "ABC")
def test_mma(layouts, per_word, matrix):
    table = cute_table(layouts[matrix])
    assert sorted(table.values()) == list(
        range({"A": 128 * per_word, "B": 64 * per_word, "C": 128}[matrix])
    )
    for (lane, value), index in table.items():
        # CuTe keeps B as (n, k), and the emulator as (k, n).
        expected = (index // 8, index % 8) if matrix == "B" else (index % 16, index // 16)
        assert emulated(matrix, lane, value, per_word) == expected


@pytest.mark.parametrize("form", LDMATRIX)
def test_ldmatrix(form):
    source, target = map(cute_table, LDMATRIX[form])
    for lane in range(32):
        for value in range(8):
            giver, given = emulated(form, lane, value)
            assert source[giver, 16 * given] == target[lane, 16 * value]
