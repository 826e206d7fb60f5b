import os
import subprocess
import sys

import pytest


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_fork_that_exits_with_the_lock_does_not_block_later_bars():
    script = """
import os
from w2s_torch.utils.progress import track_progress
bar = track_progress(range(3), "first")
if not os.fork():
    bar.get_lock().acquire()
    os._exit(0)
os.wait()
print(list(track_progress(range(3), "second")))
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=20)
    assert process.stdout == b"[0, 1, 2]\n", process.stderr
