"""A virtual environment to install a distribution in, outside the checkout."""

import importlib.metadata
import json
import sys
from pathlib import Path

from support.checkout import output_of


class Environment:
    """A new one. With `borrow`, it sees this environment's packages, all but gridlstm."""

    def __init__(self, folder, borrow=True, python=sys.executable):
        output_of(folder, python, "-m", "venv", "venv")
        self.folder, self.programs = folder, folder / "venv" / "bin"
        if borrow:
            own = self.run("python", "-c", "import site; print(site.getsitepackages()[0])")
            packages = importlib.metadata.distribution("torch").locate_file("")
            Path(own.strip(), "borrowed.pth").write_text(str(packages))

    def run(self, program, *arguments, **variables):
        return output_of(self.folder, self.programs / program, *arguments, **variables)

    def install(self, source, **variables):
        flags = ("--no-deps", "--ignore-installed", "--no-cache-dir")
        self.run("pip", "install", *flags, source, **variables)
        where = self.run("python", "-c", "import gridlstm; print(gridlstm.__file__)")
        assert Path(where.strip()).is_relative_to(self.folder)

    def assert_demo_runs(self, **variables):
        printed = self.run("gridlstm", "demo", **variables)
        assert "captioned exactly right" in printed
        return printed

    def backends(self):
        return json.loads(self.run("gridlstm", "doctor", "--json"))["backends"]
