"""Compiles the CUDA kernels for GPUs that need not be present, and reads their machine code.

`python -m support.compile_cuda`, run in tests/, prints the tables of docs/gpu-resources.md.
"""

import os
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

from support.emulation import H100, RTX_4090, build, build_folder, load, scan_as_grid

ARCHITECTURES = (80, 89, 90, 120)
PRECISIONS = dict(
    zip(("float32", "tf32", "float16", "bfloat16"), build.CUDA_PRECISIONS, strict=True)
)


def nvcc_supports(arch):
    listed = subprocess.run([build.find_nvcc(), "--list-gpu-code"], capture_output=True, text=True)
    return f"sm_{arch}" in listed.stdout.split()


def _cuobjdump(*arguments):
    import triton  # it ships the disassembler, which a minimal toolkit lacks

    tool = Path(triton.knobs.nvidia.cuobjdump.path)
    environment = os.environ | {"PATH": f"{tool.parent}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run([tool, *arguments], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def _by_kernel(text):
    """Splits cuobjdump's output, by names like "ScanForward<LstmCell>/0" or "NAME_kernel"."""
    bodies, pieces = {}, re.split(r"Function\W+(\w+)", text)[1:]
    for symbol, body in zip(pieces[::2], pieces[1::2], strict=True):
        if "recurrence_kernel" in symbol:
            parts = re.search(r"\d([A-Za-z]+ward)I.*\d([A-Za-z]+Cell)E.*Li(\d)E", symbol)
            bodies["{}<{}>/{}".format(*parts.groups())] = body  # the pass, its cell and its shape
        else:
            name = re.search(r"(?<=\d)[a-z][a-z_]+(2d_[a-z]+)?_kernel", symbol)
            assert name, f"a kernel's name must be in lower case, and end in _kernel: {symbol}"
            bodies[name[0]] = body
    return bodies


class Instruction(NamedTuple):
    address: int
    name: str
    operands: str
    stall: int  # the cycles before its warp may issue the next, apart from waits for memory


def _instructions(text):
    pattern = r"/\*(\w+)\*/\s+(?:@!?U?P\w\s+)?([A-Z][\w.]*)(.*?);.*\n\s*/\* 0x(\w+) \*/"
    return [
        Instruction(int(address, 16), name, operands, int(upper_half, 16) >> 41 & 15)
        for address, name, operands, upper_half in re.findall(pattern, text)
    ]


def count(code, prefix):
    return sum(instruction.name.startswith(prefix) for instruction in code)


def _product_loops(code):
    """The loops around the tensor cores' work, innermost first."""
    loops = []
    for branch in code:
        if branch.name.startswith("BRA"):
            target = int(re.findall(r"0x\w+", branch.operands)[-1], 16)
            loops.append({line for line in code if target <= line.address <= branch.address})
    return sorted((loop for loop in loops if count(loop, "HMMA")), key=len)


def per_chunk(code):
    """The instructions that a chunk takes, the matrix instructions among them, and the cycles."""
    loops = _product_loops(code)
    outer = next(loop for loop in loops if count(loop, "LDGSTS"))
    # An inner loop is over the two halves of a chunk.
    run = [*outer, *(line for loop in loops if loop < outer for line in loop)]
    chunks = count(run, "LDGSTS") / 4  # a lane copies four rows of each
    totals = len(run), count(run, "HMMA"), sum(instruction.stall for instruction in run)
    return [total / chunks for total in totals]


def rest_of_round(code):
    """The instructions and cycles around the loop over windows, with every branch taken."""
    _, windows, rounds, *_ = (loop for loop in _product_loops(code) if count(loop, "LDGSTS"))
    return len(rounds - windows), sum(instruction.stall for instruction in rounds - windows)


def kernels(arch, disassemble=True, flags=(), precisions=PRECISIONS):
    """What each kernel uses, by (precision, name). The flags are the real build's, and `flags`."""
    compiled = {}
    with build_folder(f"sm_{arch}{''.join(flags)}") as folder:
        command = [*build.cuda_compiler(), *build.gpu_flags(f"{arch / 10}"), "-Werror=all-warnings"]
        steps = build.cuda_kernel_steps([*command, *flags], build.SOURCES / "cuda")
        steps = {p: step for p, step in zip(PRECISIONS, steps, strict=True) if p in precisions}
        build.run_ninja(list(steps.values()), folder)
        for precision, step in steps.items():
            for name, usage in _by_kernel(_cuobjdump("-res-usage", folder / step.output)).items():
                counts = re.findall(r"\b(REG|STACK):(\d+)", usage)
                compiled[precision, name] = {resource: int(number) for resource, number in counts}
            code = _by_kernel(_cuobjdump("-sass", folder / step.output)) if disassemble else {}
            for name, text in code.items():
                compiled[precision, name]["code"] = _instructions(text)
    return compiled


def print_loops():
    for (_, name), kernel in sorted(kernels(90, precisions=["bfloat16"]).items()):
        if "/" in name:
            figures = (*per_chunk(kernel["code"]), *rest_of_round(kernel["code"]))
            print(
                f"| `{name}`", *(f"{round(figure):,}" for figure in figures), sep=" | ", end=" |\n"
            )


def print_tables():
    compiled = [kernels(arch, disassemble=False) for arch in ARCHITECTURES]
    for name in sorted({name for _, name in compiled[0]}):
        counts = (
            [k[key]["REG"] for k in compiled if key in k] for key in ((p, name) for p in PRECISIONS)
        )
        print("|", " | ".join([f"`{name}`", *(" / ".join(map(str, c)) for c in counts)]), "|")

    print_loops()

    def grid(side, hidden, cell):
        directions = {"directions": 4 if cell == "lstm" else 1, "axes": 2, "cell": cell}
        return directions | {"samples": 50, "rows": side, "cols": side, "hidden": hidden}

    def plan(sizes, gpu, precision, backward):
        p = load()[0].describe_plan(precision, backward, True, **sizes, **gpu)
        text = "shape {shape}, {blocks} x {threads}, {kb} KB, {most_rounds} x {chunks}, {mb:,} MB"
        text = text.format(**p, kb=p["shared_bytes"] // 1024, mb=round(p["operand_bytes"] / 1e6))
        return text if p["persistent"] else f"{text}, by steps"

    problems = {
        f"{op}, {side}x{side}, hidden {hidden}": grid(side, hidden, cell)
        for op, cell in (("grid_lstm", "lstm"), ("attention_grid_lstm", "attention"))
        for side, hidden in ((7, 128), (14, 256))
    } | {"sentinel_lstm, hidden 512": scan_as_grid(80, 18, 512, "sentinel")}
    settings = {
        "H100, 16-bit": (H100, "bfloat16"),
        "H100, 32-bit": (H100, "float32"),
        "RTX 4090, 16-bit": (RTX_4090, "bfloat16"),
    }
    for setting, (gpu, precision) in settings.items():
        for title, sizes in problems.items():
            cells = (plan(sizes, gpu, precision, backward) for backward in (False, True))
            print("|", " | ".join([setting, title, *cells]), "|")


if __name__ == "__main__":
    print_tables()
