"""The commands that look at a data set: init and check."""

import tempfile
from argparse import Namespace
from pathlib import Path

from obbstack.errors import InputError
from obbstack.files import write_text
from obbstack.names import SHEET_ENDING


def init(args: Namespace) -> None:
    from obbstack.workflow.discovery import config_text, discover

    if args.out.exists():
        raise InputError(f"{args.out}: exists already; choose another name with -o")
    write_text(args.out, config_text(discover(args.folder.resolve()), args.out.resolve().parent))
    print(f"Wrote {args.out}. Next: obbstack check {args.out}")


def check(args: Namespace) -> None:
    from obbstack.workflow import checking
    from obbstack.workflow.digests import FileDigests
    from obbstack.workflow.launching import plan_from

    sheet = args.sheet or Path(f"{args.config.stem}{SHEET_ENDING}")
    if sheet.suffix.lower() not in (".png", ".jpg"):
        raise InputError(f"{sheet}: the sheet is a .png or a .jpg")
    if sheet.exists() and not sheet.name.endswith(SHEET_ENDING):
        raise InputError(
            f"{sheet}: exists already; only names that end in {SHEET_ENDING} are replaced"
        )
    with tempfile.TemporaryDirectory() as scratch:
        plan, _ = plan_from(args.config, Path(scratch))
        print(checking.check(plan, FileDigests(Path(scratch, "store/surveys/files.json")), sheet))
