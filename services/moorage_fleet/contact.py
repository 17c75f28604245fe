"""Keeps a line open to an instance's agent, and starts the agent where it is not running."""

from collections.abc import Callable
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
    failures = 0
    while True:
        answered = False
        try:
            await link.ensure_agent()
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
