"""Puts train.py into the built package, for `python -m mpipar.train`. The rest of the build is in setup.cfg."""

from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithTrainer(build_py):
    def run(self) -> None:
        super().run()
        if not self.editable_mode:  # an editable install runs the checkout's own file
            self.copy_file("train.py", str(Path(self.build_lib, "mpipar", "train", "_program.py")))


setup(cmdclass={"build_py": BuildWithTrainer})
