"""Tiny copies of the benchmarks, in each layout that users have them in."""

import itertools

from tests.support.helpers import make_folder, write_picture

CLASSES = {"VLCS": ["bird", "car", "chair", "dog", "person"], "DigitsDG": ["0", "1", "2"]}
PER_CLASS = 5
PACS = ["art_painting", "cartoon", "photo", "sketch"]
MINI = ["clipart", "painting", "real", "sketch"]

# For each layout: the folder of the domains, their names, and the folders of the training and validation images.
LAYOUTS = {
    "PACS": {
        "domainbed": ("PACS", PACS, None),
        "archive": ("kfold", PACS, None),
        "nested": ("PACS/kfold", ["Art Painting", "Cartoon", "PHOTO", "sketch"], None),
        "dassl": ("pacs/images", PACS, None),
    },
    "OfficeHome": {
        "domainbed": ("office_home", ["Art", "Clipart", "Product", "Real World"], None),
        "renamed": ("OfficeHome", ["art", "clipart", "product", "RealWorld"], None),
        "dassl": ("office_home_dg", ["art", "clipart", "product", "real_world"], ("train", "val")),
    },
    "VLCS": {
        "domainbed": ("VLCS", ["Caltech101", "LabelMe", "SUN09", "VOC2007"], None),
        "dassl": ("VLCS", ["CALTECH", "LABELME", "SUN", "PASCAL"], ("train", "crossval")),
    },
    "TerraIncognita": {"domainbed": ("terra_incognita", [f"location_{n}" for n in (100, 38, 43, 46)], None)},
    "DigitsDG": {
        "dassl": ("digits_dg", ["mnist", "mnist_m", "svhn", "syn"], ("train", "val")),
        "renamed": ("Digits-DG", ["MNIST", "mnist-m", "SVHN", "SYN"], ("train", "val")),
    },
    "miniDomainNet": {"domainbed": ("domain_net", MINI, None), "dassl": ("domainnet", MINI, None)},
    "DomainNet": {
        "domainbed": ("domain_net", ["clipart", "infograph", "painting", "quickdraw", "real", "sketch"], None)
    },
}


SVIRO = ["aclass", "escape", "hilux", "i3", "lexus", "tesla", "tiguan", "tucson", "x5", "zoe"]
DOGS = ["bulldog", "corgi", "dachshund", "labrador"]


def build_domainbeds_own(root):
    """Writes SVIRO, and Spawrious as its archive has it. Spawrious's file names repeat in all folders."""
    make_folder(root / "sviro", SVIRO, ["0", "1"], per_class=3)
    for part in "01":
        places = ["beach", "desert", "dirt", "jungle", "mountain", "snow"]
        for place, (label, dog), number in itertools.product(places, enumerate(DOGS), range(2)):
            path = root / "spawrious224" / part / place / dog / f"{number}.png"
            write_picture(path, key=f"{part}{place}{dog}{number}", label=label % 3)
    return root


def classes(dataset):
    return CLASSES.get(dataset, ["alarm clock", "dog", "house"])


def is_validation(number):
    return number == 2


def build(root, dataset, layout):
    """Images are named d<domain>_c<class>_<number>.png, so that their names say where they belong."""
    home, domains, split_folders = LAYOUTS[dataset][layout]
    for env, domain in enumerate(domains):
        lines = {False: [], True: []}
        for label, name in enumerate(classes(dataset)):
            numbered = dataset == "VLCS" and layout == "dassl"
            for number in range(PER_CLASS):
                part = split_folders[is_validation(number)] if split_folders else ""
                parts = (["test"] if number == 4 else [part, "full"]) if numbered else [part]
                file = f"d{env}_c{label}_{number}.png"
                for each in parts:
                    write_picture(root / home / domain / each / (str(label) if numbered else name) / file, label=label)
                # PACS's labels start at 1, and miniDomainNet's are not in the order of the names.
                lines[is_validation(number)].append(
                    f"{name}/{file} {label + 1 if dataset == 'PACS' else (label + 1) % 3}\n"
                )
        for validation, listed in lines.items():
            if dataset == "PACS":
                name, path = PACS[env], f"splits/{PACS[env]}_{'crossval' if validation else 'train'}_kfold.txt"
            elif dataset == "miniDomainNet":
                name, path = domain, f"splits_mini/{domain}_{'test' if validation else 'train'}.txt"
                write_picture(root / home / domain / "unlisted" / "extra.png")
            else:
                continue
            path = root / home.split("/")[0] / path
            path.parent.mkdir(exist_ok=True)
            path.write_text("".join(f"{name}/{line}" for line in listed))
    return root
