"""`make bench`: every benchmark in one run, or those named, each printing a Markdown table."""

import os
import platform
import subprocess
import sys

NAMES = (
    "rivals_side_by_side",
    "startup",
    "scale",
    "streaming",
    "commands",
    "history",
    "fault_trace",
    "throttled",
)

if __name__ == "__main__":
    print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}")
    for name in sys.argv[1:] or NAMES:
        print(f"\n## {name}\n", flush=True)
        subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=True)
