/*
 * Fibers: their stacks, and switching between them and the control thread's loop.
 *
 * Only the loop resumes a fiber, as deferred work, and a fiber only ever switches back to the loop.
 */
#include "internal.h"

#include <penstock/env.h>
#include <sys/mman.h>
#include <ucontext.h>

#ifdef BUILT_WITH_ASAN
#include <sanitizer/asan_interface.h>
#include <sanitizer/lsan_interface.h>
#define IF_ASAN(...) __VA_ARGS__
#else
#define IF_ASAN(...)
#endif

#ifdef BUILT_WITH_TSAN
#include <sanitizer/tsan_interface.h>
#define IF_TSAN(...) __VA_ARGS__
#else
#define IF_TSAN(...)
#endif

#define STACK_SIZE (256 * KiB)
/* Wide, so that a large frame cannot step over it. */
#define GUARD_SIZE (128 * KiB)
#define CALLEES_SIZE (4 * KiB) /* more than the frames under switch_context() or madvise() */
#define SPARE_MAX 8
#define TIME_SLICE_US 500

struct context {
	ucontext_t registers;
	const void *stack;
	size_t stack_size;
	const char *last_frame; /* when it was switched away from */
	void *tsan_fiber;
};

struct fiber {
	struct context context;
	void (*run_wait)(void *arg);
	void *arg, *client, *call;
	bool finished;
	struct deferred resume;
	struct timer timeout;
	struct list link; /* in `live`, `spare` or `dropped` */
};

static struct context loop;
static struct fiber *current;
static uint64_t resumed_ticks;
static struct list live = LIST_INIT(live), spare = LIST_INIT(spare), dropped = LIST_INIT(dropped);
static unsigned spare_count;

/* Tells ASan that a switch is over. It is also how we learn where the loop's stack is. */
static void arrive(void *fake_stack)
{
	(void)fake_stack;
	IF_ASAN(__sanitizer_finish_switch_fiber(fake_stack, current ? &loop.stack : NULL,
						current ? &loop.stack_size : NULL));
}

/* Unlike swapcontext(), this keeps the signal mask, which belongs to the thread. */
static __attribute__((noinline)) void switch_context(struct context *from, struct context *to,
						     bool for_good)
{
	volatile bool back = false;
	void *fake_stack = NULL;

	(void)for_good;
	from->last_frame = __builtin_frame_address(0);
	getcontext(&from->registers);
	if (back) {
		arrive(fake_stack);
		return;
	}
	back = true;
	if (to == &loop)
		current = NULL;
	to->registers.uc_sigmask = from->registers.uc_sigmask;
	IF_ASAN(__sanitizer_start_switch_fiber(for_good ? NULL : &fake_stack, to->stack,
					       to->stack_size));
	IF_TSAN(__tsan_switch_to_fiber(to->tsan_fiber, 0));
	setcontext(&to->registers);
}

/* A fiber that is used again carries on in this loop, so its stack is never left half unwound. */
static void fiber_main(void)
{
	struct fiber *fiber = current;

	arrive(NULL);
	for (;;) {
		fiber->run_wait(fiber->arg);
		fiber->finished = true;
		switch_context(&fiber->context, &loop, spare_count == SPARE_MAX);
	}
}

static void fiber_free(struct fiber *fiber)
{
	IF_ASAN(__asan_unpoison_memory_region(fiber->context.stack, STACK_SIZE));
	IF_TSAN(__tsan_destroy_fiber(fiber->context.tsan_fiber));
	lazy_unmap((char *)fiber->context.stack - GUARD_SIZE, GUARD_SIZE + STACK_SIZE);
	free(fiber);
}

static void resume(struct deferred *deferred)
{
	struct fiber *fiber = container_of(deferred, struct fiber, resume);

	assert(!current);
	current = fiber;
	resumed_ticks = env_ticks();
	IF_TSAN(loop.tsan_fiber = __tsan_get_current_fiber());
	switch_context(&loop, &fiber->context, false);
	if (!fiber->finished)
		return;
	list_remove(&fiber->link);
	if (spare_count == SPARE_MAX) {
		fiber_free(fiber);
		return;
	}
	list_insert_after(&spare, &fiber->link);
	spare_count++;
}

static void time_out(struct timer *timer)
{
	fiber_wake(container_of(timer, struct fiber, timeout));
}

/* Apart, because a function that calls getcontext() cannot trust its variables. */
static __attribute__((noinline)) void context_init(struct context *context)
{
	getcontext(&context->registers);
	context->registers.uc_stack.ss_sp = (void *)context->stack;
	context->registers.uc_stack.ss_size = context->stack_size;
	makecontext(&context->registers, fiber_main, 0);
	IF_TSAN(context->tsan_fiber = __tsan_create_fiber(0));
}

static struct fiber *fiber_create(void)
{
	char *memory = lazy_map(GUARD_SIZE + STACK_SIZE);
	struct fiber *fiber = calloc(1, sizeof(*fiber));

	if (!memory || !fiber || mprotect(memory, GUARD_SIZE, PROT_NONE)) {
		lazy_unmap(memory, GUARD_SIZE + STACK_SIZE);
		free(fiber);
		return NULL;
	}
	fiber->context.stack = memory + GUARD_SIZE;
	fiber->context.stack_size = STACK_SIZE;
	fiber->resume.run = resume;
	fiber->timeout.expired = time_out;
	context_init(&fiber->context);
	return fiber;
}

int fiber_spawn(void (*run_wait)(void *arg), void *arg)
{
	ASSERT_CONTROL_THREAD();

	struct fiber *fiber = list_first(&spare, struct fiber, link);

	if (fiber) {
		list_remove(&fiber->link);
		spare_count--;
	} else if (!(fiber = fiber_create())) {
		return -ENOMEM;
	}
	fiber->run_wait = run_wait;
	fiber->arg = arg;
	fiber->client = fiber->call = NULL;
	fiber->finished = false;
	list_append(&live, &fiber->link);
	fiber_wake(fiber);
	return 0;
}

struct fiber *fiber_self(void)
{
	ASSERT_CONTROL_THREAD();
	assert(current && "only a fiber can wait");
	return current;
}

void *fiber_client(void)
{
	return current ? current->client : NULL;
}

void fiber_set_client(void *client)
{
	fiber_self()->client = client;
}

void *fiber_call(void)
{
	return current ? current->call : NULL;
}

void fiber_set_call(void *call)
{
	fiber_self()->call = call;
}

void fiber_wake(struct fiber *fiber)
{
	if (!fiber->finished)
		defer(&fiber->resume);
}

void fiber_suspend_wait(uint64_t deadline_ticks)
{
	struct fiber *fiber = fiber_self();

	if (deadline_ticks != WAIT_FOREVER)
		timer_start(&fiber->timeout, deadline_ticks);
	switch_context(&fiber->context, &loop, false);
	timer_stop(&fiber->timeout);
}

void fiber_yield_wait(void)
{
	/* A deadline after the start of this round of the loop leaves the fiber to the next. */
	fiber_suspend_wait(env_ticks() + 1);
}

void fiber_share_wait(void)
{
	ASSERT_CONTROL_THREAD();
	if (env_ticks() - resumed_ticks > env_ticks_from_us(TIME_SLICE_US))
		fiber_yield_wait();
}

static void wipe_unused(const struct fiber *fiber)
{
	const char *stack = fiber->context.stack;
	const char *frame =
		fiber == current ? __builtin_frame_address(0) : fiber->context.last_frame;

	if (frame && frame > stack + CALLEES_SIZE)
		lazy_discard((void *)stack, frame - CALLEES_SIZE - stack);
}

void fibers_wipe_stacks(void)
{
	const struct fiber *fiber;

	ASSERT_CONTROL_THREAD();
	list_for_each(fiber, &live, link)
		wipe_unused(fiber);
	list_for_each(fiber, &spare, link)
		wipe_unused(fiber);
}

/* Their stacks stay, because a helper thread or a reactor may still be working on one. */
void fibers_drop(void)
{
	struct fiber *fiber;

	list_for_each_safe(fiber, &live, link) {
		defer_cancel(&fiber->resume);
		timer_stop(&fiber->timeout);
		fiber->finished = true;
		list_remove(&fiber->link);
		list_append(&dropped, &fiber->link);
		IF_ASAN(__lsan_register_root_region(fiber->context.stack, STACK_SIZE));
	}
}
