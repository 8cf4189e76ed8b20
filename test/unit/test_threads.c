/* A call from the wrong thread is caught at the door. */
#include "models/disk.h"
#include "support/test.h"

#include <penstock/queue.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

static struct bdev_desc *desc;

struct attempt {
	void (*call)(void);
	bool aborted;
};

/* The child of a fork is a copy of the calling thread, so it can make the mistake in its place. */
static void attempt(void *arg)
{
	struct attempt *attempt = arg;
	pid_t child = fork();
	int status;

	if (!child) {
		setrlimit(RLIMIT_CORE, &(struct rlimit){0});
		signal(SIGABRT, SIG_DFL);
		close(STDERR_FILENO);
		attempt->call();
		_exit(0);
	}
	CHECK_EQ(waitpid(child, &status, 0), child);
	attempt->aborted = WIFSIGNALED(status) && WTERMSIG(status) == SIGABRT;
}

/* With no reactor, on the control thread. */
static bool aborts_wait(struct reactor *reactor, void (*call)(void))
{
	struct attempt made = {.call = call};

	if (reactor)
		reactor_call_wait(reactor, attempt, &made);
	else
		attempt(&made);
	return made.aborted;
}

static void find_bdev(void)
{
	bdev_find("none");
}

static void list_queues(void)
{
	queue_group_next(NULL);
}

static void hold(void)
{
	ref_hold(&(struct ref){0});
}

static void take_free_lock(void)
{
	mutex_lock_wait(&(struct mutex){0});
}

TEST(the_control_threads_doors_are_shut_to_a_reactor)
{
	void (*const calls[])(void) = {find_bdev, list_queues, hold, take_free_lock};

	for (size_t i = 0; i < ARRAY_SIZE(calls); i++) {
		CHECK(aborts_wait(reactor_at(0), calls[i]));
		CHECK(!aborts_wait(NULL, calls[i]));
	}
}

static void ignore(struct bdev_io *io, int status)
{
	(void)io, (void)status;
}

static void submit_to_first_channel(void)
{
	bdev_submit(desc->channels[0], &(struct bdev_io){.op = BDEV_READ, .done = ignore});
}

TEST(a_channel_is_for_its_own_reactor_where_that_is_checked)
{
	struct disk *disk = disk_create("a");

	desc = disk_open_wait(disk_add_wait(disk), BDEV_ACCESS_WRITE);
	CHECK(!aborts_wait(reactor_at(0), submit_to_first_channel));
	CHECK_EQ(aborts_wait(NULL, submit_to_first_channel), DEBUG_ASSERTS);
	for (unsigned i = 1; i < reactor_count(); i++)
		CHECK_EQ(aborts_wait(reactor_at(i), submit_to_first_channel), DEBUG_ASSERTS);
	bdev_close_wait(desc);
	bdev_shutdown_wait();
}
