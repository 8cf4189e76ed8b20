/* The drains that are under way on each reactor, for which held requests are let through. */
#include <penstock/env.h>
#include <penstock/throttle.h>

/* Most drains end within this, and disturb no limit. */
#define GRACE_US 10000

/*
 * A request of unknown source may be what any drain waits for. But a drain that lasts this long
 * waits for a device, and must not keep other guests' limits lifted.
 */
#define BENEFIT_OF_DOUBT_US 1000000

struct drain {
	struct gate *gate;
	uint64_t timeout_us, began_ticks;
	struct timer timeout;
	struct drain *next;
};

__thread struct throttle_source *throttle_source;
static __thread struct drain *drains;
static uint64_t bar_epoch; /* shared, since a barred source may move to another reactor */

void throttle_bar(struct throttle_source *source, uint64_t until_ticks)
{
	if (!throttle_is_barred(source) || until_ticks > source->barred_until_ticks)
		source->barred_until_ticks = until_ticks;
	source->barred_in_epoch = load_once(bar_epoch);
}

bool throttle_is_barred(const struct throttle_source *source)
{
	return reactor_now() < source->barred_until_ticks &&
	       source->barred_in_epoch == load_once(bar_epoch);
}

void throttle_lift_bars(void)
{
	__atomic_fetch_add(&bar_epoch, 1, __ATOMIC_RELAXED);
}

bool throttle_is_awaited(const struct gate *gate)
{
	for (const struct drain *drain = drains; drain; drain = drain->next) {
		uint64_t age_us = env_ticks_to_ns(reactor_now() - drain->began_ticks) / 1000;

		if (age_us >= GRACE_US &&
		    (gate ? gate == drain->gate : age_us < BENEFIT_OF_DOUBT_US))
			return true;
	}
	return false;
}

static void give_up(struct timer *timer)
{
	struct gate *gate = container_of(timer, struct drain, timeout)->gate;

	if (gate->drained) {
		reactor_post(reactor_self(), gate->drained);
		gate->drained = NULL;
	} else { /* the fiber has yet to begin waiting, or to clear up */
		timer_start(timer, reactor_now() + env_ticks_from_us(GRACE_US));
	}
}

static void begin(void *arg)
{
	struct drain *drain = arg;

	drain->began_ticks = reactor_now();
	drain->next = drains;
	drains = drain;
	if (drain->timeout_us != WAIT_FOREVER)
		timer_start(&drain->timeout, reactor_now() + env_ticks_from_us(drain->timeout_us));
}

static void end(void *arg)
{
	struct drain *drain = arg, **place = &drains;

	while (*place != drain)
		place = &(*place)->next;
	*place = drain->next;
	timer_stop(&drain->timeout);
}

void throttle_drain_wait(struct reactor *reactor, struct gate *gate, uint64_t timeout_us)
{
	struct drain drain = {.gate = gate, .timeout_us = timeout_us, .timeout.expired = give_up};
	bool may_take_long = load_once(gate->inside) || timeout_us != WAIT_FOREVER;

	if (may_take_long)
		reactor_call_wait(reactor, begin, &drain);
	gate_drain_wait(reactor, gate);
	if (may_take_long)
		reactor_call_wait(reactor, end, &drain);
}
