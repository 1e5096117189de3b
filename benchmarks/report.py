"""Prints pytest-benchmark's JSON as tables. With --publish, they also go into the manual."""

import argparse
import json
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks" / "results.json"
PAGE, PLOT = ROOT / "docs" / "benchmarks.md", ROOT / "docs" / "images" / "speed.svg"
FUSED = ("cpu", "triton", "cuda")

_PAPER_GRIDS = ("`grid_lstm` 50, 7×7, 256, 128", "`grid_lstm` 50, 14×14, 512, 256")
_SMALL, _SINGLE = "`grid_lstm` 8, 28×28, 64, 32", "`grid_lstm` 1, 14×14, 256, 128"
_STEP, _HALVES = "`bigrid`, training step", "cpu, bfloat16"
_FULL_STEP = "`bigr-bilstm2-sp-rg-resnet`, training step"
# A row, two of its contenders, the ratio between them, and a share of the ceiling that also does.
TARGETS = [
    *((f"{grid}, forward", "cpu", "reference", 3, 0.8) for grid in _PAPER_GRIDS),
    *((f"{grid}, with backward", "cpu", "reference", 2.2, 0.75) for grid in _PAPER_GRIDS),
    *((f"{grid}, forward", _HALVES, "reference", 3.5, None) for grid in _PAPER_GRIDS),
    *((f"{grid}, with backward", _HALVES, "reference", 3.5, None) for grid in _PAPER_GRIDS),
    (f"{_SMALL}, forward", "cpu", "reference", 4, None),
    (f"{_SMALL}, with backward", "cpu", "reference", 4, None),
    (f"{_SINGLE}, forward", "cpu", "reference", 2.5, None),
    (f"{_SINGLE}, with backward", "cpu", "reference", 3, None),
    ("`attention_grid_lstm` 50, 7×7, 128, with backward", "cpu", "reference", 3, None),
    (_FULL_STEP, "cpu", "reference", 2, 0.75),
    (_STEP, "cpu", "reference", 2.6, 0.75),
    *((step, _HALVES, "reference", 4, None) for step in (_FULL_STEP, _STEP)),
    ("`bigrid`, a step on one batch", "cpu", "literal", 12, None),
    ("`adaptive`, 272 captions on 16 images", "uneven", "even", 0.8, None),
    ("`bigrid`, beam search", "cpu", "reference", 2, None),
    ("`GridLSTM` 1, 128×128, 64, 64, with backward", "two threads", "one thread", 1.6, None),
]
# The vision layer's: its speed over LSTM2d's, or else its share of the ceiling; the time of a batch
# that is two thirds padding over a full one's; and ONNX Runtime's time over that of `cpu`.
OVER_LSTM2D, VISION_SHARE, WITH_PADDING, IN_ONNX = 2, 0.7, 0.45, 1.5


def condensed(runs):
    machine = runs[0]["machine_info"]
    return {
        "machine": {key: machine[key] for key in ("device", "threads", "versions")},
        "rows": [row for run in runs for b in run["benchmarks"] if (row := b["extra_info"])],
    }


def median(contender):
    return contender["quartiles_ms"][1]


def timed(contender):
    low, middle, high = contender["quartiles_ms"]
    digits = 0 if middle >= 100 else 1 if middle >= 2 else 2
    return f"{middle:.{digits}f} ±{(high - low) / 2:.{digits}f}"


def rate(contender):
    return 1e3 * contender["gflop"] / median(contender)


def fused(row):
    """Each fused contender's name and precision, its results, and the reference's in the same.

    One that was replayed as a CUDA graph is paired with the reference's replay.
    """
    found = row["contenders"]
    for name in found:
        backend, *how = name.split(", ")
        if backend in FUSED:
            precision = next((word for word in how if word != "graph"), "float32")
            yield name, precision, found[name], found[", ".join(["reference", *how])]


def share_of_ceiling(row, precision, own):
    return rate(own) / row["ceiling_gflops"][precision]


def megabytes(contender):
    return f"{contender['peak_mb']:.0f}" if "peak_mb" in contender else ""


def against_reference(row, name, own, reference):
    return {
        "work": row["row"],
        "backend": name,
        "ms": timed(own),
        "reference, ms": timed(reference),
        "ratio": f"{median(reference) / median(own):.1f}",
        "MB": megabytes(own),
        "reference, MB": megabytes(reference),
    }


def op_lines(row):
    for name, precision, own, reference in fused(row):
        share = f"{share_of_ceiling(row, precision, own):.0%}" if "gflop" in own else ""
        yield against_reference(row, name, own, reference) | {"of the ceiling": share}


def captioner_lines(row):
    for name, precision, own, reference in fused(row):
        speed = f"{1e3 * row['images'] / median(own):.1f}"
        share = f"{share_of_ceiling(row, precision, own):.0%}" if "gflop" in own else ""
        yield against_reference(row, name, own, reference) | {
            "images/s": speed,
            "of the ceiling": share,
        }


def size_lines(row):
    for name, precision, own, reference in fused(row):
        yield {
            "size": f"{row['row']} {row['value']}",
            "backend": name,
            "ms": timed(own),
            "ratio": f"{median(reference) / median(own):.1f}",
            "of the ceiling": f"{share_of_ceiling(row, precision, own):.0%}",
        }


def launch_lines(row):
    counts = {name: f"{count:,}" for name, count in row["launches"].items()}
    yield {"preset": row["row"], "words": str(row["words"])} | counts


def lstm_lines(row):
    if "nn.LSTM" in row["contenders"]:
        yield {"GFLOP/s": row["row"]} | {n: f"{rate(c):.0f}" for n, c in row["contenders"].items()}


def baseline_lines(row):
    """How many times as long each takes as the first, which is fused."""
    (_, own), *others = row["contenders"].items()
    yield {"work": row["row"]} | {name: f"{median(o) / median(own):.1f}x" for name, o in others}


def uneven_lines(row):
    even, uneven = row["contenders"]["even"], row["contenders"]["uneven"]
    yield {
        "work": row["row"],
        "even, ms": timed(even),
        "uneven, ms": timed(uneven),
        "even, MB": megabytes(even),
        "uneven, MB": megabytes(uneven),
    }


def large_grid_lines(row):
    plain, recompute = row["contenders"]["plain"], row["contenders"]["recompute"]
    yield {
        "batch, grid": row["row"],
        "µs a cell": f"{1e3 * median(plain) / row['cells']:.1f}",
        "with recompute": f"{1e3 * median(recompute) / row['cells']:.1f}",
        "kB a cell": f"{1e3 * plain['peak_mb'] / row['cells']:.1f}",
        "with recompute ": f"{1e3 * recompute['peak_mb'] / row['cells']:.1f}",
        "share of the memory": f"{recompute['peak_mb'] / plain['peak_mb']:.2f}",
    }


def verdict(is_met):
    return "yes" if is_met else "**no**"


def vision_lines(row):
    layer, lstm2d, convolution, sweep = row["contenders"].values()
    ratio, share = median(lstm2d) / median(layer), share_of_ceiling(row, row["precision"], layer)
    yield {
        "batch, grid, channels, hidden": row["row"],
        "ms": timed(layer),
        "`LSTM2d`, ms": timed(lstm2d),
        "ratio": f"{ratio:.2f}",
        "of the ceiling": f"{share:.0%}",
        "met": verdict(ratio >= OVER_LSTM2D or share >= VISION_SHARE),
        "3×3, ms": timed(convolution),
        "sweep, ms": timed(sweep),
        "MB": f"{layer['peak_mb']:.1f}",
        "sweep, MB": f"{sweep['peak_mb']:.1f}",
    }


def limit_lines(row):
    """Gives the first contender's time as a multiple of the second's."""
    work, limit = {
        "padding": ("two thirds padding, against none", WITH_PADDING),
        "onnx": ("ONNX Runtime, against `cpu`", IN_ONNX),
    }[row["subject"]]
    own, baseline = map(median, row["contenders"].values())
    yield {
        "time of": work,
        "batch, grid, channels, hidden": row["row"],
        "target": f"{limit} at most",
        "measured": f"{own / baseline:.2f}",
        "met": verdict(own / baseline <= limit),
    }


def nano_lines(row):
    layer, sweep = (f"{1e3 * row['images'] / median(c):.0f}" for c in row["contenders"].values())
    yield {"step": row["row"], "images/s": layer, "with the sweep": sweep}


def pipeline_lines(row):
    """Gives each command's images a second, and their share of the bare backbone's."""
    speeds = {name: 1e3 * row["images"] / median(c) for name, c in row["contenders"].items()}
    bare = speeds.pop("bare")
    shares = {name: f"{speed:.0f} ({speed / bare:.0%})" for name, speed in speeds.items()}
    yield {"backbone, photographs": row["row"], "bare": f"{bare:.0f}"} | shares


# A table's name, the rows that it is made from, and their lines.
TABLES = {
    "ops": ("ops", op_lines),
    "lstm": ("ops", lstm_lines),
    "baselines": ("baselines", baseline_lines),
    "captioners": ("captioners", captioner_lines),
    "uneven batches": ("uneven batches", uneven_lines),
    "pipeline": ("pipeline", pipeline_lines),
    "sizes": ("sizes", size_lines),
    "launches": ("launches", launch_lines),
    "vision": ("vision", vision_lines),
    "vision limits": ("vision limits", limit_lines),
    "nano": ("nano", nano_lines),
    "large grids": ("large grids", large_grid_lines),
}


def target_lines(rows):
    """Those of the CPU's targets that these rows measure."""
    for work, contender, baseline, ratio, share in TARGETS:
        for row in rows:
            found = row.get("contenders", {})
            if row["row"] != work or contender not in found or baseline not in found:
                continue
            measured = median(found[baseline]) / median(found[contender])
            reached = share and share_of_ceiling(row, "float32", found[contender])
            notes = [work, *contender.split(", ")[1:]]
            notes += [f"against {baseline}"] * (baseline != "reference")
            yield {
                "work": ", ".join(notes),
                "target": f"{ratio}x" + (f", or {share:.0%} of the ceiling" if share else ""),
                "measured": f"{measured:.1f}x" + (f", {reached:.0%}" if share else ""),
                "met": verdict(measured >= ratio or (share and reached >= share)),
            }
            break


def markdown(lines):
    titles = list(dict.fromkeys(title for line in lines for title in line))
    cells = [titles, ["---"] * len(titles), *([line.get(t, "") for t in titles] for line in lines)]
    return "\n".join(f"| {' | '.join(cell.strip() for cell in row)} |" for row in cells)


def tables(results):
    machine = results["machine"]
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    found = {"machine": f"{machine['device']}, {machine['threads']} threads, {versions}."}
    for name, (source, lines_of) in TABLES.items():
        rows = [row for row in results["rows"] if row["table"] == source]
        if lines := [line for row in rows for line in lines_of(row)]:
            found[name] = markdown(lines)
    ceilings = [row["ceiling_gflops"] for row in results["rows"] if "ceiling_gflops" in row]
    for precision in ceilings[0] if ceilings else ():
        low, *_, high = sorted(2 * [ceiling[precision] for ceiling in ceilings])
        found["machine"] += f"\nThe {precision} ceiling was {low:.0f} to {high:.0f} GFLOP/s."
    if lines := list(target_lines(results["rows"])):
        found["targets"] = markdown(lines)
    return found


def filled(page, results):
    """The page, with each table between the two comments that bear its name."""
    found = tables(results)
    return re.sub(
        r"<!-- ([a-z ]+) -->.*?<!-- end -->",
        lambda match: (
            f"<!-- {match[1]} -->\n\n{found.get(match[1], 'Not measured.')}\n\n<!-- end -->"
        ),
        page,
        flags=re.S,
    )


def plot(results):
    import matplotlib
    from matplotlib.figure import Figure

    ratios = {
        f"{row['row'].replace('`', '')} ({name})": median(reference) / median(own)
        for row in results["rows"]
        if row["table"] in ("ops", "captioners")
        for name, _, own, reference in fused(row)
    }
    figure = Figure((9, 0.22 * len(ratios) + 0.8), layout="constrained")
    axis = figure.subplots()
    axis.bar_label(axis.barh(list(ratios), list(ratios.values())), fmt="%.1f", padding=2)
    axis.axvline(1, color="black", linewidth=0.8)
    axis.margins(x=0.1, y=0.01)
    axis.invert_yaxis()
    axis.set_xlabel("times as fast as the reference")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "speed"}):
        figure.savefig(PLOT, metadata={"Date": None, "Creator": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+", help="from one machine")
    parser.add_argument("--publish", action="store_true")
    arguments = parser.parse_args()
    results = condensed([json.loads(file.read_text("utf-8")) for file in arguments.files])
    print(*tables(results).values(), sep="\n\n")
    if arguments.publish:
        PAGE.write_text(filled(PAGE.read_text("utf-8"), results), "utf-8")
        RESULTS.write_text(json.dumps(results, indent=1, ensure_ascii=False) + "\n", "utf-8")
        plot(results)


if __name__ == "__main__":
    main()
