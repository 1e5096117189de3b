"""Turns the rows of a benchmark run into the lines of the manual's tables."""

FUSED = ("cpu", "triton", "cuda")

GRID = "`grid_lstm` 50, 7×7, 256, 128"
STEP, FULL_STEP = "`bigrid`, training step", "`bigr-bilstm2-sp-rg-resnet`, training step"
# The rows that sum up a machine, and their titles.
HEADLINES = {
    FULL_STEP: "a training step of the BiGrid paper's full model",
    STEP: "a training step of the `bigrid` captioner",
    "`adaptive`, training step": "a training step of the `adaptive` captioner",
    f"{GRID}, with backward": "a Grid LSTM, forward and backward",
    f"{GRID}, forward": "a Grid LSTM, forward",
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


def ceiling_cell(row, precision, own):
    share = f"{share_of_ceiling(row, precision, own):.0%}" if "gflop" in own else ""
    return {"of the ceiling": share}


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
        yield against_reference(row, name, own, reference) | ceiling_cell(row, precision, own)


def captioner_lines(row):
    for name, precision, own, reference in fused(row):
        speed = f"{1e3 * row['images'] / median(own):.1f}"
        yield against_reference(row, name, own, reference) | {
            "images/s": speed,
            **ceiling_cell(row, precision, own),
        }


def size_lines(row):
    for name, precision, own, reference in fused(row):
        yield {
            "size": f"{row['row']} {row['value']}",
            "backend": name,
            "ms": timed(own),
            "ratio": f"{median(reference) / median(own):.1f}",
            **ceiling_cell(row, precision, own),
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


def vision_lines(row):
    layer, lstm2d, convolution, sweep = row["contenders"].values()
    yield {
        "batch, grid, channels, hidden": row["row"],
        "ms": timed(layer),
        "`LSTM2d`, ms": timed(lstm2d),
        "ratio": f"{median(lstm2d) / median(layer):.1f}",
        "3×3, ms": timed(convolution),
        "unfused, ms": timed(sweep),
        "MB": f"{layer['peak_mb']:.1f}",
        "unfused, MB": f"{sweep['peak_mb']:.1f}",
        **ceiling_cell(row, row["precision"], layer),
    }


def relative_time(row):
    """The first contender's time as a multiple of the second's."""
    first, second = map(median, row["contenders"].values())
    return first / second


def limit_lines(row):
    yield {
        "case": {
            "padding": "two thirds padding, against none",
            "onnx": "ONNX Runtime, against `cpu`",
        }[row["subject"]],
        "batch, grid, channels, hidden": row["row"],
        "times as long": f"{relative_time(row):.2f}",
    }


def nano_lines(row):
    layer, sweep = (f"{1e3 * row['images'] / median(c):.0f}" for c in row["contenders"].values())
    yield {"step": row["row"], "images/s": layer, "unfused": sweep}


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


def headline_lines(results, first_column="work"):
    """Gives each headline's ratios, with a column for each precision, or for each GPU backend."""
    rows = {row["row"]: row for row in results["rows"] if row["table"] in ("ops", "captioners")}
    for work, title in HEADLINES.items():
        if work in rows:
            yield {first_column: title} | {
                precision if name.startswith("cpu") else name: f"{median(eager) / median(own):.1f}x"
                for name, precision, own, eager in fused(rows[work])
            }


def machine_lines(machines):
    """The headlines, with a column for each machine and precision."""
    lines = {title: {"work": title} for title in ("measured on", *HEADLINES.values())}
    for results in machines:
        for line in headline_lines(results):
            title = line.pop("work")
            for precision, ratio in line.items():
                column = f"{results['machine']['name']}, {precision}"
                lines[title][column] = ratio
                lines["measured on"][column] = results["machine"]["date"]
    return list(lines.values())


def markdown(lines):
    titles = list(dict.fromkeys(title for line in lines for title in line))
    cells = [titles, ["---"] * len(titles), *([line.get(t, "") for t in titles] for line in lines)]
    return "\n".join(f"| {' | '.join(cell.strip() for cell in row)} |" for row in cells)


def tables(results):
    """Each table of one run, by its name."""
    machine = results["machine"]
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    hardware = f"{machine['name']}, {machine['threads']} threads"
    texts = {"machine": f"{hardware}, {versions}."}
    ceilings = [row["ceiling_gflops"] for row in results["rows"] if "ceiling_gflops" in row]
    for precision in ceilings[0] if ceilings else ():
        low, *_, high = sorted(2 * [ceiling[precision] for ceiling in ceilings])
        texts["machine"] += f"\nThe {precision} ceiling was {low:.0f} to {high:.0f} GFLOP/s."
    if lines := list(headline_lines(results, f"on {hardware}")):
        texts["headlines"] = markdown(lines)
    for name, (source, lines_of) in TABLES.items():
        rows = [row for row in results["rows"] if row["table"] == source]
        if lines := [line for row in rows for line in lines_of(row)]:
            texts[name] = markdown(lines)
    return texts
