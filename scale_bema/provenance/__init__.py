"""Which code ran, and how it was launched. Nothing here imports torch."""

from scale_bema.provenance.rules import SnapshotConfig
from scale_bema.provenance.secrets import redact
from scale_bema.provenance.snapshot import take_snapshot
from scale_bema.provenance.store import Snapshot

__all__ = ["Snapshot", "SnapshotConfig", "redact", "take_snapshot"]
