import re


def one_of(names):
    return "|".join(map(re.escape, names)) or "(?!)"


def tiles_of(member, *splits):
    indexes = [plan.tiles_file(member, split) for split in splits]
    pixels = [index.replace(".parquet", ".pixels") for index in indexes]
    return {"tiles": ancient(indexes), "pixels": ancient(pixels)}


def training_tiles(wildcards):
    member = plan.trained[wildcards.member]
    return tiles_of(wildcards.member, *member.learns_from(wildcards.fingerprint))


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
        unpack(training_tiles),
        backbone=lambda wildcards: ancient(plan.backbone_file(wildcards.member)),
    output:
        weights="store/weights/{member}/{fingerprint}/weights.safetensors",
    log:
        "logs/train_member/{member}/{fingerprint}.log",
    params:
        data=plan.data,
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


rule take_checkpoint:
    """Offer the weights that a training kept from an earlier epoch."""
    localrule: True
    input:
        weights=rules.train_member.output.weights,
    output:
        weights=r"store/weights/{member}/{fingerprint}/epoch-{epoch,\d+}.safetensors",
    log:
        "logs/take_checkpoint/{member}/{epoch}/{fingerprint}.log",
    threads: 1
    resources:
        gpu=0,
        mem_mb=500,
        runtime=5,
    conda:
        "../envs/obbstack.yaml"
    script:
        "../workflow_scripts/take_checkpoint.py"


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
