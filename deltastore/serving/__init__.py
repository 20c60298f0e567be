"""From a trainer to the models that serve: `Publisher` and `Follower`."""

from deltastore.serving.follower import Follower
from deltastore.serving.publisher import Publisher
from deltastore.serving.shared_lock import SharedLock
