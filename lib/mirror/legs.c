/*
 * Which legs a mirror has. That is one atomic word, so any thread can take a leg out at once, and
 * two that fail different legs cannot leave it with none.
 */
#include "internal.h"

#include <penstock/take_over.h>

#define STALL_CHECKS_PER_TIMEOUT 4

struct mirror_legs mirror_legs(const struct mirror *mirror)
{
	struct mirror_legs legs;

	__atomic_load(&mirror->legs, &legs, __ATOMIC_ACQUIRE);
	return legs;
}

/* On failure *seen is brought up to date. */
static bool change_legs(struct mirror *mirror, struct mirror_legs *seen, uint32_t written,
			uint32_t whole)
{
	struct mirror_legs wanted = {written, whole};

	return __atomic_compare_exchange(&mirror->legs, seen, &wanted, false, __ATOMIC_ACQ_REL,
					 __ATOMIC_ACQUIRE);
}

/* Returns whether it was this call that did it. */
static bool take_out(struct mirror *mirror, unsigned leg, bool even_the_last)
{
	struct mirror_legs legs = mirror_legs(mirror);

	while (legs.written & BIT(leg) && (even_the_last || legs.whole != BIT(leg)))
		if (change_legs(mirror, &legs, legs.written & ~BIT(leg), legs.whole & ~BIT(leg)))
			return true;
	return false;
}

/* A copy to a leg that has left may be stuck on it, with ranges that changes are waiting for. */
static void waive_void_copies(struct mirror *mirror)
{
	range_lock_waive(&mirror->lock, ~mirror_legs(mirror).written);
}

static void settle_wait(struct mirror *mirror, unsigned leg)
{
	waive_void_copies(mirror);
	changes_part_from_wait(mirror, leg);
	mirror->unsettled_legs &= ~BIT(leg);
	condition_broadcast(&mirror->changed);
}

bool mirror_is_settled(const struct mirror *mirror)
{
	return mirror->unsettled_legs == mirror_legs(mirror).written;
}

static void end_take_over(void)
{
	take_over_changed(TAKE_OVER_OBJECTS, "the legs of a mirror");
}

static void report_failure_wait(struct message *message)
{
	struct mirror_leg *leg = container_of(message, struct mirror_leg, failed);
	struct mirror *mirror = leg->mirror;
	unsigned index = leg - mirror->leg;

	ref_hold(&mirror->ref);
	settle_wait(mirror, index);
	end_take_over();
	mirror->options.leg_failed_wait(mirror->options.arg, index, leg->status);
	ref_release(&mirror->ref);
}

bool mirror_fail_leg(struct mirror *mirror, unsigned leg, int status)
{
	if (!take_out(mirror, leg, false))
		return !(mirror_legs(mirror).written & BIT(leg));
	if (on_control_thread) /* where a leg can fail though nothing is under way */
		end_take_over();
	mirror->leg[leg].status = status;
	mirror->leg[leg].failed.deliver_wait = report_failure_wait;
	control_post(&mirror->leg[leg].failed);
	return true;
}

void mirror_remove_leg_wait(struct mirror *mirror, unsigned leg)
{
	ASSERT_CONTROL_THREAD();
	if (take_out(mirror, leg, true))
		settle_wait(mirror, leg);
	while (mirror->unsettled_legs & BIT(leg))
		condition_wait(&mirror->changed, WAIT_FOREVER);
}

void mirror_add_leg_wait(struct mirror *mirror, unsigned leg, struct bdev_desc *desc, bool is_whole)
{
	struct bdev *bdev = mirror->options.bdev;
	bool pauses = bdev->channels;

	ASSERT_CONTROL_THREAD();
	if (pauses)
		bdev_pause_wait(bdev);
	assert(leg < mirror->options.leg_count && !(mirror->unsettled_legs & BIT(leg)));
	mirror->unsettled_legs |= BIT(leg);
	mirror->leg[leg].desc = desc;
	for (struct mirror_legs legs = mirror_legs(mirror);
	     !change_legs(mirror, &legs, legs.written | BIT(leg),
			  legs.whole | (is_whole ? BIT(leg) : 0));)
		continue;
	waive_void_copies(mirror);
	if (pauses)
		bdev_resume_wait(bdev);
}

bool mirror_set_whole(struct mirror *mirror, unsigned leg)
{
	struct mirror_legs legs = mirror_legs(mirror);

	while (legs.written & BIT(leg))
		if (change_legs(mirror, &legs, legs.written, legs.whole | BIT(leg)))
			return true;
	return false;
}

static void copy_failed(void *arg, int status)
{
	struct mirror_leg *leg = arg;

	mirror_fail_leg(leg->mirror, leg - leg->mirror->leg, status);
}

static bool source_is_whole(const struct copier_options *options)
{
	const struct mirror *mirror = ((const struct mirror_leg *)options->arg)->mirror;

	for_each_leg(leg, mirror_legs(mirror).whole)
		if (mirror->leg[leg].desc == options->from)
			return true;
	return false;
}

struct copier_options mirror_copier(struct mirror *mirror, unsigned from, unsigned to,
				    struct job *job)
{
	return (struct copier_options){
		.from = mirror->leg[from].desc,
		.to = mirror->leg[to].desc,
		.job = job,
		.grain = COPIER_GRAIN,
		.start = mirror->options.leg_offset,
		.size = mirror->options.bdev->size,
		.lock = &mirror->lock,
		.lock_tags = BIT(to),
		.source_is_current = source_is_whole,
		.write_failed = copy_failed,
		.write_timeout_us = mirror->options.timeout_us,
		.arg = &mirror->leg[to],
	};
}

/* So that the data path reads no clock and starts no timer. */
static void watch_for_stalls_wait(void *arg)
{
	struct mirror *mirror = arg;

	while (!mirror->ref.going) {
		if (mirror->options.bdev->channels)
			reactors_call_wait(changes_find_stalls, mirror);
		if (!mirror->ref.going)
			condition_wait(&mirror->changed,
				       mirror->options.timeout_us / STALL_CHECKS_PER_TIMEOUT);
	}
	ref_release(&mirror->ref);
}

struct mirror *mirror_create(const struct mirror_options *options)
{
	struct mirror *mirror = zalloc_aligned(sizeof(*mirror));

	ASSERT_CONTROL_THREAD();
	assert(options->leg_count <= MIRROR_MAX_LEGS);
	if (options->timeout_us) {
		if (fiber_spawn(watch_for_stalls_wait, mirror)) {
			free(mirror);
			return NULL;
		}
		ref_hold(&mirror->ref);
	}
	mirror->options = *options;
	mirror->options.boundary = MIN(options->boundary ?: MIRROR_ZONE, MIRROR_ZONE);
	mirror->sent = zalloc_aligned(reactor_count() * sizeof(*mirror->sent));
	for (unsigned i = 0; i < reactor_count(); i++)
		list_init(&mirror->sent[i].list);
	for (unsigned i = 0; i < MIRROR_MAX_LEGS; i++)
		mirror->leg[i].mirror = mirror;
	options->bdev->child_count = MAX(options->bdev->child_count, options->leg_count);
	options->bdev->abandons_children = true;
	options->bdev->piece_room = change_size;
	return mirror;
}

void mirror_destroy_wait(struct mirror *mirror)
{
	for_each_leg(leg, mirror->unsettled_legs)
		mirror_remove_leg_wait(mirror, leg);
	ref_retire(&mirror->ref);
	condition_broadcast(&mirror->changed);
	ref_drain_wait(&mirror->ref);
	free(mirror->sent);
	free(mirror);
}
