"""A PyTorch loop's optimizers in rounds: they yield momentum to the merge, and their slots can travel.

The user's settings are changed only inside `step`, so schedulers and checkpoints see them as given.
"""

import contextlib
import json
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from psserver.errors import InputError
from psserver.optim import merge
from psserver.tensors import spill
from psserver.tensors.layout import Array
from psserver.torch import iterates
from psserver.torch.values import Decoder, Encoder, is_plain

log = logging.getLogger(__name__)

Group = dict[str, Any]


class Optimizers:
    def __init__(self, optimizers: Sequence[Any], momentum: float | None) -> None:
        """`momentum` is `--momentum`, which the workers then keep."""
        for optimizer in optimizers:
            if not isinstance(optimizer, torch.optim.Optimizer):
                raise InputError(f"join was given a {type(optimizer).__name__}, expected a torch.optim.Optimizer")
            if "train_mode" in optimizer.param_groups[0]:
                name = type(optimizer).__name__
                raise InputError(f"{name} keeps weights of its own, which a merge would not move; use a scheduler")
        self.all, self._momentum, self.workers = optimizers, momentum, 1
        self._own: list[list[tuple[Group, Group]]] = []  # for each `step` under way: what it has replaced
        self._told: set[str] = set()

    def groups(self) -> list[Group]:
        return [group for optimizer in self.all for group in optimizer.param_groups]

    def settings(self) -> list[Group]:
        """Lists each group's rate and the like."""
        plain = ({k: v for k, v in group.items() if k != "params" and is_plain(v)} for group in self.groups())
        return [{k: v.clone() if isinstance(v, torch.Tensor) else v for k, v in group.items()} for group in plain]

    def take_settings(self, settings: Sequence[Group]) -> None:
        if len(settings) != len(groups := self.groups()):
            raise InputError("the chief's optimizer has other parameter groups; add them all before join")
        for group, own in zip(groups, settings, strict=True):
            for name in own.keys() - {"fused", "foreach", "capturable"}:  # which follow the device
                if isinstance(group.get(name), torch.Tensor):
                    group[name].copy_(own[name])
                else:
                    group[name] = own[name]

    @contextlib.contextmanager
    def sharing(self, after_step: Callable[[Any], None]) -> Iterator[None]:
        """Adjusts each step inside to `workers`, and then calls `after_step` with its optimizer."""

        def after(optimizer: Any, *_: object) -> None:
            self._restore()
            if not self._own:
                iterates.after_step(optimizer)
                after_step(optimizer)

        with register_optimizer_step_pre_hook(self._before), register_optimizer_step_post_hook(after):
            try:
                yield
            finally:
                while self._own:
                    self._restore()

    def _before(self, optimizer: Any, *_: object) -> None:
        self._own.append(replaced := [])
        if len(self._own) > 1:  # it is inside another
            return
        if self.workers > 1 and "ftrl" in type(optimizer).__name__.lower():
            raise InputError("FTRL computes the weights from sums of its own, and would undo each merge; use Adagrad")
        known = {id(group) for group in self.groups()}
        for group in optimizer.param_groups:
            if id(group) not in known and any(isinstance(each, torch.nn.Parameter) for each in group["params"]):
                raise InputError(
                    f"the loop steps a {type(optimizer).__name__} that join was not given; "
                    "pass all optimizers and their models, as in join([a, b], [optimizer_a, optimizer_b])"
                )
            if id(group) in known and (changes := self._changes(type(optimizer).__name__, group)):
                replaced.append((group, {name: group[name] for name in changes}))
                group.update(changes)

    def _restore(self) -> None:
        for group, own in self._own.pop():
            group.update(own)

    def _changes(self, kind: str, group: Group) -> Group:
        """Takes momentum off a group, since the merge has some."""
        workers, own = min(self.workers, merge.MANY_WORKERS), group.get("momentum", 0)
        if self._momentum is not None:
            return (
                {"betas": (self._momentum, *group["betas"][1:])}
                if "betas" in group
                else {"momentum": self._momentum}
                if "momentum" in group
                else {}
            )
        changes: Group = {}
        if workers == 1:
            return changes
        if "betas" in group and "Lion" in kind:  # whose signs are too noisy with none
            changes = {"betas": tuple(beta**workers for beta in group["betas"])}
        elif "betas" in group:
            first = group["betas"][0]
            changes = {"betas": (0 * first + merge.beta_1(float(first), workers), *group["betas"][1:])}
        elif kind == "Muon":
            changes = {"momentum": own**workers}
        elif kind in ("SGD", "RMSprop") and merge.SHARED_MOMENTUM < own < 1:
            changes = {"momentum": merge.SHARED_MOMENTUM, "lr": group["lr"] * merge.rate_factor(own)}
        if changes and kind not in self._told:
            self._told.add(kind)
            log.info("while several workers train, %s has less momentum, since the merge has some", kind)
        return changes

    def second_moments(self) -> Iterator[tuple[Any, float]]:
        """Gives each slot of mean squares, and the share of its full value that its steps so far have built."""
        for optimizer in self.all:
            for group in optimizer.param_groups:
                for state in (optimizer.state.get(each, {}) for each in group["params"]):
                    if "exp_avg_sq" in state and "betas" in group and "step" in state:
                        yield state["exp_avg_sq"], 1 - float(group["betas"][1]) ** float(state["step"])
                    elif "square_avg" in state:
                        yield state["square_avg"], 1.0

    def pack(self) -> Array | None:
        """Writes the slots as an .npz file. None if there are none."""
        if not any(optimizer.state for optimizer in self.all):
            return None
        encoder = Encoder(attaches=True, copies=False)
        states = [iterates.shifted(each, each.state_dict()["state"], iterates.names(each), -1) for each in self.all]
        texts = {"state": encoder.encode(states), "iterates": list(map(iterates.names, self.all))}
        arrays: dict[str, Any] = {
            key: np.frombuffer(json.dumps(each).encode(), np.uint8) for key, each in texts.items()
        }
        arrays |= encoder.attachments
        np.savez(file := spill.Spill(), **arrays)
        return file.take()

    def unpack(self, data: Array) -> None:
        with np.load(spill.Reader(data)) as file:
            states = Decoder(file.get).decode(json.loads(bytes(file["state"])))
            found = json.loads(bytes(file["iterates"])) if "iterates" in file else [[]] * len(states)
        for optimizer, stored, names in zip(self.all, states, found, strict=True):
            iterates.adopt_names(optimizer, names)
            groups, state = optimizer.param_groups, iterates.shifted(optimizer, stored, names, 1)
            optimizer.load_state_dict({"state": state, "param_groups": optimizer.state_dict()["param_groups"]})
            optimizer.param_groups = groups  # a wrapper may share them
