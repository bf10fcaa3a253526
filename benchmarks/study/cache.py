"""Finished work on disk, so that the study can be stopped and continued."""

import json
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass
class Cache:
    folder: Path
    cpu_seconds: dict[str, float] = field(default_factory=dict)
    """What each result that was asked for cost, whenever it was computed."""

    def get(self, name: str, settings: dict[str, Any], compute: Callable[[], Any]) -> Any:
        """The result in `name`.json, computed first if it is missing or had other settings."""
        path = self.folder / f"{name}.json"
        if not path.exists() or json.loads(path.read_text())["settings"] != settings:
            print(f"Running {name}", file=sys.stderr)
            start = time.process_time()
            record = {"settings": settings, "result": compute()}
            record["cpu_seconds"] = time.process_time() - start
            path.parent.mkdir(parents=True, exist_ok=True)
            unfinished = path.with_suffix(".tmp")
            unfinished.write_text(json.dumps(record, indent=1) + "\n")
            unfinished.replace(path)
        record = json.loads(path.read_text())
        self.cpu_seconds[name] = record["cpu_seconds"]
        return record["result"]
