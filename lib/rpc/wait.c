/* Waits that must not hold up a stop, which lets every running call finish. */
#include "internal.h"

#include <penstock/control.h>

struct waiter {
	struct condition *condition;
	struct list link;
};

static struct list waiters = LIST_INIT(waiters);
static bool cancelled;

int rpc_condition_wait(struct condition *condition, uint64_t timeout_us)
{
	struct waiter waiter = {.condition = condition};

	if (cancelled)
		return -ECANCELED;
	list_append(&waiters, &waiter.link);

	int rc = condition_wait(condition, timeout_us);

	list_remove(&waiter.link);
	return cancelled ? -ECANCELED : rc;
}

int rpc_query_wait(struct condition *condition, uint64_t timeout_us)
{
	struct rpc_client *client = fiber_client();

	if (!client)
		return rpc_condition_wait(condition, timeout_us);
	client->awaited = condition;
	client->has_queried = true;

	int rc = client->has_left ? 0 : rpc_condition_wait(condition, timeout_us);

	client->awaited = NULL;
	return client->has_left ? -ECANCELED : rc;
}

json_t *rpc_call_id(void)
{
	const struct rpc_client *client = fiber_client();

	return client ? client->call_id : NULL;
}

void rpc_cancel_waits(void)
{
	const struct waiter *waiter;

	cancelled = true;
	list_for_each(waiter, &waiters, link)
		condition_broadcast(waiter->condition);
}
