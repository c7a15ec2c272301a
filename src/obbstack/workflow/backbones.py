"""Fetching a backbone's pretrained weights, so that compute nodes need no network."""

import shutil
from pathlib import Path

from obbstack.errors import InputError, ObbstackError, suggest
from obbstack.files import replacing


def fetch_backbone(name: str, output: Path) -> None:
    from huggingface_hub import hf_hub_download

    def repository() -> str:
        import timm  # takes seconds, and a name with its tag does not need it

        if not timm.is_model(name):
            raise InputError(f"timm has no backbone '{name}'. {suggest(name, timm.list_models())}")
        return f"timm/{name}.{timm.get_pretrained_cfg(name).tag}"  # type: ignore[union-attr]

    source = f"timm/{name}" if "." in name else repository()
    try:
        cached = hf_hub_download(source, "model.safetensors")
    except Exception as error:  # the hub's client raises many types
        raise ObbstackError(
            f"could not fetch {source} from huggingface.co ({type(error).__name__}). Check the name, "
            "or set `pretrained` to a safetensors file, or to false."
        ) from None
    with replacing(output) as temporary:
        shutil.copyfile(cached, temporary)
