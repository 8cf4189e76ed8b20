/* The subsystem that both kinds of export are saved in. */
#include "nbd.h"

#include <penstock/rpc.h>

static void stop_devices_wait(void *unused)
{
	(void)unused;
	nbd_devices_shutdown_wait();
}

/* Side by side, since a hung disk can hold up either. */
static void shutdown_wait(void)
{
	struct crew crew = {0};

	crew_add_wait(&crew, stop_devices_wait, NULL);
	nbd_servers_shutdown_wait();
	crew_finish_wait(&crew);
}

RPC_SUBSYSTEM(nbd, .depends_on = {"bdev"}, .shutdown_wait = shutdown_wait);
