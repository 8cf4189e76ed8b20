/* What a source learns from its gaps, by a clock that the tests set. */
#include "lib/reactor/loop.h"
#include "support/test.h"

#include <penstock/env.h>
#include <penstock/spin.h>

#define WAITS 1000

/* Each test runs on the control thread, whose loop has no pollers and so shares nothing with it. */

static void pass_us(uint64_t us)
{
	reactor_local.now_ticks += env_ticks_from_us(us);
}

struct cost {
	uint64_t spun_us;
	unsigned sleeps;
};

/* One round a microsecond, until the event or a sleep. Waking from that takes `late_us`. */
static void wait_for_event(struct spin *spin, uint64_t gap_us, uint64_t late_us, struct cost *cost)
{
	uint64_t us = 0;

	spin_expect(spin);
	spin_end_round(true);
	for (; us < gap_us && !spin_is_over(spin); us++) {
		pass_us(1);
		spin_end_round(false);
	}
	cost->spun_us += us;
	cost->sleeps += us < gap_us;
	pass_us(us < gap_us ? gap_us - us + late_us : 0);
	spin_found(spin);
}

static struct cost wait_often(struct spin *spin, uint64_t gap_us, uint64_t late_us)
{
	struct cost cost = {0};

	for (int i = 0; i < WAITS; i++)
		wait_for_event(spin, gap_us, late_us, &cost);
	return cost;
}

TEST(a_source_follows_its_gaps_both_ways)
{
	struct spin spin = {0};

	for (int turn = 0; turn < 3; turn++) {
		CHECK(wait_often(&spin, 500, 0).spun_us < 2 * WAITS);
		CHECK(wait_often(&spin, 10, 0).sleeps < 10);
	}
}

TEST(slow_wake_ups_do_not_hide_short_gaps)
{
	struct spin spin = {0};

	wait_often(&spin, 500, 100);
	CHECK(wait_often(&spin, 10, 100).sleeps < WAITS / 5);
	CHECK_EQ(wait_often(&spin, 10, 100).sleeps, 0);
}

TEST(a_busy_source_spins_through_a_pause_but_not_a_stop)
{
	struct spin spin = {0};
	struct cost cost = {0};

	wait_often(&spin, 2, 0);
	wait_for_event(&spin, 100, 0, &cost);
	CHECK_EQ(cost.sleeps, 0);
	wait_for_event(&spin, 1000000, 0, &cost);
	CHECK(cost.spun_us < 400);
}

TEST(no_pattern_of_gaps_costs_more_than_the_wake_ups_that_it_saves)
{
	for (int trial = 0; trial < 200; trial++) {
		uint64_t short_us = random_between(1, 60), long_us = random_between(20, 2000);
		uint64_t odds = random_between(1, 20);
		struct spin spin = {0};
		struct cost cost = {0};

		for (int i = 0; i < WAITS; i++)
			wait_for_event(&spin,
				       1 + random_below(random_one_in(odds) ? long_us : short_us),
				       0, &cost);
		CHECK(cost.spun_us <= 26 * WAITS);
	}
}

TEST(waits_that_end_in_nothing_are_not_spun_for)
{
	struct spin spin = {0};
	unsigned spins = 0;

	for (int i = 0; i < WAITS; i++) {
		spins += spin_expect(&spin);
		pass_us(100);
	}
	CHECK(spins > 0 && spins < WAITS / 50);
}

TEST(a_slow_source_is_polled_for_a_while_where_another_keeps_the_reactor_awake)
{
	struct spin slow = {0}, eager = {.least_ticks = env_ticks_from_us(5000)};
	unsigned us = 0;

	wait_often(&slow, 5000, 0);
	spin_expect(&slow);
	spin_expect(&eager);
	for (spin_end_round(true); !spin_is_over(&slow); spin_end_round(false), us++) {
		CHECK(!spin_is_over(&eager));
		pass_us(1);
	}
	CHECK(us > 400 && us < 600);
}

TEST(many_slow_sources_together_keep_the_reactor_awake)
{
	struct spin spins[100] = {0};

	for (int i = 0; i < 10 * WAITS; i++) {
		struct spin *spin = &spins[i % ARRAY_SIZE(spins)];

		pass_us(2);
		spin_end_round(false);
		CHECK(i < WAITS || !spin_is_over(spin));
		spin_found(spin);
		spin_expect(spin);
		spin_end_round(true);
	}
}
