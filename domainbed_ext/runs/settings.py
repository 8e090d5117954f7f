"""The hyperparameters that belong to every run, whatever its algorithm and data."""

from domainbed_ext.hparam import Hparam, Needs, Space
from domainbed_ext.utils import limits

# The networks that train from scratch, with the side of the images that each is made for.
SMALL_NETWORK_SIDES = {"convnet": 32, "mnist_cnn": 28}
_AUGMENTS = Needs('"data_augmentation"', lambda hparams: hparams["data_augmentation"])
RUN_SPACE: Space = {
    "class_balanced": Hparam(False, choices=(False, True, "auto")),
    "split": Hparam("domainbed", choices=("domainbed", "official")),
    "inherit_split": Hparam(True),
    "validation": Hparam("mean", choices=("mean", "pooled")),
    "score_train_splits": Hparam(True),
    "score_first_step": Hparam(True),
    "domains_per_batch": Hparam(0, low=0),
    "cached_views": Hparam(0, low=0, high=limits.CACHED_VIEWS, needs=_AUGMENTS),
}
SPEED_SPACE: Space = {
    "precision": Hparam("auto", choices=("auto", "bf16", "fp16", "fp32")),
    "fold_bn": Hparam("auto", choices=("auto", True, False)),
    "compile": Hparam("auto", choices=("auto", True, False, "on", "off")),
    "cuda_graphs": Hparam("auto", choices=("auto", True, False)),
    "cache_prefix": Hparam(True),
    "activation_checkpointing": Hparam(False),
    "data_placement": Hparam("auto", choices=("auto", "device", "stream")),
}
# These change how a run is carried out, and are no part of its identity. Those that say how to read the data count
# through the fingerprint of the data that they lead to.
INCIDENTAL = frozenset({
    *SPEED_SPACE, "score_train_splits", "score_first_step",
    "split_dir", "skip_bad_files", "allow_missing_files", "allow_constant_images",
    "path_column", "label_column", "domain_column", "split_column", "group_column", "groups_within_domains",
    "encoding", "image_root", "split_values", "skip_unlabeled", "labels_are_classes", "class_order",
})  # fmt: skip
# DomainBed's records hold these for every algorithm. With these values they have no effect, there or here.
DOMAINBED_UNUSED = {
    "vit": False, "dinov2": False, "vit_attn_tune": False, "vit_dropout": 0.0, "lars": False, "linear_steps": 500,
}  # fmt: skip
