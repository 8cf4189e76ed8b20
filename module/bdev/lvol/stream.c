/* Streaming a clone of an external snapshot. The store remembers it, so nothing is saved. */
#include "lvol.h"

#include <penstock/job.h>

struct stream_args {
	const char *name;
	uint64_t mbytes_per_sec;
};

static int start_wait(const void *data, json_t **result, struct error *err)
{
	const struct stream_args *args = data;
	struct lvstore *store;
	struct lvol *volume = volume_get_locked_wait(args->name, &store, err);

	if (!volume)
		return -ENODEV;

	int rc = lvol_start_stream_wait(volume, args->mbytes_per_sec, err);

	if (rc == 0)
		*result = rpc_json_u64(lvol_stream_job(volume));
	lvstore_unlock(store);
	return rc;
}

RPC_METHOD(
	bdev_lvol_start_stream, start_wait, struct stream_args, RPC_RUNTIME,
	"Begins a job that copies an external snapshot into a volume and its snapshots, so that they no longer need it, and returns the job's id. It resumes after a restart.",
	RPC_REQUIRED(name, VOLUME_HELP), JOB_RATE_PARAM);
