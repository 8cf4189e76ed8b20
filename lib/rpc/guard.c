/*
 * Who may do what is dangerous. A saved call is never refused: a start must bring back whatever was
 * running, even if a guest has since written something alarming on its disk.
 */
#include "internal.h"

#include <penstock/guard.h>
#include <penstock/log.h>
#include <stdarg.h>
#include <stdio.h>

bool guard_protects;

bool guard_is_watching(void)
{
	ASSERT_CONTROL_THREAD();

	const struct rpc_call *call = fiber_call();

	return call && call->origin != RPC_FROM_STATE;
}

int guard_check(struct error *err, const char *format, ...)
{
	struct rpc_call *call = fiber_call();
	char loss[sizeof(err->message)];
	va_list args;

	if (!guard_is_watching())
		return 0;
	va_start(args, format);
	vsnprintf(loss, sizeof(loss), format, args);
	va_end(args);

	bool is_forced = json_is_true(json_object_get(call->params, RPC_FORCE));
	unsigned flags = rpc_signature(call->method)->flags;
	bool is_cautious = (flags & RPC_CAUTIOUS) == RPC_CAUTIOUS;

	if (!is_forced && (is_cautious || (guard_protects && call->origin == RPC_FROM_CLIENT &&
					   flags & RPC_GUARDED))) {
		call->is_refused = !is_cautious;
		return error_set(err, -EACCES, "%s; if you mean that, set force (--force)", loss);
	}
	log_warning("%s %s, although %s", call->method->name,
		    is_forced ? "is forced" : "goes ahead", loss);
	return 0;
}
