"""Random histories of reserves and releases, against the real service and a model of its ledger."""

import asyncio
from itertools import product

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    Bundle,
    RuleBasedStateMachine,
    invariant,
    rule,
    run_state_machine_as_test,
)

from tests.support.fleets import (
    FAILED,
    READY,
    RELEASED,
    Fleets,
    declared_gpus,
    gang,
    gpus,
)

BLOCKS = 8
GPUS_PER_BLOCK = 2
gang_sizes = st.lists(st.integers(1, 5), min_size=1, max_size=5)


class LedgerModel(RuleBasedStateMachine):
    gangs = Bundle("gangs")

    def __init__(self, fleets, loop, instances):
        super().__init__()
        self.fleets, self.loop = fleets, loop
        self.gpus_of = {each.id: list(each.offer.hardware.gpus) for each in instances}
        # By holder: its instance and its blocks.
        self.held = {}
        self.answers = {}

    def call(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result()

    def busy(self, instance_id):
        return [b for where, blocks in self.held.values() if where == instance_id for b in blocks]

    def fits(self, sizes):
        free = [BLOCKS - len(self.busy(key)) for key in self.gpus_of]
        return any(
            all(
                sum(size for size, at in zip(sizes, choice, strict=True) if at == n) <= room
                for n, room in enumerate(free)
            )
            for choice in product(range(len(free)), repeat=len(sizes))
        )

    def request_for(self, sizes):
        return gang(*(gpus(size * GPUS_PER_BLOCK) for size in sizes), reuse_only=True)

    @rule(target=gangs, sizes=gang_sizes)
    def reserve(self, sizes):
        request = self.request_for(sizes)
        answer = self.call(self.fleets.outcome(request))
        assert answer.status == (READY if self.fits(sizes) else FAILED), answer.cause.message
        self.answers[request.reservation_id] = answer.status
        if answer.status == READY:
            for size, holder, seat in zip(sizes, request.holders, answer.assignments, strict=True):
                assert (seat.holder_id, len(seat.blocks)) == (holder.id, size)
                assert list(seat.share.gpus) == [
                    self.gpus_of[seat.instance.id][block * GPUS_PER_BLOCK + n]
                    for block in seat.blocks
                    for n in range(GPUS_PER_BLOCK)
                ]
                self.held[holder.id] = (seat.instance.id, list(seat.blocks))
        return request

    @rule(target=gangs, sizes=gang_sizes, which=st.integers(0, 4))
    def reserve_after_an_early_release(self, sizes, which):
        request = self.request_for(sizes)
        self.release(request, which)
        assert self.call(self.fleets.reserve(request)).status == RELEASED
        self.answers[request.reservation_id] = RELEASED
        return request

    @rule(request=gangs)
    def repeat_reserve(self, request):
        answer = self.call(self.fleets.reserve(request))
        assert answer.status == self.answers[request.reservation_id]
        assert {
            seat.holder_id: (seat.instance.id, list(seat.blocks))
            for seat in answer.assignments
            if seat.blocks
        } == {each.id: self.held[each.id] for each in request.holders if each.id in self.held}

    @rule(request=gangs, which=st.integers(0, 4))
    def release(self, request, which):
        holder_id = request.holders[which % len(request.holders)].id
        _, blocks = self.held.pop(holder_id, (None, []))
        assert self.call(self.fleets.release(holder_id)) == len(blocks)

    @rule(request=gangs)
    def release_all_twice_at_once(self, request):
        async def burst():
            return await asyncio.gather(
                *(self.fleets.release(h.id) for h in [*request.holders] * 2)
            )

        expected = sum(len(self.held.pop(h.id, (None, []))[1]) for h in request.holders)
        assert sum(self.call(burst())) == expected

    @invariant()
    def no_block_is_held_twice_or_leaked(self):
        shown = self.call(self.fleets.get()).instances
        assert {each.id for each in shown} == set(self.gpus_of)
        for instance in shown:
            busy = self.busy(instance.id)
            assert len(set(busy)) == len(busy) == instance.busy_blocks
            assert set(busy) <= set(range(BLOCKS))

    def teardown(self):
        for holder_id in self.held:
            self.call(self.fleets.release(holder_id))
        assert not any(each.busy_blocks for each in self.call(self.fleets.get()).instances)


async def test_no_history_of_reserves_and_releases_doubles_or_leaks_a_block(cluster):
    per_instance = BLOCKS * GPUS_PER_BLOCK
    cluster.adapters["main"]["local"] = cluster.local(gpus=declared_gpus(2 * per_instance))
    fleets = Fleets(await cluster.start("fleet", "backends"))
    pool = await fleets.up(f"nodes: 2, blocks: {BLOCKS}, resources: {{gpu: {per_instance}}}")
    loop = asyncio.get_running_loop()

    await asyncio.to_thread(
        run_state_machine_as_test,
        lambda: LedgerModel(fleets, loop, pool.instances),
        settings=settings(
            max_examples=20,
            stateful_step_count=20,
            deadline=None,
            database=None,
            suppress_health_check=[HealthCheck.too_slow],
        ),
    )
