"""`python -m gpu_check.jobs MODULE.FUNCTION BACKEND DEVICE`."""

import argparse
import faulthandler
import pkgutil
import sys
from pathlib import Path

from gpu_check.jobs.job import Job

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    for name in ("function", "backend", "device"):
        parser.add_argument(name)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--work", type=Path)
    parser.add_argument("--data", type=Path)
    options = vars(parser.parse_args())
    faulthandler.enable()
    function = pkgutil.resolve_name(f"gpu_check.jobs.{options.pop('function')}")
    with Job(**options).set_up() as job:
        function(job)
    sys.exit(f"Failed: {'; '.join(job.failures)}" if job.failures else 0)
