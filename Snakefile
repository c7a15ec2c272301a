from pathlib import Path

from snakemake.utils import min_version

from obbstack.workflow.snakefile import memory_for, minutes_for, plan_workflow, record_start, threads_for

min_version("9.20")

# Run from a checkout without --directory, the results would land among the sources.
if Path.cwd() == Path(str(workflow.current_basedir)):

    workdir: "results"


plan = plan_workflow(config, workflow)


onstart:
    record_start(plan)


wildcard_constraints:
    member=r"[^/]+",
    backbone=r"[^/]+",
    split="train|val|test|learned_val",
    fingerprint="[0-9a-f]{16}",
    shard=r"\d+",


include: "rules/data.smk"
include: "rules/members.smk"
include: "rules/detection.smk"
include: "rules/ensemble.smk"
include: "rules/report.smk"


rule all:
    default_target: True
    localrule: True
    input:
        expand("members/{member}/{split}.parquet", member=plan.members, split=["val", "test"]),
        rules.fit_ensemble.output,
        rules.fuse_test.output,
        rules.evaluate_run.output,
        rules.write_report.output,
        rules.bundle_run.output if plan.trained else [],
        [] if plan.labels_file("test") else rules.export_submissions.output,
