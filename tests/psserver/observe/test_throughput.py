import pytest

import idl
from psserver.observe import summary, throughput


def worker(name, samples, **seconds):
    stopwatch = {phase: idl.Timing(count=100, total=total, hidden=0, p50=0, p99=0) for phase, total in seconds.items()}
    return idl.WorkerStatus(name=name, totals=idl.Totals(samples_applied=samples), report=idl.Report(stopwatch))


def measured(*workers):
    totals = idl.Totals(samples_applied=sum(each.totals.samples_applied for each in workers))
    return throughput.measure(idl.Status(workers=list(workers), totals=totals, train_seconds=10.0))


def test_all_of_the_workers_time_is_accounted_for():
    fast = worker("fast", 8000, compute=7, data=1, wait=1, upload=1)
    found = measured(fast, worker("slow", 3000, compute=6, wait=1), worker("slow", 1000, compute=2))
    assert (found["fastest_worker"], found["fastest_samples_per_second"], found["ratio"]) == ("fast", 1000, 1.2)
    assert found["time_lost"] == pytest.approx(
        {"slower_workers": 0.2, "network": 0.05, "codec": 0, "idle": 0.05, "outside_steps": 0.1}
    )
    assert throughput.lines(found)[0] == (
        "the cluster gave 1.2 times the samples a second of its fastest worker alone: "
        "1,200 samples/s against the 1,000 of fast's own steps"
    )
    assert measured(fast) is None


def test_cluster_that_was_no_faster_says_so_first():
    found = measured(*(worker(name, 3000, compute=3, wait=7, upload=7) for name in "ab"))
    job = {"samples_applied": 6000, "train_seconds": 10, "mean_staleness": 0, "job": {"mode": "async"}}
    job |= {"advice": None, "best": None, "evaluations": [], "throughput": found}
    assert summary.closing_lines(job, "out")[:2] == [
        "the cluster was no faster than its fastest worker alone: 600 samples/s against the 1,000 of a's own steps",
        "time that the 2 workers lost: 70% to transfers",
    ]


@pytest.mark.parametrize(("machines", "seconds", "shares"), [("aa", 9, True), ("aa", 2, False), ("ab", 19, False)])
def test_no_ratio_is_claimed_for_workers_that_slow_each_other_on_one_cpu(machines, seconds, shares):
    workers = [worker(name, 3000, compute=9) for name in "xy"]
    for each, machine in zip(workers, machines, strict=True):
        each.report.processor = idl.Processor(machine=machine, cores=2, seconds=seconds)
    start = "2 workers kept the 2 cores of a busy" if shares else "the cluster gave 1.8 times"
    assert throughput.lines(measured(*workers))[0].startswith(start)
