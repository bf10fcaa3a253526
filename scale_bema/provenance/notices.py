"""Says at each launch how a snapshot differs from the project that it was taken of."""

import logging
from collections import defaultdict

from scale_bema.provenance.contents import CAPS
from scale_bema.provenance.manifest import MANIFEST, Manifest
from scale_bema.provenance.rules import NEVER_CODE
from scale_bema.text import first_few, printable

MAX_NAMED = 50

logger = logging.getLogger(__name__)


def report_differences(manifest: Manifest) -> None:
    """Reads only the manifest, so that a snapshot which is reused says the same again."""
    found, skipped = defaultdict(list), defaultdict(list)
    for secret in manifest.secrets:
        found[secret.path].append(f"{secret.path}:{secret.line} ({secret.rule})")
    for path, reason in manifest.skipped.items():
        if path not in found and not (path.endswith("/") and reason in NEVER_CODE):
            skipped[reason].append(path)
    lines = [f"leaves out ({why}): {first_few(paths, MAX_NAMED)}" for why, paths in skipped.items()]
    # Format 1 names the redacted files, but not their lines.
    for path in dict.fromkeys([*found, *manifest.redacted]):
        change = "leaves out, for a secret," if path in manifest.skipped else "has REDACTED in"
        lines.append(f"{change} {first_few(found[path], MAX_NAMED) or printable(path)}")
    for line in lines:
        logger.warning("The snapshot %s", line)
    if found or manifest.redacted or skipped.keys() - CAPS:
        logger.warning(
            "To copy a file as it is, name it in the snapshot's `allow`. The full list is in %s.",
            MANIFEST,
        )
