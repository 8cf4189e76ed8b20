"""Copying or moving one bdev onto another, and the jobs that such long commands begin."""

from penstock_rpc.progress import await_job
from penstock_rpc.table import JOB_RATE, Command, arg, as_json, force, mebibytes, opt, toggle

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
        "bdev_move",
        "Begin to move a disk onto another bdev while it is in use, and print the job's id.",
        arg("src_name", "the bdev to move"),
        arg("dst_name", "the bdev to overwrite"),
        JOB_RATE,
        toggle("--auto-complete", "switch over once all is copied (the default), or stay ready"),
        opt("--stall-timeout-ms", "how long the destination may take over a write", int),
        force("even over data"),
        show=as_json,
        begins_job=True,
    ),
    Command(
        "bdev_set_shape",
        "Have the destination of a move show its own size.",
        arg("name", "the bdev"),
    ),
    Command(
        "bdev_get_jobs",
        "List the jobs that are running, and the latest that have ended.",
        arg("id", "only this job", int, optional=True),
        show=as_json,
    ),
    Command(
        "bdev_job_wait",
        "Show a job's progress until it is ready or has ended, and fail if it does.",
        JOB,
        run=lambda client, params: await_job(client, params["id"]),
    ),
    Command(
        "bdev_job_wait_for_end", "Wait until a job has ended, and fail unless it is done.", JOB
    ),
    Command("bdev_job_complete", "Have a move that is ready switch over.", JOB),
    Command("bdev_job_cancel", "Stop a job.", JOB),
    Command(
        "bdev_job_set_rate",
        "Change the rate of a job that is running.",
        JOB,
        arg("mbytes_per_sec", "the most to copy in a second, in MiB; 0 for no limit", mebibytes),
    ),
]
