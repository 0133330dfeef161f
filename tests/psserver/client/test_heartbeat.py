import itertools
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from psserver.client.heartbeat import CallbackWatch


def test_one_long_call_of_a_callback_is_told_from_many_short_ones():
    watch = CallbackWatch(itertools.count(0, 10).__next__)

    class Upload:
        def on_epoch_end(self, looks):
            return [pool.submit(watch.look).result() for _ in range(looks)][-1]

    with ThreadPoolExecutor(1) as pool:
        assert [Upload().on_epoch_end(1) for _ in range(3)] == [None] * 3
        seen = Upload().on_epoch_end(3)
    assert (seen.name.rpartition("<locals>.")[2], seen.seconds) == ("Upload.on_epoch_end", 20)
    assert seen.stack.startswith("test_heartbeat.py:14 in on_epoch_end > ")


_RETURNING_WHILE_WATCHED = """
import gc, sys, threading, time
from psserver.client.heartbeat import CallbackWatch

class Garbage:
    def __del__(self):
        time.sleep(0)  # which lets the other thread run

def look():
    for _ in range(3000):
        garbage = Garbage()
        garbage.cycle, garbage = garbage, None
        watch.look()

def recurse(depth):
    return recurse(depth - 1) if depth else []

gc.set_threshold(5)
sys.setswitchinterval(1e-5)
watch, watcher = CallbackWatch(), threading.Thread(target=look)
watcher.start()
while watcher.is_alive():
    recurse(200)
print(gc.isenabled())
"""


def test_looking_at_a_thread_that_runs_on_does_not_crash_it():
    assert subprocess.check_output([sys.executable, "-c", _RETURNING_WHILE_WATCHED], text=True) == "True\n"
