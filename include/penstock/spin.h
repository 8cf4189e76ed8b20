/*
 * Whether to go on polling a queue or a device, or to arm its event so that the reactor can sleep.
 *
 * Spinning pays only if the event comes sooner than a sleep and a wake-up would take. So each
 * source keeps a balance: an event earns the cost of a wake-up, and the wait for it is spent. A
 * source in credit keeps its reactor awake for as long as the credit lasts. One in debt is polled
 * only while the reactor is awake anyway.
 *
 * A poller that learns that the spin is over arms its event, looks once more, since the event may
 * have come in between, and only then stops. The event's watch starts the poller again.
 */
#pragma once

#include <penstock/reactor.h>

/* Belongs to one reactor at a time. All zeros to begin with. */
struct spin {
	uint64_t since_ticks; /* when the last gap began or ended */
	int32_t balance_ticks;
	uint8_t gaps_in_debt;
	bool is_expecting;

	/* The owner's to set. */
	uint8_t extra_wake_ups; /* that its event is worth, as where it must pass other threads */
	bool shares_core; /* its event may need a kernel thread that runs on the reactor's core */
	uint64_t least_ticks; /* it spins this long, whether that pays or not; from any thread */
};

/*
 * A gap begins: a device has been given requests or still has some, or a guest has been answered.
 * Returns whether it is worth spinning through.
 */
bool spin_expect(struct spin *spin);

/* A poll has found work. This ends the gap, if there is one. */
void spin_found(struct spin *spin);

/* A poll has found nothing. Returns whether to arm the event and stop polling. */
bool spin_is_over(struct spin *spin);

/* Whether this reactor has slept or yielded lately, so that another thread on its core would run.
 */
bool spin_leaves_core_free(void);
