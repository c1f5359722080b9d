"""The epoch rules: where the next loop begins."""

import warnings

from vstream.plan.plan import Plan, Position


class Progress:
    """`current` counts the batches handed out; `_origin` is where the last loop began."""

    def __init__(self, start: Position) -> None:
        self._origin = self.current = start
        self._restored = False  # `_origin` came from a state, and no loop has finished since
        self._pinned = False  # the user has named its epoch, so a loop must not move on from it
        self._handed_out = 0
        self.was_loaded = False

    def restore(self, position: Position) -> None:
        self._move(position)
        self._restored = True
        self.was_loaded = True

    def change_place(self, plan: Plan) -> None:
        """Take the lanes of the new world size, unless a state has fixed them."""
        if not self.was_loaded:
            self._move(plan.start(self._origin.epoch + bool(self._origin.step)))

    def set_epoch(self, plan: Plan, epoch: int) -> None:
        if self._restored and epoch == self._origin.epoch:
            self.current, self._pinned = self._origin, True
        elif epoch != self.current.epoch or not self._handed_out:
            self._move(plan.start(epoch, self._origin.lanes))
        else:  # the loop that was left early starts again, and says so
            self._origin = self.current = plan.start(epoch, self._origin.lanes)

    def begin_loop(self, plan: Plan) -> Position:
        if self._handed_out > 1 and plan.seed is not None:
            warnings.warn(
                f"The last loop was left after {self._handed_out} batches, and this one starts "
                "where that one did, so they come again. Call loader.set_epoch(epoch + 1) to move "
                "on, or loader.load_state_dict(loader.state_dict()) to go on from there.",
                stacklevel=3,
            )
        origin, self._handed_out = self._origin, 0
        if not (plan.steps_left(origin) or self._pinned):
            origin = plan.start(origin.epoch + 1, origin.lanes)
        self.current = origin.copy()
        return self.current

    def hand_out(self, plan: Plan, queue: int) -> None:
        plan.advance(self.current, queue)
        self._handed_out += 1

    def finish_loop(self, plan: Plan) -> None:
        """Called with the last batch, since a trainer that knows `len` never asks for more."""
        for queue in range(len(plan.counts)):  # short last batches that are other ranks' only
            while plan.batches_left(self.current, queue):
                plan.advance(self.current, queue)
        # What was dropped stays dropped, even if a resume has smaller batches.
        self.current.cursors = list(map(max, self.current.cursors, plan.counts))
        self._move(self.current)

    def _move(self, position: Position) -> None:
        self._origin = self.current = position
        self._restored = self._pinned = False
        self._handed_out = 0
