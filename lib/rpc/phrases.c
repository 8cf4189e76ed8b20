/*
 * SPDK's messages are mostly the C library's phrase for an errno value, and its clients tell
 * failures apart by looking for that. So each of our messages has it too, after our own words.
 */
#include "internal.h"

#include <stdio.h>
#include <string.h>

void rpc_error_mention(struct error *err, const char *phrase)
{
	if (strstr(err->message, phrase))
		return;

	size_t room = sizeof(err->message) - sizeof(" ()") - strlen(phrase);
	size_t length = strnlen(err->message, room);

	snprintf(err->message + length, sizeof(err->message) - length, " (%s)", phrase);
}

void rpc_error_mention_code(struct error *err, int code)
{
	static const int known[] = {EPERM,  ENOENT, ENOMEM, EBUSY,     EEXIST,
				    ENODEV, EINVAL, ENOSPC, ETIMEDOUT, ENOKEY};

	for (size_t i = 0; i < ARRAY_SIZE(known); i++)
		if (code == -known[i])
			rpc_error_mention(err, strerror(-code));
}
