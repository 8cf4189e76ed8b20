/* The methods that show queues, place them and poll them, whatever kind of controller has them. */
#include "internal.h"

#include <penstock/rpc.h>
#include <string.h>

#define DRAIN_TIMEOUT_S 5
#define LAST_QUEUE UINT16_MAX
#define LONGEST_POLL_US 60000000

json_t *queue_describe(const struct queue *queue, json_t *object)
{
	if (!queue->pauses && queue->reactor)
		json_object_set_new(object, "lcore", json_integer(reactor_core(queue->reactor)));
	json_object_update_new(object,
			       json_pack("{sb so so so so so}", "pinned",
					 group_pin_of(queue->group, queue->index) != NULL, "depth",
					 rpc_json_u64(queue_depth(queue)), "requests",
					 rpc_json_u64(load_once(queue->stats.requests)), "kicks",
					 rpc_json_u64(load_once(queue->stats.kicks)), "interrupts",
					 rpc_json_u64(load_once(queue->stats.interrupts)), "moves",
					 rpc_json_u64(queue->moves)));
	return object;
}

static json_t *describe_group(const struct queue_group *group)
{
	json_t *queues = json_array();
	const struct queue *queue;

	list_for_each(queue, &group->queues, link)
		if (queue->reactor)
			json_array_append_new(
				queues,
				queue_describe(queue, json_pack("{si}", "index", queue->index)));
	return json_pack("{so so si si si so}", "ctrlr", rpc_json_text(group->name), "cpumask",
			 rpc_json_cores(&group->cores, "0x"), "memory_numa_id", group->memory_node,
			 "drive_numa_id", group->drive_node, "poll_us", group->poll_us, "queues",
			 queues);
}

static struct queue_group *get_group(const char *name, struct error *err)
{
	struct queue_group *group = queue_group_next(NULL);

	while (group && strcmp(group->name, name) != 0)
		group = queue_group_next(group);
	if (!group)
		error_set(err, -ENODEV, "No such device: controller %s; see queue_get_stats", name);
	return group;
}

struct queue_args {
	const char *ctrlr;
	uint32_t queue, lcore, poll_us;
};

static int get_stats(const void *data, json_t **result, struct error *err)
{
	const struct queue_args *args = data;
	const struct queue_group *only = args->ctrlr ? get_group(args->ctrlr, err) : NULL;

	if (args->ctrlr && !only)
		return err->code;
	*result = json_array();
	for (struct queue_group *group = queue_group_next(NULL); group;
	     group = queue_group_next(group))
		if (!only || group == only)
			json_array_append_new(*result, describe_group(group));
	return 0;
}

RPC_METHOD(
	queue_get_stats, get_stats, struct queue_args, RPC_RUNTIME,
	"Lists each controller's queues, with their cores, depths, requests, kicks and interrupts.",
	RPC_OPTIONAL(ctrlr, "Only this controller"));

static struct reactor *get_reactor(const struct queue_group *group, unsigned core,
				   struct error *err)
{
	for (unsigned i = 0; i < reactor_count(); i++)
		if (reactor_core(reactor_at(i)) == core && CPU_ISSET(core, &group->cores))
			return reactor_at(i);
	error_set(err, -EINVAL, "core %u is not in the cpumask of controller %s", core,
		  group->name);
	return NULL;
}

static struct queue *find_queue(const struct queue_group *group, unsigned index)
{
	struct queue *queue;

	list_for_each(queue, &group->queues, link)
		if (queue->index == index && queue->reactor)
			return queue;
	return NULL;
}

/* Returns -EBUSY where the queue has not drained in time. */
static int move_by_hand_wait(struct queue *queue, struct reactor *to)
{
	queue->home = NULL;
	ref_hold(&queue->ref);
	return queue_move_wait(queue, to, DRAIN_TIMEOUT_S * UINT64_C(1000000));
}

static int move_wait(const void *data, json_t **result, struct error *err)
{
	const struct queue_args *args = data;
	const struct queue_group *group = get_group(args->ctrlr, err);
	struct reactor *to = group ? get_reactor(group, args->lcore, err) : NULL;

	(void)result;
	if (!to)
		return err->code;

	struct queue *queue = find_queue(group, args->queue);

	if (!queue)
		return error_set(err, -ENOENT,
				 "controller %s has no queue %u in use; queue_pin places one ahead",
				 group->name, args->queue);
	if (group_pin_of(group, args->queue))
		return error_set(err, -EPERM,
				 "queue %u of controller %s is pinned; see queue_unpin",
				 args->queue, group->name);
	if (move_by_hand_wait(queue, to))
		return error_set(
			err, -EBUSY,
			"queue %u of controller %s has not moved: its requests did not end in %d s",
			args->queue, args->ctrlr, DRAIN_TIMEOUT_S);
	return 0;
}

#define QUEUE_PARAMS                           \
	RPC_REQUIRED(ctrlr, "The controller"), \
		RPC_REQUIRED(queue, "The queue's index", RPC_RANGE(0, LAST_QUEUE))
#define PIN_PART .part = "pin", .part_param = "queue"
#define CORE_PARAM RPC_REQUIRED(lcore, "A core in the controller's cpumask")

RPC_METHOD(queue_move, move_wait, struct queue_args, RPC_RUNTIME,
	   "Moves a queue to another reactor, which it may leave again when that saturates.",
	   QUEUE_PARAMS, CORE_PARAM);

static int pin_wait(const void *data, json_t **result, struct error *err)
{
	const struct queue_args *args = data;
	struct queue_group *group = get_group(args->ctrlr, err);
	struct reactor *to = group ? get_reactor(group, args->lcore, err) : NULL;

	(void)result;
	if (!to)
		return err->code;

	struct queue *queue = find_queue(group, args->queue);

	group_set_pin(group, args->queue, to);
	config_changed(group->config);
	if (queue && move_by_hand_wait(queue, to))
		return error_set(err, -EBUSY,
				 "queue %u of controller %s is pinned, but has not moved: its "
				 "requests did not end in %d s; pin it again when they have",
				 args->queue, args->ctrlr, DRAIN_TIMEOUT_S);
	return 0;
}

RPC_METHOD(queue_pin, pin_wait, struct queue_args,
	   RPC_RUNTIME | RPC_SETS(controller_kind, "ctrlr", PIN_PART),
	   "Keeps a queue on one reactor, now and whenever a guest sets it up.", QUEUE_PARAMS,
	   CORE_PARAM);

static int unpin(const void *data, json_t **result, struct error *err)
{
	const struct queue_args *args = data;
	struct queue_group *group = get_group(args->ctrlr, err);

	(void)result;
	if (!group)
		return err->code;
	group_set_pin(group, args->queue, NULL);
	config_changed(group->config);
	return 0;
}

RPC_METHOD(queue_unpin, unpin, struct queue_args,
	   RPC_RUNTIME | RPC_UNSETS(controller_kind, "ctrlr", PIN_PART),
	   "Lets a pinned queue move again.", QUEUE_PARAMS);

static int set_polling(const void *data, json_t **result, struct error *err)
{
	const struct queue_args *args = data;
	struct queue_group *group = get_group(args->ctrlr, err);
	struct queue *queue;

	(void)result;
	if (!group)
		return err->code;
	group->poll_us = args->poll_us;
	config_changed(group->config);
	list_for_each(queue, &group->queues, link)
		queue_apply_poll_us(queue);
	return 0;
}

RPC_METHOD(
	queue_set_polling, set_polling, struct queue_args,
	RPC_RUNTIME | RPC_SETS(controller_kind, "ctrlr"),
	"Spends CPU time to give one controller the lowest latency.",
	RPC_REQUIRED(ctrlr, "The controller"),
	RPC_REQUIRED(
		poll_us,
		"For how long a queue is polled after its last request or answer; with 0, only while that pays",
		RPC_RANGE(0, LONGEST_POLL_US)));
