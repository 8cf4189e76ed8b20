/*
 * The data path's first half: from a request to the path that is to carry it.
 *
 * Where a remote has fewer queues than there are reactors, the requests of a reactor without one
 * hop to one that has.
 */
#include "remote.h"

/* Enough to try every path, and an end for a request that makes a target drop each connection. */
#define MAX_DETOURS (2 * MAX_PATHS)

static __attribute__((noinline)) bool could_be_overtaken(const struct route *route,
							 const struct bdev_io *io)
{
	if (io->op == BDEV_READ || is_sent_as_flush(io))
		return false;
	for (unsigned i = 0; i < route->doubt_count; i++) {
		const struct doubt *doubt = &route->doubts[i];

		if (io->offset < doubt->offset + doubt->length &&
		    doubt->offset < io->offset + io->length &&
		    !(doubt->io == io && io->status & IS_DOUBTED))
			return true;
	}
	return false;
}

static unsigned load_of(const struct path_queue *queue)
{
	return queue->connection ? nvme_connection_outstanding(queue->connection) : UINT32_MAX;
}

/* Where all are full, it takes them in turn. */
static __attribute__((noinline)) struct path_queue *choose(struct route *route)
{
	struct path_queue *best =
		route->queues[route->turn++ / route->policy.min_io % route->queue_count];

	for (unsigned i = 0; route->policy.selector == SELECT_QUEUE_DEPTH && i < route->queue_count;
	     i++)
		if (load_of(route->queues[i]) < load_of(best))
			best = route->queues[i];
	return best;
}

void route_fail(struct bdev_io *io, uint16_t status, struct log_limit *limit)
{
	request_end_flush(io);
	request_fail(io, status, limit);
}

void route_request(struct bdev_io *io)
{
	struct route *route = remote_channel_of(io)->route;

	if (unlikely(!route->queue_count))
		request_end_flush(io);
	if (unlikely(!route->queue_count && route->ends_flushes && io->op == BDEV_FLUSH))
		bdev_hop_complete(io, -ENOTRECOVERABLE);
	else if (unlikely(!route->queue_count && route->failure))
		bdev_hop_complete(io, route->failure);
	else if (unlikely(!route->queue_count ||
			  (route->doubt_count && could_be_overtaken(route, io))))
		bdev_io_list_append(&route->waiting, io);
	else
		path_queue_issue(route->policy.selector ? choose(route) : route->queues[0], io);
}

static ALWAYS_INLINE void admit(struct bdev_channel *channel, struct bdev_io *io)
{
	(void)channel;
	io->hop.counts[FAILURES] = 0;
	io->status = 0;
	route_request(io);
}

void route_submit(struct bdev_channel *channel, struct bdev_io *io)
{
	bdev_hop(channel, io, container_of(channel, struct remote_channel, channel)->owner, admit);
}

void route_detour(struct bdev_io *io, uint16_t status, struct log_limit *limit)
{
	request_end_flush(io);
	if ((++io->status & DETOURS) > MAX_DETOURS)
		request_fail(io, status, limit);
	else
		route_request(io);
}

void route_avoid(struct route *route, const struct path_queue *queue)
{
	unsigned count = 0;

	for (unsigned i = 0; i < route->queue_count; i++)
		if (route->queues[i] != queue)
			route->queues[count++] = route->queues[i];
	route->queue_count = count;
}

void route_mark_doubted(struct bdev_io *io)
{
	io->status |= IS_DOUBTED;
}
