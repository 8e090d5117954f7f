"""The version of each stored format. A release reads its own versions, and all earlier ones."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from domainbed_ext.errors import Damaged, UserError
from domainbed_ext.utils import files


class Format(NamedTuple):
    """A kind of stored file, with the version that this release writes."""

    version: int

    def check(self, version: object, source: object) -> None:
        """Raises UserError unless this release can read the version. `source` names the file."""
        if type(version) is not int or not 1 <= version <= self.version:
            raise UserError(
                f"{source} has format version {version!r}, and this release reads up to version {self.version}. "
                "Upgrade domainbed_ext."
            )

    def write_json(self, path: Path, content: dict[str, Any]) -> None:
        """Writes a JSON file with the version in it."""
        files.write_text(path, json.dumps(content | {"format_version": self.version}) + "\n")

    def read_json(self, path: Path) -> dict[str, Any]:
        """Returns the content of a JSON file. Raises if it is damaged, or of a later version."""
        try:
            content = json.loads(path.read_bytes())
        except ValueError:
            content = None
        if not isinstance(content, dict) or "format_version" not in content:
            raise Damaged(f"{path} is cut off or damaged.")
        self.check(content["format_version"], path)
        return content


# Version 2 of these three has a header whose fingerprint covers the images' content. Version 3 adds the targets'
# answers, and derived and continued runs. Its models list their images, and its resume state has the records beside it.
# Version 4 has the defaults of `changed_defaults`, and its models list the images of the model that they started from.
RECORDS = Format(4)
MODEL = Format(4)
RESUME_STATE = Format(4)
# Version 2 lists each row's folders. Version 3 adds derived rows, halving, single sources and folds.
# Version 4 stores typed options in place of the command line.
PLAN = Format(4)
# Version 2 adds tables with no dataset, lengths in gradient steps or epochs, and `recommend`. Version 3: as plans.
# In version 4 all rows of a trial share their seed.
RECIPE = Format(4)
CLAIM = Format(1)
# Version 2 of these two adds the calibration, and of the scores the confusions and the coverage. Version 3 adds the
# steps from a file to the input, and the counts of images that trained the model or are of a class that it lacks,
# and the list of errors. Version 4 adds to an export the measure of uncertainty and the decoding settings. It adds the
# groups to the scores, which leave out the images that trained the model, and hold relative paths.
EXPORT = Format(4)
SCORES = Format(4)
# Version 2 adds the reference that new sites are compared with. Version 3 names its measure of uncertainty.
CALIBRATION = Format(3)
# In version 2 the paths are relative to what was given.
SITE_REPORT = Format(2)
