/*
 * Measuring the reactors' loads, and carrying out what the policy makes of them.
 *
 * Each reactor measures itself while its queues have work, and starts the balancer's fiber when it
 * is saturated. That ends when none is and the queues that it spread have gathered again, so a
 * daemon that copes is never woken for balancing.
 */
#include "internal.h"

#include <penstock/env.h>
#include <penstock/log.h>

#define WINDOW_US 100000
#define SATURATED_WINDOWS 3 /* in a row, before anything moves */
#define CALM_WINDOWS 10	    /* in a row, before a queue goes back */
#define REST_US 5000000	    /* between the moves of one queue */

/* A queue takes no new request while it drains, so a move that would keep it waiting is dropped. */
#define DRAIN_TIMEOUT_US 250000

/* Written by its reactor. */
static struct report {
	_Alignas(CACHE_LINE) uint64_t ticks;
	unsigned load;
	struct reactor_stats stats;
} reports[REACTOR_MAX];

__thread uint64_t balancer_report_ticks;

static bool awake; /* set by a reactor; the fiber is running, or about to */
static void balance_wait(struct message *message);
static struct message alarm_call = {.deliver_wait = balance_wait};

void balancer_wake(void)
{
	if (!__atomic_exchange_n(&awake, true, __ATOMIC_ACQUIRE))
		control_post(&alarm_call);
}

void balancer_report(void)
{
	struct report *report = &reports[reactor_index()];
	struct reactor_stats stats = reactor_stats();
	uint64_t busy_ticks = stats.busy_ticks - report->stats.busy_ticks;
	uint64_t all_ticks = busy_ticks + stats.idle_ticks - report->stats.idle_ticks;

	report->stats = stats;
	store_once(report->load, busy_ticks * 100 / MAX(all_ticks, 1));
	store_once(report->ticks, reactor_now());
	balancer_report_ticks = reactor_now() + env_ticks_from_us(WINDOW_US);
	if (report->load >= POLICY_SATURATED && reactor_count() > 1)
		balancer_wake();
}

static unsigned index_of(const struct reactor *reactor)
{
	unsigned index = 0;

	while (reactor_at(index) != reactor)
		index++;
	return index;
}

static unsigned load_of(unsigned index)
{
	uint64_t stale_ticks = load_once(reports[index].ticks) + env_ticks_from_us(WINDOW_US) * 2;

	return env_ticks() < stale_ticks ? load_once(reports[index].load) : 0;
}

static bool is_running(const struct queue *queue)
{
	return !queue->pauses && queue->reactor;
}

static void describe_machine(struct policy_topology *topology)
{
	const struct queue_group *counted[REACTOR_MAX] = {0};
	const struct queue *queue;

	*topology = (struct policy_topology){.count = reactor_count()};
	for (unsigned i = 0; i < topology->count; i++) {
		unsigned core = reactor_core(reactor_at(i));

		topology->reactors[i] = (struct policy_reactor){
			.core = core, .node = env_core_node(core), .load = load_of(i)};
	}
	for (struct queue_group *group = queue_group_next(NULL); group;
	     group = queue_group_next(group)) {
		list_for_each(queue, &group->queues, link) {
			if (!queue->reactor)
				continue;

			unsigned index = index_of(queue->reactor);

			topology->reactors[index].controllers += counted[index] != group;
			counted[index] = group;
		}
	}
}

static struct policy_controller describe_controller(const struct queue_group *group)
{
	return (struct policy_controller){&group->cores, group->memory_node, group->drive_node};
}

struct reactor *balancer_place(const struct queue *queue)
{
	const struct queue_group *group = queue->group;
	struct policy_controller controller = describe_controller(group);
	struct reactor *pin = group_pin_of(group, queue->index);
	struct policy_topology topology;
	const struct queue *sibling;

	if (pin || queue->reactor)
		return pin ? pin : queue->reactor;
	list_for_each(sibling, &group->queues, link)
		if (sibling->reactor && !group_pin_of(group, sibling->index))
			return sibling->reactor;
	describe_machine(&topology);
	return reactor_at(policy_start(&topology, &controller));
}

void balancer_leave_alone(struct queue *queue)
{
	queue->rest_until_ticks = env_ticks() + env_ticks_from_us(REST_US);
}

/* The running queues at one moment. The arrays run in step. */
struct census {
	size_t count;
	struct queue **queues;
	struct policy_queue *described;
	struct policy_controller *controllers; /* in the place of each one's first queue */
};

static void free_census(struct census *census)
{
	free(census->queues);
	free(census->described);
	free(census->controllers);
}

static bool allocate_census(struct census *census)
{
	const struct queue *queue;
	size_t room = 1;

	for (struct queue_group *group = queue_group_next(NULL); group;
	     group = queue_group_next(group))
		list_for_each(queue, &group->queues, link)
			room++;
	census->queues = calloc(room, sizeof(struct queue *));
	census->described = calloc(room, sizeof(*census->described));
	census->controllers = calloc(room, sizeof(*census->controllers));
	return census->queues && census->described && census->controllers;
}

/* Leaves the requests since the last census in place of each queue's load. */
static void count_group(struct census *census, struct queue_group *group)
{
	struct policy_controller *controller = &census->controllers[census->count];
	struct queue *queue;

	*controller = describe_controller(group);
	list_for_each(queue, &group->queues, link) {
		uint64_t earlier = queue->sampled_requests;

		queue->sampled_requests = load_once(queue->stats.requests);
		if (!is_running(queue))
			continue;
		census->queues[census->count] = queue;
		census->described[census->count++] = (struct policy_queue){
			.controller = controller,
			.reactor = index_of(queue->reactor),
			.load = (double)(queue->sampled_requests - earlier),
			.fixed = queue->ref.holders || env_ticks() < queue->rest_until_ticks ||
				 group_pin_of(group, queue->index),
			.is_spread = queue->home,
			.home = queue->home ? index_of(queue->home) : 0,
		};
	}
}

/* Timing each poll would slow it, so a reactor's load is divided by the number of requests. */
static void take_census(struct census *census, const struct policy_topology *topology)
{
	double requests[REACTOR_MAX] = {0};

	if (!allocate_census(census))
		return;
	for (struct queue_group *group = queue_group_next(NULL); group;
	     group = queue_group_next(group))
		count_group(census, group);
	for (size_t i = 0; i < census->count; i++)
		requests[census->described[i].reactor] += census->described[i].load;
	for (size_t i = 0; i < census->count; i++) {
		struct policy_queue *queue = &census->described[i];

		queue->load *=
			topology->reactors[queue->reactor].load / MAX(requests[queue->reactor], 1);
	}
}

struct move {
	struct queue *queue;
	struct reactor *to;
};

static void move_wait(void *arg)
{
	AUTO_FREE struct move *move = arg;

	queue_move_wait(move->queue, move->to, DRAIN_TIMEOUT_US);
}

/* In a fiber of its own, so that a slow drain holds up no other. */
static void begin_move(struct queue *queue, struct reactor *to, const char *why)
{
	struct move *move = zalloc(sizeof(*move));

	*move = (struct move){queue, to};
	log_info("%s: moving queue %u from core %u to core %u, since %s", queue->group->name,
		 queue->index, reactor_core(queue->reactor), reactor_core(to), why);
	if (fiber_spawn(move_wait, move) == 0)
		ref_hold(&queue->ref);
	else
		free(move);
}

/* `streaks` counts the windows for which each reactor has been saturated. Returns whether any is.
 */
static bool spread(struct policy_topology *topology, struct census *census,
		   unsigned streaks[REACTOR_MAX])
{
	bool any = false;

	for (unsigned i = 0; i < topology->count; i++) {
		streaks[i] = topology->reactors[i].load >= POLICY_SATURATED ? streaks[i] + 1 : 0;
		any |= streaks[i] > 0;
		if (streaks[i] >= SATURATED_WINDOWS)
			policy_relieve(topology, i, census->described, census->count);
	}
	for (size_t i = 0; i < census->count; i++) {
		struct queue *queue = census->queues[i];
		struct reactor *to = reactor_at(census->described[i].reactor);

		if (to == queue->reactor)
			continue;
		queue->home = queue->home ?: queue->reactor;
		begin_move(queue, to, "the first is saturated");
		/* The loads are out of date until they have been measured afresh. */
		for (unsigned j = 0; j < topology->count; j++)
			streaks[j] = 0;
	}
	return any;
}

/* Returns whether any queue is still away from home. */
static bool gather(struct policy_topology *topology, struct census *census)
{
	bool any = false;

	policy_gather(topology, census->described, census->count);
	for (size_t i = 0; i < census->count; i++) {
		const struct policy_queue *described = &census->described[i];
		struct queue *queue = census->queues[i];
		bool fits = described->is_spread && !described->fixed &&
			    described->reactor == described->home;

		any |= queue->home != NULL;
		queue->calm_windows = fits ? queue->calm_windows + 1 : 0;
		if (queue->calm_windows >= CALM_WINDOWS)
			begin_move(queue, queue->home, "the load has fallen");
	}
	return any;
}

/* Returns whether there is reason to look again. */
static bool balance_once(unsigned streaks[REACTOR_MAX])
{
	struct census census __attribute__((cleanup(free_census))) = {0};
	struct policy_topology topology;

	describe_machine(&topology);
	take_census(&census, &topology);

	bool any_saturated = spread(&topology, &census, streaks);

	return gather(&topology, &census) || any_saturated;
}

static void balance_wait(struct message *message)
{
	unsigned streaks[REACTOR_MAX] = {0};

	(void)message;
	while (queue_group_next(NULL) && balance_once(streaks))
		fiber_sleep_wait(WINDOW_US);
	store_release(awake, false);
}
