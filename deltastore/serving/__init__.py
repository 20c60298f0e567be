"""From a trainer to models that did not write the store: `Publisher`, `load` and `Follower`."""

from deltastore.serving.follower import Follower
from deltastore.serving.load import load
from deltastore.serving.publisher import Publisher
from deltastore.serving.shared_lock import SharedLock

__all__ = ["Follower", "Publisher", "SharedLock", "load"]
