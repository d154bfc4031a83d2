import subprocess
import sys

MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
FOVEAL = [sys.executable, "-m", "foveal"]


def launch(*words, before=()):
    command = [str(word) for word in (*before, *MPIRUN, *words)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)
