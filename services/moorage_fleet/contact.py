"""Keeps a line open to an instance's agent, and starts the agent where it is not running."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass

from moorage_kit.clock import Clock, backoff_s
from moorage_kit.link import AgentLink, AgentRefused, LinkDown

_MAX_REDIAL_S = 5


@dataclass(frozen=True)
class Answering:
    agent_id: str


@dataclass(frozen=True)
class Silent:
    why: str


Contact = Answering | Silent


async def keep_contact(
    link: AgentLink, interval_s: float, clock: Clock, report: Callable[[Contact], None]
) -> None:
    failures, answered = 0, False
    while True:
        just_dropped, answered = answered, False
        try:
            dial = link.ensure_agent()
            await (_redial(dial, 3 * interval_s, report) if just_dropped else dial)
            async with aclosing(link.presence(interval_s)) as answers:
                async for presence in answers:
                    answered, failures = True, 0
                    report(Answering(presence.agent_id))
        except (LinkDown, AgentRefused) as error:
            # A line that drops is no news unless the next dial fails too.
            if not answered:
                report(Silent(str(error)))
        failures += 1
        await clock.sleep(backoff_s(failures, _MAX_REDIAL_S))


async def _redial(
    dial: Awaitable[None], patience_s: float, report: Callable[[Contact], None]
) -> None:
    """A frozen agent lets a dial hang, and meanwhile its instance must get no new job."""
    overdue = asyncio.get_running_loop().call_later(
        patience_s, report, Silent("it has gone silent")
    )
    try:
        await dial
    finally:
        overdue.cancel()
