/* Learning when to spin: for each source, and for a reactor's sources taken together. */
#include "loop.h"

#include <penstock/env.h>
#include <penstock/spin.h>
#include <sched.h>

/*
 * What a wake-up is worth: the time of both threads, the guest's exit or the device's interrupt,
 * and the delay to the request. No source spins for longer than this for each event, on average.
 */
#define WAKE_UP_US 25

/*
 * Many slow sources together may leave no time to sleep. Nobody in particular waits for the next of
 * their events, so each earns only the reactor's own part of a wake-up.
 */
#define CROWD_WAKE_UP_US 6

#define MOST_CREDIT_US 200
#define MOST_DEBT_WAKE_UPS 4

/* A gap that was slept through looks too long, so a source in debt spins now and then. */
#define GAPS_PER_TRIAL 128

/* Each polled source lengthens a round, so a silent one stops even if the reactor stays awake. */
#define LONGEST_SILENCE_US 500

/* For all of the above, where the operator prefers sleep. */
#define PARK_EARLY_US 5

static struct {
	int64_t wake_up_ticks, crowd_wake_up_ticks, most_credit_ticks;
	uint64_t longest_silence_ticks;
	bool poll_always;
	bool cores_are_shared; /* atomic */
} limits;

static __thread struct {
	struct spin crowd;	 /* of the events that no source was spinning for */
	uint64_t gave_way_ticks; /* when it last slept or yielded */
	unsigned surprises;	 /* such events in this round */
	bool is_wanted;		 /* a source has spun in this round */
	bool is_forced;		 /* one has done so by the operator's wish, which may be for long */
	bool shares_core;	 /* one has been waiting for a kernel thread */
	bool stays_awake;	 /* as the last round showed */
} awake;

void spin_configure(const struct reactor_options *options)
{
	uint64_t most_us = options->park_early ? PARK_EARLY_US : UINT64_MAX;

	limits.wake_up_ticks = env_ticks_from_us(MIN(WAKE_UP_US, most_us));
	limits.crowd_wake_up_ticks = env_ticks_from_us(MIN(CROWD_WAKE_UP_US, most_us));
	limits.most_credit_ticks = env_ticks_from_us(MIN(MOST_CREDIT_US, most_us));
	limits.longest_silence_ticks = env_ticks_from_us(MIN(LONGEST_SILENCE_US, most_us));
	limits.poll_always = options->poll_always;
}

void reactors_share_cores(bool are_shared)
{
	store_once(limits.cores_are_shared, are_shared);
}

/* A gap costs at most a whole spin and the wake-up after it, however long it was. */
static inline void end_gap(struct spin *spin, int64_t wake_up_ticks, int64_t earned_ticks)
{
	uint64_t most_ticks = MAX(spin->balance_ticks, 0) + 2 * wake_up_ticks;
	int64_t spent_ticks = MIN(reactor_now() - spin->since_ticks, most_ticks);
	int64_t balance_ticks = spin->balance_ticks + earned_ticks - spent_ticks;

	balance_ticks = MAX(balance_ticks, -MOST_DEBT_WAKE_UPS * wake_up_ticks);
	spin->balance_ticks = MIN(balance_ticks, limits.most_credit_ticks);
}

static inline void begin_gap(struct spin *spin)
{
	if (spin->balance_ticks < 0 && ++spin->gaps_in_debt % GAPS_PER_TRIAL == 0)
		spin->balance_ticks = 0;
	spin->is_expecting = true;
	spin->since_ticks = reactor_now();
}

static inline bool has_credit(const struct spin *spin, int64_t wake_up_ticks)
{
	return spin->is_expecting && spin->balance_ticks >= 0 &&
	       reactor_now() - spin->since_ticks < (uint64_t)(spin->balance_ticks + wake_up_ticks);
}

static inline int64_t wake_up_ticks_of(const struct spin *spin)
{
	return limits.wake_up_ticks * (1 + spin->extra_wake_ups);
}

inline bool spin_expect(struct spin *spin)
{
	if (spin->is_expecting)
		end_gap(spin, wake_up_ticks_of(spin), 0);
	begin_gap(spin);
	return spin->balance_ticks >= 0 || load_once(spin->least_ticks);
}

inline void spin_found(struct spin *spin)
{
	int64_t wake_up_ticks = wake_up_ticks_of(spin);

	awake.surprises += !has_credit(spin, wake_up_ticks);
	if (spin->is_expecting)
		end_gap(spin, wake_up_ticks, wake_up_ticks);
	spin->is_expecting = false;
	spin->since_ticks = reactor_now();
}

bool spin_is_over(struct spin *spin)
{
	uint64_t silent_ticks = reactor_now() - spin->since_ticks;
	bool is_forced = silent_ticks < load_once(spin->least_ticks) ||
			 (limits.poll_always && !load_once(limits.cores_are_shared));

	awake.shares_core |= spin->shares_core;
	if (is_forced || has_credit(spin, wake_up_ticks_of(spin))) {
		awake.is_forced |= is_forced;
		awake.is_wanted = true;
		return false;
	}
	return !awake.stays_awake || silent_ticks > limits.longest_silence_ticks;
}

void spin_gave_way(void)
{
	awake.gave_way_ticks = reactor_now();
}

bool spin_leaves_core_free(void)
{
	return reactor_now() - awake.gave_way_ticks < limits.longest_silence_ticks;
}

void spin_end_round(bool found_work)
{
	int64_t wake_up_ticks = limits.crowd_wake_up_ticks;

	if (awake.surprises) {
		end_gap(&awake.crowd, wake_up_ticks, awake.surprises * wake_up_ticks);
		begin_gap(&awake.crowd);
		awake.surprises = 0;
	}
	awake.stays_awake =
		found_work || awake.is_wanted || has_credit(&awake.crowd, wake_up_ticks);
	/* The scheduler may leave that thread waiting until its next tick, milliseconds away. */
	if (unlikely(!found_work && awake.is_forced && awake.shares_core)) {
		sched_yield();
		spin_gave_way();
	}
	awake.is_wanted = awake.is_forced = awake.shares_core = false;
}
