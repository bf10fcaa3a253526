"""Says at each launch how a snapshot differs from the project that it was taken of."""

import logging
import shlex
from collections import defaultdict
from pathlib import Path

from scale_bema.errors import InputError
from scale_bema.provenance.contents import CAPS
from scale_bema.provenance.manifest import MANIFEST, Manifest
from scale_bema.provenance.rules import NEVER_CODE
from scale_bema.text import first_few, printable

MAX_NAMED = 50

logger = logging.getLogger(__name__)


def refuse_if_altered(manifest: Manifest, stored_in: Path | None) -> None:
    """`stored_in` is an existing snapshot in which the files are already altered."""
    if not (paths := manifest.altered):
        return
    lines = {secret.path: f"{secret.path}:{secret.line}" for secret in reversed(manifest.secrets)}
    remedy = (
        f"Copy each as it is (--allow {printable(shlex.quote(paths[0]))}), leave it out if the job "
        "does not read it (--exclude), or move the secret into the environment."
    )
    if stored_in:
        remedy = f"Take it again from the project, under another name than {stored_in}. {remedy}"
    raise InputError(
        "The command was not started: it would run without what looks secret in "
        f"{first_few([lines.get(path, path) for path in paths], MAX_NAMED)}. {remedy}"
    )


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
