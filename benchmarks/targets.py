"""The CPU's speed targets. `make bench` prints them for developers; the manual leaves them out."""

from tables import FULL_STEP, GRID, STEP, median, relative_time, share_of_ceiling

_PAPER_GRIDS = (GRID, "`grid_lstm` 50, 14×14, 512, 256")
_SMALL, _SINGLE = "`grid_lstm` 8, 28×28, 64, 32", "`grid_lstm` 1, 14×14, 256, 128"
_HALVES = "cpu, bfloat16"
# A row, two of its contenders, and their least ratio. The last value, if any, is a share of the
# ceiling that meets the target too.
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
    (FULL_STEP, "cpu", "reference", 2, 0.75),
    (STEP, "cpu", "reference", 2.6, 0.75),
    *((step, _HALVES, "reference", 4, None) for step in (FULL_STEP, STEP)),
    ("`bigrid`, a step on one batch", "cpu", "literal", 12, None),
    ("`adaptive`, 272 captions on 16 images", "uneven", "even", 0.8, None),
    ("`bigrid`, beam search", "cpu", "reference", 2, None),
    ("`GridLSTM` 1, 128×128, 64, 64, with backward", "two threads", "one thread", 1.6, None),
]
# The vision layer's speed over LSTM2d's, or else its share of the ceiling.
OVER_LSTM2D, VISION_SHARE = 2, 0.7
# At most: the time of a batch that is two thirds padding over a full one's, and ONNX Runtime's time
# over that of `cpu`.
VISION_LIMITS = {"padding": 0.45, "onnx": 1.5}


def _line(work, target, measured, is_met):
    return {"work": work, "target": target, "measured": measured, "met": "yes" if is_met else "no"}


def _speed_line(work, row, contender, baseline, ratio, share):
    contenders = row["contenders"]
    measured = median(contenders[baseline]) / median(contenders[contender])
    precision = row.get("precision", "float32")
    reached = share and share_of_ceiling(row, precision, contenders[contender])
    return _line(
        f"{work}: {contender} against {baseline}",
        f"{ratio}x" + (f", or {share:.0%} of the ceiling" if share else ""),
        f"{measured:.2f}x" + (f", {reached:.0%}" if share else ""),
        measured >= ratio or (share and reached >= share),
    )


def target_lines(rows):
    """Those of the CPU's targets that these rows measure."""
    for work, contender, baseline, *target in TARGETS:
        for row in rows:
            if row["row"] == work and {contender, baseline} <= row.get("contenders", {}).keys():
                yield _speed_line(work, row, contender, baseline, *target)
                break
    for row in rows:
        if row["table"] == "vision":
            layer, lstm2d, *_ = row["contenders"]
            yield _speed_line(row["row"], row, layer, lstm2d, OVER_LSTM2D, VISION_SHARE)
        elif row["table"] == "vision limits":
            measured, limit = relative_time(row), VISION_LIMITS[row["subject"]]
            work = f"{row['row']}: time with {row['subject']}"
            yield _line(work, f"{limit} at most", f"{measured:.2f}", measured <= limit)
