"""The unions of the configuration types."""

from moorage.config.fleet import Fleet
from moorage.config.gateway import Gateway
from moorage.config.preset import Preset
from moorage.config.runs import DevEnvironment, Task
from moorage.config.service import Service
from moorage.config.volume import Volume

RunConfiguration = Task | Service | DevEnvironment
Configuration = RunConfiguration | Fleet | Volume | Gateway | Preset
