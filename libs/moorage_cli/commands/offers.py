"""`offer`."""

import os
from pathlib import Path
from typing import Annotated

from moorage_cli import options
from moorage_cli.options import Text, Texts, not_yet, value
from moorage_cli.terminal import say, warn

_RUNS_ONLY = "offers are listed for new machines; `apply` shows where a run would go"


def offer(
    cpu: options.Cpu = None,
    gpu: options.Gpu = None,
    memory: options.Memory = None,
    disk: options.Disk = None,
    backends: options.Backends = None,
    regions: options.Regions = None,
    instance_types: options.InstanceTypes = None,
    spot: options.Spot = False,
    on_demand: options.OnDemand = False,
    spot_auto: options.SpotAuto = False,
    spot_policy: options.SpotPolicy = None,
    max_price: options.MaxPrice = None,
    profile: options.Profile = None,
    no_profile: options.NoProfile = False,
    max_offers: Annotated[int, value("--max-offers", "N", "The most to list.", min=1)] = 50,
    as_json: options.Json = False,
    project: options.Project = None,
    group_by: Annotated[Text, not_yet("--group-by", "group the output of --json instead")] = None,
    fleet: Annotated[Texts, not_yet("--fleet", _RUNS_ONLY)] = None,
    reuse: Annotated[bool, not_yet("--reuse -R", _RUNS_ONLY)] = False,
    max_duration: Annotated[Text, not_yet("--max-duration", _RUNS_ONLY)] = None,
    idle_duration: Annotated[Text, not_yet("--idle-duration", _RUNS_ONLY)] = None,
    dont_destroy: Annotated[bool, not_yet("--dont-destroy", _RUNS_ONLY)] = False,
    retry: Annotated[bool, not_yet("--retry", _RUNS_ONLY)] = False,
    no_retry: Annotated[bool, not_yet("--no-retry", _RUNS_ONLY)] = False,
    retry_duration: Annotated[Text, not_yet("--retry-duration", _RUNS_ONLY)] = None,
) -> None:
    """List the machines on offer, best first."""
    from moorage import config
    from moorage_cli import json_output, tables
    from moorage_cli.connection import connect

    chosen = config.find_profile(
        profile, disabled=no_profile, directory=Path.cwd(), environ=os.environ
    )
    inherited = chosen or config.Profile()
    policy = options.read_spot_policy(spot_policy, spot, on_demand, spot_auto)
    with connect(project) as client:
        offers = client.offers.list(
            limit=max_offers,
            cpu=cpu,
            gpu=gpu,
            memory=memory,
            disk=disk,
            backends=backends or inherited.backends,
            regions=regions or inherited.regions,
            availability_zones=inherited.availability_zones,
            instance_types=instance_types or inherited.instance_types,
            spot_policy=inherited.spot_policy if policy is None else policy,
            max_price=inherited.max_price if max_price is None else max_price,
        )
    if as_json:
        json_output.write(json_output.offer_list(offers))
        return
    for error in offers.backend_errors:
        warn(error)
    if not offers:
        say(offers.why_none or "", label="No offers:")
        return
    print(tables.offers(offers).render())
    if offers.total > len(offers):
        say(f"Showing {len(offers)} of {offers.total}; --max-offers shows more.")
