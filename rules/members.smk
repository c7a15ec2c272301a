import re


def one_of(names):
    return "|".join(map(re.escape, names)) or "(?!)"


def tiles_of(member, split):
    index = plan.tiles_file(member, split)
    return {"tiles": ancient(index), "pixels": ancient(index.replace(".parquet", ".pixels"))}


rule fetch_backbone:
    """Download pretrained weights where Snakemake runs, as compute nodes may have no network."""
    localrule: True
    output:
        weights="store/backbones/{backbone}.safetensors",
    log:
        "logs/fetch_backbone/{backbone}.log",
    priority: 1
    threads: 1
    resources:
        gpu=0,
        mem_mb=1_000,
        runtime=30,
    conda:
        "../envs/obbstack.yaml"
    script:
        "../workflow_scripts/fetch_backbone.py"


rule train_member:
    """Train one member on the training tiles, going on from its checkpoint if it has one."""
    input:
        unpack(lambda wildcards: tiles_of(wildcards.member, "train")),
        backbone=lambda wildcards: ancient(plan.backbone_file(wildcards.member)),
    output:
        weights="store/weights/{member}/{fingerprint}/weights.safetensors",
    log:
        "logs/train_member/{member}/{fingerprint}.log",
    params:
        member=lambda wildcards: plan.trained[wildcards.member],
    threads: lambda wildcards: threads_for(plan.trained[wildcards.member], plan, workflow)
    resources:
        gpu=lambda wildcards: plan.trained[wildcards.member].resources.gpu,
        mem_mb=lambda wildcards, attempt: memory_for(plan.trained[wildcards.member], attempt),
        runtime=lambda wildcards: minutes_for(plan.trained[wildcards.member]),
    conda:
        "../envs/obbstack.yaml"
    script:
        "../workflow_scripts/train_member.py"


rule detect_tiles:
    """Run one member over one shard of a split's tiles."""
    input:
        unpack(lambda wildcards: tiles_of(wildcards.member, wildcards.split)),
        weights=lambda wildcards: plan.weights_file(wildcards.member),
    output:
        found="store/found/{member}/{split}/{fingerprint}/{shard}.parquet",
    log:
        "logs/detect_tiles/{member}/{split}/{shard}/{fingerprint}.log",
    params:
        member=lambda wildcards: plan.trained[wildcards.member],
    threads: lambda wildcards: threads_for(plan.trained[wildcards.member], plan, workflow)
    resources:
        gpu=lambda wildcards: plan.trained[wildcards.member].resources.gpu,
        mem_mb=lambda wildcards, attempt: memory_for(plan.trained[wildcards.member], attempt),
        runtime=240,
    conda:
        "../envs/obbstack.yaml"
    script:
        "../workflow_scripts/detect_tiles.py"


rule merge_tiles:
    """Turn one member's boxes in tiles into boxes in scenes."""
    input:
        found=lambda wildcards: plan.found_files(wildcards.member, wildcards.split),
        tiles=lambda wildcards: plan.tiles_file(wildcards.member, wildcards.split),
    output:
        detections="members/{member}/{split}.parquet",
    log:
        "logs/merge_tiles/{member}/{split}.log",
    wildcard_constraints:
        member=one_of(plan.trained),
    params:
        member=lambda wildcards: plan.trained[wildcards.member],
        data=plan.data,
        fingerprint=lambda wildcards: plan.merged(wildcards.member, wildcards.split),
    threads: 1
    resources:
        gpu=0,
        mem_mb=lambda wildcards, attempt: 8_000 * attempt,
        runtime=60,
    conda:
        "../envs/obbstack.yaml"
    script:
        "../workflow_scripts/merge_tiles.py"


rule import_member:
    """Bring in detections that were made elsewhere."""
    output:
        detections="members/{member}/{split}.parquet",
    log:
        "logs/import_member/{member}/{split}.log",
    wildcard_constraints:
        member=one_of(plan.imported),
    params:
        member=lambda wildcards: plan.imported[wildcards.member],
        data=plan.data,
        fingerprint=lambda wildcards: plan.merged(wildcards.member, wildcards.split),
    threads: 1
    resources:
        gpu=0,
        mem_mb=lambda wildcards, attempt: 4_000 * attempt,
        runtime=30,
    conda:
        "../envs/obbstack.yaml"
    script:
        "../workflow_scripts/import_member.py"
