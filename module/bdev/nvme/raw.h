/* What is known of a command that the operator has written, before it is sent. */
#pragma once

#include <jansson.h>
#include <penstock/nvme.h>

/* Base64 in either alphabet, with or without padding and line breaks. NULL for anything else. */
uint8_t *raw_decode(const char *text, size_t *size);
json_t *raw_encode(const void *bytes, size_t size); /* in the URL-safe one */

struct raw_effect {
	uint64_t length; /* of its data, where the command says so */
	bool has_length;
	uint32_t changed_nsid; /* whose data it may change: 0, one, or NVME_ALL_NAMESPACES */
	bool rescans;	       /* it may change what Identify says */
	bool is_slow;
};

/*
 * Refuses a command that would take the controller from under the driver. An I/O command's
 * namespace has blocks of 1 << `block_shift` bytes.
 */
int raw_judge(const struct nvme_command *command, bool is_io, unsigned block_shift,
	      const struct nvme_identify_controller *controller, struct raw_effect *effect,
	      struct error *err);
