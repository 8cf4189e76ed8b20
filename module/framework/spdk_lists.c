/* Methods that list what SPDK can have and Penstock never has. Monitoring scripts call them all. */
#include <penstock/rpc.h>

struct list_args {
	json_t *ublk_id;
};

static int list_nothing(const void *data, json_t **result, struct error *err)
{
	const struct list_args *args = data;

	if (args->ublk_id)
		return error_set(err, -ENODEV, "No such device: Penstock has none of that kind");
	*result = json_array();
	return 0;
}

#define EMPTY_LIST(method, things, ...)                                 \
	RPC_METHOD(method, list_nothing, struct list_args, RPC_RUNTIME, \
		   "Lists " things ", of which there are none.", __VA_ARGS__)

EMPTY_LIST(accel_get_module_info, "acceleration modules");
EMPTY_LIST(iobuf_get_stats, "the users of shared pools of buffers");
EMPTY_LIST(ublk_get_disks, "ublk devices", RPC_OPTIONAL(ublk_id, "Only this one"));
