"""Gives a checkout's dataset class the interface of ours."""

import functools

from domainbed_ext.datasets.base import MultipleDomainDataset
from domainbed_ext.datasets.checkout import classes
from domainbed_ext.datasets.checkout.cached import CachedFolders
from domainbed_ext.datasets.checkout.item_by_item import ItemByItem, Wilds


@functools.cache
def adapted(name: str, their_class: type) -> type[MultipleDomainDataset]:
    """Returns a class of ours that has the domains, the images and the steps of the checkout's."""
    attributes = classes.attributes(name, their_class)
    if classes.descends_from(their_class, classes.WILDS):
        return type(name, (Wilds,), attributes)
    has_folders = classes.descends_from(their_class, classes.FOLDERS, classes.SPAWRIOUS)
    if has_folders and getattr(their_class, "USES_CACHE", True):
        return type(name, (CachedFolders,), attributes)
    # Like a plugin's, such a class may read any hyperparameter.
    return type(name, (ItemByItem,), attributes | {"__module__": their_class.__module__})
