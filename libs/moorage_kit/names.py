"""Names and ids that the server makes up."""

import uuid
from random import Random

_ADJECTIVES = (
    "amber brave brisk calm clear deep eager fair fleet fresh gentle hardy keen level light "
    "lively lucky merry nimble quick quiet ready salty sharp silver snug steady stout sunny "
    "swift tidy trim"
)
_NOUNS = (
    "anchor barge beacon buoy canoe cleat clipper coral cove cutter dinghy dock ferry gull "
    "harbor heron jetty kayak keel ketch mast otter pier puffin reef rudder seal skiff sloop "
    "tern tide yawl"
)


def made_up_name(random: Random) -> str:
    words = (random.choice(choices.split()) for choices in (_ADJECTIVES, _NOUNS))
    return f"{'-'.join(words)}-{random.randrange(1, 1000)}"


def new_id(random: Random) -> str:
    return str(uuid.UUID(int=random.getrandbits(128), version=4))
