/* The latest news of bdevs, for clients that poll for them. */
#include <penstock/bdev_module.h>
#include <penstock/rpc.h>

#define KEPT 1024

static const char *const types[] = {
	[BDEV_HAS_COME] = "bdev_register",
	[BDEV_IS_GOING] = "bdev_unregister",
	[BDEV_HAS_NEW_SIZE] = "bdev_resize",
};

static struct event {
	const char *type;
	char *name;
} events[KEPT]; /* by id, modulo their number */
static uint64_t next_id;

static void record(const struct bdev *bdev, enum bdev_news news)
{
	struct event *event = &events[next_id++ % KEPT];

	free(event->name);
	*event = (struct event){types[news], string_copy(bdev->name)};
}

static struct bdev_module module = {.note = record};

static CONSTRUCTOR void add_module(void)
{
	bdev_module_add(&module);
}

static int get_types(const void *data, json_t **result, struct error *err)
{
	(void)data, (void)err;
	*result = json_array();
	for (size_t i = 0; i < ARRAY_SIZE(types); i++)
		json_array_append_new(*result, json_string(types[i]));
	return 0;
}

RPC_METHOD(notify_get_types, get_types, RPC_NO_ARGS, RPC_RUNTIME,
	   "Lists the types of event that notify_get_notifications gives.");

struct get_args {
	uint64_t id, max;
};

static int get_notifications(const void *data, json_t **result, struct error *err)
{
	const struct get_args *args = data;
	uint64_t oldest = next_id > KEPT ? next_id - KEPT : 0;

	(void)err;
	*result = json_array();
	for (uint64_t id = MAX(args->id, oldest);
	     id < next_id && json_array_size(*result) < args->max; id++)
		json_array_append_new(*result,
				      json_pack("{ss ss so}", "type", events[id % KEPT].type, "ctx",
						events[id % KEPT].name, "id", rpc_json_u64(id)));
	return 0;
}

RPC_METHOD(
	notify_get_notifications, get_notifications, struct get_args, RPC_RUNTIME,
	"Lists the bdevs that have come, gone or changed size, as far as the last 1024 events tell.",
	RPC_OPTIONAL(id, "The first event to give; they count from 0"),
	RPC_OPTIONAL(max, "The most to give", RPC_DEFAULT(KEPT)));
