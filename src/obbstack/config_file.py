"""Reading a config file, with messages that point at the line at fault."""

from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from obbstack.config import Config, Keys, SettingError, first_fault
from obbstack.errors import InputError, suggest
from obbstack.files import parse_yaml, read_text
from obbstack.workflow import ROOT


def _line_of(node: Any, keys: Keys) -> int:
    line = 1
    for key in keys:
        pairs = node.value if isinstance(node, yaml.MappingNode) else []
        for name, value in pairs:
            if name.value == str(key):
                line, node = name.start_mark.line + 1, value
    return line


def explained(error: SettingError, file: Path | None) -> InputError:
    if file is None:
        return InputError(f"config: {error}")
    return InputError(
        f"{file}, line {_line_of(yaml.compose(read_text(file), yaml.SafeLoader), error.keys)}: {error}"
    )


def _refuse_repeats(node: Any, file: Path, depth: int = 0) -> None:
    """YAML lets a repeated key replace the first, which would silently drop a member."""
    seen = set()
    for name, value in node.value if isinstance(node, yaml.MappingNode) and depth < 5 else ():
        if name.value in seen and name.value != "<<":
            raise InputError(
                f"{file}, line {name.start_mark.line + 1}: '{name.value}' is given twice"
            )
        seen.add(name.value)
        _refuse_repeats(value, file, depth + 1)


def parse_config(content: Any, file: Path | None) -> Config:
    """Validate what was read from ``file``, beside which relative paths start."""
    if file is not None:
        _refuse_repeats(yaml.compose(read_text(file), yaml.SafeLoader), file)
    try:
        return Config.model_validate(
            _extended(content), context={"base": file.parent if file else Path.cwd()}
        )
    except ValidationError as error:
        raise explained(first_fault(error), file) from None
    except SettingError as error:
        raise explained(error, file) from None


def _merged(base: Any, changes: Any) -> Any:
    """Merge mappings key by key. A null removes the key."""
    if not (isinstance(base, dict) and isinstance(changes, dict)):
        return changes
    merged = base | {key: _merged(base.get(key), value) for key, value in changes.items()}
    return {key: value for key, value in merged.items() if value is not None or key not in base}


def _extended(content: Any) -> Any:
    """Lay a config over the shipped one that its `extends` names."""
    if not isinstance(content, dict) or "extends" not in content:
        return content
    shipped = {path.stem: path for path in (ROOT / "config/papers").glob("*.yaml")}
    name = str(content["extends"])
    if name not in shipped:
        raise SettingError(
            ("extends",), f"no shipped config '{name}'. {suggest(name, sorted(shipped))}"
        )
    base = _extended(parse_yaml(read_text(shipped[name]), shipped[name]))
    return _merged(base, {key: value for key, value in content.items() if key != "extends"})


def load_config(file: Path) -> Config:
    return parse_config(parse_yaml(read_text(file), file), file)
