"""The released source, taken from git, to run beside today's."""

import subprocess
from pathlib import Path

COMMIT = "b172c26"
FOLDER = Path(__file__).parent


def extract_release(folder):
    """Unpacks the release into the folder. Returns False if this clone lacks its commit."""
    archive = subprocess.run(["git", "archive", COMMIT], cwd=FOLDER.parents[1], capture_output=True)
    if archive.returncode == 0:
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return archive.returncode == 0
