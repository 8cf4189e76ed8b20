/*
 * A guest's queue of requests, of whatever kind, as the thing that is placed on a reactor.
 *
 * A queue is polled, with the guest's kicks off, for as long as that pays; see spin.h. Then it
 * turns them on and parks, and costs its reactor nothing until the next one.
 *
 * A paused queue is on no reactor and has no request out. Its state then belongs to the control
 * thread, which is how anything about it changes. One that is not paused may be detached from its
 * reactor and attached to another at any time, without its owner being asked.
 */
#pragma once

#include <penstock/config.h>
#include <penstock/spin.h>
#include <penstock/throttle.h>

/* The queues of one controller. */
struct queue_group {
	const char *name;
	cpu_set_t cores; /* where they may run */
	/* The owner sets these where it knows them; ENV_ANY_NODE to begin with. */
	int memory_node, drive_node;
	uint32_t poll_us; /* each is polled for this long after its last work, whether that pays or
			     not */
	struct config_object *config; /* its controller's, which saves its pins and polling */
	/* May be NULL. Its controller's state, in the word that the controller's own method has. */
	const char *(*state)(const struct queue_group *group);
	struct throttle_debt debt;
	struct list queues;
	struct list pins; /* by index, so they outlast a connection */
	struct list link;
};

struct queue;

/* These run on the queue's reactor. */
struct queue_ops {
	void (*attach)(struct queue *queue);
	/* Takes one batch, and returns its size. A request stays in the gate until it is answered.
	 */
	unsigned (*poll)(struct queue *queue);
	/* Asks for a kick. Returns true where work waits already. */
	bool (*enable_kicks)(struct queue *queue);
	void (*disable_kicks)(struct queue *queue);
	/* The gate is empty. Settles what the guest is owed, and stops timers and deferred work. */
	void (*detach)(struct queue *queue);
	/* May be NULL. It has been parked and empty for a while, and can give memory back. */
	void (*trim)(struct queue *queue);
};

/* Written by the reactor with queue_count(), and read from anywhere with load_once(). */
struct queue_stats {
	uint64_t requests, kicks, interrupts;
};

#define queue_count(queue, counter, n) \
	store_once((queue)->stats.counter, (queue)->stats.counter + (n))

struct queue {
	/* The reactor's. */
	struct poller poller;
	const struct queue_ops *ops;
	struct spin spin; /* for the request that follows an answer */
	struct gate gate;
	struct queue_stats stats;
	struct throttle_source source;
	struct watch kick;
	struct timer bar_review; /* wakes it while its source is barred, or at queue_wake_at() */
	struct list untrimmed_link;
	bool attached;
	bool leaving; /* a move is draining it */

	/* The owner's, while paused. */
	int kick_fd;		/* an eventfd, which is never read; or -1 to be polled always */
	uint32_t least_poll_us; /* holds where its group's `poll_us` is less */

	/* The control thread's. */
	struct queue_group *group;
	unsigned index;
	struct reactor *reactor; /* where it runs or last ran; NULL before it first has */
	unsigned pauses;
	bool is_held;	   /* one of those is a take-over's */
	struct ref ref;	   /* locked throughout a pause, a resumption or a move; taken first */
	struct mutex lock; /* keeps it on its reactor, or off it */
	uint64_t moves;
	uint64_t rest_until_ticks; /* the balancer leaves it alone until then */
	uint64_t sampled_requests;
	struct reactor *home;  /* from where the balancer has spread it, or NULL */
	unsigned calm_windows; /* in a row, in which it could have gone back there */
	struct list link;
};

/* `cpumask` may be NULL, for every reactor; otherwise each of its cores must have one. */
int queue_group_init(struct queue_group *group, const char *name, const char *cpumask,
		     struct error *err);
void queue_group_destroy(struct queue_group *group);

/* The cores of a group. With no `cpumask`, those of every reactor. */
int queue_parse_cpumask(const char *cpumask, cpu_set_t *cores, struct error *err);

/* In the order of their creation; NULL gives the first. Good until the next wait. */
struct queue_group *queue_group_next(const struct queue_group *previous);

/* Any kind of controller, for methods that take one by its name. */
extern const struct config_kind controller_kind;

/* Appends the calls that pin and poll its queues again. `name` is what it will then be called. */
void queue_group_save_config(const struct queue_group *group, const char *name, json_t *calls);

/* A queue begins paused, once, and is paused when it is destroyed. */
void queue_init(struct queue *queue, struct queue_group *group, unsigned index,
		const struct queue_ops *ops);
void queue_destroy_wait(struct queue *queue);

/* Stops the polling, and returns when every request has been answered. Pauses are counted. */
void queue_pause_wait(struct queue *queue);
void queue_resume_wait(struct queue *queue);

/* Likewise, but queue_call_wait() does not wait for the drain. */
void queue_drain_and_pause_wait(struct queue *queue);

/* Runs `run` on the queue's reactor without draining it, or here if the queue is paused. */
void queue_call_wait(struct queue *queue, void (*run)(void *arg), void *arg);

/* The requests that it has taken and not answered. From any thread. */
static inline uint32_t queue_depth(const struct queue *queue)
{
	return load_once(queue->gate.inside);
}

/* Adds the queue's place and counters to an object in a reply, and returns that. */
json_t *queue_describe(const struct queue *queue, json_t *object);

/* On its reactor: has a parked queue polled again. Does nothing to one that is not attached. */
void queue_wake(struct queue *queue);

/* From its poll: the same at that time, or sooner. */
void queue_wake_at(struct queue *queue, uint64_t ticks);

/*
 * On its reactor, before the guest is told of a batch of answers. A guest that is quick to follow
 * them with a request is polled for it, and need not kick.
 */
void queue_answered(struct queue *queue);

/*
 * On its reactor: stops the polling, and returns true, while its controller is barred for a rate
 * limit. A queue whose own requests meet limits does this by itself.
 */
bool queue_heed_bar(struct queue *queue);

/* On its reactor: whether another poll is sure to come. */
static inline bool queue_is_polled(const struct queue *queue)
{
	return list_is_linked(&queue->poller.link);
}
