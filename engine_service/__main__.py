"""`python -m engine_service` is the same as `engine-service`."""

import os
import sys

# `-m` puts the current folder first, where a user's own `workers` package would hide ours.
if sys.path[0] == os.getcwd():
    sys.path.append(sys.path.pop(0))

from engine_service.cli.main import main

main()
