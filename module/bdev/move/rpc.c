/* The method that begins a move. */
#include "move.h"

struct move_args {
	const char *src_name, *dst_name;
	uint64_t mbytes_per_sec;
	uint32_t stall_timeout_ms;
	bool auto_complete;
};

static int move_wait(const void *data, json_t **result, struct error *err)
{
	const struct move_args *args = data;
	struct move_options options = {.src_name = args->src_name,
				       .dst_name = args->dst_name,
				       .mbytes_per_sec = args->mbytes_per_sec,
				       .timeout_us = args->stall_timeout_ms * UINT64_C(1000),
				       .auto_complete = args->auto_complete};
	uint64_t id;

	if (!(options.source = bdev_get(args->src_name, err)) ||
	    !(options.destination = bdev_get(args->dst_name, err)) ||
	    move_begin_wait(&options, &id, err))
		return err->code;
	*result = rpc_json_u64(id);
	return 0;
}

RPC_METHOD(
	bdev_move, move_wait, struct move_args, RPC_RUNTIME | RPC_GUARDED,
	"Begins a job that copies a bdev onto another and then switches its users over, and returns the job's id.",
	RPC_REQUIRED(src_name, "The bdev to move, which may be in use"),
	RPC_REQUIRED(dst_name, "The bdev to overwrite, which is no smaller and has no writer"),
	JOB_RATE_PARAM,
	RPC_OPTIONAL(auto_complete, "If false, the job stays `ready` until bdev_job_complete",
		     RPC_DEFAULT(true)),
	RPC_OPTIONAL(stall_timeout_ms,
		     "How long the destination may take over a write before the job fails",
		     RPC_DEFAULT(10000), RPC_RANGE(100, 3600000)));
