"""All that is done to read samples, as one object that runs in a worker or in the trainer."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch

from vstream.base.hashing import Purpose, hash_ints
from vstream.batch.collate import collate, join_pack
from vstream.batch.decoders import GpuDecoder
from vstream.batch.memory import Memory
from vstream.batch.sample import Decoding, Fit, SampleDecoder, undecoded
from vstream.batch.seeding import seed_all
from vstream.errors import SampleError, Skip
from vstream.plan.clips import ClipRule
from vstream.plan.packing import Packing
from vstream.read.record import Record

Map = Callable[[Any], Any]
Collate = Callable[[list[Any]], Any]


@dataclass(frozen=True)
class Chain:
    clip: ClipRule = field(default_factory=ClipRule)
    fit: str | Fit = "crop"
    decoding: Decoding | None = None
    sample_maps: tuple[Map, ...] = ()
    packing: Packing | None = None
    pack_collate: Collate | None = None
    pack_maps: tuple[Map, ...] = ()
    batched: bool = False
    collate: Collate | None = None
    batch_maps: tuple[Map, ...] = ()

    @property
    def on_gpu(self) -> bool:
        return self.decoding is not None and self.decoding.decoder == "cuda"

    @property
    def joins_with_user_code(self) -> bool:
        return bool(self.pack_collate or self.pack_maps or self.collate or self.batch_maps)

    @property
    def has_user_code(self) -> bool:
        return bool(self.sample_maps) or self.joins_with_user_code

    @property
    def only_copies(self) -> bool:
        """Whether there is no work that a worker could do faster than it could send the result."""
        return not (self.decoding or self.has_user_code or self.packing)


class Failure(NamedTuple):
    kind: str  # "decode", "skip", or "worker" for a crash or time-out
    cause: str


class Done(NamedTuple):
    """A good sample, and what joining it to others needs to know."""

    sample: Any
    entropy: int
    tokens: int


Outcome = Done | Failure


class Runner:
    """Runs a chain on one thread. `on_stage(is_user_code)` is told whenever work begins."""

    def __init__(
        self,
        chain: Chain,
        gpu: GpuDecoder | None = None,
        on_stage: Callable[[bool], None] = lambda _: None,
    ) -> None:
        self._chain, self._on_stage = chain, on_stage
        self._device: torch.device | None = gpu.device if gpu else None
        self._decode = chain.decoding and SampleDecoder(chain.decoding, chain.clip, chain.fit, gpu)
        self._seconds = {"decode": 0.0, "map": 0.0}

    def seconds(self) -> dict[str, float]:
        """The time spent since the last call."""
        spent, self._seconds = self._seconds, dict.fromkeys(self._seconds, 0.0)
        return spent

    def samples(self, records: Sequence[Record], memory: Memory) -> list[Outcome]:
        return [
            self.map(record, self.decode(record, memory, n)) for n, record in enumerate(records)
        ]

    def decode(self, record: Record, memory: Memory, number: int) -> Outcome:
        self._on_stage(False)
        began, packing = time.perf_counter(), self._chain.packing
        try:
            sample = self._decode(record, memory, number) if self._decode else undecoded(record)
        except SampleError as error:
            return Failure("decode", str(error))
        finally:
            self._seconds["decode"] += time.perf_counter() - began
        return Done(sample, record.entropy, record.bucket.tokens(packing.patch) if packing else 0)

    def map(self, record: Record, decoded: Outcome) -> Outcome:
        if isinstance(decoded, Failure) or not self._chain.sample_maps:
            return decoded
        try:
            mapped = self._apply(self._chain.sample_maps, decoded.sample, record.entropy, level=0)
        except Skip as skip:
            return Failure("skip", f"skipped: {skip}")
        except Exception as error:
            error.add_note(f"vstream: raised by a .map function on {record}")
            raise
        return decoded._replace(sample=mapped)

    def join(self, done: Sequence[Done], item_lengths: Sequence[int], memory: Memory) -> Any:
        """The batch; without `.batch`, the one sample or pack."""
        chain = self._chain
        try:
            if chain.packing:
                done = [self._pack(done[a:b]) for a, b in pairwise([0, *accumulate(item_lengths)])]
            items = [item.sample for item in done]
            if not chain.batched:
                return items[0]
            steps: tuple[Map, ...] = (chain.collate,) if chain.collate else ()
            batch = items if steps else collate(items, memory)
            if not (steps := (*steps, *chain.batch_maps)):
                return batch
            return self._apply(steps, batch, hash_ints(*(item.entropy for item in done)), level=2)
        except Skip as skip:
            raise RuntimeError(
                "vstream.Skip replaces one sample, so raise it in a .map before .pack and .batch"
            ) from skip

    def _pack(self, members: Sequence[Done]) -> Done:
        chain, samples = self._chain, [member.sample for member in members]
        entropy, lengths = hash_ints(*(m.entropy for m in members)), [m.tokens for m in members]
        steps = (chain.pack_collate,) if chain.pack_collate else ()
        pack = samples if steps else join_pack(samples, lengths)
        return Done(self._apply((*steps, *chain.pack_maps), pack, entropy, level=1), entropy, 0)

    def _apply(self, functions: Sequence[Map], value: Any, entropy: int, level: int) -> Any:
        began = time.perf_counter()
        for stage, function in enumerate(functions):
            self._on_stage(True)
            seed_all(hash_ints(Purpose.MAP, entropy, level, stage), self._device)
            if (value := function(value)) is None:
                raise TypeError(
                    f"{getattr(function, '__name__', function)!r} returned None. Return the "
                    "sample, or raise vstream.Skip(reason) to have it replaced."
                )
        self._seconds["map"] += time.perf_counter() - began
        return value
