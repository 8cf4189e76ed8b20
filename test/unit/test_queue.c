/* Moving queues, among pauses, calls and their destruction. */
#include "lib/queue/internal.h"
#include "support/test.h"

#include <penstock/env.h>

/* Always has one more request, which a timer answers. */
struct model {
	struct queue queue;
	struct timer answer;
	struct reactor *home; /* between attach and detach */
	bool stalled;
	unsigned calls;
};

static struct queue_group group;
static unsigned fibers;

static struct model *model_of(struct queue *queue)
{
	return container_of(queue, struct model, queue);
}

static void attach(struct queue *queue)
{
	CHECK(!model_of(queue)->home);
	model_of(queue)->home = reactor_self();
}

static void detach(struct queue *queue)
{
	CHECK(model_of(queue)->home == reactor_self() && !queue->gate.inside);
	model_of(queue)->home = NULL;
}

static void answer(struct timer *timer)
{
	struct model *model = container_of(timer, struct model, answer);

	CHECK(model->home == reactor_self());
	if (load_once(model->stalled))
		timer_start(timer, reactor_now() + env_ticks_from_us(1000));
	else
		gate_leave(&model->queue.gate, 1);
}

static unsigned poll_model(struct queue *queue)
{
	CHECK(model_of(queue)->home == reactor_self());
	if (queue->gate.inside) {
		sched_yield(); /* to the control thread, where it has no core of its own */
		return 0;
	}
	gate_enter(&queue->gate, 1);
	timer_start(&model_of(queue)->answer, reactor_now() + env_ticks_from_us(random_below(200)));
	return 1;
}

static void leave_kicks_alone(struct queue *queue)
{
	(void)queue;
}

static const struct queue_ops ops = {
	.attach = attach, .poll = poll_model, .disable_kicks = leave_kicks_alone, .detach = detach};

static struct model *create_wait(bool stalled)
{
	struct model *model = zalloc(sizeof(*model));

	model->answer.expired = answer;
	model->stalled = stalled;
	queue_init(&model->queue, &group, 0, &ops);
	queue_resume_wait(&model->queue);
	WAIT_UNTIL(load_once(model->queue.stats.requests));
	return model;
}

static void destroy_wait(struct model *model)
{
	queue_pause_wait(&model->queue);
	queue_destroy_wait(&model->queue);
	free(model);
}

static struct reactor *elsewhere(const struct queue *queue)
{
	return reactor_at(queue->reactor == reactor_at(0));
}

static void move_wait(void *arg)
{
	struct queue *queue = arg;

	CHECK_EQ(queue_move_wait(queue, elsewhere(queue), TEST_PATIENCE_US), 0);
	fibers--;
}

static void begin_move(struct model *model)
{
	ref_hold(&model->queue.ref);
	fibers++;
	test_spawn(move_wait, &model->queue);
}

static void count_call(void *arg)
{
	struct model *model = arg;

	CHECK(model->home ? model->home == reactor_self() : reactor_index() == REACTOR_MAX);
	model->calls++;
}

TEST(moves_are_safe_among_pauses_calls_and_destruction)
{
	CHECK_EQ(queue_group_init(&group, "g", NULL, NULL), 0);
	for (int life = 0; life < 15; life++) {
		struct model *model = create_wait(false);

		for (int step = 0; step < 6; step++) {
			bool pauses = random_one_in(3);

			begin_move(model);
			fiber_sleep_wait(random_below(200));
			if (pauses)
				queue_pause_wait(&model->queue);
			queue_call_wait(&model->queue, count_call, model);
			if (pauses)
				queue_resume_wait(&model->queue);
		}
		begin_move(model);
		destroy_wait(model);
		CHECK_EQ(fibers, 0);
	}
	queue_group_destroy(&group);
}

TEST(a_move_that_cannot_drain_holds_up_no_call_and_is_dropped)
{
	CHECK_EQ(queue_group_init(&group, "g", NULL, NULL), 0);

	struct model *model = create_wait(true);
	struct queue *queue = &model->queue;
	struct reactor *first = queue->reactor;

	ref_hold(&queue->ref);
	CHECK_EQ(queue_move_wait(queue, elsewhere(queue), 0), -EBUSY);
	CHECK(queue->reactor == first);
	store_once(model->stalled, false);
	WAIT_UNTIL(load_once(queue->stats.requests) > 1);

	destroy_wait(model);
	model = create_wait(true);
	begin_move(model);
	WAIT_UNTIL(load_once(model->queue.gate.drained));
	queue_call_wait(&model->queue, count_call, model);
	CHECK_EQ(model->calls, 1);
	store_once(model->stalled, false);
	WAIT_UNTIL(!fibers);
	CHECK_EQ(model->queue.moves, 1);
	destroy_wait(model);
	queue_group_destroy(&group);
}
