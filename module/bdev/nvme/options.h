/* What bdev_nvme_set_options sets. */
#pragma once

#include <jansson.h>
#include <penstock/util.h>

enum timeout_action { TIMEOUT_NONE, TIMEOUT_RESET, TIMEOUT_ABORT };

struct drive_options {
	enum timeout_action action_on_timeout;
	uint64_t timeout_us, timeout_admin_us;
	int32_t bdev_retry_count;
};

/* For a drive that is being attached, with SPDK's words for "never" replaced. */
struct drive_options drive_options_in_force(void);
