"""Training loss against time, for the first seed of each contender."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from benchmarks.speedup import alone
from benchmarks.speedup.cluster import Machines
from benchmarks.speedup.task import Task

_POINTS = 24


def _smoothed(curve: Sequence[Sequence[float]]) -> Any:
    return np.array([part.mean(axis=0) for part in np.array_split(np.array(curve), min(_POINTS, len(curve)))]).T


def draw(runs: Mapping[Task, Mapping[str, list[dict[str, Any]]]], machines: Machines, path: str) -> None:
    from matplotlib import pyplot

    figure, panels = pyplot.subplots(1, len(runs), figsize=(10, 3.8), sharey=True, layout="constrained")
    for panel, (task, contenders) in zip(panels, runs.items(), strict=True):
        losses, step = alone.fit(task.but(step_seconds=0.0))["losses"], alone.step_seconds(task)
        curve = [(10 * step * (index + 1), loss) for index, loss in enumerate(losses)]
        for name, each in contenders.items():
            panel.plot(*_smoothed(each[0]["curve"]), label=name, linewidth=2.5 if name.endswith("rounds") else 1.3)
        panel.plot(*_smoothed(curve), "k--", label="one machine, model.fit", linewidth=1.3)
        panel.set(title=task.model.upper(), xlabel="seconds", xlim=(0, None), ylim=(0.14, 0.6))
        panel.grid(alpha=0.3)
    panels[0].set(ylabel="training loss")
    panels[-1].legend()
    conditions = f"{1000 * task.step_seconds:g} ms steps, 2 MB of weights, {machines.megabits} Mbit/s"
    figure.suptitle(f"Three epochs of Fashion-MNIST on four simulated machines: {conditions}")
    figure.savefig(path, dpi=100)
