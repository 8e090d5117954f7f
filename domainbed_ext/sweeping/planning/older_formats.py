"""Brings the plans and recipes of earlier formats to the current one. No other module knows those formats."""

import json
from pathlib import Path
from typing import Any

import msgspec

from domainbed_ext.runs import run
from domainbed_ext.runs.formats import versions
from domainbed_ext.sweeping.planning.request import OPTIONS


def current_recipe(content: dict[str, Any]) -> dict[str, Any]:
    """Returns a recipe's content in the current format. A recipe that names no format has the current one."""
    version = content.get("format_version", versions.RECIPE.version)
    # Up to format 3, each algorithm has the seed that DomainBed gives it.
    return content | {"shares_seeds": version >= 4}


def current_plan(content: dict[str, Any], sweep_dir: Path) -> dict[str, Any]:
    """Returns a stored plan's content in the current format."""
    if content["format_version"] == 1:
        content = _with_rows_of_jobs(content)
        _add_what_the_runs_recorded(content, sweep_dir)
    if content["format_version"] <= 3:
        content = content | {"options": _options_from_flags(content["flags"])}
    return content


def _options_from_flags(words: list[str]) -> dict[str, Any]:
    """Reads the words of the command line that plans stored up to format 3."""
    declared = {f"--{option.name}": option for option in OPTIONS}
    values_by_flag: dict[str, list[str]] = {}
    flag = ""
    for word in words:
        start, equals_sign, value = word.partition("=")
        if start in declared:
            flag = start
            values_by_flag[flag] = [value] if equals_sign else []
        else:
            values_by_flag[flag].append(word)

    options: dict[str, Any] = {}
    for flag, values in values_by_flag.items():
        option = declared[flag]
        if option.is_list:
            options[option.name] = values
        elif values:
            # This also reads `--halving False`, which a launch from Python could store.
            options[option.name] = msgspec.convert(values[0], option.base_type, strict=False)
        else:
            options[option.name] = True
    return options


def _with_rows_of_jobs(content: dict[str, Any]) -> dict[str, Any]:
    """Lists each row's jobs. Format 1 tied them by a setting: a list of the title, algorithm, overrides and steps."""
    jobs, settings = [], []
    for folder, job in content["jobs"].items():
        title, _, _, steps, *_ = job["setting"]
        jobs.append({"args": job["args"], "folder": folder, "title": title, "steps": steps})
        settings.append(job["setting"])
    for table in content["tables"]:
        overrides = json.loads(table["rows"][0]["setting"][2])
        table["protocol"] = overrides.get("split", "domainbed")
        for row in table["rows"]:
            row_setting = row.pop("setting")
            row["jobs"] = [position for position, setting in enumerate(settings) if setting == row_setting]
    return content | {"jobs": jobs}


def _add_what_the_runs_recorded(content: dict[str, Any], sweep_dir: Path) -> None:
    """Takes each row's setting and each table's data from the first run of a row, since format 1 stored neither."""
    for table in content["tables"]:
        for row in table["rows"]:
            for position in row["jobs"]:
                first_run, _, _ = run.load(sweep_dir / content["jobs"][position]["folder"])
                if first_run:
                    row["setting"] = first_run.setting
                    table.setdefault("data", first_run.header.identity.data)
                    break
