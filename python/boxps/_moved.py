"""Pickles name a function or class by its module, so a released module path must still resolve."""

import sys

from boxps._data import feed_description, keys
from boxps._model import builtin

sys.modules.update(
    {
        "boxps._keys": keys,
        "boxps._sources": sys.modules["boxps._data"],
        "boxps._sources.feed_description": feed_description,
        "boxps.trainer._builtin": builtin,
    }
)
