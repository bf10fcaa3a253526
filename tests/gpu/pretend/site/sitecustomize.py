"""Python runs this at its start, so every process of a job gets the pretend device."""

import os
import sys
from importlib.machinery import PathFinder


class AfterTorch:
    """Installs it as soon as torch is imported, which spares the processes that never do that."""

    def find_spec(self, name, path, target=None):
        if name != "torch" or not (spec := PathFinder.find_spec(name)):
            return None
        execute = spec.loader.exec_module

        def execute_and_patch(module):
            from tests.gpu import pretend

            execute(module)
            pretend.install(int(os.environ["PRETEND_GPUS"]))

        spec.loader.exec_module = execute_and_patch
        return spec


sys.meta_path.insert(0, AfterTorch())
