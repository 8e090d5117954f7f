"""A MkDocs hook that puts results/ into the site. The pages link to it as it lies in the repository."""

from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files, InclusionLevel

ROOT = Path(__file__).parents[1]


def on_files(files: Files, config: Any) -> Files:
    for path in [ROOT / "results/README.md", *ROOT.glob("results/*/*.*")]:
        listed = InclusionLevel.INCLUDED if path.name == "README.md" else InclusionLevel.NOT_IN_NAV
        files.append(File(path.relative_to(ROOT).as_posix(), str(ROOT), config.site_dir, False, inclusion=listed))
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    return markdown.replace("](../results/", "](results/").replace("](../docs/", "](../")
