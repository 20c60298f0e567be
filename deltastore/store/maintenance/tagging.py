"""Names versions. Every change is the exclusive creation of the next numbered document."""

import logging

from msgspec.structs import replace

from deltastore.errors import DeltaStoreError, InvalidInputError, NotFoundError, UnsupportedError
from deltastore.store.format import (
    MAX_RECORD_BYTES,
    TAGS,
    TAGS_HEAD,
    Head,
    Record,
    Tags,
    numbered,
    with_checksum,
)
from deltastore.store.read import History, Snapshot

log = logging.getLogger("deltastore")

MOST_TAGS = 1000  # They fit in one document, with any names.


def check_can_tag(history: History) -> None:
    if history.identity.format == 1:
        history.check_identity()  # It may have been upgraded since.
    if history.identity.format == 1:
        raise UnsupportedError(
            f"{history.folder} has format 1, which has no tags. Update its readers, and run "
            "`deltastore upgrade`."
        )


def tag_version(history: History, name: str, record: Record) -> None:
    """Once this has returned, no prune drops the version for as long as it has the tag."""
    check_can_tag(history)
    history.check_not_being_copied_to()
    while True:
        tags = history.tags()
        if tags.is_closed(record.number) or record.number in history.expiry():
            raise history.pruned(record)
        name = tags.spelling(name)
        if tags.names.get(name) == record.number:
            return
        if name not in tags.names and len(tags.names) >= MOST_TAGS:
            raise InvalidInputError(f"A store has at most {MOST_TAGS:,} tags. Delete some.")
        if change_tags(history, replace(tags, names=tags.names | {name: record.number})):
            return


def tag_if_it_opens(history: History, name: str, record: Record) -> None:
    """On a disk with no room even for an empty file, a prune deletes layers before all else."""
    check_can_tag(history)
    Snapshot.open(history, record)
    tag_version(history, name, record)


def untag_version(history: History, name: str) -> None:
    check_can_tag(history)
    history.check_not_being_copied_to()
    while True:
        tags = history.tags()
        name = tags.spelling(name)
        if name not in tags.names:
            raise NotFoundError(f"{history.folder} has no tag {name!r}.")
        names = {each: number for each, number in tags.names.items() if each != name}
        if change_tags(history, replace(tags, names=names)):
            return


def change_tags(history: History, edited: Tags) -> bool:
    """Takes an edit of `history.tags()`. False if someone else has changed them since."""
    tags = replace(edited, number=edited.number + 1)
    document = with_checksum(tags)
    if tags.number == 1:  # So that a head which is missing is always damage.
        history.folder.create(TAGS_HEAD, with_checksum(Head(tags.store, 0)))
    if len(document) > MAX_RECORD_BYTES:
        raise UnsupportedError("The tags and the gaps between versions would pass 2 MiB.")
    if not history.folder.create(numbered(TAGS, tags.number), document):
        return False
    try:
        history.folder.replace(TAGS_HEAD, with_checksum(Head(tags.store, tags.number)))
    except DeltaStoreError as error:  # The change is durable, and readers look past the head.
        log.warning("The tags are saved, but: %s", error)
    return True
