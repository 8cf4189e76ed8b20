/* Learning when to spin: for each source, and for a reactor's sources taken together. */
#include "loop.h"

#include <penstock/env.h>
#include <penstock/spin.h>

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

/* A wait that was slept through looks longer than it was, so a source in debt tries now and then.
 */
#define WAITS_PER_TRIAL 128

/* Each polled source lengthens a round, so a silent one stops even if the reactor stays awake. */
#define LONGEST_SILENCE_US 500

/* For all of the above, where the operator prefers sleep. */
#define PARK_EARLY_US 5

static struct {
	int64_t wake_up_ticks, crowd_wake_up_ticks, most_credit_ticks;
	uint64_t longest_silence_ticks;
	bool poll_always;
} limits;

static __thread struct {
	struct spin crowd; /* of the events that no source was spinning for */
	bool is_wanted;	   /* a source has spun in this round */
	bool stays_awake;  /* as the last round showed */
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

/* A wait costs at most a whole spin and the wake-up after it, however long it was. */
static void settle(struct spin *spin, int64_t wake_up_ticks, int64_t earned_ticks)
{
	uint64_t most_ticks = MAX(spin->balance_ticks, 0) + 2 * wake_up_ticks;
	int64_t spent_ticks = MIN(reactor_now() - spin->since_ticks, most_ticks);
	int64_t balance_ticks = spin->balance_ticks + earned_ticks - spent_ticks;

	balance_ticks = MAX(balance_ticks, -MOST_DEBT_WAKE_UPS * wake_up_ticks);
	spin->balance_ticks = MIN(balance_ticks, limits.most_credit_ticks);
}

static void start_clock(struct spin *spin, int64_t wake_up_ticks)
{
	if (spin->balance_ticks < 0 && ++spin->waits_in_debt % WAITS_PER_TRIAL == 0)
		spin->balance_ticks = 0;
	spin->is_waiting = true;
	spin->since_ticks = spin->until_ticks = reactor_now();
	if (spin->balance_ticks >= 0)
		spin->until_ticks += spin->balance_ticks + wake_up_ticks;
}

static int64_t wake_up_ticks_of(const struct spin *spin)
{
	return limits.wake_up_ticks * (1 + spin->relays);
}

static bool is_spinning(const struct spin *spin)
{
	return reactor_now() < spin->until_ticks ||
	       reactor_now() - spin->since_ticks < load_once(spin->least_ticks) ||
	       limits.poll_always;
}

bool spin_expect(struct spin *spin)
{
	if (spin->is_waiting)
		settle(spin, wake_up_ticks_of(spin), 0);
	start_clock(spin, wake_up_ticks_of(spin));
	return is_spinning(spin);
}

void spin_found(struct spin *spin)
{
	if (!is_spinning(spin)) {
		settle(&awake.crowd, limits.crowd_wake_up_ticks, limits.crowd_wake_up_ticks);
		start_clock(&awake.crowd, limits.crowd_wake_up_ticks);
	}
	if (spin->is_waiting)
		settle(spin, wake_up_ticks_of(spin), wake_up_ticks_of(spin));
	spin->is_waiting = false;
	spin->since_ticks = spin->until_ticks = reactor_now();
}

bool spin_is_over(struct spin *spin)
{
	if (is_spinning(spin)) {
		awake.is_wanted = true;
		return false;
	}
	return !awake.stays_awake ||
	       reactor_now() - spin->since_ticks > limits.longest_silence_ticks;
}

void spin_end_round(bool found_work)
{
	awake.stays_awake =
		found_work || awake.is_wanted || reactor_now() < awake.crowd.until_ticks;
	awake.is_wanted = false;
}
