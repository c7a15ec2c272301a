rule detect_tiles:
    """Run one member over one shard of a split's tiles."""
    input:
        unpack(lambda wildcards: tiles_of(wildcards.member, wildcards.split)),
        weights=lambda wildcards: plan.weights_file(wildcards.member, wildcards.split),
    output:
        found="store/found/{member}/{split}/{fingerprint}/{shard}.parquet",
    log:
        "logs/detect_tiles/{member}/{split}/{shard}/{fingerprint}.log",
    params:
        member=lambda wildcards: plan.trained[wildcards.member],
    threads: lambda wildcards: threads_for(plan.trained[wildcards.member], plan, workflow)
    resources:
        gpu=lambda wildcards: min(plan.trained[wildcards.member].resources.gpu, 1),
        mem_mb=lambda wildcards, attempt: memory_for(plan.trained[wildcards.member], attempt),
        runtime=240,
    conda:
        "../envs/obbstack.yaml"
    script:
        "../workflow_scripts/detect_tiles.py"


def weights_to_align(wildcards):
    splits = {fingerprint: split for split, fingerprint in plan.trained[wildcards.member].alignments.items()}
    return plan.weights_file(wildcards.member, splits[wildcards.fingerprint])


rule align_member:
    """Measure one member's constant box error on some training tiles."""
    input:
        unpack(lambda wildcards: tiles_of(wildcards.member, "train")),
        labels=ancient(plan.labels_file("train")) if plan.trained else [],
        weights=weights_to_align,
    output:
        alignment="store/alignments/{member}/{fingerprint}.json",
    log:
        "logs/align_member/{member}/{fingerprint}.log",
    params:
        member=lambda wildcards: plan.trained[wildcards.member],
    threads: lambda wildcards: threads_for(plan.trained[wildcards.member], plan, workflow)
    resources:
        gpu=lambda wildcards: min(plan.trained[wildcards.member].resources.gpu, 1),
        mem_mb=lambda wildcards, attempt: memory_for(plan.trained[wildcards.member], attempt),
        runtime=30,
    conda:
        "../envs/obbstack.yaml"
    script:
        "../workflow_scripts/align_member.py"


rule merge_tiles:
    """Turn one member's boxes in tiles into boxes in scenes."""
    input:
        found=lambda wildcards: plan.found_files(wildcards.member, wildcards.split),
        tiles=lambda wildcards: plan.tiles_file(wildcards.member, wildcards.split),
        alignment=lambda wildcards: plan.alignment_file(wildcards.member, wildcards.split),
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


rule time_member:
    """Measure one member's tiles a second, for a paper's table."""
    input:
        unpack(lambda wildcards: tiles_of(wildcards.member, "val")),
        weights=lambda wildcards: plan.weights_file(wildcards.member, "val"),
    output:
        speed="members/{member}/speed.json",
    log:
        "logs/time_member/{member}.log",
    params:
        member=lambda wildcards: plan.trained[wildcards.member],
        fingerprint=lambda wildcards: plan.merged(wildcards.member, "val"),
    threads: 8
    resources:
        gpu=lambda wildcards: min(plan.trained[wildcards.member].resources.gpu, 1),
        mem_mb=lambda wildcards, attempt: memory_for(plan.trained[wildcards.member], attempt),
        runtime=15,
    conda:
        "../envs/obbstack.yaml"
    script:
        "../workflow_scripts/time_member.py"
