/* Fibers, what they wait for, and the ways to and from other threads. */
#include "support/test.h"

#include <poll.h>
#include <semaphore.h>
#include <sys/eventfd.h>
#include <sys/stat.h>
#include <unistd.h>

#define CROWD 3000

static struct condition condition;
static struct mutex mutex;
static unsigned begun, ended;

static void await_broadcast_wait(void *unused)
{
	(void)unused;
	begun++;
	CHECK_EQ(condition_wait(&condition, WAIT_FOREVER - 1), 0);
	ended++;
}

TEST(a_broadcast_wakes_thousands_and_a_timeout_one)
{
	for (int i = 0; i < CROWD; i++)
		test_spawn(await_broadcast_wait, NULL);
	CHECK_EQ(begun, 0);
	CHECK_EQ(condition_wait(&condition, 1000), -ETIMEDOUT);
	CHECK(begun == CROWD && !ended);
	condition_broadcast(&condition);
	WAIT_UNTIL(ended == CROWD);
	/* This one is still waiting at the end, and is dropped. */
	test_spawn(await_broadcast_wait, NULL);
	fiber_yield_wait();
}

static void take_turn_wait(void *unused)
{
	unsigned turn = begun++;

	(void)unused;
	mutex_lock_wait(&mutex);
	fiber_sleep_wait(random_below(200));
	CHECK_EQ(ended++, turn);
	mutex_unlock(&mutex);
}

TEST(a_mutex_is_granted_in_order)
{
	mutex_lock_wait(&mutex);
	for (int i = 0; i < 20; i++)
		test_spawn(take_turn_wait, NULL);
	fiber_yield_wait();
	mutex_unlock(&mutex);
	take_turn_wait(NULL);
	CHECK(ended == 21 && !mutex.held);
}

static void operate_wait(void *arg)
{
	struct ref *ref = arg;

	ref_lock_wait(ref);
	CHECK_EQ(begun++, ended);
	CHECK(ref->going);
	fiber_yield_wait();
	ended++;
	CHECK_EQ(ref_unlock(ref), ended == 3);
}

TEST(a_reference_drains_only_after_those_who_wait_for_its_lock)
{
	struct ref ref = {0};

	ref_lock_wait(&ref);
	for (int i = 0; i < 3; i++)
		test_spawn(operate_wait, &ref);
	WAIT_UNTIL(ref.holders == 4);
	CHECK(ref_retire(&ref));
	CHECK(!ref_retire(&ref));
	CHECK(!ref_unlock(&ref));
	CHECK_EQ(begun, 0);
	ref_drain_wait(&ref);
	CHECK_EQ(ended, 3);
}

static void block_signal(void *unused)
{
	sigset_t set;

	sigemptyset(&set);
	sigaddset(&set, SIGUSR1);
	pthread_sigmask(SIG_BLOCK, &set, unused);
}

TEST(the_signal_mask_belongs_to_the_thread)
{
	sigset_t blocked;

	test_spawn(block_signal, NULL);
	fiber_yield_wait();
	pthread_sigmask(SIG_BLOCK, NULL, &blocked);
	CHECK(sigismember(&blocked, SIGUSR1));
}

static struct message posts[CROWD];

static void deliver_wait(struct message *message)
{
	CHECK_EQ(message - posts, begun++);
	fiber_yield_wait();
	ended++;
}

static void post_all(void *unused)
{
	(void)unused;
	for (int i = 0; i < CROWD; i++) {
		posts[i].deliver = deliver_wait;
		control_post(&posts[i]);
	}
}

TEST(posts_arrive_in_order_and_may_wait)
{
	reactor_call_wait(reactor_at(0), post_all, NULL);
	WAIT_UNTIL(ended == CROWD);
}

static int take_semaphore(void *semaphore)
{
	return sem_wait(semaphore) - 7;
}

static int give_semaphore(void *semaphore)
{
	return sem_post(semaphore);
}

static void get_stuck_wait(void *semaphore)
{
	CHECK_EQ(blocking_call_wait(take_semaphore, semaphore), -7);
	ended++;
}

static int note_thread(void *tid)
{
	return *(int *)tid = gettid();
}

static unsigned thread_count(void)
{
	struct stat tasks;

	CHECK_EQ(stat("/proc/self/task", &tasks), 0);
	return tasks.st_nlink - 2;
}

TEST(stuck_helpers_delay_no_other_and_idle_ones_retire)
{
	sem_t semaphore;
	int tid;
	unsigned threads = thread_count();

	sem_init(&semaphore, 0, 0);
	for (int i = 0; i < 20; i++)
		test_spawn(get_stuck_wait, &semaphore);
	fiber_yield_wait();
	for (int i = 0; i < 20; i++)
		CHECK_EQ(blocking_call_wait(give_semaphore, &semaphore), 0);
	WAIT_UNTIL(ended == 20);
	CHECK(thread_count() > threads + 20);
	CHECK(blocking_call_wait(note_thread, &tid) != gettid());
	WAIT_UNTIL(thread_count() <= threads + 1);
}

TEST(a_descriptor_is_ready_or_times_out)
{
	int fd = eventfd(0, 0);

	CHECK_EQ(fd_wait(fd, POLLIN, 1000), 0);
	CHECK_EQ(fd_wait(fd, POLLOUT, 0), POLLOUT);
	eventfd_write(fd, 1);
	CHECK_EQ(fd_wait(fd, POLLIN, WAIT_FOREVER), POLLIN);
	close(fd);
	CHECK_EQ(fd_wait(fd, POLLIN, WAIT_FOREVER), -EBADF);
}

static void drain_wait(void *gate)
{
	gate_drain_wait(reactor_at(0), gate);
	CHECK_EQ(load_once(begun), 2);
	ended++;
}

static void leave_gate(void *gate)
{
	gate_leave(gate, 1);
	usleep(2000);
	store_once(begun, begun + 1);
}

TEST(a_drain_ends_after_the_code_that_saw_the_last_one_out)
{
	struct gate gate = {.inside = 2};

	test_spawn(drain_wait, &gate);
	fiber_yield_wait();
	reactor_call_wait(reactor_at(0), leave_gate, &gate);
	reactor_call_wait(reactor_at(0), leave_gate, &gate);
	WAIT_UNTIL(ended);
	drain_wait(&gate);
}
