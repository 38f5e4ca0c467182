"""Import every module of the packages named on the command line."""

import importlib
import pkgutil
import platform
import sys


def import_package(package_name):
    """Import a package and all modules below it, and return their count."""
    package = importlib.import_module(package_name)
    modules = list(pkgutil.walk_packages(package.__path__, f"{package_name}."))
    for module in modules:
        importlib.import_module(module.name)
    return 1 + len(modules)


if __name__ == "__main__":
    module_count = sum(map(import_package, sys.argv[1:]))
    print(f"Imported {module_count} modules on Python {platform.python_version()}.")
