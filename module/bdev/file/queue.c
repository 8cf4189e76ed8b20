/*
 * When a reactor talks to the kernel about files. It submits once a batch, and polls only while
 * something is in flight and polling pays. Otherwise a descriptor wakes it.
 */
#include "queue.h"

#include <string.h>
#include <sys/epoll.h>

static struct file_queue *queues[REACTOR_MAX];
static struct mutex start_lock;

static void submit_batch(struct deferred *batch)
{
	struct file_queue *queue = container_of(batch, struct file_queue, batch);

	queue->must_submit = !queue->engine->submit(queue);
	spin_expect(&queue->spin);
	poller_start(&queue->poller);
}

/* Whatever finishes after an empty look is an edge for the watch, so there is nothing to arm. */
static unsigned poll_queue(struct poller *poller)
{
	struct file_queue *queue = container_of(poller, struct file_queue, poller);
	unsigned count = queue->engine->reap(queue);

	queue->in_flight -= count;
	if (count) {
		spin_found(&queue->spin);
		if (queue->in_flight)
			spin_expect(&queue->spin);
	}
	if (unlikely(queue->must_submit))
		defer(&queue->batch);
	else if (!queue->in_flight ||
		 (!count && queue->watch.started && spin_is_over(&queue->spin)))
		poller_stop(poller);
	return count;
}

static void resume_polling(struct watch *watch, uint32_t events)
{
	struct file_queue *queue = container_of(watch, struct file_queue, watch);

	(void)events;
	if (queue->in_flight)
		poller_start(&queue->poller);
}

bool file_queue_add(struct file_queue *queue, const struct image *image, struct bdev_io *io)
{
	if (unlikely(!queue->engine->add(queue, image, io)))
		return false;
	queue->in_flight++;
	defer(&queue->batch);
	return true;
}

struct file_queue *file_queue_self(void)
{
	return queues[reactor_index()];
}

static struct file_queue *create_queue(void)
{
	static bool warned;
	struct file_queue *queue = file_uring_engine.create();

	if (!queue) {
		if (!warned)
			log_notice("io_uring is not available (%s): file bdevs use Linux AIO",
				   strerror(errno));
		warned = true;
		queue = file_aio_engine.create();
	}
	if (queue) {
		queue->batch.run = submit_batch;
		queue->poller.poll = poll_queue;
		queue->watch.ready = resume_polling;
		queue->spin.shares_core = true;
	}
	return queue;
}

/*
 * The kernel's workers may use the spare cores and this reactor's own. The spare ones may be full
 * of guests' threads, behind which a flush would wait for a tick, while the reactor sleeps. From
 * Linux 6.2 on, that leaves them the reactor's core alone, since they inherit its mask as a bound.
 */
static void place_workers(struct file_queue *queue, cpu_set_t cores)
{
	CPU_SET(reactor_core(reactor_self()), &cores);
	queue->engine->place_workers(queue, &cores);
}

static void attach_queue(void *spare_cores)
{
	struct file_queue *queue = file_queue_self();

	if (!queue)
		return;
	/* Without its watch, the queue is polled for as long as anything is in flight. */
	watch_start(&queue->watch, queue->ready_fd, EPOLLIN | EPOLLET);
	if (spare_cores && queue->engine->place_workers)
		place_workers(queue, *(const cpu_set_t *)spare_cores);
}

void file_queues_start_wait(void)
{
	static bool started;
	cpu_set_t cores;

	mutex_lock_wait(&start_lock);
	if (!started) {
		for (unsigned i = 0; i < reactor_count(); i++) {
			queues[i] = create_queue();
			if (!queues[i])
				log_warning(
					"core %u: Linux AIO is not available (%s): file bdevs use helper threads, which is slow; raise fs.aio-max-nr or allow io_uring",
					reactor_core(reactor_at(i)), strerror(errno));
		}
		/* The control thread already keeps off the reactors' cores where it can. */
		reactors_call_wait(attach_queue,
				   sched_getaffinity(0, sizeof(cores), &cores) ? NULL : &cores);
		started = true;
	}
	mutex_unlock(&start_lock);
}

static void detach_queue(void *arg)
{
	struct file_queue *queue = arg;

	defer_cancel(&queue->batch);
	poller_stop(&queue->poller);
	watch_stop(&queue->watch);
}

void file_queues_stop_wait(void)
{
	for (unsigned i = 0; i < reactor_count(); i++) {
		if (!queues[i])
			continue;
		reactor_call_wait(reactor_at(i), detach_queue, queues[i]);
		queues[i]->engine->destroy(queues[i]);
		queues[i] = NULL;
	}
}
