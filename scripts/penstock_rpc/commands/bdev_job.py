"""Copying one bdev onto another, and the jobs that such long commands begin."""

from penstock_rpc.table import JOB_RATE, Command, arg, as_json, force, mebibytes

JOB = arg("id", "the job's id", int)

COMMANDS = [
    Command(
        "bdev_copy",
        "Copy a whole bdev onto another. Without a terminal, allow it the time with rpc.py's -t.",
        arg("src_name", "the bdev to read"),
        arg("dst_name", "the bdev to overwrite"),
        JOB_RATE,
        force("even over data"),
        is_job=True,
    ),
    Command(
        "bdev_get_jobs",
        "List the jobs that are running, and the latest that have ended.",
        arg("id", "only this job", int, optional=True),
        show=as_json,
    ),
    Command("bdev_job_cancel", "Stop a job.", JOB),
    Command(
        "bdev_job_set_rate",
        "Change the rate of a job that is running.",
        JOB,
        arg("mbytes_per_sec", "the most to copy in a second, in MiB; 0 for no limit", mebibytes),
    ),
]
