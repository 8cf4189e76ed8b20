/* A request as a message between reactors. */
#include <penstock/bdev_hop.h>

static void deliver(struct message *message)
{
	struct bdev_io *io = container_of(message, struct bdev_io, hop.message);

	io->hop.step(io->hop.channel, io);
}

void bdev_hop_post(struct reactor *reactor, struct bdev_io *io, bdev_step *step)
{
	io->hop.step = step;
	io->hop.message.deliver = deliver;
	reactor_post(reactor, &io->hop.message);
}
