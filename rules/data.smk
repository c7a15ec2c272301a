# Outputs in store/ are named by their fingerprint. Their inputs are ancient(): a date means nothing.


def source_of(wildcards):
    return wildcards.split.removeprefix("learned_")


rule index_scenes:
    """Freeze a split's checked list of scenes."""
    localrule: True
    output:
        index="store/scenes/{split}/{fingerprint}.json",
    log:
        "logs/index_scenes/{split}/{fingerprint}.log",
    params:
        surveyed=lambda wildcards: plan.data.folder / f"{wildcards.split}.json",
    threads: 1
    resources:
        gpu=0,
        mem_mb=500,
        runtime=5,
    conda:
        "../envs/obbstack.yaml"
    script:
        "../workflow_scripts/index_split.py"


use rule index_scenes as index_labels with:
    localrule: True  # not inherited
    output:
        index="store/labels/{split}/{fingerprint}.parquet",
    log:
        "logs/index_labels/{split}/{fingerprint}.log",
    params:
        surveyed=lambda wildcards: plan.data.folder / f"{wildcards.split}.parquet",


rule tile_scenes:
    """Cut a split into tiles. Members with the same tiling share them."""
    input:
        scenes=lambda wildcards: ancient(plan.scenes_file(source_of(wildcards))),
        labels=lambda wildcards: (
            [] if wildcards.split in ("val", "test") else ancient(plan.labels_file(source_of(wildcards)))
        ),
    output:
        tiles="store/tiles/{split}/{fingerprint}.parquet",
        pixels="store/tiles/{split}/{fingerprint}.pixels",
    log:
        "logs/tile_scenes/{split}/{fingerprint}.log",
    params:
        root=lambda wildcards: plan.data.splits[source_of(wildcards)].root,
        data=plan.data,
        tiling=lambda wildcards: plan.tiling(wildcards.split, wildcards.fingerprint),
    # Tiling reads every pixel, so what damage is left in an image shows before training starts.
    priority: 1
    threads: 8
    resources:
        gpu=0,
        mem_mb=lambda wildcards, attempt: 8_000 * attempt,
        runtime=240,
    conda:
        "../envs/obbstack.yaml"
    script:
        "../workflow_scripts/tile_scenes.py"
