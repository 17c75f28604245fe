"""Reads the text of a configuration file that a client sent."""

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from moorage import config
from moorage.config.problems import ConfigError
from moorage.v1.spec_pb2 import ConfigurationText
from moorage_kit.errors import invalid_configuration

if TYPE_CHECKING:
    from moorage.config import Configuration

T = TypeVar("T")


async def read_configuration(sent: ConfigurationText, to_spec: Callable[["Configuration"], T]) -> T:
    def read() -> T:
        return to_spec(config.loads(sent.text, path=sent.file_name or "<configuration>"))

    try:
        # A large file takes long enough to hold up other calls.
        return await asyncio.to_thread(read)
    except ConfigError as error:
        raise invalid_configuration(error.problems) from None
