"""Answers each line of input with a job's applied samples. It runs in the ps's network namespace."""

import sys

from psserver import Client

if __name__ == "__main__":
    with Client(sys.argv[1], timeout=300) as client:
        for _ in sys.stdin:
            print(client.get_global_status().samples_applied, flush=True)
