"""The benchmark's kopf operator: it prints each event as a line, and keeps no objects."""

import json
import os
import sys
from typing import Any

import kopf

TYPES: dict[str | None, str] = {None: "added", "ADDED": "added", "MODIFIED": "updated", "DELETED": "deleted"}


@kopf.on.startup()
def configure(settings: kopf.OperatorSettings, **_: Any) -> None:
    settings.posting.enabled = False


@kopf.on.event(os.environ["GROUP"], os.environ["VERSION"], os.environ["PLURAL"])
async def print_event(event: kopf.RawEvent, **_: Any) -> None:
    body: dict[str, Any] = dict(event["object"])
    body["metadata"] = {key: value for key, value in body["metadata"].items() if key != "managedFields"}
    sys.stdout.write(json.dumps({"type": TYPES[event["type"]], "object": body}) + "\n")
    sys.stdout.flush()
