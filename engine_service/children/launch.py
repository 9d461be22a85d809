"""Run by path as `launch.py PARENT_PID COMMAND...`: ties this process to its parent, then becomes the command.

A separate step, because `preexec_fn` can deadlock in a parent that has threads.
"""

import contextlib
import ctypes
import os
import resource
import signal
import sys

_PR_SET_PDEATHSIG = 1

if __name__ == "__main__":
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        # If the host runs out of memory, the kernel should pick this process and not the service.
        with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
            score.write("1000")
    if os.getppid() != int(sys.argv[1]):
        sys.exit("The parent process has already ended.")
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.execvp(sys.argv[2], sys.argv[2:])
