import subprocess
import sys

IMPORT_EVERY_MODULE = """
import importlib, pkgutil, sys
import blockdraft.sources as package

for module in pkgutil.walk_packages(package.__path__, "blockdraft.sources."):
    importlib.import_module(module.name)
assert "blockdraft.sources.reading" in sys.modules
assert "torch" not in sys.modules, "torch was imported"
"""


def test_no_module_of_sources_imports_torch(repository):
    subprocess.run([sys.executable, "-c", IMPORT_EVERY_MODULE], cwd=repository, check=True)
