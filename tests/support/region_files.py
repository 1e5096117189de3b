"""Small files of regions."""

import json


def write_densecap(path, *names):
    """For square images: "the top left" covers that quarter, and "unsure" is at the threshold."""
    regions = {
        "captions": ["the top left", "unsure"],
        "boxes": [[1, 1, 360, 360], [361, 361, 360, 360]],
        "scores": [2.5, 1.0],
    }
    results = [{"img_name": name, **regions} for name in names]
    path.write_text(json.dumps({"opt": {"image_size": 720}, "results": results}))
    return path
