"""Prints pytest-benchmark's JSON as tables. With --publish, they also go into the manual."""

import argparse
import json
import re
from pathlib import Path

from tables import fused, machine_lines, markdown, median, tables
from targets import target_lines

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks" / "results"  # a file for each kind of machine
PAGES = (ROOT / "README.md", ROOT / "docs" / "benchmarks.md")
PLOT = ROOT / "docs" / "images" / "speed.svg"


def condensed(runs, name):
    machine = {key: runs[0]["machine_info"][key] for key in ("device", "threads", "versions")}
    return {
        "machine": machine | {"name": name or machine["device"], "date": runs[0]["datetime"][:10]},
        "rows": [row for run in runs for b in run["benchmarks"] if (row := b["extra_info"])],
    }


def stored():
    """Each machine's results, the latest first."""
    machines = [json.loads(file.read_text("utf-8")) for file in sorted(RESULTS.glob("*.json"))]
    return sorted(machines, key=lambda results: results["machine"]["date"], reverse=True)


def filled(page, machines):
    """The page, with each table between the two comments that bear its name."""
    texts = tables(machines[0]) | {"machines": markdown(machine_lines(machines))}
    return re.sub(
        r"<!-- ([a-z ]+) -->.*?<!-- end -->",
        lambda match: (
            f"<!-- {match[1]} -->\n\n{texts.get(match[1], 'Not measured.')}\n\n<!-- end -->"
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


def publish(results):
    """Stores the results in place of that machine's earlier ones, and brings the pages in line."""
    stem = "-".join(re.findall(r"\w+", results["machine"]["name"].lower()))
    text = json.dumps(results, indent=1, ensure_ascii=False) + "\n"
    (RESULTS / f"{stem}.json").write_text(text, "utf-8")
    machines = stored()
    for page in PAGES:
        page.write_text(filled(page.read_text("utf-8"), machines), "utf-8")
    plot(machines[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+", help="from one machine")
    parser.add_argument(
        "--publish", metavar="NAME", help="the processor and its generation: 'AMD EPYC (Zen 5)'"
    )
    arguments = parser.parse_args()
    runs = [json.loads(file.read_text("utf-8")) for file in arguments.files]
    results = condensed(runs, arguments.publish)
    print(*tables(results).values(), sep="\n\n")
    if lines := list(target_lines(results["rows"])):
        print(f"\n{markdown(lines)}")
    if arguments.publish:
        publish(results)


if __name__ == "__main__":
    main()
