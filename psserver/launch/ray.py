"""`--engine ray`: each daemon is a task, on the cluster that Ray finds or on a new local one."""

import logging
import os
import signal
import sys
from pathlib import Path
from typing import Any

from psserver.errors import InputError, PSError, first_line
from psserver.launch import node
from psserver.launch.engine import LaunchPlan, Resources, Running
from psserver.launch.node import Order
from psserver.launch.task import EngineTask
from psserver.limits import MIB


class _Reservation:
    """Holds the resources of ps 0, which runs beside the driver."""


class Ray:
    remote = True

    def __init__(self, plan: LaunchPlan, address: str | None) -> None:
        if (address or os.environ.get("RAY_ADDRESS", "")).startswith("ray://"):
            raise InputError("ps 0 runs beside psctl, which must be on a node of the cluster; use `ray job submit`")
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        try:
            import ray
        except ImportError:
            raise InputError("--engine ray needs Ray: pip install 'psserver[ray]'") from None
        self._ray, self._plan = ray, plan
        on_sigterm = signal.getsignal(signal.SIGTERM)
        try:
            ray.init(address, include_dashboard=False, logging_level=logging.ERROR)
        except (OSError, ValueError, RuntimeError) as error:
            raise PSError(f"cannot start or reach Ray: {first_line(error)}") from None
        signal.signal(signal.SIGTERM, on_sigterm)  # Ray's own would not wait for a checkpoint
        self.host: str = ray.util.get_node_ip_address()
        nodes = [each["Resources"] for each in ray.nodes() if each["Alive"]]
        self._sharing = plan.workers if len(nodes) == 1 else None
        asked = _options(plan.worker, cpus=1)
        wanted = {"CPU": asked["num_cpus"], "GPU": asked["num_gpus"], "memory": asked.get("memory", 0)}
        room = sum(min(each.get(name, 0) // amount for name, amount in wanted.items() if amount) for each in nodes)
        if room < plan.workers:
            print(
                f"warning: Ray has room for {room:.0f} of {plan.workers} such workers; the others wait", file=sys.stderr
            )
        if any(plan.ps):
            here = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(
                ray.get_runtime_context().get_node_id(), soft=False
            )
            self._reservation = ray.remote(scheduling_strategy=here, **_options(plan.ps, cpus=0))(_Reservation).remote()

    def start(self, order: Order, log_file: Path, life: int) -> Running:
        ray, options = self._ray, _options(self._plan.resources(order), cpus=int(order.role == "worker"))
        # The launcher replaces what is lost, so that one bound covers every kind of failure.
        task = ray.remote(node.run).options(name=order.name, max_retries=0, scheduling_strategy="SPREAD", **options)
        reference = task.remote(order._replace(sharing=self._sharing))
        return EngineTask(lambda: ray.get(reference), lambda: ray.cancel(reference, force=True), log_file)

    def close(self) -> None:
        self._ray.shutdown()


def _options(resources: Resources, *, cpus: int) -> dict[str, Any]:
    memory = {"memory": resources.memory * MIB} if resources.memory else {}
    return {"num_cpus": resources.cpus or cpus, "num_gpus": resources.gpus or 0, **memory}
