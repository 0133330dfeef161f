"""One copy of a script, as the ps knows it: a session that outlasts each call of `fit`, and the calls of `Fits`."""

import atexit
import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Protocol

import idl
from psserver.client import heartbeat
from psserver.client.channel import Channel, Target
from psserver.client.connection import Connection
from psserver.client.outgoing import Outgoing
from psserver.client.rounds import Batch, Replica, Rounds
from psserver.client.session import Session, Wanted
from psserver.config.description import Description
from psserver.tensors.layout import Array, Layout
from psserver.wire import blobs, pieces


class Copy:
    def __init__(self, target: Target, part: int, name: str | None, device: str) -> None:
        self.part, self.is_chief = part, part != idl.Part.HELPER
        self.session = session = Session(target, idl.Codec.LOSSLESS, name, device)
        self._calls, self._open = itertools.count(), contextlib.ExitStack()
        self._call: idl.Call
        self._layout: Layout
        description = Description.from_json(session.main.call("describe").job)
        self.job, self.identity = description.job, description.identity
        if self.job.timeline:
            session.stopwatch.keep_spans()
        self._open.callback(lambda: session.close(self._report(), finish=False))
        self._open.enter_context(heartbeat.beating(session, self._report, self.job.heartbeat_timeout))
        atexit.register(self.close)

    @staticmethod
    def await_ps(target: Target) -> str:
        """Its job's identity."""
        with contextlib.closing(Channel(target)) as channel:
            return Description.from_json(channel.call("describe").job).identity

    def _report(self) -> idl.Report:
        return idl.Report(stopwatch=self.session.stopwatch.timings())

    def close(self) -> None:
        self._open.close()

    def enter(self, layout: Layout, signature: dict[str, str]) -> int:
        """Goes on to the script's next call, and gives its index."""
        self.session.drain()  # of a call that was left by an exception
        self._call, self._layout = idl.Call(index=next(self._calls), signature=signature), layout
        self.session.expect(layout)
        return self._call.index

    def standing(self) -> idl.Standing:
        standing: idl.Standing = self.session.main.call(
            "follow_fit", session=self.session.id, call=self._call, part=self.part
        )
        self.is_chief = standing.is_chief
        return standing

    def result(self) -> tuple[bytes, list[Array]]:
        """The chief's state and the weights, as the call ended or as they were last kept."""

        def ask(connection: Connection) -> tuple[bytes, list[Array]]:
            result = connection.call("fit_result", (), self._layout.nbytes, session=self.session.id, call=self._call)
            return bytes(result.state), blobs.unbundle(self._layout, connection.take(result.weights))

        return self.session.main.run(ask)

    def cut(self, epoch: int, batches: int = 0) -> None:
        self.session.control.call("cut_epoch", session=self.session.id, epoch=self.epoch(epoch), batches=batches)

    def epoch(self, number: int, learning_rates: list[float] | None = None) -> idl.Epoch:
        return idl.Epoch(call=self._call.index, number=number, learning_rates=learning_rates)

    # For the chief

    def begin(self, beginning: idl.Beginning, weights: Sequence[Array]) -> None:
        blob, staged = blobs.pack_raw(weights)
        arguments = {"call": self._call, "beginning": beginning, "layout": self._layout.message(), "blob": blob}
        self.session.main.run(lambda c: c.call("begin_fit", staged, session=self.session.id, **arguments))

    def exact_weights(self) -> list[Array]:
        """The merged ones. Under a lossy codec, what workers follow is only near them."""
        everything = Wanted(list(range(len(self._layout))), codec=idl.Codec.RAW)
        return list(self.session.download(everything).values())

    def replace(self, arrays: dict[int, Array]) -> None:
        self.session.upload(Outgoing(arrays, idl.Kind.PARAMETERS))

    def decide(self, decision: idl.Decision) -> None:
        self.session.main.call("decide_fit", session=self.session.id, call=self._call, decision=decision)

    def store_model(self, file: bytes, *, is_result: bool) -> None:
        *staged, last = pieces.split([memoryview(file)])
        self.session.main.run(
            lambda c: c.call("store_model", staged, session=self.session.id, is_result=is_result, file=last)
        )

    def report(self) -> None:
        """Now, so that the summary has this copy's stopwatch."""
        self.session.main.call("heartbeat", session=self.session.id, report=self._report())


class CountingReplica(Replica, Protocol):
    learning_rates: list[float]

    def take_tally(self) -> idl.Tally: ...


class EpochRounds(Rounds):
    """Rounds that end with each epoch. A batch is one position of a lease."""

    def __init__(self, copy: Copy, replica: CountingReplica) -> None:
        super().__init__(copy.session, replica, 1, None)
        self._copy, self._counting, self._epoch = copy, replica, copy.epoch(0)

    def of_epoch(self, number: int) -> Iterator[Batch]:
        self.state, self._epoch = idl.JobState.TRAINING, self._copy.epoch(number)
        for batch in self.batches():
            if not self._copy.is_chief and self._plan.learning_rates is not None:
                self._counting.learning_rates = self._plan.learning_rates
            yield batch

    def upcoming(self) -> Iterator[int]:
        return self._holdings.upcoming(1)

    def _claim(self, pace: idl.Pace, *, wanted: bool = True) -> idl.Grant:
        pace.epoch = self._epoch
        return super()._claim(pace, wanted=wanted)

    def _tally(self) -> idl.Tally:
        self._epoch = self._copy.epoch(self._epoch.number, self._counting.learning_rates)
        return self._counting.take_tally()
