"""`python tests/gpu_check [PARTS]`."""

import sys
import time
from pathlib import Path

if __name__ == "__main__":
    started = time.monotonic()  # on a new machine, importing torch is a real part of the time
    tests = Path(__file__).resolve().parents[1]
    sys.path[:1] = [str(tests.parent), str(tests)]  # the clone's gridlstm/, which needs no build

    from gpu_check.runner import main

    sys.exit(main(sys.argv[1:], started))
