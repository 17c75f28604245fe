"""shorthand.json records what dstack 0.22.5 makes of each input."""

import json
from dataclasses import asdict
from pathlib import Path

import pytest

from moorage.config import ConfigError, loads
from moorage.config.values import parse_duration, parse_size

CASES = json.loads(Path(__file__).with_name("shorthand.json").read_text())

# Errors in dstack that have one plain meaning.
ACCEPTED_HERE = [
    ("resources.memory", "32G", {"min": 32, "max": 32}),
    ("resources.memory", "32GiB", {"min": 32, "max": 32}),
    ("max_duration", "1h30m", 5400),
    ("max_duration", "1.5h", 5400),
    ("max_duration", "2H", 7200),
    ("env", {"DEBUG": True}, {"DEBUG": "true"}),
]


def parse(field, given):
    document = {"type": "task", "commands": ["true"]}
    if field in ("port", "replicas"):
        document |= {"type": "service", "port": 80}
        if field == "replicas" and ".." in str(given):
            document["scaling"] = {"metric": "rps", "target": 1}
    elif field == "inactivity_duration":
        document = {"type": "dev-environment"}
    elif field in ("fleet.nodes", "blocks"):
        document = {"type": "fleet", "nodes": 1}
    section, _, key = field.rpartition(".")
    is_item = key in ("ports", "volumes", "files", "repos")
    setting = {key: [given] if is_item else given}
    document |= {"resources": setting} if section == "resources" else setting
    model = loads(json.dumps(document))
    value = getattr(model.resources if section == "resources" else model, key)
    return plain(key, value[0] if is_item else value)


def plain(key, value):
    match key:
        case "gpu" | "cpu":
            return json.loads(json.dumps({k: v for k, v in value if v is not None}, default=asdict))
        case "memory" | "disk" | "replicas":
            return asdict(value)
        case "ports":
            return {"local": value.local_port, "container": value.container_port}
        case "retry":
            return (
                {"on_events": sorted(value.on_events), "duration": value.duration}
                if value
                else None
            )
        case "volumes":
            keys = ("name", "path") if value.name else ("instance_path", "path", "optional")
            return {key: getattr(value, key) for key in keys}
        case "files" | "repos":
            return {k: v for k, v in value if v is not None and k != "if_exists"}
        case "nodes" if not isinstance(value, int):
            return dict(value)
    return value


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case['field']}={case['input']!r}")
def test_a_shorthand_means_what_it_does_in_dstack(case):
    field, given = case["field"], case["input"]
    here = [value for *difference, value in ACCEPTED_HERE if difference == [field, given]]
    if here or "value" in case:
        assert parse(field, given) == (here[0] if here else case["value"])
    else:
        with pytest.raises(ConfigError) as refusal:
            parse(field, given)
        [problem] = refusal.value.problems
        assert problem.field.startswith(field.removeprefix("task.").removeprefix("fleet."))


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("1h 30m", 5400), ("90 min", 5400), ("2 Days", 172800), ("250ms", 0.25), (0.5, 0.5)],
)
def test_other_spellings_of_a_duration(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize(
    "text", ["1M", "1h30", "1,5h", "nan", "inf", True, None, "9999999d", "-1s"]
)
def test_an_unclear_duration_is_refused(text):
    with pytest.raises(ValueError, match=r"duration|months|limit"):
        parse_duration(text)


@pytest.mark.parametrize(("text", "size"), [("80Gi", 80), ("512M", 0.5), ("1 TiB", 1024), ("8", 8)])
def test_other_spellings_of_a_size(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["1,5GB", "1,024MB", "-1", "inf", "9" * 400 + "GB", True, "GB"])
def test_an_unclear_size_is_refused(text):
    with pytest.raises(ValueError, match="not a size"):
        parse_size(text)


@pytest.mark.parametrize(
    ("field", "given", "value"),
    [
        ("files", r"C:\data:in", {"local_path": r"C:\data", "path": "in"}),
        (
            "repos",
            "ssh://git@host:2222/a.git:src",
            {"url": "ssh://git@host:2222/a.git", "path": "src"},
        ),
        ("resources.gpu", "RTX 4090", {"name": ["RTX4090"], "count": {"min": 1, "max": None}}),
    ],
)
def test_colons_and_spaces_that_are_not_separators(field, given, value):
    assert parse(field, given) == value
