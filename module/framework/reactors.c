/*
 * Methods that report on the reactors. SPDK runs lightweight threads on its reactors and we have
 * none, so each reactor is shown with one thread, which has all of its time.
 */
#include <penstock/bdev.h>
#include <penstock/env.h>
#include <penstock/queue.h>
#include <penstock/rpc.h>
#include <penstock/take_over.h>
#include <stdio.h>
#include <unistd.h>

/* By reactor: what continues the times of earlier daemons, and the times at a take-over. */
static struct times {
	uint64_t busy_ticks, idle_ticks;
} added[REACTOR_MAX], noted[REACTOR_MAX];

static void read_stats(void *arg)
{
	struct reactor_stats *stats = arg;

	*stats = reactor_stats();
	stats->busy_ticks += added[reactor_index()].busy_ticks;
	stats->idle_ticks += added[reactor_index()].idle_ticks;
}

static void note_times(void *unused)
{
	struct reactor_stats stats;

	(void)unused;
	read_stats(&stats);
	noted[reactor_index()] = (struct times){stats.busy_ticks, stats.idle_ticks};
}

static int note_times_wait(struct take_over_part *part, struct error *err)
{
	(void)part, (void)err;
	reactors_call_wait(note_times, NULL);
	return 0;
}

static int save_times(struct take_over_part *part, json_t *state, struct error *err)
{
	(void)part, (void)err;
	for (unsigned i = 0; i < reactor_count(); i++) {
		json_auto_t *name = rpc_json_thread_name(i);

		json_object_set_new(state, json_string_value(name),
				    json_pack("{so so}", "busy", rpc_json_u64(noted[i].busy_ticks),
					      "idle", rpc_json_u64(noted[i].idle_ticks)));
	}
	return 0;
}

/* The time in which both daemons ran counts once. */
static int adopt_times_wait(struct take_over_part *part, json_t *state, struct error *err)
{
	note_times_wait(part, err);
	for (unsigned i = 0; i < reactor_count(); i++) {
		json_auto_t *name = rpc_json_thread_name(i);
		json_int_t busy, idle;

		if (!json_unpack(json_object_get(state, json_string_value(name)), "{sI sI}", "busy",
				 &busy, "idle", &idle))
			added[i] = (struct times){busy - noted[i].busy_ticks,
						  idle - noted[i].idle_ticks};
	}
	return 0;
}

TAKE_OVER_PART(reactor_times, .kind = "reactors' times",
	       .connections = {.hold_wait = note_times_wait,
			       .save = save_times,
			       .adopt_wait = adopt_times_wait})

static json_t *identify_thread(unsigned index)
{
	unsigned core = reactor_core(reactor_at(index));
	cpu_set_t cores;

	CPU_ZERO(&cores);
	CPU_SET(core, &cores);
	return json_pack("{so si so}", "name", rpc_json_thread_name(index), "id", index + 1,
			 "cpumask", rpc_json_cores(&cores, ""));
}

static json_t *describe_time(const struct reactor_stats *stats)
{
	return json_pack("{so so sb}", "busy", rpc_json_u64(stats->busy_ticks), "idle",
			 rpc_json_u64(stats->idle_ticks), "in_interrupt", stats->pollers == 0);
}

/* What the kernel has counted on the core, for all processes, in its clock's ticks. */
static json_t *describe_core(unsigned core)
{
	AUTO_FREE char *format = string_printf("cpu%u%%*[ ]%%lld %%*d %%lld %%*d %%*d %%lld", core);
	FILE *file = fopen("/proc/stat", "re");
	json_int_t user = 0, system = 0, irq = 0;
	char line[256];

	while (file && fgets(line, sizeof(line), file))
		if (sscanf(line, format, &user, &system, &irq) == 3)
			break;
	if (file)
		fclose(file);
	return json_pack("{si si sI sI sI}", "lcore", core, "numa_id", env_core_node(core), "irq",
			 irq, "sys", system, "usr", user);
}

static json_t *describe_reactor(unsigned index, const struct reactor_stats *stats)
{
	json_t *thread = identify_thread(index);
	json_t *reactor = describe_core(reactor_core(reactor_at(index)));

	json_object_set_new(thread, "elapsed", rpc_json_u64(stats->busy_ticks + stats->idle_ticks));
	json_object_update_new(reactor, describe_time(stats));
	json_object_update_new(reactor,
			       json_pack("{si s[o]}", "tid", stats->tid, "lw_threads", thread));
	return reactor;
}

static json_t *describe_thread(unsigned index, const struct reactor_stats *stats)
{
	json_t *thread = identify_thread(index);

	json_object_update_new(thread, describe_time(stats));
	json_object_update_new(thread, json_pack("{si si si}", "active_pollers_count",
						 stats->pollers, "timed_pollers_count",
						 stats->timers, "paused_pollers_count", 0));
	return thread;
}

static json_t *describe_each_wait(json_t *(*describe)(unsigned, const struct reactor_stats *))
{
	json_t *list = json_array();

	for (unsigned i = 0; i < reactor_count(); i++) {
		struct reactor_stats stats;

		reactor_call_wait(reactor_at(i), read_stats, &stats);
		json_array_append_new(list, describe(i, &stats));
	}
	return list;
}

static int get_reactors_wait(const void *data, json_t **result, struct error *err)
{
	(void)data, (void)err;
	*result = json_pack("{so si so}", "tick_rate", rpc_json_u64(env_ticks_per_second()), "pid",
			    getpid(), "reactors", describe_each_wait(describe_reactor));
	return 0;
}

RPC_METHOD(framework_get_reactors, get_reactors_wait, RPC_NO_ARGS, RPC_RUNTIME,
	   "Lists the reactors, with the ticks that each has spent busy and idle. `in_interrupt` "
	   "is true of one that has nothing to poll. `usr`, `sys` and `irq` are its core's times "
	   "in /proc/stat.");

static int get_thread_stats_wait(const void *data, json_t **result, struct error *err)
{
	(void)data, (void)err;
	*result = json_pack("{so so}", "tick_rate", rpc_json_u64(env_ticks_per_second()), "threads",
			    describe_each_wait(describe_thread));
	return 0;
}

RPC_METHOD(thread_get_stats, get_thread_stats_wait, RPC_NO_ARGS, RPC_RUNTIME,
	   "Lists one thread for each reactor, with its busy and idle ticks and its pollers.");

static json_t *describe_poller(const struct queue *queue, size_t id)
{
	uint64_t requests = load_once(queue->stats.requests);
	AUTO_FREE char *name = string_printf("%s/%u", queue->group->name, queue->index);

	return json_pack("{so so ss so so}", "name", rpc_json_text(name), "id", rpc_json_u64(id),
			 "state", "waiting", "run_count", rpc_json_u64(requests), "busy_count",
			 rpc_json_u64(requests));
}

static json_t *describe_pollers(unsigned index)
{
	json_t *pollers = json_array();
	const struct queue *queue;

	for (const struct queue_group *group = NULL; (group = queue_group_next(group));)
		list_for_each(queue, &group->queues, link)
			if (!queue->pauses && queue->reactor == reactor_at(index))
				json_array_append_new(
					pollers,
					describe_poller(queue, json_array_size(pollers) + 1));
	return json_pack("{so si so s[] s[]}", "name", rpc_json_thread_name(index), "id", index + 1,
			 "active_pollers", pollers, "timed_pollers", "paused_pollers");
}

static json_t *describe_channels(unsigned index)
{
	json_t *channels = json_array();
	const struct bdev_desc *desc;

	for (const struct bdev *bdev = NULL; (bdev = bdev_next(bdev));) {
		int users = 0;

		list_for_each(desc, &bdev->descs, link)
			users++;
		if (users)
			json_array_append_new(channels,
					      json_pack("{so si}", "name",
							json_sprintf("bdev_%s", bdev->name), "ref",
							users));
	}
	return json_pack("{so so}", "name", rpc_json_thread_name(index), "io_channels", channels);
}

static json_t *list_threads(json_t *(*describe)(unsigned index))
{
	json_t *threads = json_array();

	for (unsigned i = 0; i < reactor_count(); i++)
		json_array_append_new(threads, describe(i));
	return json_pack("{so so}", "tick_rate", rpc_json_u64(env_ticks_per_second()), "threads",
			 threads);
}

static int get_pollers(const void *data, json_t **result, struct error *err)
{
	(void)data, (void)err;
	*result = list_threads(describe_pollers);
	return 0;
}

RPC_METHOD(thread_get_pollers, get_pollers, RPC_NO_ARGS, RPC_RUNTIME,
	   "Lists the queues on each reactor as its active pollers. Polls are not counted, so "
	   "`run_count` and `busy_count` both give a queue's requests.");

static int get_channels(const void *data, json_t **result, struct error *err)
{
	(void)data, (void)err;
	*result = list_threads(describe_channels);
	return 0;
}

RPC_METHOD(thread_get_io_channels, get_channels, RPC_NO_ARGS, RPC_RUNTIME,
	   "Lists each reactor's channels: one for every open bdev, with its users in `ref`.");

static int get_scheduler(const void *data, json_t **result, struct error *err)
{
	(void)data, (void)err;
	*result = json_pack("{ss si ss si}", "scheduler_name", "static", "scheduler_period", 0,
			    "isolated_core_mask", "0", "scheduling_core",
			    reactor_core(reactor_at(0)));
	return 0;
}

RPC_METHOD(
	framework_get_scheduler, get_scheduler, RPC_NO_ARGS, RPC_RUNTIME,
	"Returns the scheduler `static`, since no thread leaves its reactor. Queues do move; see "
	"queue_get_stats.");

static int get_governor(const void *data, json_t **result, struct error *err)
{
	(void)data, (void)err;
	*result = json_object();
	return 0;
}

RPC_METHOD(framework_get_governor, get_governor, RPC_NO_ARGS, RPC_RUNTIME,
	   "Returns an empty object, since the cores' frequencies are left to the kernel.");
