/* Drains, for which held requests are let through on credit, and what keeps that from paying. */
#include <penstock/env.h>
#include <penstock/throttle.h>

/* Most drains end within this, and disturb no limit. */
#define GRACE_US 10000

__thread struct throttle_source *throttle_source;
static uint64_t limit_changes;
static __thread struct list reviews;

static bool is_current(const struct throttle_debt *debt)
{
	return load_once(debt->limit_changes) == load_once(limit_changes);
}

/* Reactors that race here are letting the same drain through, and differ by little. */
void throttle_lend(struct throttle_source *source, uint64_t submitted_ticks, uint64_t paid_ticks)
{
	struct throttle_debt *debt = source->debt;
	uint64_t owed_ticks = is_current(debt) ? load_once(debt->paid_ticks) : 0;

	if (reactor_now() >= owed_ticks) {
		store_once(debt->began_ticks, reactor_now());
		store_once(debt->bars, false);
	} else if (submitted_ticks > load_once(debt->began_ticks)) {
		store_once(debt->bars, true);
	}
	store_once(debt->paid_ticks, MAX(owed_ticks, paid_ticks));
	store_once(debt->limit_changes, load_once(limit_changes));
	store_once(source->met_limit, true);
}

uint64_t throttle_barred_until(const struct throttle_source *source)
{
	const struct throttle_debt *debt = source->debt;

	if (!load_once(debt->bars) || !is_current(debt))
		return 0;

	uint64_t paid_ticks = load_once(debt->paid_ticks);

	return reactor_now() < paid_ticks ? paid_ticks : 0;
}

bool throttle_debt_is_owed(const struct throttle_debt *debt)
{
	return is_current(debt) && env_ticks() < load_once(debt->paid_ticks);
}

void throttle_debt_renew(struct throttle_debt *debt)
{
	store_once(debt->limit_changes, load_once(limit_changes));
}

void throttle_lift_bars(void)
{
	__atomic_fetch_add(&limit_changes, 1, __ATOMIC_RELAXED);
}

bool throttle_is_drained(const struct throttle_source *source)
{
	uint64_t from_ticks = load_once(source->debt->lends_from_ticks);

	return from_ticks && reactor_now() >= from_ticks;
}

void throttle_review_start(struct throttle_review *review)
{
	if (!reviews.next)
		list_init(&reviews);
	list_append(&reviews, &review->link);
}

void throttle_review_now(void)
{
	struct throttle_review *review;

	if (!reviews.next)
		return;
	list_for_each(review, &reviews, link) {
		review->due_ticks = 0;
		timer_start(&review->timer, reactor_now());
	}
}

struct timeout {
	struct timer timer;
	struct gate *gate;
	uint64_t us;
};

static void give_up(struct timer *timer)
{
	struct gate *gate = container_of(timer, struct timeout, timer)->gate;

	if (gate->drained) {
		reactor_post(reactor_self(), gate->drained);
		gate->drained = NULL;
	} else { /* the fiber has yet to begin waiting, or to clear up */
		timer_start(timer, reactor_now() + env_ticks_from_us(GRACE_US));
	}
}

static void start_timeout(void *arg)
{
	struct timeout *timeout = arg;

	timer_start(&timeout->timer, reactor_now() + env_ticks_from_us(timeout->us));
}

static void stop_timeout(void *timeout)
{
	timer_stop(&((struct timeout *)timeout)->timer);
}

void throttle_drain_begin(struct throttle_source *source, uint64_t grace_us)
{
	store_once(source->drains, source->drains + 1);
	if (!source->debt->drains++)
		store_once(source->debt->lends_from_ticks,
			   env_ticks() + env_ticks_from_us(grace_us));
}

void throttle_drain_end(struct throttle_source *source)
{
	store_once(source->drains, source->drains - 1);
	if (!--source->debt->drains)
		store_once(source->debt->lends_from_ticks, 0);
}

void throttle_drain_wait(struct throttle_source *source, struct reactor *reactor, struct gate *gate,
			 uint64_t timeout_us)
{
	struct timeout timeout = {.timer.expired = give_up, .gate = gate, .us = timeout_us};

	throttle_drain_begin(source, GRACE_US);
	if (timeout_us != WAIT_FOREVER)
		reactor_call_wait(reactor, start_timeout, &timeout);
	gate_drain_wait(reactor, gate);
	if (timeout_us != WAIT_FOREVER)
		reactor_call_wait(reactor, stop_timeout, &timeout);
	throttle_drain_end(source);
}
