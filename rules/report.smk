rule evaluate_run:
    """Score every member and method: on test, or out of fold on val if test has no labels."""
    input:
        val=detections("val"),
        val_labels=plan.labels_file("val"),
        test=detections("test"),
        test_labels=plan.labels_file("test"),
        model=rules.fit_ensemble.output.model,
        fused=rules.fuse_test.output.fused,
        speeds=expand("members/{member}/speed.json", member=plan.timed),
    output:
        results="results.json",
    log:
        "logs/evaluate_run.log",
    params:
        plan=plan,
        fingerprint=plan.steps["evaluate_run"],
    threads: 1
    resources:
        gpu=0,
        mem_mb=lambda wildcards, attempt: 4_000 * attempt,
        runtime=60,
    conda:
        "../envs/obbstack.yaml"
    script:
        "../workflow_scripts/evaluate_run.py"


rule write_report:
    """Write the page, and its figures as files."""
    input:
        val=detections("val"),
        val_labels=plan.labels_file("val"),
        test=detections("test"),
        test_labels=plan.labels_file("test"),
        model=rules.fit_ensemble.output.model,
        fused=rules.fuse_test.output.fused,
        results=rules.evaluate_run.output.results,
    output:
        page="report.html",
    log:
        "logs/write_report.log",
    params:
        plan=plan,
        fingerprint=plan.steps["write_report"],
    threads: 1
    resources:
        gpu=0,
        mem_mb=lambda wildcards, attempt: 4_000 * attempt,
        runtime=60,
    conda:
        "../envs/obbstack.yaml"
    script:
        "../workflow_scripts/write_report.py"
