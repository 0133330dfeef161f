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


def _trace(panel: Any, run: Mapping[str, Any], **style: Any) -> None:
    (line,) = panel.plot(*_smoothed(run["curve"]), **style)
    panel.plot(run["seconds"], run["loss"], "o", color=line.get_color(), markeredgecolor="white", markersize=8)


def draw(runs: Mapping[Task, Mapping[str, list[dict[str, Any]]]], machines: Machines, path: str) -> None:
    from matplotlib import pyplot

    figure, panels = pyplot.subplots(1, len(runs), figsize=(10, 3.8), sharey=True, layout="constrained")
    for panel, (task, contenders) in zip(panels, runs.items(), strict=True):
        fit, step = alone.fit(task.but(step_seconds=0.0)), alone.step_seconds(task)
        curve = [(10 * step * (index + 1), loss) for index, loss in enumerate(fit["losses"])]
        for name, each in contenders.items():
            _trace(panel, each[0], label=name, linewidth=2.5 if name.endswith("rounds") else 1.3)
        fit |= {"curve": curve, "seconds": task.steps * step}
        _trace(panel, fit, label="one machine, model.fit", linewidth=1.3, color="black", linestyle="--")
        panel.set(title=task.model.upper(), xlabel="seconds", xlim=(0, None), ylim=(0.13, 0.5))
        panel.grid(alpha=0.3)
    panels[0].set(ylabel="training loss; a dot is the final model's")
    panels[-1].legend()
    conditions = f"{1000 * task.step_seconds:g} ms steps, 2 MB of weights, {machines.megabits} Mbit/s"
    figure.suptitle(f"Three epochs of Fashion-MNIST on four simulated machines: {conditions}")
    figure.savefig(path, dpi=100)
