"""The names under which public repositories keep the benchmarks. They match whatever their case or separators.

The first name in each list is the one that `download` writes.
"""

from domainbed_ext.datasets.index import Part

# Each benchmark's own folder.
FOLDERS = {
    "PACS": ["PACS", "kfold", "pacs_data", "pacs_dataset", "Homework3-PACS"],
    "OfficeHome": ["office_home", "office_home_dg", "OfficeHomeDataset_10072016", "OfficeHomeDataset"],
    "VLCS": ["VLCS", "vlcs_dataset"],
    "TerraIncognita": ["terra_incognita", "terra", "terra_inc"],
    "DigitsDG": ["digits_dg", "digit_dg"],
    "DomainNet": ["domain_net"],
    "miniDomainNet": ["domain_net", "mini_domain_net"],
}
# Folders that may stand between a benchmark's folder and its domains. So may the names above.
WRAPPERS = ["images", "kfold", "raw_images", "data", "raw"]

# The spellings of each domain, in the order of the domains' numbers.
DOMAINS = {
    "PACS": [["art_painting", "art"], ["cartoon"], ["photo"], ["sketch"]],
    "OfficeHome": [["Art"], ["Clipart"], ["Product"], ["Real World", "real"]],
    "VLCS": [["Caltech101", "CALTECH"], ["LabelMe"], ["SUN09", "SUN"], ["VOC2007", "PASCAL", "VOC"]],
    "TerraIncognita": [[f"location_{n}", f"L{n}", f"loc_{n}"] for n in (100, 38, 43, 46)],
    "DigitsDG": [["mnist"], ["mnist_m"], ["svhn"], ["syn", "synth", "syn_digits"]],
    "DomainNet": [["clipart"], ["infograph"], ["painting"], ["quickdraw"], ["real"], ["sketch"]],
    "miniDomainNet": [["clipart"], ["painting"], ["real"], ["sketch"]],
}

# The folders of the split lists. DomainNet's own lists have miniDomainNet's file names, so those are kept apart.
LIST_FOLDERS = {
    "PACS": [
        "splits", "pacs_label", "datalists", "correct_txt_lists", "txt_lists", "image_list", "lists",
        "Train val splits and h5py files pre-read",
    ],
    "miniDomainNet": ["splits_mini"],
}  # fmt: skip
# What follows the domain's name in its training and validation lists.
LIST_ENDINGS = {
    "PACS": [
        ("_train_kfold.txt", "_crossval_kfold.txt"),
        ("_train_kfold.txt", "_val_kfold.txt"),
        ("_train.txt", "_val.txt"),
        ("_train.txt", "_crossval.txt"),
    ],
    "miniDomainNet": [("_train.txt", "_test.txt")],
}

# The words in the name of a split's folder, such as Training, seg_test or val2017.
SPLIT_WORDS = {
    Part.TRAIN: ["train", "training", "trn"],
    Part.VAL: ["val", "valid", "validation", "validate", "crossval", "dev"],
    Part.TEST: ["test", "testing", "tst", "eval", "evaluation", "holdout"],
    # These repeat other splits' images, as Dassl's VLCS repeats train and crossval.
    Part.NONE: ["full", "trainval", "all"],
}
