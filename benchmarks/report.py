"""Prints pytest-benchmark's JSON as tables. With --publish, they also go into the manual."""

import argparse
import json
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks" / "results.json"
PAGE, PLOT = ROOT / "docs" / "benchmarks.md", ROOT / "docs" / "images" / "speed.svg"
FUSED = ("cpu", "triton", "cuda")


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
    digits = 0 if middle >= 100 else 1
    return f"{middle:.{digits}f} ±{(high - low) / 2:.{digits}f}"


def rate(contender):
    return 1e3 * contender["gflop"] / median(contender)


def fused(row):
    """Each fused backend's name and results, with the reference's."""
    found = row["contenders"]
    return [(name, found[name], found["reference"]) for name in FUSED if name in found]


def against_reference(row, name, own, reference):
    return {
        "work": row["row"],
        "backend": f"`{name}`",
        "ms": timed(own),
        "reference, ms": timed(reference),
        "ratio": f"{median(reference) / median(own):.1f}",
        "MB": f"{own['peak_mb']:.0f}",
        "reference, MB": f"{reference['peak_mb']:.0f}",
    }


def op_lines(row):
    for name, own, reference in fused(row):
        share = f"{rate(own) / row['ceiling_gflops']:.0%}" if "gflop" in own else ""
        yield against_reference(row, name, own, reference) | {"of the ceiling": share}


def captioner_lines(row):
    for name, own, reference in fused(row):
        speed = f"{1e3 * row['images'] / median(own):.1f}"
        yield against_reference(row, name, own, reference) | {"images/s": speed}


def lstm_lines(row):
    if "nn.LSTM" in row["contenders"]:
        yield {"GFLOP/s": row["row"]} | {n: f"{rate(c):.0f}" for n, c in row["contenders"].items()}


def baseline_lines(row):
    yield {"ms": row["row"]} | {name: timed(own) for name, own in row["contenders"].items()}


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


# A table's name, the rows that it is made from, and their lines.
TABLES = {
    "ops": ("ops", op_lines),
    "lstm": ("ops", lstm_lines),
    "baselines": ("baselines", baseline_lines),
    "captioners": ("captioners", captioner_lines),
    "large grids": ("large grids", large_grid_lines),
}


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
    return found


def filled(page, results):
    """The page, with each table between the two comments that bear its name."""
    found = tables(results)
    return re.sub(
        r"<!-- ([a-z ]+) -->.*?<!-- end -->",
        lambda match: f"<!-- {match[1]} -->\n\n{found[match[1]]}\n\n<!-- end -->",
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
        for name, own, reference in fused(row)
    }
    figure = Figure((9, 0.25 * len(ratios) + 0.8), layout="constrained")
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
