"""Finds the packages, and builds the extensions through csrc/build.py. See also pyproject.toml.

The extensions do not link to torch. If one cannot be built, the install still succeeds and
`gridlstm doctor` shows the reason; naming it in GRIDLSTM_REQUIRE (such as "cpu,cuda") makes that an
error.
"""

import json
import os
import runpy
import shutil
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
BUILD = runpy.run_path(str(ROOT / "csrc" / "build.py"))


def is_named(name: str, variable: str) -> bool:
    return name in os.environ.get(variable, "").replace(",", " ").split()


class BuildWithNinja(build_ext):
    """Builds each extension, and records why any of them is missing.

    gridlstm/_build.json has each reason, and gridlstm/_build_NAME.log what the compiler printed.
    They are in the package because pip hides a build's output, and may delete its folder.
    """

    def run(self) -> None:
        self.failures: dict[str, str] = {}
        super().run()
        package = Path(self.get_ext_fullpath("gridlstm._cpu")).resolve().parent
        package.mkdir(parents=True, exist_ok=True)
        for log in package.glob("_build_*.log"):
            log.unlink()
        reasons = {}
        for name, failure in self.failures.items():
            # An earlier build may not match today's Python code.
            Path(self.get_ext_fullpath(f"gridlstm._{name}")).unlink(missing_ok=True)
            reasons[name], _, printed = failure.partition("\n")
            warning = f"the {name} backend was not built: {reasons[name]}"
            if printed:
                log = package / f"_build_{name}.log"
                log.write_text(printed + "\n", encoding="utf-8")
                warning += f"; see {log}"
            self.warn(warning)
        record = json.dumps({"failures": reasons}, indent=2)
        (package / "_build.json").write_text(record, encoding="utf-8")

    def build_extension(self, ext: Extension) -> None:
        name = ext.name.removeprefix("gridlstm._")
        folder = ROOT / "build" / name  # one for all Pythons, which differ only in the bindings
        folder.mkdir(parents=True, exist_ok=True)
        target = Path(self.get_ext_fullpath(ext.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            if is_named(name, "GRIDLSTM_SKIP"):
                raise BUILD["BuildError"]("GRIDLSTM_SKIP named it when gridlstm was installed")
            shutil.copy(BUILD["BUILDERS"][name](folder), target)
        except (BUILD["BuildError"], ImportError) as error:
            if is_named(name, "GRIDLSTM_REQUIRE"):
                raise SystemExit(f"GRIDLSTM_REQUIRE names {name}, but {error}") from error
            self.failures[name] = str(error)


def packages() -> list[str]:
    """Lists every folder with an __init__.py, under its name in pyproject.toml's package-dir."""
    folders = ("triton_kernels", "models", "captioning")
    nested = find_packages(ROOT, include=[*folders, *(f"{folder}.*" for folder in folders)])
    core = find_packages(ROOT, include=["gridlstm", "gridlstm.*"])
    return core + [f"gridlstm.{name}" for name in nested]


setup(
    packages=packages(),
    ext_modules=[Extension(f"gridlstm._{name}", [], optional=True) for name in BUILD["BUILDERS"]],
    cmdclass={"build_ext": BuildWithNinja},
)
