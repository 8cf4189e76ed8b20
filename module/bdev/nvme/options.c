/* The options of all NVMe drives. A drive keeps those that held when it was attached. */
#include "options.h"

#include <penstock/rpc.h>

#define DEFAULT_TIMEOUT_US 30000000
#define MAX_TIMEOUT_US INT64_C(86400000000)
#define DEFAULT_RETRY_COUNT 3
#define DEFAULT_KEEP_ALIVE_MS 5000
#define LEAST_KEEP_ALIVE_MS 100

static struct drive_options options = {.bdev_retry_count = DEFAULT_RETRY_COUNT};
static const char *const action_names[] = {"none", "reset", "abort"};

struct drive_options drive_options_in_force(void)
{
	struct drive_options result = options;

	if (result.action_on_timeout == TIMEOUT_NONE)
		result.action_on_timeout = TIMEOUT_ABORT;
	result.timeout_us = result.timeout_us ?: DEFAULT_TIMEOUT_US;
	result.timeout_admin_us = result.timeout_admin_us ?: result.timeout_us;
	result.keep_alive_timeout_ms =
		MAX(result.keep_alive_timeout_ms ?: DEFAULT_KEEP_ALIVE_MS, LEAST_KEEP_ALIVE_MS);
	return result;
}

int reconnection_check(struct reconnection reconnection, struct error *err)
{
	uint32_t loss = reconnection.ctrlr_loss_timeout_sec; /* -1 is the longest */
	uint32_t delay = reconnection.reconnect_delay_sec;
	uint32_t fail = reconnection.fast_io_fail_timeout_sec;

	if (!loss != !delay || delay > loss)
		return error_set(
			err, -EINVAL,
			"give reconnect_delay_sec and ctrlr_loss_timeout_sec together, the "
			"second -1 or no less than the first");
	if (fail && (fail < delay || fail > loss))
		return error_set(
			err, -EINVAL,
			"fast_io_fail_timeout_sec must lie between reconnect_delay_sec and "
			"ctrlr_loss_timeout_sec");
	return 0;
}

json_t *reconnection_save(struct reconnection reconnection, json_t *params)
{
	json_object_update_new(params,
			       json_pack("{si sI sI}", "ctrlr_loss_timeout_sec",
					 reconnection.ctrlr_loss_timeout_sec, "reconnect_delay_sec",
					 (json_int_t)reconnection.reconnect_delay_sec,
					 "fast_io_fail_timeout_sec",
					 (json_int_t)reconnection.fast_io_fail_timeout_sec));
	return params;
}

static void save(const struct config_object *object, json_t *calls)
{
	bool has_reconnection =
		!bytes_are_zero(&options.reconnection, sizeof(options.reconnection));

	(void)object;
	if (!options.action_on_timeout && !options.timeout_us && !options.timeout_admin_us &&
	    options.bdev_retry_count == DEFAULT_RETRY_COUNT && !options.keep_alive_timeout_ms &&
	    !has_reconnection)
		return;

	json_t *params = json_pack(
		"{ss so so si so*}", "action_on_timeout", action_names[options.action_on_timeout],
		"timeout_us", rpc_json_u64(options.timeout_us), "timeout_admin_us",
		rpc_json_u64(options.timeout_admin_us), "bdev_retry_count",
		options.bdev_retry_count, "keep_alive_timeout_ms",
		options.keep_alive_timeout_ms ? rpc_json_u64(options.keep_alive_timeout_ms) : NULL);

	config_call(calls, "bdev_nvme_set_options",
		    has_reconnection ? reconnection_save(options.reconnection, params) : params);
}

static const struct config_kind options_kind = {
	.name = "NVMe options",
	.subsystem = "bdev",
	.stage = CONFIG_PROVISIONS,
	.hands_over = true,
	.save = save,
};

struct options_args {
	enum timeout_action action_on_timeout;
	uint64_t timeout_us, timeout_admin_us;
	int32_t bdev_retry_count;
	bool has_action, has_timeout, has_admin_timeout, has_retry_count, has_keep_alive;
	uint32_t keep_alive_timeout_ms;
	RECONNECTION_FIELDS;
};

static int set_options(const void *data, json_t **result, struct error *err)
{
	static struct config_object config;
	const struct options_args *args = data;

	(void)result;
	(void)err;
	if (args->has_action)
		options.action_on_timeout = args->action_on_timeout;
	if (args->has_timeout)
		options.timeout_us = args->timeout_us;
	if (args->has_admin_timeout)
		options.timeout_admin_us = args->timeout_admin_us;
	if (args->has_retry_count)
		options.bdev_retry_count = args->bdev_retry_count;
	if (args->has_keep_alive)
		options.keep_alive_timeout_ms = args->keep_alive_timeout_ms;
	options.reconnection = RECONNECTION_OF(args, options.reconnection);
	if (!config.entry)
		config_add(&config, &options_kind, "");
	config_changed(&config);
	return 0;
}

RPC_METHOD(
	bdev_nvme_set_options, set_options, struct options_args,
	RPC_ANYTIME | RPC_SETS(options_kind, NULL),
	"Sets options for the NVMe controllers that are attached from now on. Those left out "
	"keep their values.",
	RPC_OPTIONAL(action_on_timeout,
		     "What a late command brings first. `none`, as at the start, means `abort`",
		     RPC_CHOICES("none", "reset", "abort"), RPC_GIVEN(has_action)),
	RPC_OPTIONAL(timeout_us, "An I/O command's deadline. 0, as at the start, means 30 s",
		     RPC_RANGE(0, MAX_TIMEOUT_US), RPC_GIVEN(has_timeout)),
	RPC_OPTIONAL(timeout_admin_us, "An admin command's deadline. 0 means `timeout_us`",
		     RPC_RANGE(0, MAX_TIMEOUT_US), RPC_GIVEN(has_admin_timeout)),
	RPC_OPTIONAL(bdev_retry_count,
		     "How often a failed command is tried again: 3 at the start, -1 for ever",
		     RPC_RANGE(-1, INT32_MAX), RPC_GIVEN(has_retry_count)),
	RPC_OPTIONAL(
		keep_alive_timeout_ms,
		"TCP: how long either side waits for a silent peer. 0, as at the start, means 5 s",
		RPC_GIVEN(has_keep_alive)),
	RECONNECTION_PARAMS, RPC_IGNORED(enable_flush), RPC_IGNORED(generate_uuids),
	RPC_IGNORED(arbitration_burst), RPC_IGNORED(low_priority_weight),
	RPC_IGNORED(medium_priority_weight), RPC_IGNORED(high_priority_weight),
	RPC_IGNORED(nvme_adminq_poll_period_us), RPC_IGNORED(nvme_ioq_poll_period_us),
	RPC_IGNORED(io_queue_requests), RPC_IGNORED(delay_cmd_submit),
	RPC_IGNORED(transport_retry_count), RPC_IGNORED(transport_ack_timeout),
	RPC_IGNORED(disable_auto_failback), RPC_IGNORED(transport_tos),
	RPC_IGNORED(nvme_error_stat), RPC_IGNORED(io_path_stat), RPC_IGNORED(allow_accel_sequence),
	RPC_IGNORED(rdma_srq_size), RPC_IGNORED(rdma_max_cq_size),
	RPC_IGNORED(rdma_cm_event_timeout_ms), RPC_IGNORED(rdma_umr_per_io),
	RPC_IGNORED(tcp_connect_timeout_ms), RPC_IGNORED(dhchap_digests),
	RPC_IGNORED(dhchap_dhgroups), RPC_IGNORED(multipath_opts));
