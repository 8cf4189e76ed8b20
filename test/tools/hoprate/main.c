/*
 * hoprate CORES
 *
 * Prints how many round trips a second requests make between the first two of these reactors, at
 * several depths: by reactor_post(), and by a pair of DPDK's rings in its place. The runs
 * alternate.
 */
#include <penstock/env.h>
#include <penstock/reactor.h>
#include <rte_ring.h>
#include <stdio.h>
#include <unistd.h>

#define MAX_DEPTH 256
#define RING_SIZE (2 * MAX_DEPTH)
#define BURST 32
#define RUNS 7
#define RUN_US 200000

struct request {
	_Alignas(4 * CACHE_LINE) struct message message;
	uint64_t trips;
	bool is_home;
};

static struct side {
	_Alignas(CACHE_LINE) struct rte_ring *ring;
	bool is_asleep; /* never, but a sender would have to look */
	_Alignas(CACHE_LINE) struct poller poller;
	struct message start;
} sides[2];

static struct request requests[MAX_DEPTH];
static bool uses_rings, is_stopping;
static _Alignas(CACHE_LINE) unsigned under_way;

static void send_to(unsigned side, struct message *message)
{
	if (!uses_rings) {
		reactor_post(reactor_at(side), message);
		return;
	}
	if (rte_ring_mp_enqueue(sides[side].ring, message))
		abort();
	full_barrier();
	if (load_once(sides[side].is_asleep))
		abort();
}

static void arrive(struct message *message)
{
	struct request *request = container_of(message, struct request, message);

	request->is_home = !reactor_index();
	request->trips += request->is_home;
	if (request->is_home && load_once(is_stopping))
		__atomic_fetch_sub(&under_way, 1, __ATOMIC_RELEASE);
	else
		send_to(request->is_home, message);
}

static unsigned poll_ring(struct poller *poller)
{
	struct message *messages[BURST];
	unsigned count = rte_ring_sc_dequeue_burst(container_of(poller, struct side, poller)->ring,
						   (void **)messages, BURST, NULL);

	for (unsigned i = 0; i < count; i++)
		prefetch_for_write(messages[i]);
	for (unsigned i = 0; i < count; i++)
		messages[i]->deliver(messages[i]);
	return count;
}

static void start_polling(struct message *message)
{
	poller_start(&container_of(message, struct side, start)->poller);
}

static double run(bool with_rings, unsigned depth)
{
	uint64_t trips = 0, began_ticks = env_ticks();

	uses_rings = with_rings;
	store_once(is_stopping, false);
	store_once(under_way, depth);
	for (unsigned i = 0; i < depth; i++) {
		requests[i] = (struct request){.message.deliver = arrive};
		send_to(1, &requests[i].message);
	}
	usleep(RUN_US);
	store_once(is_stopping, true);

	double seconds = (double)env_ticks_to_ns(env_ticks() - began_ticks) / 1e9;

	while (load_acquire(under_way))
		usleep(1000);
	for (unsigned i = 0; i < depth; i++)
		trips += requests[i].trips;
	return (double)trips / seconds;
}

static int compare(const void *a, const void *b)
{
	return (*(const double *)a > *(const double *)b) -
	       (*(const double *)a < *(const double *)b);
}

static void measure(unsigned depth)
{
	double rates[2][RUNS];

	for (unsigned i = 0; i < 2 * RUNS; i++)
		rates[i % 2][i / 2] = run(i % 2, depth);
	qsort(rates[0], RUNS, sizeof(double), compare);
	qsort(rates[1], RUNS, sizeof(double), compare);
	printf("depth %3u: inbox %5.2f M, rte_ring %5.2f M, ratio %.2f\n", depth,
	       rates[0][RUNS / 2] / 1e6, rates[1][RUNS / 2] / 1e6,
	       rates[1][RUNS / 2] / rates[0][RUNS / 2]);
}

int main(int argc, char **argv)
{
	struct reactor_options options = {.poll_always = true};
	struct error err = {.message = "usage: hoprate CORES, such as [0,1]"};

	if (argc != 2 || env_parse_cores(argv[1], &options.cores, &err) ||
	    CPU_COUNT(&options.cores) < 2 || env_init(&(struct env_options){0}, &err) ||
	    reactors_start(&options, &err)) {
		fprintf(stderr, "%s\n", err.message);
		return 1;
	}
	for (unsigned i = 0; i < 2; i++) {
		sides[i].ring = rte_ring_create(i ? "there" : "back", RING_SIZE, SOCKET_ID_ANY, 0);
		sides[i].poller.poll = poll_ring;
		sides[i].start.deliver = start_polling;
		reactor_post(reactor_at(i), &sides[i].start);
	}
	for (unsigned depth = 1; depth <= MAX_DEPTH; depth *= 4)
		measure(depth);
	reactors_stop();
	return 0;
}
