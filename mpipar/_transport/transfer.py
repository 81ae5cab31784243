"""Carries a bucket of legs out, round by round, without blocking."""

import time
from typing import Any

import numpy as np

from mpipar._sharding.messages import Bucket
from mpipar._transport.library import LibraryCalls
from mpipar._transport.places import Job, Message
from mpipar._transport.rounds import rounds_of
from mpipar._transport.world import World

MOST_ROUNDS = 4
"""An all-reduce goes inside hosts, twice between them, and inside again."""


class Transfer:
    """A bucket bound to contiguous arrays. It can be started again and again."""

    arrived = 0.0
    """The `perf_counter` at which it was last found complete."""

    def __init__(
        self, world: World, bucket: Bucket, scratch: np.ndarray, sources: list[np.ndarray], targets: list[np.ndarray]
    ) -> None:
        arrays, rounds = [scratch, *sources, *targets], rounds_of(bucket)
        raw = world.MPI.buffer

        def bind(jobs: list[Job]) -> list[tuple[Any, list[np.ndarray]]]:
            return [(job[0], [region(arrays) for region in job[1:]]) for job in jobs]

        def messages(post: Any, planned: list[Message]) -> list[tuple[Any, Any, int]]:
            return [(post, raw(arrays[array])[span], peer) for peer, array, span in planned]

        self._rounds = [
            (
                plan.before and bind(plan.before),
                messages(world.comm.Irecv, plan.receives) + messages(world.comm.Isend, plan.sends),
                plan.during and bind(plan.during),
                plan.after and bind(plan.after),
            )
            for plan in rounds
        ]
        self._library = LibraryCalls(world, rounds, arrays) if bucket.may_call_library else None
        self.may_call_library = bucket.may_call_library
        self._round = self._end = len(self._rounds)
        self._have_arrived, self._tag_limit = world.MPI.Request.Testall, world.tag_limit

    def start(self, tag: int) -> None:
        """Post the first round. Rounds use `tag`, `tag + 1`, ..."""
        self._tag, self._round = tag, 0
        if self._library:
            self._library.start(tag)
        self._post()

    def test(self) -> bool:
        """Finish the rounds whose messages have arrived, and say whether that was all of them."""
        while self._round < self._end:
            if (self._library and not self._library.test(self._round)) or not self._have_arrived(self._requests):
                return False
            for function, arrays in self._rounds[self._round][3]:
                function(*arrays)
            self._round += 1
            if self._round < self._end:
                self._post()
            else:
                self.arrived = time.perf_counter()
        return True

    def peers(self) -> set[int]:
        """The ranks whose messages are still under way."""
        if self._round == self._end:
            return set()
        messages = self._rounds[self._round][1]
        awaited = {peer for (_, _, peer), request in zip(messages, self._requests) if not request.Get_status()}
        return awaited | self._library.peers(self._round) if self._library else awaited

    def _post(self) -> None:
        before, messages, during, _ = self._rounds[self._round]
        tag = (self._tag + self._round) % self._tag_limit
        for function, arrays in before:
            function(*arrays)
        self._requests = [post(buffer, peer, tag) for post, buffer, peer in messages]
        if self._library:
            self._library.test(self._round)
        for function, arrays in during:
            function(*arrays)
