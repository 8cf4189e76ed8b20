/* The latest news of bdevs, for clients that poll for them. */
#include <penstock/bdev_module.h>
#include <penstock/rpc.h>
#include <penstock/take_over.h>

#define KEPT 1024

static const char *const types[] = {
	[BDEV_HAS_COME] = "bdev_register",
	[BDEV_IS_GOING] = "bdev_unregister",
	[BDEV_HAS_NEW_SIZE] = "bdev_resize",
};

static struct event {
	char *type, *name;
} events[KEPT]; /* by id, modulo their number */
static uint64_t next_id;

static void append(const char *type, const char *name)
{
	struct event *event = &events[next_id++ % KEPT];

	free(event->type);
	free(event->name);
	*event = (struct event){string_copy(type), string_copy(name)};
}

static void record(const struct bdev *bdev, enum bdev_news news)
{
	append(types[news], bdev->name);
	take_over_changed(TAKE_OVER_CONNECTIONS, "the list of bdevs");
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

static json_t *list_events(uint64_t first, uint64_t most)
{
	uint64_t oldest = next_id > KEPT ? next_id - KEPT : 0;
	json_t *list = json_array();

	for (uint64_t id = MAX(first, oldest); id < next_id && json_array_size(list) < most; id++)
		json_array_append_new(list,
				      json_pack("{ss ss so}", "type", events[id % KEPT].type, "ctx",
						events[id % KEPT].name, "id", rpc_json_u64(id)));
	return list;
}

static int get_notifications(const void *data, json_t **result, struct error *err)
{
	const struct get_args *args = data;

	(void)err;
	*result = list_events(args->id, args->max);
	return 0;
}

RPC_METHOD(
	notify_get_notifications, get_notifications, struct get_args, RPC_RUNTIME,
	"Lists the bdevs that have come, gone or changed size, as far as the last 1024 events tell.",
	RPC_OPTIONAL(id, "The first event to give; they count from 0"),
	RPC_OPTIONAL(max, "The most to give", RPC_DEFAULT(KEPT)));

static int save_events(struct take_over_part *part, json_t *state, struct error *err)
{
	(void)part, (void)err;
	json_object_set_new(state, "events", list_events(0, KEPT));
	return 0;
}

/* They replace the successor's own, since to a client its bdevs are not new. */
static int adopt_events(struct take_over_part *part, json_t *state, struct error *err)
{
	const json_t *list = json_object_get(state, "events"), *event;
	size_t i;

	(void)part, (void)err;
	next_id = json_integer_value(json_object_get(json_array_get(list, 0), "id"));
	json_array_foreach(list, i, event)
		append(json_string_value(json_object_get(event, "type")) ?: "",
		       json_string_value(json_object_get(event, "ctx")) ?: "");
	return 0;
}

/* At the second step, since adopting the first makes bdevs. */
TAKE_OVER_PART(notifications, .kind = "notifications", .rank = TAKE_OVER_DAEMON,
	       .connections = {.save = save_events, .adopt_wait = adopt_events})
