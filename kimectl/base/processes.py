"""Starting Python processes of our own."""

import os
import sys


def child_environment() -> dict[str, str]:
    """This process's environment, in which a child imports the same packages from any folder."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
