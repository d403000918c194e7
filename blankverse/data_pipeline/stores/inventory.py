"""What a folder that `prepare` writes to already holds. Only files with a store's own names are replaced or deleted."""

import contextlib
import glob
import re
from collections.abc import Mapping, Sequence

from blankverse.data_pipeline.stores.prepared import MANIFEST, PARTS, Manifest, PartMetadata, part_name
from blankverse.errors import UserError
from blankverse.storage.folders import Folder

Receipts = Mapping[tuple[int, int], PartMetadata]

_PART = rf"{PARTS}/[0-9a-f]{{16}}-\d{{6,}}"
_RECEIPT = re.compile(rf"{_PART}\.json")
_OWN_FILE = re.compile(
    rf"{_PART}\.(bin|idx|sentences|checksums|json)|{PARTS}/([0-9a-f]{{24}}\.(table|tokenizer)|shards-[0-9a-f]{{24}}\.begun)"
)


def list_store_files(folder: Folder) -> list[str]:
    """List the store's files but its manifest. Refuse a folder that holds other files and no store."""
    if folder.is_remote and glob.has_magic(folder.location):
        raise UserError(f"data.files would read {folder.location} as a glob. Choose an --out with no *, ? or [.")
    names = folder.names()
    own = [name for name in names if _OWN_FILE.fullmatch(name)]
    others = [name for name in names if not name.startswith(".") and "/." not in name]
    if others and not own and not (others == [MANIFEST] and _has_manifest(folder)):
        raise UserError(f"{folder.location} is not a token store: it holds {min(others)}. Choose another --out.")
    return own


def _has_manifest(folder: Folder) -> bool:
    with contextlib.suppress(UserError):
        return Manifest.find(folder) is not None
    return False


def read_receipts(folder: Folder, names: Sequence[str], known: Receipts) -> Receipts:
    """Add the other finished parts' receipts to `known`. A part with a lost file or a bad receipt is unfinished."""
    receipts, present = dict(known), set(names)
    unread = sorted({name for name in names if _RECEIPT.fullmatch(name)} - {f"{part_name(*key)}.json" for key in known})
    for content in folder.read_all(unread):
        with contextlib.suppress(ValueError, KeyError, TypeError):
            receipt = PartMetadata.from_bytes(content or b"")
            if present.issuperset(receipt.files):
                receipts[receipt.group, receipt.index] = receipt
    return receipts


def is_intact(folder: Folder, receipt: PartMetadata) -> bool:
    """Read a whole part and compare it with its checksums. A part of version 1 has none, and does not pass."""
    return receipt.crcs is not None and list(map(folder.crc, receipt.files)) == receipt.crcs


def delete_unused(manifest: Manifest, receipts: Sequence[PartMetadata], names: Sequence[str]) -> None:
    """Delete those of a store's files that an earlier store, or an earlier try at other inputs, has left."""
    used = {part_name(one.group, one.index) for one in receipts} | {f"{PARTS}/{manifest.inputs}"}
    manifest.folder.delete([name for name in names if name.rpartition(".")[0] not in used])
