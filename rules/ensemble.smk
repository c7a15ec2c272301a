def detections(split):
    return expand("members/{member}/{split}.parquet", member=plan.members, split=split)


rule fit_ensemble:
    """Fit the meta-learner on the validation detections."""
    input:
        val=detections("val"),
        val_labels=plan.labels_file("val"),
    output:
        model="ensemble/model.json",
    log:
        "logs/fit_ensemble.log",
    params:
        plan=plan,
        fingerprint=plan.steps["fit_ensemble"],
    threads: 1
    resources:
        gpu=0,
        mem_mb=lambda wildcards, attempt: 4_000 * attempt,
        runtime=60,
    conda:
        "../envs/obbstack.yaml"
    script:
        "../workflow_scripts/fit_ensemble.py"


rule fuse_test:
    """Fuse the test detections."""
    input:
        test=detections("test"),
        model=rules.fit_ensemble.output.model,
    output:
        fused="ensemble/test.parquet",
    log:
        "logs/fuse_test.log",
    params:
        plan=plan,
        fingerprint=plan.steps["fuse_test"],
    threads: 1
    resources:
        gpu=0,
        mem_mb=lambda wildcards, attempt: 4_000 * attempt,
        runtime=60,
    conda:
        "../envs/obbstack.yaml"
    script:
        "../workflow_scripts/fuse_test.py"


rule export_submissions:
    """Write a checked zip for each member and method, for a test split without labels."""
    input:
        val=detections("val"),
        val_labels=plan.labels_file("val"),
        test=detections("test"),
        fused=rules.fuse_test.output.fused,
    output:
        zips=expand("submissions/{row}.zip", row=plan.rows),
    log:
        "logs/export_submissions.log",
    params:
        plan=plan,
        fingerprint=plan.steps["export_submissions"],
    threads: 1
    resources:
        gpu=0,
        mem_mb=lambda wildcards, attempt: 4_000 * attempt,
        runtime=60,
    conda:
        "../envs/obbstack.yaml"
    script:
        "../workflow_scripts/export_submissions.py"


rule bundle_run:
    """Gather what `obbstack predict` needs into one folder."""
    input:
        val=detections("val"),
        val_labels=plan.labels_file("val"),
        model=rules.fit_ensemble.output.model,
        weights=[plan.weights_file(member) for member in plan.trained],
        alignments=[file for member in plan.trained for file in plan.alignment_file(member)],
    output:
        bundle="bundle/bundle.json",
        weights=expand("bundle/{member}.safetensors", member=plan.trained),
    log:
        "logs/bundle_run.log",
    params:
        plan=plan,
        fingerprint=plan.steps["bundle_run"],
    threads: 1
    resources:
        gpu=0,
        mem_mb=lambda wildcards, attempt: 4_000 * attempt,
        runtime=60,
    conda:
        "../envs/obbstack.yaml"
    script:
        "../workflow_scripts/bundle_run.py"
